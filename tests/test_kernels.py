"""The GPU kernels without a GPU: lowering, compiling, and their arithmetic in Triton's interpreter."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from support import export_bundle, tiny_model

triton = pytest.importorskip("triton")

from ccr_export.cuda import compiler  # noqa: E402
from ccr_export.cuda.calls import Program  # noqa: E402
from ccr_export.cuda.lower import lower  # noqa: E402
from ccr_export.cuda.tiles import Problem, Tiling  # noqa: E402
from ccr_export.graphs import parts, to_onnx  # noqa: E402
from ccr_runtime import BackendError  # noqa: E402
from ccr_runtime.bundle import Bundle  # noqa: E402
from ccr_runtime.gpu.plan import GLUE_DEVICE, PLAN_FORMAT, unpack  # noqa: E402

SHARED_BYTES_LIMIT = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


def graph(bundle, engine):
    return onnx.load_from_string(Bundle.open(bundle).onnx(engine))


def test_the_gpu_tests_pass_in_the_interpreter(tiny_bundle):
    environment = os.environ | {"TRITON_INTERPRET": "1", "CCR_TEST_EMULATE": str(tiny_bundle)}
    environment.pop("PYTEST_XDIST_WORKER", None)
    arguments = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("test_gpu.py"),
    ]
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 20


def test_everything_but_convolutions_folds_away(embedded_bundle):
    launches = {
        name: len(lower(graph(embedded_bundle, name), name)) for name in ("E", "G", "hair.translator")
    }
    assert launches == {"E": 7, "G": 9, "hair.translator": 17}


def test_an_unknown_operator_is_refused_by_name(tiny_bundle):
    model = graph(tiny_bundle, "G")
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Softplus"
    with pytest.raises(BackendError, match="no kernel for the operator Softplus"):
        lower(model, "G")


def test_a_value_that_is_read_twice_is_not_folded_over(tiny_bundle):
    model = graph(tiny_bundle, "G")
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    model.graph.node.append(helper.make_node("Relu", relu.input, ["again"]))
    with pytest.raises(BackendError, match="this use of the operator Relu"):
        lower(model, "G")


def test_the_ablations_fold_into_the_projection():
    model = tiny_model({"hair": ["black"]}, fusion="none")
    projection = lower(
        to_onnx(model.config, {"T": parts(model)["hair.translator"]}, "fp16")["T"], "translator"
    )[-1]
    weight = model.domain("hair").translator.affine.weight.detach().to(torch.float16)[32:, :, 0, 0]
    np.testing.assert_array_equal(projection.weight[32:64], weight)
    assert not projection.weight[:32].any()
    assert not projection.weight[64].any()
    assert (set(projection.bias[:32]), projection.bias[64]) == ({-1}, -20)


@pytest.mark.parametrize(
    ("batch", "side", "channels", "tile"),
    [
        (1, 32, 128, (32, 32)),
        (1, 16, 128, (16, 16)),
        (1, 64, 64, (64, 32)),
        (1, 128, 32, (128, 32)),
        (32, 32, 128, (128, 128)),
    ],
)
def test_the_tile_rule_fills_a_hopper_gpu(batch, side, channels, tile):
    assert Tiling(90).choose(Problem(batch * side**2, channels, 9 * channels, channels, "conv"))[:2] == tile


@pytest.mark.parametrize(("architecture", "batch"), [(80, 8), (89, 32), (90, 1)])
def test_every_engine_compiles(embedded_bundle, tmp_path, monkeypatch, architecture, batch):
    monkeypatch.setattr(compiler, "SCHEDULES", ((1, batch),))  # one schedule each keeps this quick
    folder = shutil.copytree(embedded_bundle, tmp_path / "bundle")
    bundle = Bundle.open(
        export_bundle(folder, "--from-onnx", "--target", "cuda", "--arch", f"sm_{architecture}")
    )
    for engine in bundle.manifest.engines:
        plan, _, code = unpack(
            bundle.read(bundle.find_build("cuda", engine, PLAN_FORMAT, f"sm_{architecture}").file)
        )
        for name, kernel in plan.kernels.items():
            assert code[name].startswith(b"\x7fELF")
            assert kernel.shared_bytes <= SHARED_BYTES_LIMIT[architecture]
            assert (kernel.hidden_pointers, kernel.waits) == (2, architecture == 90)


@pytest.mark.parametrize("batch", [1, 32])
def test_hopper_kernels_use_tensor_cores_and_wait_before_touching_memory(embedded_bundle, batch):
    calls = Program(lower(graph(embedded_bundle, "hair.translator"), "translator")).calls
    for call in (calls[2], calls[-1]):
        ptx = compiler.run_triton(compiler.variant(call, Tiling(90).choose(call.problem(batch)), 90)).asm[
            "ptx"
        ]
        assert "mma" in ptx
        assert "ld.global.b16" not in ptx, "loads must be vectors"
        assert ptx.index("griddepcontrol.wait") < re.search(r"(ld|st)\.global|cp\.async\.c", ptx).start()


@pytest.mark.parametrize("architecture", ["sm_70", "sm_75", "sm_90"])
def test_every_bundle_carries_the_fused_kernel_for_volta_and_later(tiny_bundle, tmp_path, architecture):
    bundle = Bundle.open(tiny_bundle)
    plan, _, code = unpack(bundle.read(bundle.find_build("glue", "glue", PLAN_FORMAT, GLUE_DEVICE).file))
    assert {kernel.function for kernel in plan.kernels.values()} == {
        "fuse",
        "to_picture",
        "to_faces",
        "gather",
    }
    for name, ptx in code.items():
        assert b".version 8.0" in ptx
        (tmp_path / name).write_bytes(ptx)
        assembler = [triton.knobs.nvidia.ptxas.path, f"--gpu-name={architecture}", name, "-o", "kernel.cubin"]
        subprocess.run(assembler, cwd=tmp_path, check=True)
