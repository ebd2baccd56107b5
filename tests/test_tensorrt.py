"""Engines are really built, with TensorRT-RTX where there is no GPU. Running them is `test_gpu.py`'s part."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import onnx
import pytest

from ccr_runtime import BackendError
from ccr_runtime.bundle import Bundle
from ccr_runtime.gpu.engine_builder import TensorRt
from support import command

pytestmark = pytest.mark.skipif(
    not find_spec("tensorrt_rtx") or bool(find_spec("tensorrt")),
    reason="needs TensorRT-RTX as the only TensorRT",
)


def test_every_engine_builds_from_a_shipped_bundle_without_torch(embedded_bundle, tmp_path):
    folder = shutil.copytree(embedded_bundle, tmp_path / "bundle")
    script = "import sys; sys.modules.update(torch=None, onnx=None); from ccr_export.cli import main; main()"
    options = ["--from-onnx", "--target", "tensorrt", "--out", folder]
    result = subprocess.run([sys.executable, "-c", script, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("] building ") == 11
    bundle, trt = Bundle.open(folder), TensorRt(None)
    for engine in bundle.manifest.engines:
        assert len(bundle.read(bundle.find_build("tensorrt", engine, trt.name, trt.device_name).file)) > 1000
    assert not bundle.find_build("tensorrt", "E", "TensorRT 10.4.0", trt.device_name)
    assert "] building " not in command("ccr-export", *options).out


def test_a_graph_with_mixed_types_is_refused_with_the_cause(tiny_bundle):
    bundle = Bundle.open(tiny_bundle)
    model = onnx.load_from_string(bundle.onnx("hair.translator"))
    position = next(weight for weight in model.graph.initializer if weight.name.endswith("position"))
    position.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(position).astype("f4"), position.name)
    )
    with pytest.raises(BackendError, match=r"could not parse translator \(.*[Tt]ype"):
        TensorRt(None).build(
            "translator", bundle.manifest.engines["hair.translator"], model.SerializeToString()
        )


@pytest.mark.parametrize(("architecture", "extra"), [(70, "v100"), (90, "tensorrt")])
def test_a_gpu_that_rtx_does_not_support_is_sent_to_its_extra(architecture, extra):
    with pytest.raises(BackendError, match=f"'{extra}' extra"):
        TensorRt(SimpleNamespace(architecture=architecture, name="a GPU"))
