"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

PARTIAL_PREFIX = ".ccr-partial-"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it if the block succeeds."""
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.urandom(8).hex()}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(content)


def cache_path(name: str) -> Path:
    """A file in the user's cache, for what can be computed again."""
    return Path(os.environ.get("CCR_CACHE") or user_cache_path("ccr")) / name


def store_in_cache(name: str, content: bytes) -> None:
    # Read-only containers have no cache; they only repeat the work at each start.
    with suppress(OSError):
        path = cache_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
