"""The errors that CCR raises on purpose. Each message gives the cause and, where there is one, the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class CCRError(Exception):
    """The base of every error below."""


class UsageError(CCRError, ValueError):
    """The call is wrong: an unknown name, a bad shape, a value past a limit."""


class BundleError(CCRError):
    """A bundle or checkpoint is missing, damaged or does not fit."""


class BackendError(CCRError):
    """A backend cannot run here, or computed a wrong or non-finite result."""


class PhotoError(CCRError):
    """A picture cannot be read or written, or shows no face."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the name of the extra that provides it."""
    try:
        yield
    except ImportError as error:
        raise BackendError(
            f"{first_line(error)}: install the '{extra}' extra, with pip install \".[{extra}]\""
        ) from error
