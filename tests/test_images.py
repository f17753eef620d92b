import struct
import zlib

import numpy as np
import pytest
from helpers import picture
from PIL import Image, ImageCms

from lapid_jax.data.images import ImageShape, is_image, read_image
from lapid_jax.errors import UserError

SHAPE = ImageShape(16, 3)
PHOTO = picture(0, 120).resize((120, 90))
CLEAN = read_image(np.asarray(PHOTO), SHAPE)


def error(pixels, expected=CLEAN):
    assert pixels.shape == expected.shape and pixels.dtype == np.uint8
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", kind) for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF")]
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
    with pytest.raises(UserError, match="expected 0 to 1"):
        read_image(np.asarray(PHOTO, float), SHAPE)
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
