"""A grid of photos, each with one box and two lines of text."""

from collections.abc import Sequence
from math import ceil, sqrt
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageDraw

from cagnet.io.drawing import PALETTE
from cagnet.io.files import write_atomically
from cagnet.io.images import load_photo
from cagnet.regions import Box

CELL_SIDE, MARGIN, FONT_SIZE = 320, 8, 14
MAX_CELL_COUNT = 400
SOFTWARE_TAG = "cagnet contact sheet"


class Cell(NamedTuple):
    path: Path
    box: Box
    text: str


def write_contact_sheet(cells: Sequence[Cell], output: Path, empty_text: str) -> None:
    column_count = max(1, ceil(sqrt(len(cells))))
    width, height = CELL_SIDE + 2 * MARGIN, CELL_SIDE + 2 * MARGIN + 3 * FONT_SIZE
    sheet = Image.new(
        "RGB", (column_count * width, max(1, ceil(len(cells) / column_count)) * height), "white"
    )
    for index, cell in enumerate(cells):
        row, column = divmod(index, column_count)
        sheet.paste(_draw_cell(cell), (column * width + MARGIN, row * height + MARGIN))
    if not cells:
        ImageDraw.Draw(sheet).text((MARGIN, MARGIN), empty_text, "black", font_size=FONT_SIZE)
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SOFTWARE_TAG
    with write_atomically(output) as temporary_path:
        sheet.save(temporary_path, exif=exif, quality=90)


def is_contact_sheet(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.getexif().get(ExifTags.Base.Software) == SOFTWARE_TAG
    except (OSError, Image.DecompressionBombError):
        return False


def _draw_cell(cell: Cell) -> Image.Image:
    photo, image = load_photo(cell.path), Image.new("RGB", (CELL_SIDE, CELL_SIDE + 3 * FONT_SIZE), "white")
    scale = CELL_SIDE / max(photo.width, photo.height)
    thumbnail = photo.image.resize([max(1, round(scale * side)) for side in (photo.width, photo.height)])
    ImageDraw.Draw(thumbnail).rectangle(
        [scale * coordinate for coordinate in cell.box], outline=PALETTE[3], width=3
    )
    image.paste(thumbnail, (0, CELL_SIDE - thumbnail.height))
    ImageDraw.Draw(image).text((0, CELL_SIDE + 4), cell.text, "black", font_size=FONT_SIZE)
    return image
