import errno
import itertools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch

from ccr_export import export as exporter
from ccr_export.gpu_targets import GpuTargets
from ccr_export.graphs import parts
from ccr_export.targets import Targets
from ccr_runtime import Editor, Forward
from ccr_runtime.bundle import Bundle
from ccr_train.checkpoint import load_checkpoint
from support import DOMAINS, command, export_bundle, random_faces, tiny_checkpoint, tiny_model


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def hair_only(tmp_path_factory, tiny_checkpoint_path):
    folder = tmp_path_factory.mktemp("hair") / "bundle"
    return export_bundle(folder, "--fp16", "--checkpoint", tiny_checkpoint_path, "--domains", "Hair")


@pytest.fixture
def folder(hair_only, tmp_path):
    return shutil.copytree(hair_only, tmp_path / "bundle")


@pytest.fixture
def add(folder, tiny_checkpoint_path):
    def run(domains, *options, checkpoint=tiny_checkpoint_path, out=folder):
        return command("ccr-export", "--out", out, "--checkpoint", checkpoint, "--domains", domains, *options)

    return run


def test_the_embedded_model_exports_as_plain_fp16_graphs(embedded_bundle):
    bundle = Bundle.open(embedded_bundle)
    assert "non-commercial" in bundle.manifest.weights.licence
    assert len(bundle.manifest.engines) == 11
    for name, engine in bundle.manifest.engines.items():
        assert engine.onnx.path.startswith(name)
        model = onnx.load(embedded_bundle / engine.onnx.path)
        onnx.checker.check_model(model, full_check=True)
        assert all(opset.version <= 20 for opset in model.opset_import)
        assert all(
            port.type.tensor_type.shape.dim[0].dim_param for port in (*model.graph.input, *model.graph.output)
        )
        assert {weight.data_type for weight in model.graph.initializer if len(weight.dims) > 1} == {
            onnx.TensorProto.FLOAT16
        }
        assert "Shape" not in {node.op_type for node in model.graph.node}, "it would need a CPU node on CUDA"
    assert not any(
        sys.prefix.encode() in content or b"ccr_train/" in content
        for content in contents(embedded_bundle).values()
    )


def test_adding_a_domain_touches_only_its_files_and_the_manifest(folder, add, tiny_bundle):
    (folder / "notes.txt").write_text("mine")
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
    result = add("glasses, bangs", "--fp16")
    assert result.code == 0, result.err
    assert "Licence: Apache-2.0" in result.out
    assert "10 steps, portrait" in result.out
    changed = {path.name for path, stamp in before.items() if path.stat().st_mtime_ns != stamp}
    assert changed <= {"manifest.json", ".ccr-lock"}
    assert Bundle.open(folder).manifest.engines == Bundle.open(tiny_bundle).manifest.engines
    with Editor(folder) as editor:
        assert list(editor.domains) == list(DOMAINS)


def test_another_encoder_or_precision_cannot_join_but_can_replace_everything(folder, add, tmp_path):
    before = contents(folder)
    other = tiny_checkpoint(tmp_path / "other.safetensors", tiny_model({"hair": DOMAINS["hair"]}, seed=1))
    for result, cause in (
        (add("hair", "--fp16", checkpoint=other), "another E and G"),
        (add("bangs"), "add --fp16"),
    ):
        assert result.code == 1
        assert cause in result.err
    assert contents(folder) == before
    assert add("all", "--fp16", checkpoint=other).code == 0
    after = contents(folder)
    assert len(after) == len(before)
    assert not any(name in before for name in after if name.startswith(("E.", "hair.", "cpu/E.")))


def test_overflow_that_a_cpu_would_hide_fails_the_export(folder, add, tmp_path):
    model = tiny_model()
    with torch.no_grad():  # the same function in FP32, but too large for FP16 in the middle
        block = model.domain("bangs").translator.pre
        block.conv1.weight *= 3e5
        block.conv2.weight /= 3e5
    before = contents(folder)
    risky = tiny_checkpoint(tmp_path / "risky.safetensors", model)
    for out in (folder, tmp_path / "new"):
        result = add("bangs", "--fp16", checkpoint=risky, out=out)
        assert result.code == 1
        assert "FP16 arithmetic: a value overflowed" in result.err
    assert contents(folder) == before
    assert not (tmp_path / "new").exists()


def test_a_checkpoint_that_magnifies_rounding_must_still_pass_each_step(add, tmp_path):
    model = tiny_model()
    with torch.no_grad():
        model.domain("bangs").translator.affine.weight *= 2.6
    result = add("bangs", "--fp16", checkpoint=tiny_checkpoint(tmp_path / "unstable.safetensors", model))
    assert result.code == 1
    assert "worst single step" in result.err


def test_an_inexact_graph_fails_the_export(folder, add, monkeypatch):
    to_onnx = exporter.to_onnx

    def with_the_wrong_weights(config, wanted, precision):
        return to_onnx(
            config, wanted | {"bangs.translator": parts(tiny_model())["hair.translator"]}, precision
        )

    monkeypatch.setattr(exporter, "to_onnx", with_the_wrong_weights)
    before = contents(folder)
    result = add("bangs", "--fp16")
    assert result.code == 1
    assert "bangs.translator reached" in result.err
    assert contents(folder) == before


@pytest.mark.parametrize("full_at", ["bangs.translator", "manifest"])
def test_a_full_disk_leaves_the_bundle_whole(folder, add, monkeypatch, full_at):
    before, write_bytes, count = contents(folder), Path.write_bytes, itertools.count()

    def write(path, content):
        if path.is_relative_to(folder) and (
            content.startswith(b"{") if full_at == "manifest" else next(count) == 2
        ):
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write)
    result = add("bangs", "--fp16")
    assert result.code == 1
    assert full_at in result.err
    assert "No space left" in result.err
    assert contents(folder) == before


def test_a_killed_exporter_leaves_the_bundle_whole_and_the_next_one_tidies(folder):
    before = contents(folder)
    script = f"""
import os, pathlib
from ccr_export.writer import editing
with editing(pathlib.Path({str(folder)!r})) as writer:
    writer.add("E.onnx", b"a new encoder")
    os.fsync = lambda _: os.kill(os.getpid(), 9)
    writer.commit(writer.previous)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert len(contents(folder)) == len(before) + 2
    with Editor(folder) as editor:
        assert editor.run(random_faces(1), [Forward("hair", "blond")]).std() > 0
    export_bundle(folder, "--from-onnx")
    assert contents(folder) == before


def test_two_exporters_at_once_both_land(folder, tiny_checkpoint_path):
    checkpoint, targets = (
        load_checkpoint(tiny_checkpoint_path),
        Targets(GpuTargets(["onnx"], [], False, "fp16")),
    )
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda name: exporter.export(checkpoint, folder, [name], "fp16", targets, print),
                ["bangs", "glasses"],
            )
        )
    with Editor(folder) as editor:
        assert list(editor.domains) == list(DOMAINS)


def test_exporting_again_repairs_a_damaged_bundle(folder, add):
    before = contents(folder)
    (folder / "manifest.json").write_text("{")
    next(folder.glob("G.*")).write_text("cut")
    assert add("hair", "--fp16").code == 0
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["holiday.jpg", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_left_alone(add, tmp_path, name):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / name).write_text("{}")
    result = add("all", "--fp16", out=tmp_path / "mine")
    assert result.code == 2
    assert contents(tmp_path / "mine") == {name: b"{}"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--domains", "hat"], "choose from hair, bangs, glasses"),
        (["--domains", ""], "--domains needs"),
        (["--target", "vulkan"], "onnx"),
        (["--target", "cuda", "--arch", "sm_90"], "--fp16"),
        (["--fp16", "--target", "cuda", "--arch", "sm_70"], "--target tensorrt"),
        (["--fp16", "--arch", "hopper"], "such as sm_90"),
        (["--fp16", "--arch", "sm_99"], "choose from sm_70"),
        (["--from-onnx"], "drop --checkpoint"),
    ],
)
def test_wrong_calls_exit_2_with_one_line_and_no_output(tiny_checkpoint_path, tmp_path, options, message):
    result = command("ccr-export", "--checkpoint", tiny_checkpoint_path, "--out", tmp_path / "new", *options)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert message in result.err
    assert not (tmp_path / "new").exists()
