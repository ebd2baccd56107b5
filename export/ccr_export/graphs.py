"""Torch modules -> ONNX graphs, through torch's exporter."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx
import onnxscript.optimizer
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from ccr_runtime import manifest
from ccr_runtime.manifest import Port, Precision
from ccr_train.model import FaceEditor

OPSET = 18
# Styles are tiny and are handed from engine to engine by the host, so they stay FP32 in every bundle.
_ALWAYS_FP32 = ("noise", "attribute", "style")

# Tracing takes seconds, and domains differ only in their weights: trace each structure once.
_traced: dict[str, onnx.ModelProto] = {}


@dataclass(frozen=True)
class Part:
    """The module behind one engine. Shapes leave out the batch."""

    module: nn.Module
    inputs: dict[str, tuple[int, ...]]
    outputs: tuple[str, ...]


def parts(model: FaceEditor) -> dict[str, Part]:
    config = model.config
    picture = {"picture": (3, config.size, config.size)}
    with torch.no_grad():
        latent = {"latent": tuple(model.encoder(torch.zeros(1, *picture["picture"])).shape[1:])}
    found = {
        manifest.ENCODER: Part(model.encoder, picture, ("latent",)),
        manifest.GENERATOR: Part(model.generator, latent, ("picture",)),
    }
    for name, attributes in config.domains.items():
        domain = model.domain(name)
        choice = {"noise": (config.noise_dim,), "attribute": (len(attributes),)}
        found[manifest.mapper(name)] = Part(domain.mapper, dict(choice), ("style",))
        found[manifest.extractor(name)] = Part(domain.extractor, picture, ("style",))
        found[manifest.translator(name)] = Part(
            domain.translator, latent | {"style": (config.style_dim,)}, ("attention", "scale", "shift")
        )
    return found


class _InPrecision(nn.Module):
    def __init__(self, part: Part, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = copy.deepcopy(part.module).to(dtype)
        self.dtype = dtype
        self.returns_style = part.outputs == ("style",)

    def forward(self, *inputs: Tensor) -> object:
        result = self.net(*(value.to(self.dtype) for value in inputs))
        return result.float() if self.returns_style else result


def to_onnx(model: FaceEditor, part: Part, precision: Precision) -> onnx.ModelProto:
    module = _InPrecision(part, torch.float16 if precision == "fp16" else torch.float32).eval()
    settings = {key: value for key, value in vars(model.config).items() if key != "domains"}
    structure = repr((settings, module, part.inputs, precision))
    if structure not in _traced:
        _traced[structure] = _trace(module, part)
    graph = copy.deepcopy(_traced[structure])
    weights = module.state_dict()
    for tensor in graph.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name].numpy(), tensor.name))
    with _quiet():
        graph = onnxscript.optimizer.optimize(graph)
    return graph


def _trace(module: _InPrecision, part: Part) -> onnx.ModelProto:
    examples = tuple(
        torch.zeros(2, *shape, dtype=torch.float32 if name in _ALWAYS_FP32 else module.dtype)
        for name, shape in part.inputs.items()
    )
    batch = torch.export.Dim("batch")
    with _quiet():
        program = torch.onnx.export(
            module,
            examples,
            input_names=list(part.inputs),
            output_names=list(part.outputs),
            dynamic_shapes=(tuple({0: batch} for _ in examples),),
            opset_version=OPSET,
            optimize=False,  # folding constants now would bake this domain's weights in
            verbose=False,
        )
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    body = graph.graph
    # The exporter's notes hold stack traces with local paths, and would make equal exports differ.
    for annotated in (
        graph,
        body,
        *body.node,
        *body.input,
        *body.output,
        *body.value_info,
        *body.initializer,
    ):
        del annotated.metadata_props[:]
    for port in (*body.input, *body.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    return graph


@contextmanager
def _quiet() -> Iterator[None]:
    """Torch's exporter warns about packages and options that we do not use."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def describe_ports(graph: onnx.ModelProto) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    def port(value: onnx.ValueInfoProto) -> Port:
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value for dim in tensor.shape.dim[1:])
        return Port(
            value.name, "float16" if tensor.elem_type == onnx.TensorProto.FLOAT16 else "float32", shape
        )

    return tuple(map(port, graph.graph.input)), tuple(map(port, graph.graph.output))
