"""Pictures for the tests of photos, the canvas and the commands."""

import io

import numpy as np
from PIL import Image

from ccr_runtime.photos.samples import PORTRAIT
from support import SHARED

PHOTOS = SHARED / "photos"


def portrait():
    with Image.open(PORTRAIT) as image:
        return image.convert("RGB")


def head():
    """The portrait's head alone, wider than tall so that a wrong turn shows."""
    return portrait().crop((112, 8, 352, 216))


def pair():
    """Two faces; the right one is larger."""
    page = Image.new("RGB", (560, 280), (200, 195, 190))
    page.paste(head(), (0, 40))
    page.paste(head().resize((312, 270)).transpose(Image.Transpose.FLIP_LEFT_RIGHT), (245, 5))
    return page


def encoded(image, format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def decoded(content):
    return Image.open(io.BytesIO(content))


def difference(one, other):
    return np.abs(np.asarray(one, float) - np.asarray(other, float))
