"""Loading photos: orientation, modes, colour profiles and limits."""

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from cagnet import CagnetError
from cagnet.io.images import load_photo, read_photo_size
from support import EXAMPLES


@pytest.fixture(scope="module")
def reference_image():
    return Image.open(EXAMPLES / "coffee.jpg").resize((96, 64))


def compute_difference(photo, image):
    return np.abs(np.asarray(photo.image, dtype=float) - np.asarray(image.convert("RGB"))).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_applied(tmp_path, reference_image, orientation, suffix):
    inverse = reference_image.copy()
    inverse.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)
    stored, exif = Image.fromarray(np.asarray(ImageOps.exif_transpose(inverse))), Image.Exif()
    exif[274] = orientation
    stored.save(
        path := tmp_path / f"photo.{suffix}", exif=exif.tobytes(), quality=95
    ) if suffix != "tiff" else stored.save(path := tmp_path / "photo.tiff", exif=exif)
    photo = load_photo(path)
    assert (photo.width, photo.height) == read_photo_size(
        path
    ) == reference_image.size and compute_difference(photo, reference_image) < 6


def test_other_modes_convert_to_rgb(tmp_path, reference_image):
    grey, transparent = reference_image.convert("L"), reference_image.convert("RGBA")
    transparent.putalpha(0)
    cases = {
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey),
        "print.tiff": (reference_image.convert("CMYK"), reference_image),
        "palette.gif": (reference_image.quantize(), reference_image.quantize()),
        "hidden.png": (transparent, Image.new("RGB", reference_image.size, "white")),
        "фото 1.BMP": (reference_image, reference_image),
    }
    for name, (image, expected) in cases.items():
        image.save(tmp_path / name)
        assert (
            compute_difference(load_photo((tmp_path / name).rename(tmp_path / f"{name}.jpg")), expected) < 1
        )
    assert compute_difference(load_photo(np.asarray(reference_image) / 255), reference_image) == 0


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "tiff"])
def test_a_colour_profile_is_applied_once_and_a_damaged_one_not_at_all(tmp_path, reference_image, suffix):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    blue_first = srgb.replace(b"rXYZ", b"****").replace(b"bXYZ", b"rXYZ").replace(b"****", b"bXYZ")
    swapped = Image.merge("RGB", reference_image.split()[::-1])
    assert compute_difference(load_photo(swapped), reference_image) > 20
    quality = {} if suffix == "tiff" else {"quality": 95}
    for image, profile in (
        (swapped, blue_first),
        (reference_image, srgb),
        (reference_image, blue_first[:200]),
    ):
        image.save(path := tmp_path / f"photo.{suffix}", icc_profile=profile, **quality)
        assert compute_difference(load_photo(load_photo(path).image), reference_image) < 6


def test_bad_photos_are_refused_by_name_and_cause(tmp_path, monkeypatch):
    jpeg_bytes = (EXAMPLES / "cat.jpg").read_bytes()
    for content, cause in ((b"", "empty"), (b"hello", "not a readable"), (jpeg_bytes[:3000], "truncated")):
        (tmp_path / "bad.jpg").write_bytes(content)
        with pytest.raises(CagnetError, match=rf"bad\.jpg: .*{cause}"):
            load_photo(tmp_path / "bad.jpg")
    with pytest.raises(CagnetError, match="No such file"):
        load_photo(tmp_path / "absent.jpg")
    monkeypatch.setattr("cagnet.io.images.MAX_PIXELS", 1000)
    with pytest.raises(CagnetError, match="larger than the limit"):
        load_photo(EXAMPLES / "cat.jpg")


@pytest.mark.parametrize("suffix", ["png", "webp", "avif", "heic", "tiff", "bmp", "gif"])
def test_a_truncated_file_of_any_format_is_refused(tmp_path, reference_image, suffix):
    reference_image.save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(CagnetError, match=rf"cut\.{suffix}: "):
        load_photo(path)


def test_an_oversized_file_is_refused_and_a_large_photo_is_downscaled(tmp_path, reference_image):
    with (tmp_path / "huge.webp").open("wb") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(CagnetError, match="limit of 2 GB"):
        load_photo(tmp_path / "huge.webp")
    for name in ("large.jpg", "large.bmp"):
        reference_image.resize((4500, 3000)).save(tmp_path / name)
        photo = load_photo(tmp_path / name)
        assert (photo.width, photo.height) == (4500, 3000) and 720 <= photo.image.height < 1440
    with pytest.raises(CagnetError, match="not int"):
        load_photo(7)
