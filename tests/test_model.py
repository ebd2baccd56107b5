import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ccr_runtime import BundleError, UsageError, fusion
from ccr_train.checkpoint import load_checkpoint
from ccr_train.model import fuse, to_tensor
from ccr_train.network import NetworkConfig, build
from support import SHARED, needs_shared, tiny_checkpoint, tiny_model


@needs_shared
@torch.no_grad()
def test_the_network_reproduces_the_starting_weights_outputs():
    expected = {
        name: torch.from_numpy(value) for name, value in np.load(SHARED / "weights/expected.npz").items()
    }
    model = build(load_checkpoint().model.config)
    model.load_state_dict(load_file(SHARED / "weights/start.safetensors"))
    picture = to_tensor(expected["face_uint8_hwc"][None])
    latent = model.encoder(picture)
    found = {"latent": latent, "reconstruction": model.generator(latent)}
    for name, attribute in (("hair", "blond"), ("bangs", "with"), ("glasses", "with")):
        domain, attributes = model.domain(name), model.config.domains[name]
        one_hot = torch.eye(len(attributes))[[attributes.index(attribute)]]
        style = found[f"style_{name}_{attribute}"] = domain.mapper(expected["noise"], one_hot)
        found[f"style_{name}_extracted"] = domain.extractor(picture)
        found[f"attention_logit_{name}"] = domain.translator(latent, style)[0]
        latent = domain(latent, style)
    found |= {
        "latent_after_hair_bangs_glasses": latent,
        "output_after_hair_bangs_glasses": model.generator(latent),
    }
    assert set(expected) - set(found) == {"face_uint8_hwc", "noise"}
    for name, value in found.items():
        assert (value - expected[name]).abs().max() < 1e-3, name


def test_both_fusions_are_the_papers_formula():
    latent, attention, scale, shift = torch.randn(4, 2, 5, 3, 7, generator=torch.Generator().manual_seed(0))
    attention = 4 * attention[:, :1]
    keep = torch.sigmoid(attention)
    paper = keep * latent + (1 - keep) * ((1 + scale) * latent + shift)
    for strength in (0.0, 0.4, 1.0):
        expected = torch.lerp(latent, paper, strength)
        twin = fusion.fuse(*(value.numpy() for value in (latent, attention, scale, shift)), strength)
        np.testing.assert_allclose(twin, expected, atol=1e-5)
        np.testing.assert_allclose(fuse(latent, (attention, scale, shift), strength), expected, atol=1e-5)


def test_a_checkpoint_describes_itself(tmp_path):
    model = tiny_model({"Lächeln": ["nein", "ja", "sehr"]}, style_dim=24, fusion="affine")
    loaded = load_checkpoint(tiny_checkpoint(tmp_path / "model.safetensors", model)).model
    assert loaded.config == model.config
    assert all(torch.equal(value, loaded.state_dict()[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-100], "is cut"),
        (lambda content: b"", "is cut"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "SHA-256"),
    ],
)
def test_damaged_checkpoints_are_refused(tiny_checkpoint_path, tmp_path, damage, cause):
    path = tmp_path / "damaged.safetensors"
    path.write_bytes(damage(tiny_checkpoint_path.read_bytes()))
    with pytest.raises(BundleError, match=cause):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda description: description.update(version=99), "upgrade CCR"),
        (lambda description: description["config"].update(width=10**6), "damaged"),
        (lambda description: description["config"].update(architecture="other"), "damaged"),
        (lambda description: description.clear(), "damaged"),
    ],
)
def test_wrong_descriptions_are_refused(tiny_checkpoint_path, tmp_path, change, cause):
    with safe_open(tiny_checkpoint_path, "pt") as file:
        description = json.loads(file.metadata()["ccr"])
    change(description)
    save_file(load_file(tiny_checkpoint_path), tmp_path / "x.safetensors", {"ccr": json.dumps(description)})
    with pytest.raises(BundleError, match=cause):
        load_checkpoint(tmp_path / "x.safetensors")


@pytest.mark.parametrize(
    "domains", [{"../up": ["a"]}, {"hair": ["a", "A"]}, {"hair": ["Reverse"]}, {"train": ["a"]}]
)
def test_unusable_names_are_refused(domains):
    with pytest.raises(UsageError):
        build(NetworkConfig(domains, size=64, width=4, translator_width=4))
