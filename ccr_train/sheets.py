"""Picture sheets: one row per face, and one titled column per result."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ccr_runtime.files import atomic_path

_TITLE_HEIGHT = 28
_SMALLEST_CELL = 128


def save_sheet(columns: Mapping[str, NDArray[np.uint8]], path: Path) -> None:
    """Each column is uint8 N,H,W,3. The file is a PNG unless its name says JPEG."""
    count, size = next(iter(columns.values())).shape[:2]
    cell = max(size, _SMALLEST_CELL)
    sheet = Image.new("RGB", (cell * len(columns), _TITLE_HEIGHT + cell * count), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(min(cell // 12, 20))
    for index, (title, faces) in enumerate(columns.items()):
        pen.text(((index + 0.5) * cell, _TITLE_HEIGHT / 2), title, "black", font, "mm")
        strip = Image.fromarray(np.concatenate(list(faces))).resize((cell, cell * len(faces)))
        sheet.paste(strip, (index * cell, _TITLE_HEIGHT))
    with atomic_path(path) as partial:
        sheet.save(partial, "JPEG" if path.suffix.lower() in (".jpg", ".jpeg") else "PNG", quality=92)
