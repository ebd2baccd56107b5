"""The faces that INT8 ranges are measured on."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from ccr_runtime.errors import UsageError
from ccr_runtime.photos.jobs import pictures_in
from ccr_runtime.photos.reading import read_rgb
from ccr_runtime.photos.samples import ALIGNED_PORTRAIT

MAX_FACES = 32


def calibration_faces(folder: Path | None, size: int) -> np.ndarray:
    """uint8 N,size,size,3: faces from all through `folder`, or else variations of the embedded portrait."""
    images = (
        _variations(_read(ALIGNED_PORTRAIT, size))
        if folder is None
        else [_read(p, size) for p in _spread(folder)]
    )
    return np.stack([np.asarray(image) for image in images])


def _spread(folder: Path) -> list[Path]:
    paths = pictures_in(folder) if folder.is_dir() else []
    if not paths:
        raise UsageError(f"--calibration needs a folder of aligned faces, and finds none at {folder}")
    count = min(len(paths), MAX_FACES)
    return [paths[index * len(paths) // count] for index in range(count)]


def _read(path: Path, size: int) -> Image.Image:
    image = Image.fromarray(read_rgb(path))
    if image.width != image.height:
        raise UsageError(f"{path} is {image.width}x{image.height}; --calibration needs square, aligned faces")
    return image.resize((size, size), Image.Resampling.LANCZOS)


def _variations(face: Image.Image) -> list[Image.Image]:
    """One face would give ranges too narrow for darker, brighter, sharper or more colourful ones."""
    mirrored = ImageOps.mirror(face)
    return [
        face,
        ImageEnhance.Brightness(mirrored).enhance(0.5),
        ImageEnhance.Contrast(face).enhance(1.6),
        ImageEnhance.Brightness(mirrored).enhance(1.4),
        ImageEnhance.Sharpness(ImageEnhance.Color(face).enhance(2.0)).enhance(3.0),
        Image.merge("RGB", mirrored.split()[::-1]),
        face.point(lambda level: level**2 // 255),
        ImageOps.grayscale(mirrored).convert("RGB"),
    ]
