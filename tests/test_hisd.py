"""Importing HiSD models."""

import pickle
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import onnx
import pytest
import torch
import yaml
from PIL import Image
from torch.nn import functional

from ccr_runtime import Editor, Forward
from ccr_runtime.bundle import Bundle
from ccr_runtime.fusion import psnr, to_levels
from ccr_runtime.steps import noise
from ccr_train.checkpoint import load_checkpoint
from ccr_train.hisd import normalise
from ccr_train.model import to_tensor
from support import SHARED, command, export_bundle, needs_shared, random_faces

CONFIG = {
    "new_size": 36,  # the extractor meets an odd side
    "noise_dim": 5,
    "style_dim": 7,
    "encoder": {"channels": [16, 64]},
    "decoder": {"channels": [64, 24]},
    "translators": {"channels": [64, 72]},
    "extractors": {"channels": [4, 6, 5, 9]},
    "mappers": {"pre_channels": [10, 11], "post_channels": [11, 12, 13]},
    "tags": [{"name": "Hair Colour", "attributes": [{"name": "no"}, {"name": 2}, {"name": "red"}]}],
}


def random_generator():
    """A state dict in HiSD's format, for CONFIG."""
    shapes = {}

    def layer(key, inputs, outputs, *kernel, bias=True):
        shapes[f"{key}.weight"] = (outputs, inputs, *kernel)
        if bias:
            shapes[f"{key}.bias"] = (outputs,)

    def block(key, inputs, middle, outputs, norms=False):
        layer(f"{key}.conv1", inputs, middle, 3, 3)
        layer(f"{key}.conv2", middle, outputs, 3, 3)
        layer(f"{key}.sc", inputs, outputs, 1, 1, bias=False)
        for name, width in (("in1", inputs), ("in2", middle)) if norms else ():
            shapes[f"{key}.{name}.weight"] = shapes[f"{key}.{name}.bias"] = (1, width, 1)

    layer("encoder.0", 3, 16, 1, 1)
    block("encoder.1", 16, 16, 64, norms=True)
    block("decoder.0", 64, 24, 24, norms=True)
    layer("decoder.1", 24, 3, 1, 1)
    layer("extractors.model.0", 3, 4, 1, 1)
    for index, (inputs, outputs) in enumerate(pairwise([4, 6, 5, 9]), start=1):
        block(f"extractors.model.{index}", inputs, inputs, outputs)
    layer("extractors.model.5", 9, 7, 1, 1)
    layer("translators.0.model.0", 64, 64, 1, 1)
    block("translators.0.model.1", 64, 72, 72)
    layer("translators.0.style_to_params", 7, 2 * (64 + 72))
    layer("translators.0.features.0", 72, 64, 1, 1)
    layer("translators.0.masks.0", 72, 64, 1, 1)
    layer("mappers.0.pre_model.0", 5, 10)
    layer("mappers.0.pre_model.1.linear", 10, 11)
    for attribute in range(3):
        layer(f"mappers.0.post_models.{attribute}.0.linear", 11, 12)
        layer(f"mappers.0.post_models.{attribute}.1.linear", 12, 13)
        layer(f"mappers.0.post_models.{attribute}.2", 13, 7)
    torch.manual_seed(0)
    weights = {key: torch.randn(shape) * max(np.prod(shape[1:]), 9) ** -0.5 for key, shape in shapes.items()}
    weights["translators.0.masks.0.bias"] -= 2  # mostly shut, as trained gates are
    return weights


def plain_edit(weights, picture, noise, attribute, reference):
    """The format's definition, with nothing folded: a sampled style, then one from `reference`."""

    def apply(key, x):
        weight, bias = weights[f"{key}.weight"], weights.get(f"{key}.bias")
        return functional.conv2d(x, weight, bias, padding="same") if x.ndim == 4 else x @ weight.T + bias

    def norm(x, gain, bias):
        x = (x - x.mean((2, 3), keepdim=True)) / (x.std((2, 3), keepdim=True) + 1e-5)
        return x * gain.view(1, -1, 1, 1) + bias.view(1, -1, 1, 1)

    def block(key, x, norms=(), up=1, down=1):
        def prepare(x, index):
            return functional.leaky_relu(norm(x, *norms[index]) if norms else x, 0.2)

        def enlarge(x):
            return x.repeat_interleave(up, 2).repeat_interleave(up, 3)

        hidden = functional.avg_pool2d(apply(f"{key}.conv1", enlarge(prepare(x, 0))), down)
        shortcut = functional.avg_pool2d(enlarge(apply(f"{key}.sc", x)), down)
        return (shortcut + apply(f"{key}.conv2", prepare(hidden, 1))) / 2**0.5

    def learned(key):
        return [(weights[f"{key}.in{n}.weight"], weights[f"{key}.in{n}.bias"]) for n in (1, 2)]

    post = f"mappers.0.post_models.{attribute}"
    sampled = apply("mappers.0.pre_model.0", noise)
    for key in ("mappers.0.pre_model.1.linear", f"{post}.0.linear", f"{post}.1.linear"):
        sampled = apply(key, sampled.relu())
    seen = apply("extractors.model.0", reference)
    for index in (1, 2, 3):
        seen = block(f"extractors.model.{index}", seen, down=2)
    z = block("encoder.1", apply("encoder.0", picture), learned("encoder.1"), down=2)
    for style in (apply(f"{post}.2", sampled), apply("extractors.model.5", seen.mean((2, 3), keepdim=True))):
        b1, w1, b2, w2 = apply("translators.0.style_to_params", style.flatten()).split([64, 64, 72, 72])
        h = block("translators.0.model.1", apply("translators.0.model.0", z), [(w1 + 1, b1), (w2 + 1, b2)])
        gate = apply("translators.0.masks.0", h).sigmoid()
        z = gate * apply("translators.0.features.0", h) + (1 - gate) * z
    return apply("decoder.1", block("decoder.0", z, learned("decoder.0"), up=2))


def run_import(folder, content=None, config=CONFIG):
    if not isinstance(content, bytes):
        content = content or {"gen": {}, "gen_test": random_generator()}
        torch.save(content, folder / "gen.pt", _use_new_zipfile_serialization=False)
    else:
        (folder / "gen.pt").write_bytes(content)
    text = config if isinstance(config, str) else yaml.safe_dump(config).replace("'no'", "no")
    (folder / "config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    arguments = [folder / "gen.pt", "--config", folder / "config.yaml", "--out", folder / "out.safetensors"]
    return command("ccr-train", "import-hisd", *arguments)


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hisd")
    result = run_import(folder)
    assert result.code == 0, result.err
    return folder / "out.safetensors"


@pytest.fixture(scope="module")
def bundle(imported):
    """The export itself checks true FP16 arithmetic on flat white, flat black and long paths."""
    return export_bundle(imported.parent / "bundle", "--fp16", "--checkpoint", imported)


@needs_shared
@torch.no_grad()
def test_every_stored_output_of_hisd_is_matched(tmp_path):
    peer, out = SHARED / "peer" / "hisd-small", tmp_path / "small.safetensors"
    command(
        "ccr-train", "import-hisd", peer / "gen_00000100.pt", "--config", peer / "config.yaml", "--out", out
    )
    model, expected = load_checkpoint(out).model, dict(np.load(peer / "expected.npz"))
    image, reference = (
        to_tensor(torch.tensor(np.array(Image.open(peer / f"{name}.png")))[None])
        for name in ("image", "reference")
    )
    noise, domains = torch.tensor(expected.pop("noise")), list(model.domains.values())
    styles = {
        "style_tag0_attribute0": domains[0].mapper(noise, torch.eye(2)[[0]]),
        "style_tag1_from_reference": domains[1].extractor(reference),
        "style_tag2_attribute1": domains[2].mapper(noise, torch.eye(3)[[1]]),
    }
    latent = chained = referenced = model.encoder(image)
    for domain, style in zip(domains, styles.values(), strict=True):
        chained, referenced = domain(chained, style), domain(referenced, domain.extractor(reference))
    ours = styles | {
        "latent": latent,
        "latent_after_tag0": domains[0](latent, styles["style_tag0_attribute0"]),
        "reconstruction": model.generator(latent),
        "output_after_tags_0_1_2": model.generator(chained),
        "output_all_tags_from_reference": model.generator(referenced),
    }
    assert ours.keys() == expected.keys()
    for name, values in ours.items():
        np.testing.assert_allclose(values, expected[name], atol=5e-5, err_msg=name)


@needs_shared
def test_an_untrained_model_exports_and_is_said_to_magnify_rounding(tmp_path):
    peer, out = SHARED / "peer" / "hisd-small", tmp_path / "small.safetensors"
    command(
        "ccr-train", "import-hisd", peer / "gen_00000100.pt", "--config", peer / "config.yaml", "--out", out
    )
    result = command(
        "ccr-export",
        "--checkpoint",
        out,
        "--fp16",
        "--domains",
        "bangs,eyeglasses",
        "--out",
        tmp_path / "bundle",
    )
    assert result.code == 0, result.err
    assert "magnifies any rounding" in result.out


def test_the_checkpoint_records_the_names_and_the_licence(imported):
    checkpoint = load_checkpoint(imported)
    assert checkpoint.model.config.domains == {"Hair_Colour": ["no", "2", "red"]}
    assert "CC BY-NC-SA" in checkpoint.provenance.licence


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_bundle_computes_what_the_format_defines(bundle, backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    face, reference = random_faces(2, 36)[:, None]
    pictures = [to_tensor(torch.tensor(one)) for one in (face, reference)]
    seeded = torch.tensor(noise("Hair_Colour", 0, 5))
    expected = plain_edit(random_generator(), pictures[0], seeded, 2, pictures[1])
    with Editor(bundle, backend) as editor:
        edited = editor.run(
            face, [Forward("hair_colour", "red"), Forward("hair_colour", reference=reference)]
        )
        assert psnr(edited, to_levels(expected.numpy())) > editor.engines.floor_db
        assert psnr(edited, editor.run(face, [])) < 40


def test_graphs_hold_no_shape_arithmetic(bundle):
    opened = Bundle.open(bundle)
    for engine in opened.manifest.engines:
        assert "Shape" not in {node.op_type for node in onnx.load_from_string(opened.onnx(engine)).graph.node}


def test_tensorrt_builds_every_engine(bundle):
    pytest.importorskip("tensorrt_rtx")
    manifest = Bundle.open(export_bundle(bundle, "--from-onnx", "--target", "tensorrt")).manifest
    assert {build.engine for build in manifest.builds if build.target == "tensorrt"} == set(manifest.engines)


def test_normalisation_survives_fp16_and_flat_maps():
    one, zero = torch.ones(1, 1, 1, 1), torch.zeros(1, 1, 1, 1)
    wild = 400 * torch.randn(1, 1, 32, 32, generator=torch.Generator().manual_seed(0))
    assert normalise(wild.half(), one.half(), zero.half()).float().std() == pytest.approx(1, abs=1e-3)
    assert not normalise(torch.full((1, 1, 250, 250), 3.3), one, zero).any()


def changed(**changes):
    return CONFIG | changes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (changed(style_dim=8), "style_to_params.weight has the shape (272, 7), not (272, 8)"),
        (
            changed(tags=[{"name": "a", "attributes": [{"name": "x"}]}]),
            "no place for the checkpoint's mappers",
        ),
        (changed(translators={"channels": [64, 72, 72]}), "needs translators.0.model.2"),
        (changed(decoder={"channels": [32, 24]}), "the decoder must start from"),
        (changed(new_size=35), "multiple of 2"),
        (changed(tags=CONFIG["tags"] * 2), "two tags have the same name"),
        (changed(encoder=None), "$.encoder"),
        ("tags: [", "not a usable HiSD config"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, config, message):
    result = run_import(tmp_path, config=config)
    assert (result.code, len(result.err.splitlines())) == (1, 1)
    assert message in result.err
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"dis": {"conv.0.weight": torch.ones(1)}}, "holds the discriminator"),
        ({name: {"state": {}, "param_groups": []} for name in ("dis", "gen")}, "optimiser's state"),
        ({"weight": torch.ones(1)}, "no `gen_test`"),
        ({"gen_test": random_generator() | {"encoder.0.bias": torch.full((16,), torch.nan)}}, "non-finite"),
        (b"<html>Not found</html>", "not a PyTorch checkpoint"),
        (pickle.dumps(1, protocol=2)[:-1], "is cut"),
    ],
    ids=range(6),
)
def test_a_wrong_file_is_named(tmp_path, content, message):
    result = run_import(tmp_path, content)
    assert (result.code, len(result.err.splitlines())) == (1, 1)
    assert message in result.err


def test_a_pickle_that_holds_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    result = run_import(tmp_path, {"gen_test": Payload()})
    assert result.code == 1
    assert "holds code" in result.err
    assert not (tmp_path / "ran").exists()


def test_the_output_cannot_overwrite_an_input(imported):
    source, config = imported.with_name("gen.pt"), imported.with_name("config.yaml")
    before = source.read_bytes()
    assert command("ccr-train", "import-hisd", source, "--config", config, "--out", source).code == 2
    assert source.read_bytes() == before
