from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import ExifTags, Image

from cagnet.formats.conversion import convert_regions
from cagnet.io.images import load_photo


def find_texts(sidecar, query):
    return [element.text for element in ElementTree.parse(sidecar).findall(query)]


def find_attributes(sidecar, tag):
    attributes = ElementTree.parse(sidecar).find(f".//{{*}}{tag}").attrib
    return {name.partition("}")[2]: value for name, value in attributes.items()}


def test_sidecars_mirror_the_directories_and_leave_the_photos_unchanged(write_regions):
    regions_file, expected = write_regions(), Path("photos/a/1.jpg").read_bytes()
    assert convert_regions(regions_file, "xmp", "out").failure_count == 0
    sidecar = "out/a/1.jpg.xmp"
    assert find_texts(sidecar, ".//{*}subject//{*}li") == ["dog", "ball"]
    for tag in ("description", "AltTextAccessibility"):
        assert find_texts(sidecar, f".//{{*}}{tag}//{{*}}li") == ["A brown dog and a red ball."]
    assert find_texts(sidecar, ".//{*}RegionList//{*}Name") == ["dog", "ball"]
    assert Path("photos/a/1.jpg").read_bytes() == expected and not list(Path("photos").rglob("*.xmp"))


def test_a_sidecar_is_beside_a_photo_that_is_under_the_output_directory(write_regions):
    convert_regions(write_regions({"photos/2019/1.jpg": [{}]}), "xmp", "photos")
    assert list(Path().rglob("*.xmp")) == [Path("photos/2019/1.jpg.xmp")]


def test_markup_in_a_caption_stays_text(write_regions):
    caption = '</rdf:li> & "猫" ]]> <!-- cagnet checksum '
    convert_regions(write_regions({"1.jpg": [{"caption": f"{caption}\x1b"}]}), "xmp", ".")
    assert find_texts("1.jpg.xmp", ".//{*}RegionList//{*}Description") == [f"{caption}\ufffd"]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_regions_refer_to_the_stored_image(write_regions, orientation, suffix):
    stored = Image.new("RGB", (200, 100) if orientation < 5 else (100, 200))
    stored.paste("white", (10, 20, 40, 80))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    stored.save(name := f"1{suffix}", exif=exif)
    convert_regions(write_regions({name: [{"box": load_photo(name).image.getbbox()}]}), "xmp", ".")
    area, size = find_attributes(f"{name}.xmp", "Area"), find_attributes(f"{name}.xmp", "AppliedToDimensions")
    assert (int(size["w"]), int(size["h"])) == stored.size
    assert np.multiply([float(area[key]) for key in "xywh"], stored.size * 2) == pytest.approx(
        [25, 50, 30, 60]
    )


def test_only_an_unmodified_sidecar_is_replaced(write_regions, caplog):
    names = ["own.jpg", "edited.jpg", "foreign.jpg"]
    convert_regions(write_regions({name: [{}] for name in names}), "xmp", ".")
    edited, foreign = Path("edited.jpg.xmp"), Path("foreign.jpg.xmp")
    edited.write_text(edited.read_text().replace(">dog<", ">Rex<"))
    foreign.write_text('<x:xmpmeta xmlns:x="adobe:ns:meta/"/>')
    expected = edited.read_text(), foreign.read_text()
    result = convert_regions(write_regions({name: [{"label": "cat"}] for name in names}), "xmp", ".")
    assert result.failure_count == 2 and (edited.read_text(), foreign.read_text()) == expected
    assert "edited.jpg.xmp: another program" in caplog.text
    assert find_texts("own.jpg.xmp", ".//{*}subject//{*}li") == ["cat"]


def test_a_missing_or_cropped_photo_gets_no_sidecar(write_regions, caplog):
    regions_file = write_regions({"missing.jpg": [{}], "cropped.jpg": [{}]})
    Path("missing.jpg").unlink()
    Image.new("RGB", (100, 100)).save("cropped.jpg")
    assert convert_regions(regions_file, "xmp", ".").failure_count == 2 and not list(Path().glob("*.xmp"))
    assert "missing.jpg: No such file" in caplog.text and "aspect ratio differs" in caplog.text
