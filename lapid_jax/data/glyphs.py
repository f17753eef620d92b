"""A data set that needs no download: characters drawn from matplotlib's fonts, distorted."""

import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from lapid_jax.data.classes import Classes

DRAWINGS = 40
_FAMILIES = ("DejaVuSans", "DejaVuSerif", "STIXGeneral")
_FEWEST_FONTS = 8
_CANVAS = 48
_LOOK_ALIKE = 0.9


def _fonts() -> dict[Path, set[int]]:
    paths = sorted((Path(matplotlib.get_data_path()) / "fonts" / "ttf").glob("*.ttf"))
    usable = [path for path in paths if path.name.startswith(_FAMILIES) and "Display" not in path.name]
    return {path: set(TTFont(path, lazy=True).getBestCmap() or ()) for path in usable}


def _draw(character: str, font: ImageFont.FreeTypeFont) -> Image.Image | None:
    """White ink filling a square. Size and position are lost, so `o` and `O` look alike."""
    page = Image.new("L", (2 * _CANVAS, 2 * _CANVAS))
    ImageDraw.Draw(page).text((_CANVAS, _CANVAS), character, 255, font, anchor="mm")
    box = page.getbbox()
    return box and ImageOps.pad(page.crop(box), (_CANVAS, _CANVAS), Image.Resampling.BILINEAR)


def _outline(drawing: Image.Image) -> np.ndarray:
    # Stretched to a square, since the distortions blur the difference between `0` and `o`.
    small = drawing.crop(drawing.getbbox()).resize((_CANVAS // 3,) * 2, Image.Resampling.BILINEAR)
    pixels = np.asarray(ImageOps.expand(small, 1).filter(ImageFilter.BoxBlur(0.5)), np.float32).ravel()
    centred = pixels - pixels.mean()
    return centred / (np.linalg.norm(centred) + 1e-6)


def distinct_characters() -> dict[str, list[Image.Image]]:
    """Characters with a drawing from each of their fonts. One that resembles an earlier one is left out."""
    coverage = _fonts()
    fonts = [ImageFont.truetype(path, 40, layout_engine=ImageFont.Layout.BASIC) for path in coverage]
    characters: dict[str, list[Image.Image]] = {}
    codes = [
        c for c in range(0x21, 0x2700) if sum(c in covered for covered in coverage.values()) >= _FEWEST_FONTS
    ]
    outlines = np.zeros((len(fonts), len(codes), (_CANVAS // 3 + 2) ** 2), np.float32)
    for character in map(chr, codes):
        # Accented and styled forms are other letters again; modifiers are small copies of them.
        if unicodedata.category(character) not in ("Lu", "Ll", "Lo", "Nd", "Sc"):
            continue
        if unicodedata.decomposition(character) or " WITH " in unicodedata.name(character, " WITH "):
            continue
        drawings = {}
        for number, (font, covered) in enumerate(zip(fonts, coverage.values(), strict=True)):
            if ord(character) in covered and (drawing := _draw(character, font)):
                drawings[number] = drawing
                outlines[number, len(characters)] = _outline(drawing)
                if (
                    outlines[number, : len(characters)] @ outlines[number, len(characters)] > _LOOK_ALIKE
                ).any():
                    outlines[:, len(characters)] = 0
                    break
        else:
            if drawings:
                characters[character] = list(drawings.values())
    return characters


def _distort(drawing: Image.Image, random: np.random.Generator) -> np.ndarray:
    angle, shear = random.uniform(-0.2, 0.2, 2)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = rotation @ np.array([[1, shear], [0, 1]]) * random.uniform(1.15, 1.6, 2)
    offset = _CANVAS / 2 * (1 - linear.sum(1)) + random.uniform(-5, 5, 2)
    coefficients = np.column_stack([linear, offset]).ravel().tolist()
    moved = drawing.transform(drawing.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    return 255 - np.asarray(moved)


def glyph_classes() -> Classes:
    """`DRAWINGS` black-on-white pictures of each distinct character."""
    classes: Classes = {}
    for character, drawings in distinct_characters().items():
        random = np.random.default_rng(ord(character))
        classes[character] = [_distort(drawings[i % len(drawings)], random) for i in range(DRAWINGS)]
    return classes
