import shutil
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from helpers import ROOT, picture
from PIL import Image, ImageCms

from lapid_jax.data.images import ImageShape, as_picture, is_image, levels_of, read_image, read_images
from lapid_jax.errors import UserError

SHAPE = ImageShape(16, 3)
PHOTO = picture(0, 120).resize((120, 90))
CLEAN = read_image(np.asarray(PHOTO), SHAPE)


def error(pixels, expected=CLEAN):
    assert pixels.shape == expected.shape and pixels.dtype == np.uint8
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "JPEG2000")]
    + [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("RGBA", "PNG"), ("YCbCr", "JPEG")],
)
def test_formats_and_modes_agree_whatever_the_extension(mode, kind, tmp_path):
    path = tmp_path / "a, b 猫.DAT"
    PHOTO.convert(mode).save(path, kind)
    assert is_image(path)
    assert error(read_image(path, SHAPE)) < 2.5


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bit_grey_is_scaled(suffix, tmp_path):
    grey = np.asarray(PHOTO.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / f"deep.{suffix}")
    assert error(read_image(tmp_path / f"deep.{suffix}", SHAPE), read_image(grey, SHAPE)) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, kind, tmp_path):
    upright = np.asarray(PHOTO)
    # By the EXIF standard, 5 to 8 store columns as rows; the rest says which ends come first.
    stored = upright[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    stored = stored.transpose(1, 0, 2) if orientation > 4 else stored
    exif = Image.Exif()
    exif[0x0112] = orientation
    if kind == "HEIF":  # The same pictures, saved beforehand, since we depend on no encoder.
        shutil.copy(ROOT / f"tests/fixtures/heic/orientation{orientation}.heic", tmp_path / "photo")
    else:
        Image.fromarray(stored).save(tmp_path / "photo", kind, exif=exif.tobytes())
    assert error(read_image(tmp_path / "photo", SHAPE)) < 2.5


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "gif"), ("RGBA", "webp")]
)
def test_transparency_is_white(mode, suffix, tmp_path):
    drawing = np.zeros((16, 16, 4), np.uint8)
    drawing[4:12, 4:12, 3] = 255
    Image.fromarray(drawing).convert(mode).save(tmp_path / f"drawing.{suffix}", lossless=True)
    assert (
        error(read_image(tmp_path / f"drawing.{suffix}", SHAPE), np.repeat(255 - drawing[..., 3:], 3, 2)) == 0
    )


def test_white_on_clear_is_seen_on_black(tmp_path):
    drawing = np.full((16, 16, 2), (255, 0), np.uint8)
    drawing[4:12, 4:12, 1] = 255
    Image.fromarray(drawing).save(tmp_path / "white.png")
    assert error(read_image(tmp_path / "white.png", SHAPE), np.repeat(drawing[..., 1:], 3, 2)) == 0


def saved(pixels, form, path):
    if form == "array":
        return pixels
    path.write_bytes(imagecodecs.png_encode(pixels) if form == "png" else imagecodecs.tiff_encode(pixels))
    return as_picture(Image.open(path)) if form == "pillow" else path


@pytest.mark.parametrize(
    ("dtype", "white", "form", "mode"),
    [
        (np.uint16, 2**bits - 1, form, "L")
        for bits in (8, 10, 12, 16)
        for form in ("png", "tiff", "pillow", "array")
    ]
    + [(np.uint16, 2**bits - 1, form, "RGB") for bits in (8, 12, 16) for form in ("png", "tiff")]
    + [(np.float32, white, form, "L") for white in (1, 255, 4095) for form in ("tiff", "pillow", "array")]
    + [(np.int32, 4095, "tiff", "L")],
)
def test_deep_pictures_share_one_range_so_that_a_dark_one_stays_dark(dtype, white, form, mode, tmp_path):
    bright = np.asarray(PHOTO.convert(mode))
    clean = [bright, bright // 8]
    deep = [saved((x * (white / 255)).astype(dtype), form, tmp_path / str(n)) for n, x in enumerate(clean)]
    pixels, faults = read_images(deep, SHAPE, levels_of(deep))
    assert not faults and error(pixels, read_images(clean, SHAPE)[0]) < 0.2


@pytest.mark.parametrize(
    ("dtype", "black", "step"), [(np.int16, -1000, 8), (np.uint16, 29_000, 1), (float, 0, 1e-6)]
)
def test_values_in_no_usual_range_are_stretched(dtype, black, step):
    ramp = np.arange(256).reshape(16, 16)
    pixels = (black + step * ramp).astype(dtype)
    np.testing.assert_array_equal(read_image(pixels, ImageShape(16, 1), levels_of([pixels]))[..., 0], ramp)


def test_a_stray_pixel_does_not_darken_a_set_and_a_query_far_outside_it_is_named():
    pixels = np.asarray(PHOTO.convert("L").resize((40, 40)), np.uint16)
    hot = pixels.copy()
    hot[0, 0] = 65535
    assert levels_of([pixels, hot]) == {False: (0, 255)}
    with pytest.raises(UserError, match="examples' from 0 to 255"):
        read_image(pixels * 257, SHAPE, levels_of([pixels]))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(progressive, tmp_path):
    PHOTO.save(tmp_path / "whole.jpg", progressive=progressive)
    whole = (tmp_path / "whole.jpg").read_bytes()
    assert error(read_image(whole[:-2], SHAPE), read_image(whole, SHAPE)) == 0
    with pytest.raises(UserError, match="truncated"):
        read_image(whole[:-60], SHAPE)


def test_a_phones_200_megapixels(tmp_path):
    Image.new("L", (16320, 12240), 77).save(tmp_path / "large.jpg")
    assert (read_image(tmp_path / "large.jpg", SHAPE) == 77).all()


def test_colour_profiles_are_applied(tmp_path):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = profile[blue], profile[red]
    Image.fromarray(np.asarray(PHOTO)[..., ::-1]).save(tmp_path / "swapped.png", icc_profile=bytes(profile))
    assert error(read_image(tmp_path / "swapped.png", SHAPE)) < 1


def test_arrays():
    assert error(read_image(np.asarray(PHOTO) / 255, SHAPE)) == 0
    assert error(read_image(np.asarray(PHOTO, np.int64), SHAPE)) == 0
    assert read_image(np.zeros((1, 5000), np.uint8), ImageShape(16, 1)).shape == (16, 16, 1)
    assert error(read_image(np.asarray(PHOTO, float), SHAPE)) == 0
    dark = np.asarray(PHOTO) // 12
    for same in (dark / 255, dark.astype(int)):
        assert error(read_image(same, SHAPE), read_image(dark, SHAPE)) == 0
        assert error(read_image(same, SHAPE, levels_of([same])), read_image(dark, SHAPE)) == 0
    nearly_opaque = np.dstack([np.zeros((16, 16)), np.linspace(60000, 65535, 256).reshape(16, 16)]).astype(
        np.uint16
    )
    assert read_image(nearly_opaque, SHAPE).max() == 22
    with pytest.raises(UserError, match="not finite"):
        read_image(np.full((4, 4), np.nan), SHAPE)
    with pytest.raises(UserError, match="shape"):
        read_image(np.zeros((3, 32, 32), np.uint8), SHAPE)


def test_damaged_and_huge_images_are_named(tmp_path):
    PHOTO.save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    PHOTO.save(tmp_path / "huge.png")
    png = bytearray((tmp_path / "huge.png").read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "huge.png").write_bytes(png)
    for name, reason in [("cut.jpg", "truncated"), ("empty.png", "damaged"), ("huge.png", "limit")]:
        with pytest.raises(UserError, match=f"{name}.*{reason}"):
            read_image(tmp_path / name, SHAPE)
