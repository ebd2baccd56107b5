import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from ccr_bench.quality import measures
from ccr_bench.quality.evaluation import LATENT, PIXELS, Evaluation
from ccr_bench.quality.measures import MEASURES, Similarity
from ccr_runtime import Editor, Reverse
from ccr_train.data.faces import Source, load_faces, read_domains
from ccr_train.data.table import read_table
from ccr_train.judge import ResNet18
from support import command, random_faces
from training_support import write_faces


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("data") / "faces", 12, seed=1)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    torch.manual_seed(0)
    save_file(ResNet18().state_dict(), folder / "resnet.safetensors")
    options = ["--backbone", folder / "resnet.safetensors", "--size", 64, "--steps", 40, "--batch", 8]
    out = folder / "judge.safetensors"
    result = command(
        "ccr-train", "classifier", "--data", write_faces(folder / "faces"), "--out", out, *options
    )
    assert result.code == 0, result.err
    return out


def quality(data, bundle, folder, *options, code=0):
    outputs = ["--json", folder / "report.json", "--sheet", folder / "sheet.png"]
    result = command(
        "ccr-bench", "quality", "--data", data, "--bundle", bundle, "--offline", *outputs, *options
    )
    assert result.code == code, result.err
    return (json.loads((folder / "report.json").read_text()) if code == 0 else None), result


def test_report_table_and_sheet(data, tiny_bundle, judge, tmp_path):
    report, result = quality(
        data, tiny_bundle, tmp_path, "--judge", judge, "--masks", data.with_name("masks")
    )
    assert (
        report["run"]["faces"] == 12 and report["run"]["strength"] == 1 and report["run"]["judge"]["sha256"]
    )
    assert [edit["faces"] for edit in report["edits"].values()] == [8, 8, 8, 6, 6, 6, 6]
    # The judge knows the drawn faces, so doing nothing adds no attribute and leaves none to remove.
    assert np.mean([edit["real"] for edit in report["edits"].values()]) > 0.9
    assert report["paths"]["EAC, order 2"]["do nothing"]["per_domain"] < 0.1
    assert report["paths"]["RAC"]["do nothing"]["per_domain"] > 0.9
    assert all(edit["outside_levels"] > 0 for edit in report["edits"].values())
    assert list(report["similarity"]) == list(MEASURES) and len(MEASURES) == 12
    assert len(report["similarity"]["PSNR"]["values"]) == 5
    assert "LPIPS is unavailable" in result.out and "hair=blond" in result.out
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width == 19 * 128


def test_no_strength_means_no_change_and_no_judge_means_no_accuracy(data, tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--strength", 0, "--measure", "mse", "--latent-only", "--limit", 6, "--domain", "bangs"]
    report, result = quality(data, tiny_bundle, tmp_path, *options, "--domain", "Glasses")
    errors = report["similarity"]["MSE"]["values"]
    assert errors["orders, latent"] == 0 and errors["reversal, latent"] == errors["no edit"] > 0
    assert {edit["outside_levels"] for edit in report["edits"].values()} == {0}
    assert {edit["accuracy"] for edit in report["edits"].values()} == {None}
    assert "ccr-train classifier" in result.out


def test_the_measured_paths_are_the_runtimes_literal_paths(data, tiny_bundle):
    with Editor(tiny_bundle) as editor:
        table = read_table(data)
        faces = load_faces(
            table, read_domains(table, list(editor.domains), editor.domains), Source(data), 64, print
        )
        evaluation = Evaluation(editor, faces, {}, None, Similarity([], True), [LATENT, PIXELS], 0, 1.0)
        evaluation.add(rows := np.arange(4))
        steps = [evaluation.step(name, rows) for name in editor.domains]
        undo = [Reverse(name) for name in reversed(editor.domains)]
        for title, path in {"order 1": steps, "order 2": steps[::-1], "reversed": steps + undo}.items():
            for suffix in ("", ", pixels"):
                expected = editor.run(faces.pixels[rows], path, through_pixels=bool(suffix))
                assert np.abs(evaluation.sheet[title + suffix].astype(int) - expected).max() <= 1


def test_each_measure_moves_in_its_stated_direction():
    reference = np.asarray(Image.fromarray(random_faces(1, 24)[0]).resize((192, 192)))[None]
    noise = np.random.default_rng(0).normal(size=reference.shape)
    similarity = Similarity(list(MEASURES), offline=True)
    for name, amount in (("near", 3), ("far", 30)):
        similarity.add(name, (reference + amount * noise).clip(0, 255).astype(np.uint8), reference)
    measured = {name: result for name, result in similarity.summary().items() if "values" in result}
    assert set(measured) >= {"MSE", "RMSE", "PSNR", "UQI", "SSIM", "MS-SSIM", "VIF"}
    for name, result in measured.items():
        assert (result["values"]["near"] > result["values"]["far"]) == (result["better"] == "higher"), name
    assert measured["RMSE"]["values"]["near"] == pytest.approx(3, abs=0.2)
    assert measured["PSNR"]["values"]["near"] == pytest.approx(20 * np.log10(255 / 3), abs=0.5)


def test_a_measure_that_cannot_load_is_unavailable(monkeypatch):
    def no_network():
        raise OSError("no route")

    monkeypatch.setitem(measures.MEASURES, "LPIPS", measures.Measure("lower", no_network, True))
    monkeypatch.setitem(sys.modules, "piq", None)
    assert Similarity(["LPIPS", "VSI"], offline=False).summary() == {
        "LPIPS": {"better": "lower", "unavailable": "cannot be loaded (no route)"},
        "VSI": {"better": "higher", "unavailable": "needs the 'measures' extra"},
    }


def test_no_output_replaces_an_input(data, tiny_bundle, tiny_checkpoint_path, tmp_path):
    assert "replace" in quality(data, tiny_bundle, tmp_path, "--sheet", data / "0.png", code=2)[1].err
    assert (
        "replace"
        in quality(data, tiny_bundle, tmp_path, "--json", tiny_bundle / "manifest.json", code=2)[1].err
    )
    assert (
        "not a judge" in quality(data, tiny_bundle, tmp_path, "--judge", tiny_checkpoint_path, code=1)[1].err
    )
    assert command("ccr-train", "classifier", "--data", data, "--out", tiny_checkpoint_path).code == 2
