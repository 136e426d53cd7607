"""Time captioning side by side with its baselines. Ratios carry between machines; seconds do not."""

import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch
from tqdm import tqdm

from cagnet.inference.captioner import Captioner
from cagnet.inference.encoding import ModelInput, encode
from cagnet.inference.selection import DEFAULT
from cagnet.io.images import load_photo
from cagnet.runtime.devices import choose_device, describe_device
from cagnet.storage.weights import Weights
from cagnet_app.benchmark.baselines import build_paper_pipeline, build_torchvision_detector

PHOTO_COUNT, START_UP_REPEATS = 10, 3
SMALL_SIZE, LARGE_SIZE = (500, 375), (4000, 3000)
FOUR_VARIANTS = ("CAG-Net", "L", "L+G", "L+G+N")
BASELINES = {"paper's pipeline": build_paper_pipeline, "torchvision detector": build_torchvision_detector}
RATIOS = [
    *((name, "photo") for name in BASELINES),
    ("photo", "stage: backbone"),
    *((name, "photo") for name in ("four variants", "given box", "12 MP JPEG")),
]


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.times = device, defaultdict[str, list[float]](list)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        self.times[name].append(1000 * (time.perf_counter() - start_time))


@dataclass(frozen=True)
class Benchmark:
    paths: Sequence[Path]
    weights: str | None
    device: str | None
    random_backbone: bool
    photo_count: int  # photos in the larger directory; the smaller has a tenth

    def measure(self) -> dict[str, float | str]:
        with TemporaryDirectory() as directory:
            pairs = [
                self._write_jpegs(path, Path(directory, str(index)))
                for index, path in enumerate(self.paths[:PHOTO_COUNT])
            ]
            small_paths, figures = [small for small, _ in pairs], self._time_tasks(pairs)
            for name in BASELINES:
                figures[f"{name}, peak memory (MB)"] = _run_in_process(
                    self._run_baseline, name, small_paths[0]
                )[1]
            (tenth_seconds, tenth_memory), (seconds, memory) = (
                _run_in_process(self._time_directory, small_paths, count)
                for count in (self.photo_count // 10, self.photo_count)
            )
            start_up_figures = self._time_start_up(small_paths[0])
        return {
            "device": describe_device(choose_device(self.device)),
            **figures,
            f"{self.photo_count} photos (s)": seconds,
            f"{self.photo_count} photos / a tenth as many": seconds / tenth_seconds,
            "a photo of a directory / photo": 1000 * seconds / self.photo_count / figures["photo (ms)"],
            f"{self.photo_count} photos, peak memory (MB)": memory,
            "a tenth as many, peak memory (MB)": tenth_memory,
            **start_up_figures,
        }

    def _time_start_up(self, path: Path) -> dict[str, float]:
        """Median milliseconds of whole commands, each in a new process."""
        commands = {"cagnet --help": ["-m", "cagnet_app", "--help"], "import torch": ["-c", "import torch"]}
        if not self.random_backbone:
            options = [
                f"--{name}={value}" for name in ("weights", "device") if (value := getattr(self, name))
            ]
            commands["cagnet caption"] = ["-m", "cagnet_app", "caption", str(path), *options]
        stopwatch = Stopwatch(torch.device("cpu"))
        for name, arguments in [*commands.items()] * START_UP_REPEATS:
            with stopwatch(name):
                subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
        figures = {f"{name} (ms)": median(times) for name, times in stopwatch.times.items()}
        if caption_time := figures.get("cagnet caption (ms)"):
            figures["cagnet caption / import torch"] = caption_time / figures["import torch (ms)"]
        return figures

    def _load_captioner(self) -> Captioner:
        weights = Weights.open(self.weights)
        return Captioner(weights, self.device, weights.load_backbone(random=self.random_backbone))

    @staticmethod
    def _write_jpegs(path: Path, stem: Path) -> tuple[Path, Path]:
        small, large = stem.with_suffix(".small.jpg"), stem.with_suffix(".large.jpg")
        for size, copy in ((SMALL_SIZE, small), (LARGE_SIZE, large)):
            load_photo(path).image.resize(size).save(copy, quality=90)
        return small, large

    @torch.inference_mode()
    def _time_tasks(self, pairs: list[tuple[Path, Path]]) -> dict[str, float]:
        """Median milliseconds of each task and their ratios. Tasks alternate, so all share any noise."""
        captioner = self._load_captioner()
        baselines = {name: build(captioner.device) for name, build in BASELINES.items()}
        stopwatch = Stopwatch(captioner.device)
        for small, large in tqdm([pairs[0], *pairs], "Timing"):  # the first round warms up
            for name, baseline in baselines.items():
                with stopwatch(name):
                    baseline(small)
            captioner.caption(small)  # the baselines have pushed our weights out of the processor's caches
            _time_requests(captioner, small, large, stopwatch)
            _time_stages(captioner, small, stopwatch)
        times = {name: median(values[1:]) for name, values in stopwatch.times.items()}
        times["stage: words"] -= times.get("stage: context", 0)

        images = [load_photo(small).image for small, _ in pairs]
        for batches in (2, 10):  # the first pass warms up
            with stopwatch("batches"):
                count = len(
                    list(
                        captioner.caption_all(_repeat_items(images, batches * captioner.backbone.batch_size))
                    )
                )
        return (
            {f"{name} (ms)": value for name, value in times.items()}
            | {f"{top} / {bottom}": times[top] / times[bottom] for top, bottom in RATIOS}
            | {"decoded photos a second, in batches": 1000 * count / stopwatch.times["batches"][-1]}
        )

    @torch.inference_mode()
    def _run_baseline(self, name: str, path: Path) -> None:
        BASELINES[name](choose_device(self.device))(path)

    def _time_directory(self, paths: Sequence[Path], count: int) -> float:
        """Seconds for this many photos, once the weights are loaded."""
        captioner = self._load_captioner()
        captioner.caption(paths[0])
        start_time = time.perf_counter()
        for _ in tqdm(captioner.caption_all(_repeat_items(paths, count)), "Directory", count, mininterval=1):
            pass
        return time.perf_counter() - start_time


def _time_requests(captioner: Captioner, small: Path, large: Path, stopwatch: Stopwatch) -> None:
    image = load_photo(small).image
    for name, photo in (("photo", small), ("decoded photo", image), ("12 MP JPEG", large)):
        with stopwatch(name):
            captioner.caption(photo)
    with stopwatch("four variants"):
        encoding = captioner.encode(small)
        for variant in [name for name in FOUR_VARIANTS if name in captioner.variants] or captioner.variants:
            captioner.caption(encoding, variant=variant)
    with stopwatch("given box"):
        captioner.caption(encoding, boxes=[(100, 80, 350, 300)])


def _time_stages(captioner: Captioner, path: Path, stopwatch: Stopwatch) -> None:
    model = captioner.model()
    with stopwatch("stage: decode the file"):
        model_input = ModelInput.load(path, captioner.backbone.settings)
    with stopwatch("stage: backbone"):
        encoding = encode(captioner.backbone, {0: model_input})[0]
    with stopwatch("stage: proposals"):
        detections = encoding.detect(model.finder)
        subjects = model.detect(detections, DEFAULT, {}, [encoding.blank])
    if model.decoder.context:
        with stopwatch("stage: context"):
            model.decoder.context(*model.get_decoder_inputs(detections, subjects.targets))
    with stopwatch("stage: words"):  # with the context again, which is subtracted afterwards
        model.describe(detections, subjects)


def _repeat_items(items: Sequence[Any], count: int) -> list[Any]:
    return list(islice(cycle(items), count))


def _run_in_process(task: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """A task's result, and the peak memory in MB of a new process that ran it."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(_get_process_id).result())
        future, peak = pool.submit(task, *arguments), 0
        while wait([future], timeout=0.02).not_done:
            with suppress(psutil.Error):
                peak = max(peak, worker.memory_info().rss)
        return future.result(), peak / 1e6


def _get_process_id() -> int:
    return psutil.Process().pid
