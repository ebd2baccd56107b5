"""Run a CCR bundle: face edits that chain, commute and reverse. Needs no torch."""

from typing import TYPE_CHECKING

from ccr_runtime.editor import Editor
from ccr_runtime.errors import BackendError, BundleError, CCRError, PhotoError, UsageError
from ccr_runtime.steps import Forward, Reverse, Style

if TYPE_CHECKING:
    from ccr_runtime.canvas import Canvas

__all__ = [
    "BackendError",
    "BundleError",
    "CCRError",
    "Canvas",
    "Editor",
    "Forward",
    "PhotoError",
    "Reverse",
    "Style",
    "UsageError",
]


def __getattr__(name: str) -> object:
    # Apps that only run aligned faces never pay for the image libraries.
    if name == "Canvas":
        from ccr_runtime.canvas import Canvas

        return Canvas
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
