"""The CPU backends, and INT8."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from ccr_export.reference import portrait
from ccr_runtime import BackendError, Editor, Forward, Reverse
from ccr_runtime.bundle import Bundle
from ccr_runtime.fusion import psnr
from support import SHARED, command, export_bundle, needs_shared, random_faces

pytest.importorskip("ccr_runtime.backends.openvino")

BACKENDS = ["onnxruntime-cpu", "openvino"]
EDITS = [Forward("hair", "blond"), Forward("bangs", "with"), Forward("glasses", "with")]


def int8_files(folder):
    builds = Bundle.open(folder).manifest.builds
    return {build.engine: build.file for build in builds if (build.target, build.library) == ("int8", "")}


@pytest.mark.parametrize("backend", BACKENDS)
def test_results_depend_on_neither_the_batch_nor_the_threads(embedded_bundle, backend):
    faces = np.concatenate([portrait(256), random_faces(2, 256)])
    steps = [Forward("hair", "blond", seed=[1, 2, 3])]
    with (
        Editor(embedded_bundle, backend, threads=2) as two,
        Editor(embedded_bundle, backend, threads=1) as one,
    ):
        np.testing.assert_array_equal(two.run(faces, steps), one.run(faces, steps))
        batch = two.decode(two.translate(two.encode(faces), EDITS[0])[0])
        alone = two.decode(two.translate(two.encode(faces[1]), EDITS[0])[0])
        np.testing.assert_array_equal(batch[1:2], alone)


@pytest.mark.parametrize("backend", BACKENDS)
def test_threads_share_the_lanes_and_own_their_results(tiny_bundle, backend):
    batches = [random_faces(1 + seed % 4, seed=seed) for seed in range(16)]
    with Editor(tiny_bundle, backend, threads=2) as editor, ThreadPoolExecutor(8) as pool:
        latent = editor.encode(batches[0])
        kept = latent.copy()
        together = list(pool.map(lambda faces: editor.run(faces, [*EDITS, Reverse("hair")]), batches))
        for faces, edited in zip(batches, together, strict=True):
            np.testing.assert_array_equal(edited, editor.run(faces, [*EDITS, Reverse("hair")]))
        np.testing.assert_array_equal(latent, kept)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_error_in_a_lane_reaches_the_caller_and_closing_ends_the_lanes(tiny_bundle, backend):
    before = set(threading.enumerate())
    with Editor(tiny_bundle, backend, threads=2) as editor:
        with pytest.raises(BackendError, match="non-finite"):
            editor.run(random_faces(4), [Forward("hair", "blond", strength=1e38)] * 3)
        lanes = set(threading.enumerate()) - before
    gc.collect()
    for lane in lanes:
        lane.join(10)
    assert lanes
    assert not any(lane.is_alive() for lane in lanes)


def test_a_thread_that_outlives_the_main_one_can_edit(tiny_bundle):
    script = f"""
import threading, numpy
from ccr_runtime import Editor
editor = Editor({str(tiny_bundle)!r}, "onnxruntime-cpu", threads=2)

def later():
    threading.main_thread().join()
    print(len(editor.run(numpy.zeros((4, 64, 64, 3), "uint8"), [])))

threading.Thread(target=later).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "4\n"


def test_neither_library_starts_its_telemetry(tiny_bundle, monkeypatch):
    script = f"""
import os, sys

def stop_before_telemetry(event, details):
    silenced = os.environ.get("ORT_DISABLE_TELEMETRY") == "1"
    if event == "import" and ("telemetry" in details[0] or (details[0] == "onnxruntime" and not silenced)):
        sys.exit(details[0])

sys.addaudithook(stop_before_telemetry)
from ccr_runtime import Editor
for backend in {BACKENDS}:
    Editor({str(tiny_bundle)!r}, backend)
"""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_bf16_processor_gets_the_plain_graphs_and_the_lower_floor(embedded_bundle, monkeypatch):
    from ccr_runtime.backends import openvino
    from ccr_runtime.backends.base import Options

    bundle = Bundle.open(embedded_bundle)
    for precision, tiled, floor_db in (("f32", True, 50), ("bf16", False, 40)):
        monkeypatch.setattr(openvino, "native_precision", lambda _, precision=precision: precision)
        backend = openvino.OpenVinoBackend(bundle, Options())
        assert (backend._stored["E"].tiled, backend.floor_db) == (tiled, floor_db)


def test_int8_survives_added_domains_and_takes_the_users_faces(tmp_path, tiny_checkpoint_path):
    def export(*options):
        return command(
            "ccr-export", "--fp16", "--checkpoint", tiny_checkpoint_path, "--out", bundle, *options
        )

    bundle, folder = tmp_path / "bundle", tmp_path / "faces"
    assert export("--domains", "hair", "--int8").code == 0
    first = int8_files(bundle)
    assert first.keys() == {"E", "G", "hair.translator"}
    added = export("--domains", "bangs,glasses")
    assert added.code == 0, added.err
    second = int8_files(bundle)
    assert len(second) == 5
    assert (second.items() > first.items()) != ("calibrated again" in added.out)

    face = portrait(64)
    with Editor(bundle, "openvino") as quantised, Editor(bundle, "openvino", int8=False) as plain:
        assert ("INT8" in quantised.description, "INT8" in plain.description) == (True, False)
        assert 40 <= psnr(quantised.run(face, EDITS), plain.run(face, EDITS)) < float("inf")

    recalibrate = ("ccr-export", "--from-onnx", "--out", bundle, "--int8", "--calibration", folder)
    assert "finds none" in command(*recalibrate).err
    folder.mkdir()
    Image.fromarray(face[0, :, :40]).save(folder / "a.png")
    assert "square, aligned faces" in command(*recalibrate).err
    assert int8_files(bundle) == second
    Image.fromarray(portrait(100)[0]).save(folder / "a.png")
    assert command(*recalibrate).code == 0
    assert int8_files(bundle)["G"] != second["G"]


@needs_shared
def test_int8_calibrated_on_the_portrait_holds_for_real_faces(tmp_path):
    bundle = export_bundle(tmp_path / "bundle", "--fp16", "--domains", "bangs", "--int8")
    paths = sorted((SHARED / "faces" / "test" / "images").iterdir())[::125]
    faces = np.stack([np.array(Image.open(path)) for path in paths])
    with Editor(bundle, "openvino") as quantised, Editor(bundle, "onnxruntime-cpu") as exact:
        scores = list(map(psnr, quantised.run(faces, EDITS[1:2]), exact.run(faces, EDITS[1:2])))
    assert 40 <= min(scores) <= max(scores) < 60
