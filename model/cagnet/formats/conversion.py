"""Convert our JSON Lines to the formats of other tools."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cagnet.errors import CagnetError
from cagnet.formats.coco import write_coco
from cagnet.formats.csv_table import write_csv
from cagnet.formats.label_studio import write_label_studio
from cagnet.formats.record_files import RecordFile
from cagnet.formats.staging import stage_outputs
from cagnet.formats.xmp import write_sidecars
from cagnet.formats.yolo import write_yolo

DIRECTORY_FORMATS = ("yolo", "xmp")
MANIFEST_SUFFIX = ".cagnet-checksums"


class ConversionResult(NamedTuple):
    photo_count: int
    failure_count: int  # photos without a sidecar; the other formats are written whole or not at all
    image_root: Path  # image paths in the output are relative to this


def convert_regions(
    regions_file: str | Path,
    output_format: str,
    output: str | Path,
    *,
    images: str | Path | None = None,
    names: Sequence[str] = (),
    url_prefix: str | None = None,
) -> ConversionResult:
    """The equivalent of `cagnet convert REGIONS_FILE --to OUTPUT_FORMAT --out OUTPUT`."""
    file_writers: dict[str, Callable[[RecordFile, Path], None]] = {
        "coco": write_coco,
        "label-studio": partial(write_label_studio, url_prefix=url_prefix),
        "csv": write_csv,
    }
    output, formats = Path(output), [*file_writers, *DIRECTORY_FORMATS]
    if output_format not in formats:
        raise CagnetError(f"output_format must be one of {', '.join(formats)}, not {output_format!r}")
    if url_prefix and output_format != "label-studio":
        raise CagnetError(f"--url-prefix applies to label-studio, not to {output_format}")
    needs_directory = output_format in DIRECTORY_FORMATS
    if str(output) == "-" or (
        output.exists() and not (output.is_dir() if needs_directory else output.is_file())
    ):
        kind = "directory" if needs_directory else "regular file"
        raise CagnetError(f"--to {output_format} writes a {kind}, and --out {output} is not one")

    records, failure_count = RecordFile(Path(regions_file), Path(images) if images else None, names), 0
    if output_format == "xmp":
        failure_count = write_sidecars(records, output)
    elif output_format == "yolo":
        with stage_outputs(output / MANIFEST_SUFFIX) as staging_directory:
            write_yolo(records, staging_directory)
    else:
        with stage_outputs(output.with_name(f".{output.name}{MANIFEST_SUFFIX}")) as staging_directory:
            file_writers[output_format](records, staging_directory / output.name)
    return ConversionResult(records.photo_count, failure_count, records.image_root)
