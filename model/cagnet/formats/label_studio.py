"""Label Studio tasks with predictions, and the labelling configuration that they refer to."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cagnet.formats.jsonl import write_json_array
from cagnet.formats.record_files import RecordFile
from cagnet.formats.xml_elements import create_element, serialize_xml
from cagnet.regions import DETECTED, PhotoRecord

LOCAL_FILES_URL = "/data/local-files/?d="


def write_label_studio(records: RecordFile, path: Path, url_prefix: str | None = None) -> None:
    """Write the tasks to `path`, such as `tasks.json`, and the configuration to `tasks.config.xml`."""
    # A local storage must be a subdirectory of the document root, so the root is the images' parent.
    url_prefix = url_prefix or LOCAL_FILES_URL + quote(os.fsencode(records.image_root.name))
    tasks = (
        {
            "data": {"image": f"{url_prefix.rstrip('/')}/{quote(os.fsencode(relative_path.as_posix()))}"},
            "predictions": [
                {
                    "model_version": f"cagnet {record.variant}".strip(),
                    "score": max((region.score for region in record.regions), default=0.0),
                    "result": list(_generate_results(record, records)),
                }
            ],
        }
        for record, relative_path in records
    )
    with path.open("w", encoding="utf-8") as file:
        write_json_array(file, tasks)
    path.with_suffix(".config.xml").write_text(_create_configuration(records.class_names), encoding="utf-8")


def _generate_results(record: PhotoRecord, records: RecordFile) -> Iterator[dict[str, Any]]:
    """Two results with one id for each region: its labelled rectangle, in percent, and its caption."""
    for index, region in enumerate(record.regions):
        x0, y0, x1, y1 = region.box
        rectangle = {
            "x": 100 * x0 / record.width,
            "y": 100 * y0 / record.height,
            "width": 100 * (x1 - x0) / record.width,
            "height": 100 * (y1 - y0) / record.height,
            "rotation": 0,
        }
        class_name = records.class_names[records.class_indices[region.label]]
        for control_name, result_type, value in (
            ("label", "rectanglelabels", {"rectanglelabels": [class_name]}),
            ("caption", "textarea", {"text": [region.caption]}),
        ):
            yield {
                "id": f"region{index}",
                "from_name": control_name,
                "to_name": "image",
                "type": result_type,
                "original_width": record.width,
                "original_height": record.height,
                "image_rotation": 0,
                "value": rectangle | value,
            } | ({"score": region.score} if region.source == DETECTED else {"origin": "manual"})


def _create_configuration(class_names: list[str]) -> str:
    labels = (create_element("Label", attributes={"value": name}) for name in class_names)
    caption_options = {"perRegion": "true", "editable": "true", "maxSubmissions": 1}
    view = create_element(
        "View",
        create_element("Image", attributes={"name": "image", "value": "$image", "zoom": "true"}),
        create_element("RectangleLabels", *labels, attributes={"name": "label", "toName": "image"}),
        create_element("TextArea", attributes={"name": "caption", "toName": "image"} | caption_options),
    )
    return serialize_xml(view)
