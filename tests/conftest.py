"""Models and bundles that are built once for the whole test run."""

import os

import pytest
from filelock import FileLock

from support import export_bundle, tiny_checkpoint

# Test files run side by side, and a thread pool that spins on a busy core is far slower than one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CCR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def built_once(tmp_path_factory, private_cache):
    """Make a file or folder in whichever of the parallel workers asks first."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def build(name, make, *arguments):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name, *arguments)
        return root / name

    return build


@pytest.fixture(scope="session")
def embedded_bundle(built_once):
    """The embedded model in FP16. Do not change it."""
    return built_once("embedded-bundle", export_bundle, "--fp16")


@pytest.fixture(scope="session")
def tiny_checkpoint_path(built_once):
    return built_once("tiny.safetensors", tiny_checkpoint)


@pytest.fixture(scope="session")
def tiny_bundle(built_once, tiny_checkpoint_path):
    """A random 64 px model in FP16, with the embedded model's domains. Do not change it."""
    return built_once("tiny-bundle", export_bundle, "--fp16", "--checkpoint", tiny_checkpoint_path)
