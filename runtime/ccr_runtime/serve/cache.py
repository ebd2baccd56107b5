"""The canvases of recent photos, so that a slider need not upload, detect and encode again."""

import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ccr_runtime import Canvas, Editor

MAX_IDLE_S = 600
_BYTES_PER_PIXEL = 8  # 16-bit RGBA, or 8 bits and the smaller copies
_BYTES_PER_FACE_PIXEL = 150  # latents, maps and patches, per pixel of the model's crop


class UnknownPhotoError(LookupError):
    pass


@dataclass
class _Entry:
    canvas: Canvas | None = None
    size_bytes: int = 0
    used_at: float = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class CanvasCache:
    """Keyed by the file's SHA-256: the same id on every replica, which only the file's holders know."""

    def __init__(self, editor: Editor, max_bytes: float, max_pixels: int) -> None:
        self._editor, self._max_bytes, self._max_pixels = editor, max_bytes, max_pixels
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, content: bytes | None, photo_id: str) -> Iterator[tuple[Canvas, str]]:
        """A photo's canvas and id, for this thread alone. Without `content` it must be in the cache."""
        if content is not None:
            photo_id = hashlib.sha256(content).hexdigest()
        with self._lock:
            entry = self._entries.setdefault(photo_id, _Entry())
            entry.used_at = time.monotonic()
            self._entries.move_to_end(photo_id)
        try:
            with entry.lock:
                if entry.canvas is None:
                    if content is None:
                        raise UnknownPhotoError(
                            "this server does not hold that photo_id; send the photo again"
                        )
                    entry.canvas = self._editor.open(content, max_pixels=self._max_pixels)
                try:
                    yield entry.canvas, photo_id
                finally:
                    entry.size_bytes = self._size_of(entry.canvas)
        finally:
            self.trim()

    def trim(self) -> None:
        """Drop what failed to open, what is idle, and the oldest of what does not fit."""
        with self._lock:
            total, oldest = 0, time.monotonic() - MAX_IDLE_S
            for photo_id, entry in reversed(list(self._entries.items())):
                failed = entry.canvas is None and not entry.lock.locked()
                if failed or entry.used_at < oldest or total + entry.size_bytes > self._max_bytes:
                    del self._entries[photo_id]
                else:
                    total += entry.size_bytes

    def _size_of(self, canvas: Canvas) -> int:
        faces = len(canvas.selected) * self._editor.size**2
        return canvas.size[0] * canvas.size[1] * _BYTES_PER_PIXEL + faces * _BYTES_PER_FACE_PIXEL
