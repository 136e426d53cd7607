"""Export a view as a file. The content is a data URL, so that nothing is left on the server."""

import csv
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

from cagnet import PhotoError, draw
from cagnet.formats.conversion import MANIFEST_SUFFIX, convert_regions
from cagnet.formats.csv_table import escape_formula
from cagnet_app.workbench.photos import (
    MAX_IMAGE_SIDE,
    create_data_url,
    create_jpeg_url,
    read_photo,
    resize_photo,
)
from cagnet_app.workbench.state import DownloadFormat
from cagnet_app.workbench.view import View

CSV_FIELDS = ("score", "caption", "label", "source")
OUTPUT_NAMES = {"coco": "annotations.json", "label-studio": "tasks.json"}  # the others are directories


def create_download(view: View, file_format: DownloadFormat) -> dict[str, str]:
    if export := {"jpg": _export_picture, "json": _export_json, "csv": _export_csv}.get(file_format):
        return {"name": f"{view.photo.path.stem}.regions.{file_format}", "url": export(view)}
    return {"name": f"{view.photo.path.stem}.{file_format}.zip", "url": _export_converted(view, file_format)}


def _create_record(view: View) -> dict[str, Any]:
    """A line of `cagnet caption --json`, with each region's `source`. Only detected regions have a score."""
    record = view.regions.to_record(view.photo.path.name).model_dump()
    for region, source in zip(record["regions"], view.sources, strict=True):
        region.update(source=source, score=region["score"] if source == "detected" else None)
    return record


def _export_json(view: View) -> str:
    return create_data_url(f"{json.dumps(_create_record(view))}\n".encode(), "application/json")


def _export_csv(view: View) -> str:
    writer = csv.writer(buffer := io.StringIO())
    writer.writerow(["x0", "y0", "x1", "y1", *CSV_FIELDS])
    for region in _create_record(view)["regions"]:
        writer.writerow([*region["box"], *(escape_formula(region[name]) for name in CSV_FIELDS)])
    return create_data_url(buffer.getvalue().encode("utf-8-sig"), "text/csv")


def _export_converted(view: View, file_format: str) -> str:
    """A ZIP archive of what `cagnet convert` writes, without the photo."""
    with TemporaryDirectory() as directory:
        records_path, output_directory = Path(directory, "regions.jsonl"), Path(directory, "output")
        (photo_path := Path(directory, "photos", view.photo.path.name)).parent.mkdir()
        try:
            shutil.copyfile(view.photo.path, photo_path)
        except FileNotFoundError:  # the upload has expired
            view.photo.preview.image.save(photo_path, "JPEG")
        records_path.write_text(json.dumps(_create_record(view) | {"file": str(photo_path)}))
        convert_regions(records_path, file_format, output_directory / OUTPUT_NAMES.get(file_format, ""))
        with ZipFile(buffer := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
            for path in sorted(output_directory.rglob("*")):
                if (
                    path.is_file()
                    and path.parent.name != "images"
                    and not path.name.endswith(MANIFEST_SUFFIX)
                ):
                    archive.write(path, path.relative_to(output_directory))
    return create_data_url(buffer.getvalue(), "application/zip")


def _export_picture(view: View) -> str:
    try:
        photo = read_photo(view.photo.path, full_size=True)
    except PhotoError:  # the upload has expired
        photo = view.photo.preview
    photo = resize_photo(photo, min(MAX_IMAGE_SIDE, max(photo.width, photo.height)))
    captions = [
        caption if source == "detected" else f"{caption} ({source})"
        for caption, source in zip(view.regions.captions, view.sources, strict=True)
    ]
    return create_jpeg_url(draw(photo, replace(view.regions, captions=captions)), quality=92)
