"""Models and bundles that are built once for the whole test run."""

import os

import pytest

from support import export_bundle, tiny_checkpoint


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CCR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def embedded_bundle(tmp_path_factory, private_cache):
    """The embedded model in FP16. Do not change it."""
    return export_bundle(tmp_path_factory.mktemp("embedded") / "bundle", "--fp16")


@pytest.fixture(scope="session")
def tiny_checkpoint_path(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny") / "model.safetensors")


@pytest.fixture(scope="session")
def tiny_bundle(tmp_path_factory, tiny_checkpoint_path, private_cache):
    """A random 64 px model in FP16, with the embedded model's domains. Do not change it."""
    folder = tmp_path_factory.mktemp("tiny") / "bundle"
    return export_bundle(folder, "--fp16", "--checkpoint", tiny_checkpoint_path)
