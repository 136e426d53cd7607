"""METEOR 1.5: the Java program that pycocoevalcap ships."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from typing import Self

from cagnet.errors import CagnetError
from cagnet.language.tokens import normalize_phrase


class Meteor:
    """One METEOR process. Its start-up is slow, so start it early, and once."""

    def __init__(self) -> None:
        if not (java := shutil.which("java")):
            raise CagnetError(
                "METEOR needs Java: install a runtime, such as `apt install default-jre-headless`"
            )
        jar = str(files("pycocoevalcap") / "meteor" / "meteor-1.5.jar")
        options = ["-Xmx2G", "-XX:+UseSerialGC", "-Dfile.encoding=UTF-8", "-Duser.language=en"]
        self._process = subprocess.Popen(
            [java, *options, "-jar", jar, "-", "-", "-stdio", "-l", "en", "-norm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
        self._scores: dict[tuple[str, str], float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(OSError, ValueError):
            self._process.communicate()

    def score(self, items: Iterable[tuple[str, Sequence[str]]]) -> list[float]:
        """Each hypothesis's score against the best of its references."""
        # Normalising also removes the newlines and "|||" that would break the protocol.
        pairs = [(normalize_phrase(text), _join_references(tuple(references))) for text, references in items]
        uncached = [pair for pair in dict.fromkeys(pairs) if all(pair) and pair not in self._scores]
        statistics = self._send_requests(
            [f"SCORE ||| {references} ||| {text}" for text, references in uncached], 1
        )
        # Each response is the segment's score and then the same again as the total.
        scores = self._send_requests([f"EVAL ||| {line}" for line in statistics], 2)[::2]
        self._scores.update(zip(uncached, map(float, scores), strict=True))
        return [self._scores.get(pair, 0.0) for pair in pairs]

    def _send_requests(self, requests: list[str], lines_per_request: int) -> list[str]:
        """Write from a thread while reading, so that a full pipe cannot cause a deadlock."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout

        def write_requests() -> None:
            stdin.writelines(f"{request}\n" for request in requests)
            stdin.flush()

        with ThreadPoolExecutor(1) as pool:
            pool.submit(write_requests)
            try:
                responses = [stdout.readline().strip() for _ in range(len(requests) * lines_per_request)]
            except BaseException:
                self._process.kill()
                raise
        if not all(responses):
            raise CagnetError("the METEOR process stopped; it needs a working Java and 2 GB of memory")
        return responses


@lru_cache(maxsize=16)  # the predictions of a photo are consecutive, and share its references
def _join_references(references: tuple[str, ...]) -> str:
    return " ||| ".join(sorted(set(map(normalize_phrase, references)) - {""}))
