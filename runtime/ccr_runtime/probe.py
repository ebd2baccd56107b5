"""A backend's check of itself against the checkpoint's own FP32 outputs, stored in the bundle."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version

import numpy as np

from ccr_runtime import manifest
from ccr_runtime.backends.base import Backend, Edit
from ccr_runtime.bundle import Bundle
from ccr_runtime.errors import BackendError
from ccr_runtime.files import cache_path, store_in_cache
from ccr_runtime.fusion import psnr, to_faces, to_levels

# The export holds the floor itself. A load only has to tell rounding from a wrong engine.
MARGIN_DB = 5.0
STYLE_TOLERANCE = 0.1  # relative; an unrelated style is off by about 1


def check_once(backend: Backend, bundle: Bundle) -> None:
    """Check, unless this backend has already passed with this bundle on this device."""
    identity = f"{version('ccr')} {backend.description}".encode()
    marker = "probes/" + hashlib.sha256(identity + manifest.format_manifest(bundle.manifest)).hexdigest()
    # On a GPU the check is cheap, warms the graphs, and covers engines that were rebuilt since the last load.
    with suppress(OSError):
        if not backend.probe_batches and cache_path(marker).exists():
            return
    for what, passed, figure in _comparisons(backend, bundle):
        if not passed:
            raise BackendError(
                f"{what} failed the bundle's probe ({figure}) on {backend.description}; "
                "export the bundle again or choose another backend"
            )
    store_in_cache(marker, b"")


def style_error(style: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(style - expected) / np.linalg.norm(expected))


def _comparisons(backend: Backend, bundle: Bundle) -> Iterator[tuple[str, bool, str]]:
    def pictures(what: str, levels: np.ndarray, expected: np.ndarray) -> tuple[str, bool, str]:
        score_db = psnr(levels, expected)
        return what, score_db >= backend.floor_db - MARGIN_DB, f"{score_db:.1f} dB"

    def styles(what: str, style: np.ndarray, expected: np.ndarray) -> tuple[str, bool, str]:
        error = style_error(style, expected)
        return what, error <= STYLE_TOLERANCE, f"off by {error:.0%}"

    shared = bundle.read_arrays(bundle.manifest.probe)
    face = shared["face"]
    latent = backend.encode(face)
    yield pictures("E or G", to_levels(backend.decode(latent)), to_levels(shared["picture"]))
    for name, domain in bundle.manifest.domains.items():
        probe = bundle.read_arrays(domain.probe)
        mapped = backend.map_style(name, probe["noise"], np.eye(len(domain.attributes), dtype=np.float32))
        yield styles(manifest.mapper(name), mapped, probe["mapped"])
        yield styles(manifest.extractor(name), backend.extract_style(name, face), probe["extracted"])
        edit, expected = Edit(name, probe["style"], 1.0), to_levels(probe["picture"])
        edited, _ = backend.translate(latent, edit)
        yield pictures(manifest.translator(name), to_levels(backend.decode(edited)), expected)
        for batch in backend.probe_batches:
            faces = backend.run(np.repeat(face, batch, axis=0), [edit], False, None)
            yield pictures(f"a {name} path at batch {batch}", faces, to_faces(expected))
