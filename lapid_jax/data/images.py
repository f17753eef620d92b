"""The one image reader, for training and for prediction."""

import contextlib
import functools
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms

from lapid_jax.data import levels as pixel_levels
from lapid_jax.data.archives import File
from lapid_jax.data.levels import Levels
from lapid_jax.data.tree import walk
from lapid_jax.errors import UserError, some
from lapid_jax.settings import Change, Group, setting

MAX_PIXELS = 2**28
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_SUFFIXES: tuple[str, ...] = (
    *_JPEG_SUFFIXES,
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".heic",
    ".heif",
    ".avif",
)
_SUFFIXES += (".ppm", ".pgm", ".pbm", ".jp2", ".j2k")
# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "AVIF", "PPM", "JPEG2000")
_JPEG_END = b"\xff\xd9"
_NEARLY_WHITE = 230
# By EXIF orientation. `ImageOps.exif_transpose` writes the other tags out again, and fails on malformed ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SHARES = 8

Picture = File | bytes | memoryview | Image.Image | np.ndarray
"""A file, a file's bytes, a Pillow image, or pixels as `(H, W)` or `(H, W, 1 to 4)`."""

pi_heif.register_heif_opener()
# Pillow's own limit would refuse a phone's 200 megapixels.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)

log = logging.getLogger(__name__)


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


def as_picture(image: object) -> Picture:
    """A `Picture` of a path, a file's bytes, a Pillow image, or anything that NumPy reads."""
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if isinstance(image, Image.Image):
        image.load()  # So that it outlives its file.
        return image
    return image if isinstance(image, bytes | File) else np.asarray(image)


def has_image_suffix(name: str) -> bool:
    """Whether a name claims to be an image's."""
    return name.lower().endswith(_SUFFIXES)


def is_image(file: File) -> bool:
    """Whether a file claims to be an image, by its name or by its content."""
    if has_image_suffix(file.name):
        return True
    if isinstance(file, Path) and not file.is_file():  # Opening a pipe would wait for ever.
        return False
    try:
        with file.open("rb") as content:
            Image.open(content, formats=_FORMATS)
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def image_files(path: Path, quiet: bool = False) -> Iterator[Path]:
    """That file, or the images anywhere under that folder, one at a time."""
    if not path.is_dir():
        yield path
        return
    found = ignored = 0
    for _, file, is_folder in walk(path):
        if not is_folder and is_image(file):
            found += 1
            yield file
        elif not is_folder:
            ignored, example = ignored + 1, file
    if not found:
        raise UserError(f"{path} holds no images")
    if ignored and not quiet:
        log.warning("ignored %d file(s) that are not images, such as %s", ignored, example)


def _deep_colour(image: Image.Image, content: IO[bytes]) -> np.ndarray | None:
    """The pixels of a PNG or TIFF with several 16-bit channels, of which Pillow would keep the upper byte."""
    layouts = [str(tile.args) for tile in getattr(image, "tile", ())]
    if (
        image.format not in ("PNG", "TIFF")
        or image.mode not in ("RGB", "RGBA")
        or ";16" not in "".join(layouts)
    ):
        return None
    import imagecodecs  # Large, and only such files need it.

    content.seek(0)
    pixels = (imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode)(content.read())
    return pixels if pixels.shape[:2] == (image.height, image.width) else np.moveaxis(pixels, 0, -1)


def _whole_jpeg(content: IO[bytes], size: int) -> Image.Image:
    """A JPEG that lacks only its end marker. If more is missing, what is put there changes the picture."""
    content.seek(0)
    raw = content.read().removesuffix(b"\xff")
    first, second = (
        Image.open(io.BytesIO(raw + end + _JPEG_END), formats=["JPEG"]) for end in (b"", b"U" * 64)
    )
    for image in (first, second):
        image.draft(None, (size, size))
    if first.tobytes() != second.tobytes():
        raise OSError("the file is truncated")
    return first


@contextlib.contextmanager
def _opened(picture: File | bytes | memoryview | Image.Image) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    """The image, not yet decoded, and its file. Any fault in the context is named as this picture's."""
    name = str(picture) if isinstance(picture, File) else "an image"
    try:
        if isinstance(picture, Image.Image):
            yield picture, io.BytesIO()
            return
        with picture.open("rb") if isinstance(picture, File) else io.BytesIO(picture) as content:
            image = Image.open(content, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image, content
    except Image.DecompressionBombError:
        raise UserError(f"{name} (over the limit of {MAX_PIXELS:,} pixels)") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{name} (damaged, or not an image)") from None
    except Exception as error:  # Decoders raise almost anything on a damaged file.
        raise UserError(f"{name} ({' '.join(str(error).split())})") from error


def _deep_pixels(image: Image.Image, content: IO[bytes]) -> np.ndarray | None:
    """Its pixels, if they have over 8 bits."""
    return np.asarray(image) if image.mode.startswith(("I", "F")) else _deep_colour(image, content)


def _channels(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An array's colours and its opacity, which has no channels if it is opaque."""
    is_plane = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not (pixels.size and is_plane and pixels.dtype.kind in "biuf"):
        raise UserError(
            f"an array of shape {pixels.shape} (expected numbers: height × width, then 1 to 4 channels)"
        )
    pixels = np.atleast_3d(pixels.astype(float) if pixels.dtype == bool else pixels)
    colours = 1 if pixels.shape[2] <= 2 else 3
    return pixels[..., :colours], pixels[..., colours:]


def _from_array(pixels: np.ndarray, levels: Levels) -> Image.Image:
    colours, opacity = _channels(pixels)
    if pixels.dtype != np.uint8:
        colours = pixel_levels.eight_bit(colours, levels)
        opacity = pixel_levels.eight_bit(opacity, {}) if opacity.size else opacity.astype(np.uint8)
    joined = np.concatenate([colours, opacity], 2)
    return Image.fromarray(joined[..., 0] if joined.shape[2] == 1 else joined)


def levels_of(pictures: Sequence[Picture]) -> Levels:
    """Black and white for those of a set's pictures that have over 8 bits."""
    spans = []

    def measure(index: int) -> None:
        picture = pictures[index]
        pixels = picture if isinstance(picture, np.ndarray) else None
        is_jpeg = isinstance(picture, File) and picture.name.lower().endswith(_JPEG_SUFFIXES)
        if not isinstance(picture, np.ndarray) and not is_jpeg:
            with _opened(picture) as opened:
                pixels = _deep_pixels(*opened)
        if pixels is not None and pixels.dtype != np.uint8:
            spans.append(pixel_levels.span_of(_channels(pixels)[0]))

    _in_parallel(measure, len(pictures))  # Reading will name the faults.
    return pixel_levels.shared(spans)


def read_image(picture: Picture, shape: ImageShape, levels: Levels | None = None) -> np.ndarray:
    """A picture as a viewer would show it, as `(size, size, channels)` uint8."""
    if isinstance(picture, np.ndarray):
        if picture.dtype == np.uint8 and picture.shape == (shape.size, shape.size, shape.channels):
            return picture
        return _fit(_from_array(picture, levels or {}), shape)
    with _opened(picture) as (image, content):
        deep = _deep_pixels(image, content)
        # A JPEG can be decoded at a fraction of its size. At three times the target it looks the same.
        image.draft(None, (3 * shape.size, 3 * shape.size))
        # Pillow turns a TIFF as it loads it, but the other decoder does not.
        turn = image.getexif().get(ExifTags.Base.Orientation) if deep is not None else None
        try:
            image.load()
        except OSError:
            if image.format != "JPEG":
                raise
            image = _whole_jpeg(content, 3 * shape.size)
        profile, turn = image.info.get("icc_profile"), turn or image.getexif().get(ExifTags.Base.Orientation)
        image = image if deep is None else _from_array(deep, levels or {})
        return _fit(image.transpose(_TURNS[turn]) if turn in _TURNS else image, shape, profile)


def _in_parallel(work: Callable[[int], None], count: int) -> dict[int, str]:
    """Calls `work` on each index, and gives what is wrong at each where it fails."""
    faults: dict[int, str] = {}

    def do_share(first: int) -> None:
        for index in range(first, count, _SHARES):
            try:
                work(index)
            except UserError as error:
                faults[index] = str(error)

    list(_threads().map(do_share, range(min(_SHARES, count))))
    return dict(sorted(faults.items()))


def read_images(
    pictures: Sequence[Picture], shape: ImageShape, levels: Levels | None = None
) -> tuple[np.ndarray, dict[int, str]]:
    """Reads in parallel. Returns the pixels, and by position what is wrong with each unreadable picture."""
    pixels = np.zeros((len(pictures), shape.size, shape.size, shape.channels), np.uint8)

    def read(index: int) -> None:
        pixels[index] = read_image(pictures[index], shape, levels)

    return pixels, _in_parallel(read, len(pictures))


def unreadable(faults: Sequence[str]) -> UserError:
    """The error that names the pictures `read_images` could not read."""
    return UserError(f"cannot read {len(faults)} image(s): {some(dict.fromkeys(faults), 20)}")


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor()


def _opaque(image: Image.Image) -> Image.Image:
    """On white, or on black if white would hide it."""
    image = image.convert("RGBA")
    brightness, opacity = np.moveaxis(
        np.asarray(image.convert("LA").resize((64, 64), Image.Resampling.BOX), float), 2, 0
    )
    hidden = opacity.min() < 128 and (brightness * opacity).sum() > _NEARLY_WHITE * opacity.sum()
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "black" if hidden else "white"), image
    ).convert("RGB")


def _fit(image: Image.Image, shape: ImageShape, profile: bytes | None = None) -> np.ndarray:
    if image.has_transparency_data:
        image = _opaque(image)
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    image = image.resize((shape.size, shape.size), Image.Resampling.BICUBIC)
    if profile and (to_srgb := _srgb_transform(profile, image.mode)):
        image = to_srgb.apply(image)
    return np.atleast_3d(np.asarray(image.convert("L" if shape.channels == 1 else "RGB")))


@functools.lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        flags = ImageCms.Flags.NOCACHE  # so that threads can share it
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers also ignore a profile that is broken or is for another mode.
