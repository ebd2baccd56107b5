"""The canvas's exact properties, and how its edits land in the photo."""

import io
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from ccr_bench.photo import measure_photo
from ccr_runtime import Editor, Forward, PhotoError, Style, UsageError
from ccr_runtime.photos import read_rgb
from ccr_runtime.photos.colour import profile_for_primaries
from ccr_runtime.photos.patches import make_patch, paste
from ccr_runtime.photos.reading import read_photo
from ccr_runtime.photos.samples import PORTRAIT
from ccr_runtime.recipe import Recipe
from photo_support import PHOTOS, decoded, difference, encoded, head, pair, portrait
from support import DOMAINS, needs_shared

EDITS = [("hair", "black"), ("bangs", "with"), ("glasses", "with")]


@pytest.fixture(scope="module")
def tiny(tiny_bundle):
    with Editor(tiny_bundle, "onnxruntime") as editor:
        yield editor


@pytest.fixture(scope="module")
def real(embedded_bundle):
    with Editor(embedded_bundle, "onnxruntime") as editor:
        yield editor


def edited(editor, photo, edits=EDITS, **options):
    canvas = editor.open(photo, **options)
    for edit in edits:
        canvas.set(*edit)
    return canvas


def pixels(canvas):
    return canvas.result().array()


def test_no_edits_and_no_strength_give_the_source(tiny):
    canvas = tiny.open(PORTRAIT)
    assert np.array_equal(canvas.render(), portrait())
    assert np.array_equal(canvas.set("hair", "blond", strength=0).render(), portrait())
    assert not np.array_equal(canvas.set("hair", "blond").render(), portrait())


def test_any_order_gives_the_same_file(tiny):
    assert (
        len({edited(tiny, head(), order).result().encode() for order in itertools.permutations(EDITS)}) == 1
    )


actions = st.tuples(
    st.sampled_from(list(DOMAINS)), st.none() | st.integers(0, 1), st.sampled_from([0, 0.5, 1])
)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(actions, min_size=3, max_size=8))
def test_the_picture_depends_on_the_edits_and_not_on_their_history(tiny, history):
    canvas, fresh = tiny.open(head()), tiny.open(head())
    for domain, choice, strength in history:
        if choice is None:
            canvas.remove(domain)
        else:
            canvas.set(domain, DOMAINS[domain][choice], seed=choice, strength=strength)
        canvas.result().encode("bmp")
    for domain, (choice, strength) in {domain: rest for domain, *rest in history}.items():
        if choice is not None:
            fresh.set(domain, DOMAINS[domain][choice], seed=choice, strength=strength)
    assert np.array_equal(pixels(canvas), pixels(fresh))


def test_changing_the_last_edit_runs_only_that_step_and_g(tiny):
    canvas = edited(tiny, head())
    canvas.render()
    with (
        mock.patch.object(tiny, "encode", wraps=tiny.encode) as encode,
        mock.patch.object(tiny, "translate", wraps=tiny.translate) as translate,
        mock.patch.object(tiny, "decode", wraps=tiny.decode) as decode,
    ):
        canvas.set("glasses", "with", seed=2).render()
        canvas.attention("bangs")
        canvas.render()
    assert (encode.call_count, translate.call_count, decode.call_count) == (0, 1, 1)


def test_every_kind_of_input_gives_one_result_and_is_left_alone(tiny, tmp_path):
    image, path = head(), tmp_path / "Фото é.PNG"
    image.save(path)
    array = np.array(image)
    results = [edited(tiny, photo).result() for photo in (path, str(path), path.read_bytes(), image, array)]
    assert len({result.encode("png") for result in results}) == 1
    assert np.array_equal(image, head()) and np.array_equal(array, head())


def test_results_do_not_change_with_the_canvas_or_each_other(tiny):
    canvas = edited(tiny, head())
    first, expected = canvas.result(), pixels(canvas)
    canvas.render().paste("red", (0, 0, 99, 99))
    canvas.clear().set("hair", "brown").result().encode()
    assert np.array_equal(first.array(), expected)
    assert np.array_equal(canvas.clear().render(), head())


def test_threads_share_an_editor_and_a_canvas(tiny):
    shared = edited(tiny, head())

    def work(index):
        return (shared if index % 2 else edited(tiny, head())).result().encode()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(16))) == {shared.result().encode()}


def test_a_recipe_gives_the_same_bytes_without_its_reference(tiny, tmp_path):
    canvas = (
        tiny.open(pair(), face=1)
        .set("HAIR", "Blond", seed=3, strength=0.8)
        .set("glasses", reference=PORTRAIT)
    )
    canvas.save_recipe(tmp_path / "recipe.json")
    text = (tmp_path / "recipe.json").read_text()
    assert len(text) < 1000
    assert json.loads(text)["edits"]["hair"] == {"attribute": "blond", "seed": 3, "strength": 0.8}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "recipe.json").write_text(text, encoding)
        other = tiny.open(pair()).set("bangs", "with").load_recipe(tmp_path / "recipe.json")
        assert np.array_equal(pixels(other), pixels(canvas))


@pytest.mark.parametrize(
    "text",
    [
        "[",
        '{"version": 2}',
        '{"face": 0}',
        '{"edits": {"hair": {"atribute": "blond"}}}',
        '{"edits": {"hair": {}}}',
        '{"edits": {"hair": {"attribute": "blond"}, "nose": {"attribute": "long"}}}',
        '{"edits": {"hair": {"attribute": "blond"}, "Hair": {"attribute": "black"}}}',
        '{"edits": {"hair": {"attribute": "blond", "strength": 1e30}}}',
        '{"edits": {"hair": {"style": [[1], [1, 2]]}}}',
        '{"edits": {"hair": {"style": []}}}',
        json.dumps({"edits": {"hair": {"style": [[1] * 16] * 2}}}),
        json.dumps({"edits": {"hair": {"style": [[1] * 16], "model": "other"}}}),
    ],
)
def test_a_bad_recipe_changes_nothing(tiny, text):
    canvas = edited(tiny, head())
    before = canvas.recipe()
    with pytest.raises(UsageError):
        canvas.apply(Recipe.from_json(text))
    assert canvas.recipe() == before


def test_wrong_calls_are_refused_at_once(tiny, tmp_path):
    head().save(tmp_path / "me.png")
    canvas = tiny.open(tmp_path / "me.png")
    for call in (
        lambda: canvas.set("hair", "green"),
        lambda: canvas.set("hair"),
        lambda: canvas.set("hair", "blond", seed=0.5),
        lambda: canvas.set("hair", style=Style("bangs", np.ones(16))),
        lambda: canvas.remove("nose"),
        lambda: canvas.attention("hair"),
        lambda: canvas.select(0),
        lambda: canvas.result(max_side=0),
        lambda: canvas.save(tmp_path / "out.pdf"),
        lambda: canvas.save(tmp_path / "me.png"),
        lambda: canvas.run([Forward("hair", "blond")] * 257),
    ):
        with pytest.raises(UsageError):
            call()
    with pytest.raises(PhotoError, match="no face 2"):
        canvas.select(2)
    assert [path.name for path in tmp_path.iterdir()] == ["me.png"] and not canvas.edits


def test_each_face_is_edited_alone_and_all_is_their_sum(real):
    canvas, source = edited(real, pair(), EDITS[:1]), np.asarray(pair())
    largest, left, right, both = (pixels(canvas.select(face)) for face in ("largest", 1, 2, "all"))
    assert np.array_equal(largest, right)
    assert np.array_equal(left[:, 280:], source[:, 280:]) and np.array_equal(right[:, :220], source[:, :220])
    assert difference(left, source).max() > 50
    assert difference(both, left.astype(int) + right - source).max() <= 1


def test_an_edit_is_local_and_its_attention_shows_where(real):
    canvas = edited(real, PORTRAIT, [("glasses", "with")])
    changed, attention = (
        difference(pixels(canvas), portrait()).max(axis=2),
        np.asarray(canvas.attention("glasses")),
    )
    assert changed[85:125, 185:265].max() > 60 and attention[104, 224] > 200
    near = cv2.dilate((attention > 10).view(np.uint8), np.ones((25, 25))) > 0
    assert not changed[~near].any() and near.mean() < 0.1


def test_fine_detail_survives_a_recolouring(real):
    smooth = np.asarray(portrait().crop((96, 0, 352, 256)).resize((1280, 1280)))
    grain = np.random.default_rng(0).integers(-6, 7, (1280, 1280, 1))
    canvas = edited(real, (smooth + grain).clip(0, 255).astype(np.uint8), [("hair", "blond")])
    hair = np.asarray(canvas.attention("hair")) > 230
    result = pixels(canvas).mean(axis=2)
    assert difference(pixels(canvas), smooth)[hair].mean() > 8
    assert np.corrcoef((result - cv2.blur(result, (3, 3)))[hair], grain[hair, 0])[0, 1] > 0.85


def test_a_removed_frame_leaves_no_sharp_ghost():
    large = np.full((1024, 1024, 3), 180, np.uint8)
    cv2.circle(large, (512, 512), 250, (20, 20, 20), 7)
    photo, to_photo = read_photo(large), np.array([[4.0, 0, 1.5], [0, 4, 1.5]])
    small = photo.view(to_photo, (256, 256))
    patch = make_patch(small, 180 - small.astype(np.float32), to_photo)
    assert difference(photo.with_tiles(paste(photo, [patch])).pixels, 180).max() < 8


@needs_shared
def test_long_hair_changes_colour_beyond_the_crop_with_no_line(real):
    path = PHOTOS / "faces/woman_long_hair.png"
    canvas = edited(real, path, [("hair", "blond")])
    lighter = (read_rgb(canvas.render()).astype(float) - read_rgb(path)).mean(axis=2)
    assert not np.asarray(canvas.attention("hair"))[660:].any()
    for columns in (np.s_[170:220], np.s_[500:560]):
        profile = lighter[520:740, columns].mean(axis=1)
        assert profile.min() > 0.5 * profile[:60].mean() > 15
        assert np.abs(profile[8:] - profile[:-8]).max() < 0.2 * profile.mean()
    assert np.abs(lighter[740:, 330:400]).mean() < 1  # the shirt


def test_every_mode_gets_the_edit_that_rgb_gets(real):
    def result(photo):
        content = edited(real, photo, EDITS[:1]).result().encode()
        return read_photo(content), read_rgb(content)

    _, expected = result(head())
    p3 = profile_for_primaries(12)
    wide = ImageCms.profileToProfile(
        head(), ImageCms.createProfile("sRGB"), ImageCms.getOpenProfile(io.BytesIO(p3))
    )
    inks = np.asarray(head().convert("CMYK")).copy()
    inks[..., 3] = inks[..., :3].min(axis=2)  # black ink in place of the three, as printers' files have it
    inks[..., :3] = (inks[..., :3] - inks[..., 3:]) * 255.0 / np.maximum(255 - inks[..., 3:], 1)
    for photo, mode, bits in [
        (encoded(wide, icc_profile=p3), "RGB", 8),
        (encoded(Image.frombytes("CMYK", head().size, inks.tobytes()), "TIFF"), "CMYK", 8),
        (np.asarray(head(), np.uint16) * 257, "RGB", 16),
    ]:
        saved, srgb = result(photo)
        assert (saved.mode, saved.origin.bits) == (mode, bits)
        assert difference(srgb, expected).mean() < 0.15 * difference(expected, head()).mean()

    grey, as_grey = result(head().convert("L"))
    _, as_rgb = result(head().convert("L").convert("RGB"))
    assert grey.mode == "L" and difference(as_grey, as_rgb).max() <= 2
    assert as_grey.mean() < np.mean(head().convert("L")) - 3


def test_alpha_and_low_bits_pass_through_an_edit(tiny):
    source = np.asarray(portrait().convert("RGBA"), np.uint16) << 8
    source |= np.random.default_rng(0).integers(0, 256, source.shape, np.uint16)
    source[40:60, 200:240, 3] = 0
    result = pixels(edited(tiny, source))
    assert np.array_equal(result[..., 3], source[..., 3])
    assert np.array_equal(result[40:60, 200:240], source[40:60, 200:240])
    assert np.array_equal(result[:, 480:], source[:, 480:]) and not np.array_equal(result, source)


def test_a_preview_looks_like_the_picture_made_smaller(real):
    canvas = edited(real, portrait().resize((1500, 1500)), EDITS[::2])
    preview = decoded(canvas.result(max_side=400).encode())
    assert difference(preview, canvas.render().resize((400, 400)))[:160, 100:260].mean() < 2
    assert canvas.attention("hair", max_side=400).size == (400, 400)


def test_reverse_brings_each_face_back_towards_its_own_source(real):
    source = pair()
    source.paste(edited(real, source, [("hair", "brown")], face=1).render())
    changed = edited(real, source, EDITS[:1], face="all").render()
    restored = real.open(changed, face="all").reverse("hair", source)
    assert len(restored.edits["hair"].style.values) == 2
    for half in (np.s_[:, :240], np.s_[:, 240:]):
        assert (
            difference(restored.render(), source)[half].mean()
            < 0.75 * difference(changed, source)[half].mean()
        )


def test_the_benchmark_reports_every_stage(tiny):
    timings = measure_photo(tiny, PORTRAIT, repeats=1)
    assert {"decode", "detect", "align", "model", "paste", "encode", "total", "baseline"} <= set(timings)
    assert min(timings.values()) > 0
