"""`ccr-edit`."""

import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from ccr_runtime import Editor, Forward, Reverse
from ccr_runtime.photos import read_rgb
from photo_support import difference, encoded, head, pair, portrait
from support import command, random_faces


@pytest.fixture(scope="module")
def editor(tiny_bundle):
    with Editor(tiny_bundle, "onnxruntime") as editor:
        yield editor


@pytest.fixture
def edit(tiny_bundle, tmp_path, monkeypatch):
    """Runs the command in a folder that holds me.png."""
    monkeypatch.chdir(tmp_path)
    head().save("me.png")
    return lambda line, *more: command(
        "ccr-edit", *line.split(), *more, "--bundle", tiny_bundle, "--backend", "onnxruntime"
    )


def files():
    return sorted(os.path.join(root, name)[2:] for root, _, names in os.walk(".") for name in names)  # noqa: PTH118


def save_faces(folder, faces, suffix=".png"):
    folder.mkdir()
    for index, face in enumerate(faces):
        Image.fromarray(face).save(folder / f"{index:02}{suffix}")


def test_it_gives_the_canvass_bytes_in_any_order(edit, editor, tmp_path):
    portrait().save("friend.jpg")
    canvas = (
        editor.open("me.png")
        .set("hair", "blond", seed=4, strength=0.5)
        .set("glasses", reference="friend.jpg")
    )
    for edits in ("-e HAIR=Blond -e glasses=@friend.jpg", "-e glasses=@friend.jpg -e hair=blond"):
        result = edit(f"me.png {edits} --seed 4 --strength hair=0.5 -o out.png --save-recipe r.json")
        assert (result.code, result.err) == (0, "") and "wrote out.png" in result.out
        assert (tmp_path / "out.png").read_bytes() == canvas.result().encode()
    assert edit("me.png --recipe r.json -o again.png").code == 0
    assert (tmp_path / "again.png").read_bytes() == canvas.result().encode()


def test_literal_paths_on_photos(edit, editor):
    steps = [Forward("glasses", "with"), Forward("hair", "blond"), Reverse("glasses")]
    results = []
    for option, through_pixels in (("--in-order", False), ("--through-pixels", True)):
        assert edit(f"me.png -e glasses=with -e hair=blond -e glasses=reverse {option} -o out.png").code == 0
        results.append(read_rgb("out.png"))
        assert np.array_equal(
            results[-1], editor.open("me.png").run(steps, through_pixels=through_pixels).array()
        )
    assert not np.array_equal(*results)


def test_reverse_from_a_source_photo(edit, editor):
    portrait().save("original.png")
    assert edit("me.png -e hair=reverse --source original.png -o out.png").code == 0
    assert np.array_equal(
        read_rgb("out.png"), editor.open("me.png").set("hair", reference="original.png").render()
    )


def test_faces_are_chosen_by_number(edit, editor):
    pair().save("two.png")
    for face, note in ((1, "face 1 of 2"), ("all", "2 faces")):
        assert note in edit(f"two.png -e hair=blond --face {face} -o out.png").out
        assert np.array_equal(
            read_rgb("out.png"), editor.open("two.png", face=face).set("hair", "blond").render()
        )


@pytest.mark.parametrize(
    ("options", "order", "through_pixels"),
    [("", [1, 0], False), ("--in-order", [0, 1], False), ("--in-order --through-pixels", [0, 1], True)],
)
def test_aligned_is_editor_run(edit, editor, tmp_path, options, order, through_pixels):
    faces = random_faces(35)
    save_faces(tmp_path / "in", faces, ".bmp")
    assert edit(f"in -e glasses=@in/03.bmp -e hair=blond --aligned {options} -o out --format png").code == 0
    steps = [Forward("glasses", reference=faces[3:4]), Forward("hair", "blond")]
    expected = editor.run(faces, [steps[index] for index in order], through_pixels=through_pixels)
    assert difference([read_rgb(f"out/{index:02}.png") for index in range(35)], expected).max() <= 1


def test_aligned_sources_are_matched_by_stem(edit, editor, tmp_path):
    faces, sources = random_faces(3), random_faces(3, seed=1)
    save_faces(tmp_path / "in", faces)
    save_faces(tmp_path / "originals", sources, ".BMP")
    (tmp_path / "originals/01.BMP").unlink()
    result = edit("in -e hair=reverse --source originals --aligned -o out")
    assert result.code == 1 and "no pictures named 01" in result.err
    expected = editor.run(faces[::2], [Reverse("hair", sources[::2])])
    assert difference([read_rgb("out/00.png"), read_rgb("out/02.png")], expected).max() <= 1


def test_one_bad_file_stops_no_other(edit, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    good = ["Фото é 1.JPEG", "z [bold].webp"]
    for name in good:
        head().save(folder / name)
    (folder / "cut.jpg").write_bytes(encoded(head(), "JPEG")[:3000])
    (folder / "text\x1b[2J\n.png").write_text("no picture")
    Image.new("RGB", (64, 64)).save(folder / "blank.png")
    for ignored in ("notes.txt", "._cut.jpg"):
        (folder / ignored).write_text("")
    result = edit("in absent.jpg -e hair=blond -o out")
    assert result.code == 1 and "2 of 6 written" in result.out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(good)
    assert len(result.err.splitlines()) == 4 and "\x1b" not in result.err
    assert all(cause in result.err for cause in ("no face", "cut short", "not a picture", "No such file"))


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("me.png -o out.png", 2, "at least one edit"),
        ("me.png -e hair -o out.png", 2, "DOMAIN=ATTRIBUTE"),
        ("me.png -e nose=long -o out", 2, "hair, bangs, glasses"),
        ("me.png -e hair=green -o out", 2, "black, blond, brown"),
        ("me.png -e hair=blond -e Hair=black -o out.png", 2, "--in-order"),
        ("me.png -e hair=reverse -o out.png", 2, "--source"),
        ("me.png -e hair=blond --source me.png -o out.png", 2, "only for"),
        ("me.png -e hair=blond --face 0 -o out.png", 2, "from 1"),
        ("me.png -e hair=blond --strength nan -o out.png", 2, "finite"),
        ("me.png -e hair=blond --strength 99 -o out.png", 2, "between"),
        ("me.png -e hair=blond --strength bangs=1 -o out.png", 2, "no bangs edit"),
        ("me.png -e hair=blond -o out.pdf", 2, "unknown picture format"),
        ("me.png -e hair=blond -o out.jpg --format png", 2, "does not match"),
        ("me.png b.png -e hair=blond -o out.png", 2, "need a folder"),
        ("me.png -e hair=blond -o me.png", 2, "overwrite the input"),
        (". -e hair=blond -o .", 2, "overwrite the input"),
        ("b.png -e hair=@me.png -o me.png", 2, "overwrite the input"),
        ("me.png -e hair=blond -o out.png --save-recipe me.png", 2, "overwrite the input"),
        ("me.png ME.jpg -e hair=blond -o out --format png", 2, "would both be saved"),
        ("me.png -e hair=blond --face 2 -o out.png", 1, "no face 2"),
        ("me.png -e hair=@absent.jpg -o out.png", 1, "No such file"),
        ("me.png -e hair=blond -o absent/out.png", 1, "no such folder"),
        ("me.png -e hair=blond --aligned -o out.png", 1, "no aligned square"),
    ],
)
def test_errors_are_short_and_write_nothing(edit, line, code, message):
    result = edit(line)
    assert result.code == code and message in result.err and len(result.err.splitlines()) == 1
    assert files() == ["me.png"] and np.array_equal(read_rgb("me.png"), head())


def test_a_link_to_an_input_is_that_input(edit, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    assert edit("me.png -e hair=blond -o link").code == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs file size limits and a pseudo-terminal")
def test_a_failed_write_keeps_the_old_output_and_the_bar_shows(edit, tiny_bundle, tmp_path):
    head().save("small.jpg")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/me.png").write_text("old")
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (40000, 40000))\n"
        "from ccr_runtime.edit_cli import main\n"
        "try: main()\n"
        "finally: print('torch' in sys.modules)"
    )
    options = [
        "me.png",
        "small.jpg",
        "-e",
        "hair=blond",
        "-o",
        "out",
        "--backend",
        "onnxruntime",
        "--bundle",
        tiny_bundle,
    ]
    screen, terminal = os.openpty()
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, *options],
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
        while part := stream.read(4096):
            shown += part
    assert result.returncode == 1 and b"File too large" in shown and b"2/2" in shown
    assert "wrote out/small.jpg" in result.stdout and result.stdout.endswith("False\n")
    assert files() == ["me.png", "out/me.png", "out/small.jpg", "small.jpg"]
    assert (tmp_path / "out/me.png").read_text() == "old"
