import copy

import pytest
import torch
from safetensors.torch import save_file

from ccr_runtime import Editor
from ccr_train.checkpoint import load_checkpoint
from ccr_train.judge import ResNet18
from ccr_train.recipe import PAPER_LOSSES
from ccr_train.step import Stepper
from support import export_bundle, tiny_checkpoint, tiny_model
from training_support import changed_parts, fit, logged, write_faces


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_faces(tmp_path_factory.mktemp("data") / "faces")


@pytest.fixture(scope="module")
def autoencoder(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("autoencoder")
    fit(data, run, "--stage", 1, "--size", 64, "--width", 4, "--steps", 150, "--rate", 4, "--domain", "smile")
    return run


def test_three_stages_from_nothing_use_all_five_losses(data, tmp_path):
    fit(data, tmp_path, "--size", 64, "--width", 4, "--steps", 30, "--masks", data.with_name("masks"))
    steps = logged(tmp_path, "training")
    assert [entry["phase"] for entry in steps][-1] == "paths" and steps[-1]["step"] == 30
    assert {entry["phase"] for entry in steps} == {"encoder and generator", "warm start", "domains", "paths"}
    assert all(steps[-1][loss] != 0 for loss in (*PAPER_LOSSES, "critic"))
    assert load_checkpoint(tmp_path / "best.safetensors").model.config.domains == {
        "hair": ["black", "blond", "brown"],
        "bangs": ["without", "with"],
        "glasses": ["without", "with"],
    }
    assert (tmp_path / "samples" / "0000030.jpg").is_file() and list((tmp_path / "tensorboard").iterdir())


def test_stages_one_and_two_learn(data, autoencoder, tmp_path):
    first, *_, last = logged(autoencoder, "validation")
    assert last["reconstruction"] < first["reconstruction"] / 3
    options = ["--domain", "smile", "--stage", 2, "--method", "supervised", "--steps", 150, "--rate", 6]
    fit(data, tmp_path, "--from", autoencoder / "last.safetensors", *options)
    first, *_, last = logged(tmp_path, "validation")
    assert last["pairs"] < first["pairs"] * 0.7 and last["miss"] < first["miss"] * 0.7


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        (["--stage", 2, "--domain", "bangs"], {"bangs"}),
        (["--stage", 3, "--domain", "bangs", "--domain", "hair"], {"bangs", "hair"}),
        (["--method", "supervised", "--domain", "glasses"], {"glasses"}),
        (["--stage", 2, "--domain", "bangs", "--precision", "bf16"], {"bangs"}),
        (["--stage", 2, "--domain", "bangs", "--precision", "fp16", "--method", "supervised"], {"bangs"}),
    ],
)
def test_frozen_parts_do_not_move(data, tiny_checkpoint_path, tmp_path, options, parts):
    fit(data, tmp_path, "--from", tiny_checkpoint_path, "--steps", 2, *options)
    assert changed_parts(tiny_checkpoint_path, tmp_path / "last.safetensors") == parts


def test_each_step_updates_exactly_the_parts_on_its_path(data, tmp_path, monkeypatch):
    step, seen = Stepper.step, set()

    def watched(self, plan, batch, rate):
        before = copy.deepcopy(self.model.state_dict())
        losses = step(self, plan, batch, rate)
        assert changed_parts(before, self.model.state_dict()) == set(plan.path or ["encoder", "generator"])
        seen.add(len(plan.path))
        return losses

    monkeypatch.setattr(Stepper, "step", watched)
    fit(data, tmp_path, "--size", 64, "--width", 4, "--stage", 1, "--stage", 3, "--steps", 18)
    assert seen >= {0, 2, 3}


def test_a_new_domain_joins_an_existing_bundle(data, tmp_path):
    start = tiny_checkpoint(tmp_path / "start.safetensors", tiny_model({"bangs": ["without", "with"]}))
    bundle = export_bundle(tmp_path / "bundle", "--checkpoint", start)
    before = {path: path.read_bytes() for path in bundle.rglob("*") if path.is_file()}
    fit(data, tmp_path / "run", "--from", start, "--domain", "smile", "--steps", 4)
    trained = tmp_path / "run" / "last.safetensors"
    assert load_checkpoint(trained).provenance.licence == load_checkpoint(start).provenance.licence
    export_bundle(bundle, "--checkpoint", trained, "--domains", "smile")
    assert [path.name for path, old in before.items() if path.read_bytes() != old] == ["manifest.json"]
    assert all("smile" in path.name for path in bundle.rglob("*") if path.is_file() and path not in before)
    with Editor(bundle) as editor:
        assert list(editor.domains) == ["bangs", "smile"]


@pytest.mark.parametrize(
    ("fusion", "unused"), [("attention", None), ("affine", "attention"), ("none", "attention")]
)
def test_fusion_ablations(data, autoencoder, tmp_path, fusion, unused):
    start = autoencoder / "last.safetensors"
    fit(data, tmp_path, "--from", start, "--fusion", fusion, "--domain", "smile", "--stage", 2, "--steps", 3)
    before, after = (load_checkpoint(path).model for path in (start, tmp_path / "last.safetensors"))
    old, new = before.domain("smile").translator, after.domain("smile").translator
    assert after.config.fusion == fusion
    assert old.attention.weight.equal(new.attention.weight) == (unused == "attention")
    scale, shift = new.affine.weight.chunk(2)
    assert shift.any() and bool(scale.any()) == (fusion == "affine")


def test_the_identity_ablation_changes_the_encoder(data, tmp_path):
    torch.manual_seed(0)
    save_file(ResNet18().state_dict(), backbone := tmp_path / "resnet.safetensors")
    options = ["--stage", 1, "--size", 64, "--width", 4, "--steps", 2, "--backbone", backbone]
    fit(data, tmp_path / "plain", *options)
    fit(data, tmp_path / "identity", *options, "--weight", "identity=100")
    runs = [tmp_path / name / "last.safetensors" for name in ("plain", "identity")]
    assert changed_parts(*runs) == {"encoder", "generator"}


def test_a_dry_run_writes_nothing(data, tmp_path):
    result = fit(data, tmp_path / "run", "--size", 64, "--width", 4, "--dry-run")
    assert all(f"stage {stage}" in result.out for stage in (1, 2, 3))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stage", 1], "retrain every domain"),
        (["--size", 128], "trained with size 64"),
        (["--fusion", "affine"], "trained with fusion full"),
        (["--weight", "beauty=1"], "unknown loss"),
        (["--weight", "style=nan"], "LOSS=NUMBER"),
        (["--weight", "identity=1"], "leaves out"),
        (["--rate", "inf"], "finite"),
        (["--region", "bangs=1,2"], "--region takes"),
        (["--domain", "../up=smile"], "letters"),
        (["--domain", "hair", "--method", "supervised"], "no region"),
    ],
)
def test_wrong_calls(data, tiny_checkpoint_path, tmp_path, options, message):
    assert message in fit(data, tmp_path, "--from", tiny_checkpoint_path, *options, code=2).err
