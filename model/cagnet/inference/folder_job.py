"""Caption many photos with incremental output, so that an interrupted job can resume."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tqdm import tqdm

from cagnet.errors import CagnetError, PhotoError, escape_control_characters
from cagnet.formats.box_files import InputBoxes
from cagnet.formats.jsonl import recover_records, write_record
from cagnet.formats.record_files import find_common_directory, get_absolute_path
from cagnet.inference.captioner import Captioner, split_names
from cagnet.inference.encoding import Encoding, encode_all
from cagnet.inference.selection import DEFAULT, Selection
from cagnet.io.drawing import draw
from cagnet.io.files import (
    compute_digest,
    get_file_version,
    lock_for_writing,
    name_path_in_errors,
    write_atomically,
)
from cagnet.io.output_paths import CAPTION_KEYS, check_output
from cagnet.io.photo_paths import DRAWING_SUFFIX, find_photos, format_path
from cagnet.regions import PhotoRecord, Regions
from cagnet.runtime.distributed import ProcessGroup

MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class FolderJob:
    captioner: Captioner
    variant: str | None = None
    selection: Selection | Mapping[Path, InputBoxes] = DEFAULT  # detect regions, or caption these boxes
    drawing_directory: Path | None = None
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    names: Sequence[str] = ()
    zoom: int = 1

    def run(self, photos: list[Path], output: Path | Callable[[PhotoRecord], None]) -> int:
        """Write JSON Lines to the `output` file, or call it with each record. Returns the failure count."""
        self.captioner.model(self.variant).finder.namer.resolve_names(self.names)  # fail before any write
        group, completed_files, failure_count = self.process_group, set[str](), 0
        output_path = output if isinstance(output, Path) and group.is_main else None
        root = find_common_directory(photos) if self.drawing_directory else Path()
        with ExitStack() as stack:
            if output_path:
                stack.enter_context(lock_for_writing(output_path.parent, output_path.name))
                job_id = self._compute_job_id(photos)
                partial_path = output_path.with_name(f"{output_path.name}.{job_id}.partial")
                stack.enter_context(name_path_in_errors(partial_path))
                completed_files = self._resume_partial_file(partial_path, photos, root)
                file = stack.enter_context(partial_path.open("a", encoding="utf-8", buffering=1))
            pending = group.broadcast([path for path in photos if format_path(path) not in completed_files])
            generate_records = partial(self._generate_records, root=root)
            records = group.map_chunks(generate_records, pending, self.captioner.backbone.batch_size)
            disable_progress = None if len(photos) > 1 and group.is_main else True
            for record in tqdm(
                records,
                total=len(photos),
                initial=len(completed_files),
                unit="photo",
                disable=disable_progress,
            ):
                failure_count += not record
                if record and group.is_main:
                    with tqdm.external_write_mode():
                        write_record(file, record) if isinstance(output, Path) else output(record)
            if output_path:  # if every photo failed, an existing output is kept
                file.close()
                partial_path.replace(output_path) if failure_count < len(photos) else partial_path.unlink()
        return failure_count

    def _generate_records(self, photos: Sequence[Path], root: Path) -> Iterator[tuple[int, PhotoRecord]]:
        """The index and record of each photo that did not fail, in order."""
        for batch in encode_all(self.captioner.backbone, enumerate(photos), _report_error):
            for index, regions in self._caption_batch(batch, photos).items():
                try:
                    self._save_drawing(photos[index], regions, root)
                    yield index, regions.to_record(format_path(photos[index]))
                except PhotoError as error:
                    _report_error(error)

    def _caption_batch(self, batch: dict[int, Encoding], photos: Sequence[Path]) -> dict[int, Regions]:
        model = self.captioner.model(self.variant)
        if isinstance(self.selection, Selection) and self.zoom > 1:
            return {
                index: model.caption_scales(
                    [encoding, self.captioner.encode(photos[index], self.zoom)], self.selection, self.names
                )
                for index, encoding in batch.items()
            }
        if isinstance(self.selection, Selection):
            results = model.caption(list(batch.values()), self.selection, self.names).regions
            return dict(zip(batch, results, strict=True))
        boxes = {}
        for index, encoding in batch.items():
            try:
                boxes[index] = self.selection[photos[index]].scale_to_photo(encoding.width, encoding.height)
            except CagnetError as error:
                _report_error(f"{photos[index]}: {error}")
        if not boxes:
            return {}
        results = model.caption([batch[index] for index in boxes], list(boxes.values()), self.names).regions
        return dict(zip(boxes, results, strict=True))

    def _get_drawing_path(self, path: Path, root: Path) -> Path | None:
        """The photo's directory under `root` and its suffix are kept, so that the result is unique."""
        if not self.drawing_directory:
            return None
        name = os.fsencode(path.name)
        suffix = DRAWING_SUFFIX
        if len(name) + len(suffix) > MAX_NAME_BYTES:
            suffix = f".{compute_digest(name)[:8]}{suffix}"
            name = name[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore").encode()
        subdirectory = get_absolute_path(path).parent.relative_to(root)
        return self.drawing_directory / subdirectory / (os.fsdecode(name) + suffix)

    def _save_drawing(self, path: Path, regions: Regions, root: Path) -> None:
        if drawing_path := self._get_drawing_path(path, root):
            drawing = draw(path, regions)
            with write_atomically(drawing_path) as temporary_path:
                drawing.save(temporary_path, quality=92)

    def _resume_partial_file(self, partial_path: Path, photos: list[Path], root: Path) -> set[str]:
        """Return the `file` of each record in `partial_path`, and save the drawings that are missing."""
        paths, completed_files = {format_path(path): path for path in photos}, set()
        for record in recover_records(partial_path):
            completed_files.add(record.file)
            drawing_path = self._get_drawing_path(paths[record.file], root)
            if drawing_path and not drawing_path.exists():
                try:
                    self._save_drawing(paths[record.file], Regions.from_record(record), root)
                except PhotoError as error:
                    _report_error(error)
        return completed_files

    def _compute_job_id(self, photos: list[Path]) -> str:
        """A job resumes only with the same photos, weights and settings."""
        settings = repr((self.variant, self.selection, self.names, self.zoom, self.drawing_directory, photos))
        checksum = self.captioner.weights.compute_checksum()
        return compute_digest(settings, checksum, *map(get_file_version, photos))[:8]


def caption_folder(
    captioner: Captioner,
    paths: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    variant: str | None = None,
    top: int | None = DEFAULT.top,
    threshold: float = DEFAULT.threshold,
    overlap: float = DEFAULT.overlap,
    names: Sequence[str] = (),
    exclude: Sequence[str] = (),
    draw: str | Path | None = None,
) -> int:
    """The equivalent of `cagnet caption PATHS --json OUTPUT`. Returns the count of unreadable photos."""
    photos = find_photos(list(map(Path, [paths] if isinstance(paths, str | Path) else paths)), exclude)
    check_output(Path(output), CAPTION_KEYS, photos)
    selection, drawing_directory = Selection(top, threshold, overlap), Path(draw) if draw else None
    job = FolderJob(captioner, variant, selection, drawing_directory, names=split_names(names))
    return job.run(photos, Path(output))


def _report_error(error: CagnetError | str) -> None:
    tqdm.write(escape_control_characters(f"cagnet: {error}"), sys.stderr)
