"""Editing many files: reading and writing overlap the model, and memory does not grow with their number."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from PIL import Image

from ccr_runtime.canvas import Canvas
from ccr_runtime.editor import Editor
from ccr_runtime.errors import CCRError, PhotoError
from ccr_runtime.files import write_atomically
from ccr_runtime.photos.colour import Colours
from ccr_runtime.photos.formats import PICTURE_SUFFIXES
from ccr_runtime.photos.jobs import Job, Sources
from ccr_runtime.photos.photo import Photo
from ccr_runtime.photos.picture import Picture
from ccr_runtime.photos.reading import read_photo
from ccr_runtime.recipe import FaceChoice
from ccr_runtime.steps import Reverse, Step

ALIGNED_BATCH = 32
_WORKERS = min(4, max(1, (os.cpu_count() or 1) // 2))
_COARSEST_STEP_AT_QUALITY_95 = 12

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    """What to do to every photo. A `Reverse` has no source yet; each photo gets its own."""

    steps: list[Step]
    face: FaceChoice
    sources: Sources | None
    aligned: bool
    through_pixels: bool
    keep_location: bool


@dataclass
class Work:
    """One file on its way through. After an error, later stages leave it alone."""

    job: Job
    photo: Photo | None = None
    source: Photo | None = None
    result: Picture | None = None
    note: str = ""
    error: Exception | None = None


def edit_files(editor: Editor, task: Task, jobs: list[Job]) -> Iterator[Work]:
    """Each job's outcome, in order."""
    ahead = ALIGNED_BATCH if task.aligned else _WORKERS

    def load(path: os.PathLike[str]) -> Photo:
        return read_aligned(path, editor.size) if task.aligned else read_photo(path)

    def read(work: Work) -> None:
        work.photo = load(work.job.photo)
        work.source = load(task.sources.of(work.job.photo)) if task.sources else None

    def write(work: Work) -> None:
        result, output, work.result = work.result, work.job.output, None
        assert result
        kind = output.suffix if output.suffix.lower() in PICTURE_SUFFIXES else None
        write_atomically(output, result.encode(kind, keep_location=task.keep_location))

    loaded = _overlapped(_guarded(read), map(Work, jobs), ahead)
    if task.aligned:
        batches = iter(lambda: list(itertools.islice(loaded, ALIGNED_BATCH)), [])
        edited: Iterable[Work] = (work for batch in batches for work in _edit_aligned(editor, task, batch))
    else:
        edited = map(_guarded(lambda work: _edit_photo(editor, task, work)), loaded)
    return _overlapped(_guarded(write), edited, ahead)


def read_aligned(path: os.PathLike[str], size: int) -> Photo:
    """A square crop in sRGB at the model's size."""
    photo = read_photo(path)
    if photo.size[0] != photo.size[1]:
        width, height = photo.size
        raise PhotoError(f"{photo.name} is {width}x{height}, so it is no aligned square; leave out --aligned")
    image = Image.fromarray(photo.srgb()).resize((size, size), Image.Resampling.LANCZOS)
    # Every pixel will be new, so the source's own JPEG tables are worth keeping only if they are fine ones.
    tables = photo.origin.jpeg_tables
    if tables and max(tables[0]) > _COARSEST_STEP_AT_QUALITY_95:
        tables = None
    origin = replace(photo.origin, bits=8, jpeg_tables=tables, png_colour_chunks=())
    return Photo(image, "RGB", Colours("RGB", None), origin, photo.name)


def _edit_photo(editor: Editor, task: Task, work: Work) -> None:
    photo, source, work.photo, work.source = work.photo, work.source, None, None
    assert photo
    canvas = Canvas(editor, photo, face=task.face)
    work.result = canvas.run(_with_source(task.steps, source), through_pixels=task.through_pixels)
    if task.face == "all":
        work.note = f"{len(canvas.selected)} face{'s' * (len(canvas.selected) > 1)}"
    elif task.face != "largest":
        work.note = f"face {task.face} of {len(canvas.faces)} from the left"


def _edit_aligned(editor: Editor, task: Task, batch: list[Work]) -> list[Work]:
    ready = [(work, work.photo) for work in batch if work.photo and not work.error]
    if not ready:
        return batch
    faces = np.stack([np.asarray(photo.pixels) for _, photo in ready])
    sources = [np.asarray(work.source.pixels) for work, _ in ready if work.source]
    steps = _with_source(task.steps, np.stack(sources) if sources else None)
    for (work, photo), face in zip(
        ready, editor.run(faces, steps, through_pixels=task.through_pixels), strict=True
    ):
        work.result = Picture(replace(photo, pixels=Image.fromarray(face)))
    return batch


def _with_source(steps: list[Step], source: object) -> list[Step]:
    return [replace(step, source=source) if isinstance(step, Reverse) else step for step in steps]


def _guarded(stage: Callable[[Work], None]) -> Callable[[Work], Work]:
    def run(work: Work) -> Work:
        try:
            if not work.error:
                stage(work)
        except (CCRError, OSError, MemoryError) as error:
            work.error, work.photo = error, None
        return work

    return run


def _overlapped(function: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """`map` on background threads, never more than `ahead` items in front of its reader."""
    pool = ThreadPoolExecutor(_WORKERS)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
