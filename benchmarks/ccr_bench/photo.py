"""What editing one photo costs, stage by stage, beside merely decoding and re-encoding it."""

import io
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ImageOps
from PIL.JpegImagePlugin import JpegImageFile

from ccr_runtime import Editor, Forward
from ccr_runtime.photos.detection import largest
from ccr_runtime.photos.pasting import Placement
from ccr_runtime.photos.patches import paste
from ccr_runtime.photos.picture import Picture
from ccr_runtime.photos.reading import read_photo
from ccr_runtime.photos.subject import face_finder


class _Stopwatch:
    def __init__(self) -> None:
        self.laps_ms: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.laps_ms[stage].append(1000 * (time.perf_counter() - start))


def standard_edits(editor: Editor) -> list[Forward]:
    """One edit in each of the bundle's first three domains."""
    domains = list(editor.domains.items())[:3]
    return [Forward(domain, attributes[min(1, len(attributes) - 1)]) for domain, attributes in domains]


def measure_photo(editor: Editor, photo: Path, repeats: int = 5) -> dict[str, float]:
    """Median milliseconds, interleaved, from the file's bytes to the edited file's bytes.

    The stages are `decode`, `detect`, `align`, `model`, `paste` and `encode`. `total` is the same work
    timed as one piece through the canvas, `baseline` is decoding and re-encoding alone, and `re-render`
    is the canvas's picture after a change to its last edit, to set beside `path`, all of `Editor.run`.
    """
    read_photo(photo)  # so that an error names the file
    content, steps, timed = photo.read_bytes(), standard_edits(editor), _Stopwatch()
    face = np.zeros((1, editor.size, editor.size, 3), np.uint8)
    for _ in range(repeats + 1):
        _run_stages(editor, content, steps, timed)
        with timed("total"):
            canvas = editor.open(content)
            for step in steps:
                canvas.set(step.domain, step.attribute)
            canvas.result().encode()
        with timed("re-render"):
            canvas.set(steps[-1].domain, steps[-1].attribute, strength=0.9).render()
        del canvas
        with timed("path"):
            editor.run(face, steps)
        with timed("baseline"):
            _decode_and_encode(content)
    return {stage: statistics.median(laps[1:]) for stage, laps in timed.laps_ms.items()}


def _run_stages(editor: Editor, content: bytes, steps: list[Forward], timed: _Stopwatch) -> None:
    with timed("decode"):
        photo = read_photo(content)
    with timed("detect"):
        faces = face_finder(editor).find(photo, small_too=False)
    with timed("align"):
        placement = Placement(photo, largest(faces), faces, editor.size)
    with timed("model"):
        latent = editor.encode(placement.crop[None])
        before, attentions = editor.decode(latent), []
        for step in steps:
            latent, attention = editor.translate(latent, step)
            attentions.append(attention[0])
        after = editor.decode(latent)
    with timed("paste"):
        tiles = paste(photo, placement.patches(after[0] - before[0], np.max(attentions, axis=0)))
    with timed("encode"):
        Picture(photo, tiles).encode()


def _decode_and_encode(content: bytes) -> None:
    """Plain Pillow for a JPEG, upright and at its own quality; the runtime's codecs for other formats."""
    if not content.startswith(b"\xff\xd8"):
        Picture(read_photo(content)).encode()
        return
    image = JpegImageFile(io.BytesIO(content))
    ImageOps.exif_transpose(image, in_place=True)
    image.save(io.BytesIO(), "JPEG", quality="keep")
