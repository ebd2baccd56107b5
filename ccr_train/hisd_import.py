"""HiSD's weights -> the weights of `ccr_train.hisd`, which give the same results."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ccr_runtime.errors import BundleError
from ccr_train import hisd
from ccr_train.checkpoint import Checkpoint
from ccr_train.hisd_files import read_config, read_generator
from ccr_train.model import FaceEditor, Provenance

LICENCE = "CC BY-NC-SA 4.0 (HiSD, Li et al., CVPR 2021): non-commercial use only"

_BLOCK_GAIN = 2**-0.5  # HiSD's factor on the sum of a block's shortcut and branch
# Along one axis, how much of each of the three taps goes into each new tap.
_THEN_POOL = torch.tensor([[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 1]]) / 2
_AFTER_UPSAMPLING = torch.tensor(
    [[[1.0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]]
)  # for each of two outputs


def read_hisd(checkpoint: Path, config: Path) -> Checkpoint:
    settings = read_config(config)
    weights = _Weights(read_generator(checkpoint), f"{config} does not describe {checkpoint}")
    with torch.device("meta"):  # a wrong config must not allocate before it is compared with the tensors
        model = hisd.build(settings)
    weights.fill(model, settings)
    if not all(tensor.isfinite().all() for tensor in model.parameters()):
        raise BundleError(f"{checkpoint} has non-finite weights; its training diverged")
    return Checkpoint(model.eval(), Provenance(f"HiSD, imported from {checkpoint.name}", LICENCE))


def _assign(layer: nn.Module, **tensors: Tensor) -> None:
    layer.load_state_dict(tensors, assign=True)


class _Weights:
    """HiSD's tensors, each checked against the config as it is taken."""

    def __init__(self, tensors: dict[str, Tensor], mismatch: str) -> None:
        self._tensors = tensors
        self._mismatch = mismatch
        self._taken: set[str] = set()

    def fill(self, model: FaceEditor, config: hisd.HisdConfig) -> None:
        self._stack(model.encoder, "encoder")
        self._stack(model.generator, "decoder")
        head, shape = f"extractors.model.{len(config.extractor) + 1}", (len(config.domains), config.style_dim)
        for tag, name in enumerate(config.domains):
            domain: Any = model.domain(name)
            self._translator(domain.translator, f"translators.{tag}", config.style_dim)
            self._dense_stack(domain.mapper.shared, f"mappers.{tag}.pre_model")
            for attribute, layers in enumerate(domain.mapper.heads):
                self._dense_stack(layers, f"mappers.{tag}.post_models.{attribute}")
            self._stack(domain.extractor.trunk, "extractors.model")
            weight = self._take(f"{head}.weight", shape[0] * shape[1], config.extractor[-1], 1, 1)
            bias = self._take(f"{head}.bias", shape[0] * shape[1])
            _assign(domain.extractor.head, weight=weight.view(*shape, -1)[tag], bias=bias.view(shape)[tag])
        for key in self._tensors:
            if key not in self._taken:
                raise BundleError(f"{self._mismatch}: it has no place for the checkpoint's {key}")

    def _take(self, key: str, *shape: int) -> Tensor:
        if key not in self._tensors:
            raise BundleError(f"{self._mismatch}: it needs {key}, which the checkpoint lacks")
        tensor = self._tensors[key]
        if tensor.shape != shape:
            raise BundleError(f"{self._mismatch}: {key} has the shape {tuple(tensor.shape)}, not {shape}")
        self._taken.add(key)
        return tensor.detach().float().contiguous()

    def _copy(self, layer: nn.Module, key: str, gain: float = 1.0) -> None:
        parts = {
            name: gain * self._take(f"{key}.{name}", *part.shape) for name, part in layer.named_parameters()
        }
        _assign(layer, **parts)

    def _stack(self, layers: nn.Module, key: str) -> None:
        for index, layer in enumerate(layers.children()):
            if isinstance(layer, nn.Conv2d):
                self._copy(layer, f"{key}.{index}")
            else:
                self._block(layer, f"{key}.{index}")

    def _dense_stack(self, layers: nn.Sequential, key: str) -> None:
        index, suffix = 0, ""
        for layer in layers:
            if isinstance(layer, nn.ReLU):
                suffix = ".linear"
            else:
                self._copy(layer, f"{key}.{index}{suffix}")
                index, suffix = index + 1, ""

    def _block(self, block: Any, key: str) -> None:
        width = block.conv2.in_channels
        weight = self._take(f"{key}.conv1.weight", width, block.conv1.in_channels, 3, 3)
        bias = self._take(f"{key}.conv1.bias", width)
        if isinstance(block, hisd.DownBlock):
            weight = _THEN_POOL @ weight @ _THEN_POOL.T
        elif isinstance(block, hisd.UpBlock):
            weight = torch.einsum("ayi,oqij,bxj->oabqyx", _AFTER_UPSAMPLING, weight, _AFTER_UPSAMPLING)
            weight = weight.flatten(0, 2)
        # A normalisation takes away the bias before it.
        _assign(block.conv1, weight=weight, **({} if block.conv1.bias is None else {"bias": bias}))
        self._copy(block.conv2, f"{key}.conv2", _BLOCK_GAIN)
        self._copy(block.shortcut, f"{key}.sc", _BLOCK_GAIN)
        for norm, name in ((block.norm1, f"{key}.in1"), (block.norm2, f"{key}.in2")):
            if isinstance(norm, hisd.Norm):
                shape = norm.weight.shape[:3]
                _assign(
                    norm,
                    **{part: self._take(f"{name}.{part}", *shape)[..., None] for part in ("weight", "bias")},
                )

    def _translator(self, translator: Any, key: str, style_dim: int) -> None:
        self._copy(translator.stem, f"{key}.model.0")
        for index, block in enumerate(translator.blocks, start=1):
            self._block(block, f"{key}.model.{index}")
        self._copy(
            translator.attention, f"{key}.masks.0", gain=-1.0
        )  # HiSD's gate is open where ours is shut
        self._copy(translator.shift, f"{key}.features.0")
        _assign(translator.scale, weight=torch.zeros(translator.scale.weight.shape), bias=-torch.ones(1))

        norms = [norm for block in translator.blocks for norm in (block.norm1, block.norm2)]
        layers = [(layer, offset) for norm in norms for layer, offset in ((norm.bias, 0), (norm.gain, 1))]
        sizes = [layer.out_features for layer, _ in layers]
        weight = self._take(f"{key}.style_to_params.weight", sum(sizes), style_dim)
        bias = self._take(f"{key}.style_to_params.bias", sum(sizes))
        for index, (layer, offset) in enumerate(layers):
            rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
            _assign(layer, weight=weight[rows], bias=bias[rows] + offset)
