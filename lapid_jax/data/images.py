"""The one image reader, for training and for prediction."""

import functools
import io
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from lapid_jax.errors import UserError, some
from lapid_jax.settings import Change, Group, setting

MAX_PIXELS = 170_000_000
SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .heic .heif .avif .ppm .pgm".split()  # noqa: SIM905
)
# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "AVIF", "PPM")

Picture = Path | str | bytes | np.ndarray
"""A file, a file's bytes, or pixels as `(H, W)` or `(H, W, 1 to 4)`: integers, or floats in [0, 1]."""

pillow_heif.register_heif_opener()
# MAX_PIXELS is the stated limit. Pillow would warn about legitimate photos at half of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)


class ImageShape(NamedTuple):
    """What every picture becomes: the whole of it, stretched to a square."""

    size: int
    channels: int


@dataclass(frozen=True)
class Pixels(Group, section="data"):
    """How pictures are given to a network."""

    image_size: int = setting(
        28, "Pictures are stretched to this square", Change.EVALUATION, low=1, high=1024
    )
    channels: int = setting(3, "Grey or colour", Change.EVALUATION, choices=(1, 3))
    mean: tuple[float, ...] = setting(
        (0.485, 0.456, 0.406), "Of pixels in [0, 1]: one value, or one a channel", Change.EVALUATION
    )
    std: tuple[float, ...] = setting(
        (
            0.229,
            0.224,
            0.225,
        ),
        "Their deviation",
        Change.EVALUATION,
        low=1e-6,
    )

    def __post_init__(self) -> None:
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            raise UserError(
                f"data.mean and data.std need one value, or one for each of {self.channels} channels"
            )

    @property
    def shape(self) -> ImageShape:
        """What every picture becomes."""
        return ImageShape(self.image_size, self.channels)


def as_picture(image: Any) -> Picture:
    """A `Picture` of a path, a file's bytes, a Pillow image, or anything that NumPy reads."""
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, Image.Image):
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
    return image if isinstance(image, bytes) else np.asarray(image)


def is_image(path: Path) -> bool:
    """Whether a file claims to be an image, by its name or by its content."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        Image.open(path, formats=_FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def read_image(picture: Picture, shape: ImageShape) -> np.ndarray:
    """A picture as a viewer would show it on white, as `(size, size, channels)` uint8."""
    if isinstance(picture, np.ndarray):
        if picture.dtype == np.uint8 and picture.shape == (shape.size, shape.size, shape.channels):
            return picture
        return _fit(Image.fromarray(_eight_bit(picture)), shape)
    name = "an encoded image" if isinstance(picture, bytes) else str(picture)
    try:
        with Image.open(
            io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_FORMATS
        ) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A JPEG can be decoded at a fraction of its size. At three times the target it looks the same.
            image.draft(None, (3 * shape.size, 3 * shape.size))
            image.load()
            # Pillow writes the other tags out again, and fails on the malformed ones that cameras leave.
            for tag in set(exif := image.getexif()) - {ExifTags.Base.Orientation}:
                del exif[tag]
            ImageOps.exif_transpose(image, in_place=True)
            return _fit(image, shape)
    except Image.DecompressionBombError:
        raise UserError(f"{name} (over the limit of {MAX_PIXELS:,} pixels)") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} (damaged, or not an image)") from None
    except Exception as error:  # Decoders raise almost anything on a damaged file.
        raise UserError(f"{name} ({' '.join(str(error).split())})") from error


def read_images(pictures: Sequence[Picture], shape: ImageShape) -> tuple[np.ndarray, dict[int, str]]:
    """Reads in parallel. Returns the pixels, and by position what is wrong with each unreadable picture."""
    pixels = np.zeros((len(pictures), shape.size, shape.size, shape.channels), np.uint8)
    faults: dict[int, str] = {}

    def read_share(first: int) -> None:
        for index in range(first, len(pictures), _SHARES):
            try:
                pixels[index] = read_image(pictures[index], shape)
            except UserError as error:
                faults[index] = str(error)

    list(_threads().map(read_share, range(min(_SHARES, len(pictures)))))
    return pixels, dict(sorted(faults.items()))


def unreadable(faults: Sequence[str]) -> UserError:
    """The error that names the pictures `read_images` could not read."""
    return UserError(f"cannot read {len(faults)} image(s): {some(dict.fromkeys(faults), 20)}")


_SHARES = 8


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor()


def _eight_bit(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise UserError(f"an array of shape {pixels.shape} (expected height × width, then 1 to 4 channels)")
    if pixels.dtype == np.uint8:
        return pixels
    white = 1 if pixels.dtype.kind in "fb" else 65535 if pixels.dtype.str[1:] == "u2" else 255
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise UserError(
            f"{pixels.dtype} pixels from {pixels.min()} to {pixels.max()} (expected 0 to {white})"
        )
    return np.rint(pixels * np.float32(255 / white)).astype(np.uint8)


def _fit(image: Image.Image, shape: ImageShape) -> np.ndarray:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep grey at 255 instead of scaling it.
        deep = np.asarray(image)
        if image.mode == "I" and deep.min() >= 0 and deep.max() <= 65535:
            deep = deep.astype(np.uint16)
        image = Image.fromarray(_eight_bit(deep))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    image = image.resize((shape.size, shape.size), Image.Resampling.BICUBIC)
    to_srgb = _srgb_transform(profile, image.mode) if profile else None
    if to_srgb:
        image = to_srgb.apply(image)
    return np.asarray(image.convert("L" if shape.channels == 1 else "RGB")).reshape(
        shape.size, shape.size, -1
    )


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        flags = ImageCms.Flags.NOCACHE  # so that threads can share it
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers also ignore a profile that is broken or is for another mode.
