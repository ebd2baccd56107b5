import gc
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ccr_runtime import BackendError, Editor, Forward, Reverse, Style, UsageError
from ccr_runtime.fusion import psnr, to_faces
from ccr_runtime.steps import MAX_STEPS, noise
from ccr_train import model as torch_model
from ccr_train.checkpoint import load_checkpoint
from support import DOMAINS, random_faces, random_path

FACES = random_faces(3)
BLOND = Forward("hair", "blond")

strengths = st.floats(-0.5, 1.5)
forwards = st.sampled_from(list(DOMAINS)).flatmap(
    lambda domain: st.builds(
        Forward, st.just(domain), st.sampled_from(DOMAINS[domain]), seed=st.integers(), strength=strengths
    )
)
paths = st.lists(
    forwards | st.builds(Reverse, st.sampled_from(list(DOMAINS)), strength=strengths), max_size=5
)
quick = settings(max_examples=20, derandomize=True, deadline=None)


@pytest.fixture(scope="module")
def editor(tiny_bundle):
    with Editor(tiny_bundle, "onnxruntime-cpu") as opened:
        yield opened


@pytest.fixture(scope="module")
def model(tiny_checkpoint_path):
    return load_checkpoint(tiny_checkpoint_path).model.requires_grad_(False)


@quick
@given(path=paths, through_pixels=st.booleans())
def test_any_path_matches_the_checkpoint(editor, model, path, through_pixels):
    picture = torch_model.to_tensor(torch.from_numpy(FACES))
    latent = model.encoder(picture)
    for index, step in enumerate(path):
        domain, attributes = model.domain(step.domain), DOMAINS[step.domain]
        if isinstance(step, Reverse):
            style = domain.extractor(picture)
        else:
            one_hot = torch.eye(len(attributes))[[attributes.index(step.attribute)]]
            style = domain.mapper(torch.from_numpy(noise(step.domain, step.seed, 8))[None], one_hot)
        if through_pixels and index:
            latent = model.encoder(torch_model.to_tensor(torch_model.to_faces(model.generator(latent))))
        latent = domain(latent, style, step.strength)
    expected = torch_model.to_faces(model.generator(latent)).numpy()
    assert psnr(editor.run(FACES, path, through_pixels=through_pixels), expected) >= 50


@quick
@given(path=paths)
def test_a_face_does_not_depend_on_its_batch_or_on_idle_steps(editor, path):
    padded = [Forward("bangs", "with", strength=0), *path]
    assert np.array_equal(editor.run(FACES, path)[1:2], editor.run(FACES[1:2], padded))


def test_styles_are_reusable_and_can_differ_by_face(editor):
    sampled = editor.sample_style("HAIR", "Blond", seed=[4, 5, 6])
    together = editor.run(FACES, [Forward("hair", style=sampled)])
    assert np.array_equal(together[2:], editor.run(FACES[2:], [Forward("hair", "blond", seed=6)]))
    assert not np.array_equal(together[2:], editor.run(FACES[2:], [Forward("hair", "blond", seed=4)]))
    by_reference = editor.run(FACES, [Forward("bangs", reference=FACES[0])])
    assert np.array_equal(
        by_reference, editor.run(FACES, [Forward("bangs", style=editor.extract_style("bangs", FACES[:1]))])
    )
    assert np.array_equal(by_reference, editor.run(FACES, [Reverse("bangs", source=FACES[:1])]))


def test_the_single_stages_add_up_to_a_path(editor):
    latent, attention = editor.translate(editor.encode(FACES), BLOND)
    assert np.array_equal(to_faces(editor.decode(latent)), editor.run(FACES, [BLOND]))
    assert attention.shape == (3, 8, 8)
    assert 0 <= attention.min() < attention.max() <= 1


def test_noise_is_fixed_for_ever_and_standard_normal():
    np.testing.assert_allclose(noise("hair", 0, 3), [-0.8859155, 1.8594085, 0.1939032], atol=1e-6)
    assert np.array_equal(noise("Hair", 7, 8), noise("hair", 7, 8))
    assert not np.array_equal(noise("bangs", 7, 8), noise("hair", 7, 8))
    many = noise("hair", 1, 50_000)
    assert abs(many.mean()) < 0.02
    assert abs(many.std() - 1) < 0.02


def test_strided_read_only_and_empty_batches(editor):
    flipped = FACES[::-1, :, ::-1]
    flipped.flags.writeable = False
    assert np.array_equal(editor.run(flipped, [BLOND]), editor.run(flipped.copy(), [BLOND]))
    assert editor.run(FACES[:0], [BLOND]).shape == FACES[:0].shape


def test_out_may_be_the_input_or_overlap_it(editor):
    path = [BLOND, Reverse("hair")]
    faces = FACES.copy()
    assert editor.run(faces, path, out=faces) is faces
    assert np.array_equal(faces, editor.run(FACES, path))
    faces = FACES.copy()
    assert np.array_equal(editor.run(faces[:2], path, out=faces[1:]), editor.run(FACES[:2], path))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.run(FACES, [Forward("hat", "red")]), "choose from hair, bangs, glasses"),
        (lambda e: e.run(FACES, [Forward("hair", "red")]), "choose from black, blond, brown"),
        (lambda e: e.run(FACES, [Forward("hair", 1)]), "choose from black"),
        (lambda e: e.run(FACES.astype(np.float32), []), "uint8"),
        (lambda e: e.run(FACES[:, :32], []), "Editor.open"),
        (lambda e: e.run(FACES, BLOND), "list of Forward"),
        (lambda e: e.run(FACES, ["hair"]), "must be a Forward"),
        (lambda e: e.run(FACES, [BLOND] * (MAX_STEPS + 1)), "at most 256"),
        (lambda e: e.run(FACES, iter(lambda: BLOND, None)), "at most 256"),
        (lambda e: e.run(FACES, [Forward("hair", "blond", seed=[1, 2])]), "2 styles for 3 faces"),
        (lambda e: e.run(FACES, [Forward("hair", "blond", seed=0.5)]), "whole number"),
        (lambda e: e.run(FACES, [Forward("hair", style=e.sample_style("bangs", "with"))]), "of its own"),
        (lambda e: e.run(FACES, [], out=FACES[:1].copy()), "`out` must"),
        (lambda e: e.translate(e.encode(FACES), Reverse("hair")), "needs its `source`"),
        (lambda e: e.decode(FACES), "expected a latent"),
        (lambda e: Forward("hair"), "exactly one"),
        (lambda e: Forward("hair", "blond", reference=FACES), "exactly one"),
        (lambda e: Forward("hair", "blond", strength=float("nan")), "finite"),
        (lambda e: Style("hair", [float("inf")]), "finite"),
    ],
)
def test_wrong_calls_say_what_is_wrong(editor, call, message):
    with pytest.raises(UsageError, match=message):
        call(editor)


def test_the_longest_path_runs_and_overflow_raises(editor):
    assert editor.run(FACES[:1], [Forward("hair", "blond", strength=0.01)] * MAX_STEPS).std() > 0
    with pytest.raises(BackendError, match="non-finite"):
        editor.run(FACES, [Forward("hair", "blond", strength=1e30)] * 3)


def test_threads_get_the_serial_results_and_own_them(editor):
    work = [
        (FACES[: 1 + seed % 3], random_path(np.random.default_rng(seed), DOMAINS, 4)) for seed in range(48)
    ]
    serial = [editor.run(*job).copy() for job in work]
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda job: editor.run(*job), work))
    assert all(np.array_equal(*pair) for pair in zip(serial, threaded, strict=True))


def test_memory_is_flat_over_random_paths(tiny_bundle, monkeypatch):
    monkeypatch.setattr("ccr_runtime.editor.CACHED_STYLES", 16)
    rng, used = np.random.default_rng(0), []
    with Editor(tiny_bundle, "onnxruntime-cpu") as editor:
        tracemalloc.start()
        for _ in range(2):
            for _ in range(150):
                editor.run(FACES[:1], random_path(rng, DOMAINS, 3))
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert used[1] - used[0] < 30_000


def test_use_after_close_is_a_clear_error(tiny_bundle):
    with Editor(tiny_bundle) as editor:
        edited = editor.run(FACES, [BLOND])
    editor.close()
    for call in (
        lambda: editor.run(FACES, []),
        lambda: editor.sample_style("hair", "blond"),
        lambda: editor.open(FACES[0]),
    ):
        with pytest.raises(UsageError, match="closed"):
            call()
    assert edited.std() > 0


def test_a_named_backend_runs_or_fails_and_auto_says_why(tiny_bundle, monkeypatch):
    def no_gpu(ordinal):
        raise BackendError("no NVIDIA driver was found")

    monkeypatch.setattr("ccr_runtime.gpu.open_device", no_gpu)
    with Editor(tiny_bundle) as editor:
        assert editor.backend.startswith(("openvino", "onnxruntime"))
        assert editor.skipped["cuda"] == editor.skipped["tensorrt"] == "no NVIDIA driver was found"
    with pytest.raises(BackendError, match="the cuda backend cannot run: no NVIDIA driver"):
        Editor(tiny_bundle, "cuda")
    with pytest.raises(UsageError, match="choose from auto"):
        Editor(tiny_bundle, "vulkan")


def test_a_cpu_editor_refuses_gpu_arrays(editor):
    class OnGpu:
        __cuda_array_interface__ = FACES.__array_interface__

    with pytest.raises(UsageError, match="runs on the CPU"):
        editor.run(OnGpu(), [])


def test_loading_writes_nothing_to_the_bundle_prints_nothing_and_needs_no_cache(
    tiny_bundle, tmp_path, monkeypatch, capfd
):
    folder = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    (tmp_path / "file").touch()
    monkeypatch.setenv("CCR_CACHE", str(tmp_path / "file" / "cache"))
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    with Editor(folder) as editor:
        editor.run(FACES, [BLOND])
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    assert capfd.readouterr() == ("", "")


def test_the_apps_signal_handlers_survive_editors_closed_in_any_order(tiny_bundle):
    script = f"""
import gc, signal
from ccr_runtime import Editor
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
editors = [Editor({str(tiny_bundle)!r}) for _ in range(2)]
for editor in editors:
    editor.sample_style("hair", "blond")
while editors:
    editors.pop(0).close()
    gc.collect()
signal.raise_signal(signal.SIGTERM)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "handled\n")
