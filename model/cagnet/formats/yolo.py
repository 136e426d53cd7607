"""A YOLO detection data set: `images/`, `labels/`, `data.yaml` and `classes.txt`."""

import json
import os
import shutil
from pathlib import Path

from cagnet.errors import CagnetError
from cagnet.formats.record_files import RecordFile, convert_to_normalized_cxcywh
from cagnet.io.files import compute_digest

MAX_STEM_BYTES = 200


def write_yolo(records: RecordFile, directory: Path) -> None:
    """The photos are copied, because trainers find a label by replacing `images` in the photo's path."""
    for name in ("images", "labels"):
        (directory / name).mkdir()
    used_stems: set[str] = set()
    for record, relative_path in records:
        if not Path(record.file).is_file():
            raise CagnetError(f"{record.file}: no such photo; run convert in the directory where caption ran")
        stem = _create_unique_stem(relative_path, used_stems)
        shutil.copyfile(record.file, directory / "images" / f"{stem}{relative_path.suffix}")
        with (directory / "labels" / f"{stem}.txt").open("w", encoding="ascii") as file:
            for region in record.regions:
                box = convert_to_normalized_cxcywh(region.box, record.width, record.height)
                print(records.class_indices[region.label], *(f"{value:.6f}" for value in box), file=file)
    # A JSON array is valid YAML, in which a class such as "no" or "1" remains a string.
    names = json.dumps(records.class_names, ensure_ascii=False)
    configuration = f"train: images\nval: images\nnc: {len(records.class_names)}\nnames: {names}\n"
    (directory / "data.yaml").write_text(configuration, encoding="utf-8")
    (directory / "classes.txt").write_text("".join(f"{name}\n" for name in records.class_names), "utf-8")


def _create_unique_stem(relative_path: Path, used_stems: set[str]) -> str:
    """Flatten `a/1.jpg` to `a_1`, as some readers list no subdirectories, and add it to `used_stems`."""
    stem = "_".join([*relative_path.parent.parts, relative_path.stem])
    if stem.casefold() in used_stems or len(os.fsencode(stem)) > MAX_STEM_BYTES:
        prefix = os.fsencode(stem)[:MAX_STEM_BYTES].decode(errors="ignore")
        stem = f"{prefix}_{compute_digest(os.fsencode(relative_path))[:8]}"
    used_stems.add(stem.casefold())
    return stem
