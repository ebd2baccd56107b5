"""The built wheel, used from outside the checkout."""

import ast
import os
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
LAYERS = ["runtime/ccr_runtime", "ccr_train", "export/ccr_export", "benchmarks/ccr_bench"]
HEAVY = [
    "torch",
    "onnx",
    "onnxscript",
    "triton",
    "safetensors",
    "filelock",
    "fastapi",
    "uvicorn",
    "matplotlib",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def run_without(missing, site, module, *arguments):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({missing!r})); import {module} as command; "
        f"assert command.__file__.startswith({str(site)!r}); command.main()"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    call = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(call, cwd=site.parent, env=environment, capture_output=True, text=True)


def test_the_wheel_holds_four_packages_and_their_data(site):
    packages = {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")}
    assert packages == {Path(layer).name for layer in LAYERS}
    for layer in LAYERS:
        for source in (ROOT / layer).rglob("*"):
            if source.is_file() and "__pycache__" not in source.parts:
                assert (site / source.relative_to((ROOT / layer).parent)).is_file(), source


def test_the_v100_pins_come_only_with_their_extra_in_a_form_that_every_pip_reads(site):
    requirements = [Requirement(text) for text in next(distributions(path=[str(site)])).requires]

    def names(extra):
        return {one.name for one in requirements if not one.marker or one.marker.evaluate({"extra": extra})}

    assert {"tensorrt-cu12", "nvidia-cudnn-cu12", "onnxruntime-gpu"} <= names("v100") - names("cpu")
    assert not any('extra == "v100"' in str(one) for one in requirements)


def test_the_runtime_edits_a_photo_with_only_the_cpu_extra(site, embedded_bundle):
    portrait = site / "ccr_runtime/photos/samples/portrait.jpg"
    missing = [*HEAVY, "openvino", "cuda", "mtcnn", "ccr_train", "ccr_export", "ccr_bench"]
    options = ["-e", "hair=black", "-o", "edited.jpg", "--bundle", embedded_bundle]
    result = run_without(missing, site, "ccr_runtime.edit_cli", portrait, *options)
    assert result.returncode == 0, result.stderr
    assert (site.parent / "edited.jpg").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("ccr_export.cli", [], "export"),
        ("ccr_train.cli", ["fit", "--data", "."], "train"),
        ("ccr_bench.cli", ["quality", "--data", "."], "train"),
        ("ccr_runtime.serve.cli", [], "serve"),
    ],
)
def test_a_missing_extra_is_named_in_one_line(site, module, arguments, extra):
    result = run_without(HEAVY, site, module, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert f"'{extra}' extra" in result.stderr


def test_importing_the_runtime_loads_no_backend_and_no_image_library():
    script = "import sys, ccr_runtime; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "ccr_runtime.editor" in loaded
    assert not {*HEAVY, "onnxruntime", "openvino", "cuda", "PIL", "cv2", "typer"} & set(loaded)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    forbidden = {Path(later).name for later in LAYERS[LAYERS.index(layer) + 1 :]}
    forbidden |= {"torch", "onnx", "triton"} if layer == LAYERS[0] else set()
    for source in (ROOT / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [alias.name for alias in node.names]
                )
                assert not forbidden & {name.split(".")[0] for name in names if name}, source
