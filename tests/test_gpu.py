"""Every GPU backend against the reference backend.

With a GPU these run on the embedded model. `test_kernels.py` also runs them in Triton's interpreter, on a
small model, by naming its bundle in CCR_TEST_EMULATE.
"""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ccr_runtime import BackendError, Editor, Forward, Reverse, UsageError, gpu
from ccr_runtime.fusion import fuse, psnr
from ccr_runtime.gpu import pipeline
from support import command, random_faces, random_path

EMULATE = os.environ.get("CCR_TEST_EMULATE")
MAX_BATCH = 2 if EMULATE else 32
ODD_BATCH = MAX_BATCH + 1 if EMULATE else 43

if not EMULATE:
    try:
        gpu.open_device(0).close()
    except BackendError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error}", allow_module_level=True)

only_emulated = pytest.mark.skipif(not EMULATE, reason="looks inside the emulated device")
only_real = pytest.mark.skipif(bool(EMULATE), reason="needs a real GPU")


@pytest.fixture(scope="module")
def bundle(request, tmp_path_factory):
    if not EMULATE:
        yield request.getfixturevalue("embedded_bundle")
        return
    import emulated_gpu
    from ccr_export.cuda import compiler, tiles
    from ccr_export.gpu_targets import GpuTargets
    from ccr_export.targets import Targets, build_targets
    from ccr_export.writer import editing
    from ccr_runtime.bundle import Bundle

    folder = shutil.copytree(EMULATE, tmp_path_factory.mktemp("emulated") / "bundle")
    with (
        mock.patch.object(compiler, "compile_variant", emulated_gpu.uncompiled),
        mock.patch.object(gpu, "open_device", emulated_gpu.EmulatedDevice),
        mock.patch.dict(tiles._FAMILIES["default"], blocks=1),  # the interpreter's time goes by the block
        mock.patch("ccr_runtime.backends.ort_cuda.OrtCudaBackend", emulated_gpu.CpuLibraryBackend),
    ):
        with editing(folder) as writer:
            for compiled in folder.glob("glue/*"):
                compiled.unlink()
            targets = Targets(GpuTargets(["cuda"], [], False, "fp16"))
            writer.commit(build_targets(writer, Bundle.open(folder), targets, print).manifest)
        yield folder


@pytest.fixture(scope="module")
def reference(bundle):
    with Editor(bundle, "onnxruntime-cpu") as editor:
        yield editor


@pytest.fixture(scope="module", params=["cuda", "onnxruntime-cuda", *([] if EMULATE else ["tensorrt"])])
def editor(request, bundle):
    # Interpreting the probe's 20 paths takes half a minute, and the tests below cover the same ground.
    unprobed = (
        mock.patch("ccr_runtime.backends.check_once")
        if EMULATE and request.param == "cuda"
        else nullcontext()
    )
    try:
        with unprobed:
            opened = Editor(bundle, request.param, max_batch=MAX_BATCH)
    except BackendError as error:
        if EMULATE or not any(word in str(error) for word in ("extra", "sm_80 or later")):
            raise
        pytest.skip(str(error))
    with opened:
        yield opened


@pytest.fixture(scope="module")
def faces(reference):
    portrait = reference.bundle.read_arrays(reference.bundle.manifest.probe)["face"]
    shifted = np.concatenate([np.roll(portrait, shift, axis=2) for shift in range(ODD_BATCH)])
    return shifted ^ (random_faces(ODD_BATCH, reference.size) & 7)


def to_gpu(array):
    if EMULATE:
        from emulated_gpu import EmulatedArray

        return EmulatedArray(array.copy(order="K"))
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch.from_numpy(array).cuda()  # keeps a dense array's strides


def test_every_engine_matches_the_reference(editor, reference, faces):
    latent = reference.encode(faces)
    picture = reference.decode(latent)
    assert psnr(reference.decode(editor.encode(faces)), picture) >= 50
    assert psnr(editor.decode(latent), picture) >= 50
    for domain, attributes in editor.domains.items():
        mapped = [by.sample_style(domain, attributes[-1], 3).values for by in (editor, reference)]
        np.testing.assert_allclose(*mapped, atol=0.02)
        np.testing.assert_allclose(
            *(by.extract_style(domain, faces).values for by in (editor, reference)), atol=0.02
        )
        step = Forward(
            domain, style=reference.sample_style(domain, attributes[-1], range(len(faces))), strength=0.7
        )
        (edited, attention), (expected, expected_attention) = (
            by.translate(latent, step) for by in (editor, reference)
        )
        assert psnr(reference.decode(edited), reference.decode(expected)) >= 50
        assert psnr(reference.decode(latent), reference.decode(expected)) < 50, "the edit must be visible"
        np.testing.assert_allclose(attention, expected_attention, atol=0.02)


@pytest.mark.parametrize("seed", range(2 if EMULATE else 12))
def test_random_paths_match_the_reference(editor, reference, faces, seed):
    batch = faces[: [ODD_BATCH, 1, 8, 3][seed % 4]]
    path = random_path(np.random.default_rng(seed), editor.domains, 3 if EMULATE else 10, len(batch))
    edited, expected = (by.run(batch, path, through_pixels=seed % 3 == 1) for by in (editor, reference))
    assert psnr(edited, expected) >= 50


def test_a_replayed_graph_takes_new_styles_and_strengths(editor, reference, faces):
    for seed, strength in enumerate((1.0, 0.2, -0.8)):
        path = [Forward("hair", "blond", seed=seed, strength=strength)]
        assert psnr(editor.run(faces[:1], path), reference.run(faces[:1], path)) >= 50


def test_gpu_arrays_of_any_strides_stay_on_the_device(editor, faces):
    path = [] if EMULATE and editor.backend == "cuda" else [Reverse("hair")]
    expected = editor.run(faces, path)
    planar = np.ascontiguousarray(faces.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
    assert np.array_equal(editor.run(to_gpu(planar), path).numpy(), expected)
    dense = to_gpu(faces)
    assert editor.run(dense, path, out=dense) is dense
    assert np.array_equal(dense.numpy() if EMULATE else dense.cpu().numpy(), expected)


@pytest.mark.filterwarnings("ignore:overflow")
def test_overflow_raises_and_the_next_call_is_clean(editor, faces):
    before = editor.run(faces[:1], [])
    with pytest.raises(BackendError, match="non-finite"):
        editor.run(faces[:1], [Forward("hair", "blond", strength=1e9)])
    assert np.array_equal(editor.run(faces[:1], []), before)


def test_threads_get_the_serial_results(editor, faces):
    def edit(seed):
        return editor.run(faces[seed % 2][None], [Forward("hair", "blond", seed=seed)])

    seeds = range(2 if EMULATE else 64)
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal(list(pool.map(edit, seeds)), [edit(seed) for seed in seeds])


@pytest.mark.parametrize(("channels", "side", "per_channel"), [(5, 7, False), (3, 19, True)])
def test_the_fused_kernel_matches_its_twin_at_odd_sizes(bundle, channels, side, per_channel):
    from ccr_export.cuda.calls import Program, fuse_call
    from ccr_export.cuda.compiler import PORTABLE_ARCHITECTURE, packed_plan
    from ccr_runtime.gpu.plan import LoadedPlan

    depths = {
        "latent": channels,
        "attention": channels if per_channel else 1,
        "scale": 1 if per_channel else channels,
        "shift": channels,
    }
    rng = np.random.default_rng(0)
    arrays = {
        name: (3 * rng.standard_normal((3, depth, side, side))).astype(np.float16)
        for name, depth in depths.items()
    }
    arrays["attention"].flat[:2] = 6e4, -6e4
    expected = fuse(**arrays, strength=0.6)
    arrays["strength"] = np.float32([0.6])
    content = packed_plan(
        {("fuse", 1): [fuse_call("fp16", depths, side**2)]}, Program([]), PORTABLE_ARCHITECTURE
    )
    with closing(gpu.open_device(0)) as device, device:
        buffers = {name: device.allocate(array.nbytes) for name, array in arrays.items()}
        for name, array in arrays.items():
            device.copy(buffers[name], array.ctypes.data, array.nbytes)
        LoadedPlan(device, content, {}).enqueue("fuse", 3, buffers)
        device.copy(arrays["latent"].ctypes.data, buffers["latent"], expected.nbytes)
        device.synchronize()
    np.testing.assert_allclose(arrays["latent"], expected, rtol=1e-3, atol=1e-5)


def test_tuning_stores_a_tile_that_later_exports_use(bundle, reference, monkeypatch, tmp_path):
    import onnx

    from ccr_export.cuda import calls, lower, tiles, tune

    monkeypatch.setenv("CCR_CACHE", str(tmp_path))
    monkeypatch.setattr(tune, "CANDIDATES", 2)
    program = calls.Program(
        lower.lower(onnx.load_from_string(reference.bundle.onnx("hair.FM.mapper")), "mapper")
    )
    problem = program.calls[0].problem(1)
    slow, fast = tiles.Tile(16, 16, 32, 4, 1), tiles.Tile(16, 32, 32, 4, 1)
    with mock.patch.object(tiles.Tiling, "candidates", return_value=[slow, fast]):
        del program.calls[1:]
        tune.tune([program], tiles.Tiling(89), print)
    with mock.patch.object(tiles.Tiling, "candidates", side_effect=AssertionError("the rule was asked")):
        assert tiles.Tiling(89).choose(problem) in ([fast] if EMULATE else [slow, fast])


@only_emulated
def test_the_cache_of_graphs_is_bounded(editor, faces, monkeypatch):
    device = editor.engines.device
    monkeypatch.setattr(device, "synchronize", lambda: device.queue.clear())
    monkeypatch.setattr(editor.engines, "enqueue", lambda *_, **__: None)
    allocated, replays = device.allocated_bytes, device.replays
    for length in range(2 * pipeline.CACHED_GRAPHS):
        for _ in range(2):
            editor.run(faces[:1], [Forward("hair", "blond")] * length)
    assert device.replays - replays >= 2 * pipeline.CACHED_GRAPHS
    assert device.live_graphs <= pipeline.CACHED_GRAPHS
    assert device.allocated_bytes == allocated


@only_emulated
def test_auto_passes_over_cuda_on_a_v100_and_says_why(bundle, monkeypatch):
    monkeypatch.setattr("emulated_gpu.EmulatedDevice.architecture", 70)
    monkeypatch.setattr("ccr_runtime.backends.check_once", lambda *_: None)
    with Editor(bundle) as editor:
        assert editor.backend == "onnxruntime-cuda"
        assert "sm_80 or later" in editor.skipped["cuda"]
        assert "v100" in editor.skipped["tensorrt"]


@only_emulated
def test_kernels_for_another_gpu_are_refused_with_the_command(bundle, monkeypatch):
    monkeypatch.setattr("emulated_gpu.EmulatedDevice.architecture", 90)
    with pytest.raises(BackendError, match=r"ccr-export --from-onnx --out .* --target cuda --arch sm_90"):
        Editor(bundle, "cuda")


@only_emulated
def test_the_probe_stops_a_wrong_engine(bundle, monkeypatch):
    import emulated_gpu

    load = emulated_gpu.CpuLibraryBackend.load_engines

    def swapped(backend):
        name = load(backend)
        backend.engines["hair.translator"] = backend.engines["bangs.translator"]
        return name

    monkeypatch.setattr(emulated_gpu.CpuLibraryBackend, "load_engines", swapped)
    with pytest.raises(BackendError, match=r"hair\.translator failed the bundle's probe"):
        Editor(bundle, "onnxruntime-cuda", max_batch=1)


def test_a_closed_backend_refuses_work(bundle, faces, monkeypatch):
    monkeypatch.setattr("ccr_runtime.backends.check_once", lambda *_: None)
    editor = Editor(bundle)
    engines = editor.engines
    editor.close()
    with pytest.raises(UsageError, match="closed"):
        engines.encode(faces)


@only_real
def test_work_queued_on_the_apps_stream_comes_first(editor, faces):
    source = to_gpu(faces[:1])
    import torch

    side = torch.cuda.Stream()
    for stream in (None, side.cuda_stream):
        late = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            late.copy_(source)
        assert np.array_equal(editor.run(late, [], stream=stream).numpy(), editor.run(faces[:1], []))


@only_real
@pytest.mark.parametrize("library", ["torch", "pycuda"])
def test_the_examples_run(bundle, library, tmp_path):
    pytest.importorskip(library)
    script = Path(__file__).parents[1] / "examples" / f"embed_{library}.py"
    subprocess.run([sys.executable, script, bundle], cwd=tmp_path, check=True)
    assert (tmp_path / "edited.png").exists()


@only_real
def test_the_latency_table_has_device_times(bundle):
    result = command("ccr-bench", "latency", "--bundle", bundle, "--batch", "1")
    assert result.code == 0, result.err
    assert "device" in result.out
