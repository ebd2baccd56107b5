"""Torch modules -> ONNX graphs, through torch's exporter."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import onnx
import onnxscript.optimizer
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from ccr_runtime import manifest
from ccr_runtime.manifest import Port, Precision
from ccr_train.model import Config, FaceEditor

OPSET = 18
# Styles are tiny and are handed from engine to engine by the host, so they stay FP32 in every bundle.
_ALWAYS_FP32 = ("noise", "attribute", "style")

# Tracing takes seconds, and domains differ only in their weights: trace each structure once.
_traced: dict[str, onnx.ModelProto] = {}


@dataclass(frozen=True)
class Part:
    """The module behind one engine. Shapes leave out the batch."""

    module: nn.Module
    inputs: Mapping[str, tuple[int, ...]]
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
        found[manifest.mapper(name)] = Part(domain.mapper, choice, ("style",))
        found[manifest.extractor(name)] = Part(domain.extractor, picture, ("style",))
        found[manifest.translator(name)] = Part(
            domain.translator, latent | {"style": (config.style_dim,)}, ("attention", "scale", "shift")
        )
    return found


class _SideBySide(nn.Module):
    """Several parts as one module, because each call of the exporter costs a second before it starts."""

    def __init__(self, parts: list[Part], dtype: torch.dtype) -> None:
        super().__init__()
        self.nets = nn.ModuleList(copy.deepcopy(part.module).to(dtype) for part in parts)
        self.dtype = dtype
        self.returns_style = [part.outputs == ("style",) for part in parts]

    def forward(self, inputs: list[list[Tensor]]) -> list[object]:
        results = []
        for net, values, returns_style in zip(self.nets, inputs, self.returns_style, strict=True):
            result = net(*(value.to(self.dtype) for value in values))
            results.append(result.float() if returns_style else result)
        return results


def to_onnx(config: Config, wanted: dict[str, Part], precision: Precision) -> dict[str, onnx.ModelProto]:
    dtype = torch.float16 if precision == "fp16" else torch.float32
    settings = {key: value for key, value in vars(config).items() if key != "domains"}
    structures = {name: repr((settings, part, precision)) for name, part in wanted.items()}
    untraced = {structures[name]: part for name, part in wanted.items() if structures[name] not in _traced}
    if untraced:
        _traced.update(zip(untraced, _trace(list(untraced.values()), dtype), strict=True))
    graphs = {}
    for name, part in wanted.items():
        graph, weights = copy.deepcopy(_traced[structures[name]]), part.module.state_dict()
        for tensor in graph.graph.initializer:
            if tensor.name in weights:
                tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name].to(dtype).numpy(), tensor.name))
        with _quiet():
            graph = onnxscript.optimizer.optimize(graph)
        graphs[name] = _cut_out(graph, "", {*part.inputs, *part.outputs, *weights})
    return graphs


def _trace(parts: list[Part], dtype: torch.dtype) -> list[onnx.ModelProto]:
    examples = [
        [
            torch.zeros(2, *shape, dtype=torch.float32 if name in _ALWAYS_FP32 else dtype)
            for name, shape in part.inputs.items()
        ]
        for part in parts
    ]
    batch = torch.export.Dim("batch")
    with _quiet():
        program = torch.onnx.export(
            _SideBySide(parts, dtype).eval(),
            (examples,),
            input_names=[f"nets.{index}.{name}" for index, part in enumerate(parts) for name in part.inputs],
            output_names=[
                f"nets.{index}.{name}" for index, part in enumerate(parts) for name in part.outputs
            ],
            dynamic_shapes=([[{0: batch} for _ in inputs] for inputs in examples],),
            opset_version=OPSET,
            optimize=False,  # folding constants now would bake one domain's weights in
            verbose=False,
        )
    assert program is not None
    joint = program.model_proto
    return [
        _cut_out(joint, f"nets.{index}.", {*part.inputs, *part.outputs, *part.module.state_dict()})
        for index, part in enumerate(parts)
    ]


def _cut_out(joint: onnx.ModelProto, prefix: str, meaningful: set[str]) -> onnx.ModelProto:
    """One part's graph. All but the `meaningful` names are numbered, so equal parts give equal files.

    The exporter's notes are left behind: they hold stack traces with local paths.
    """
    inputs, outputs = (
        [port for port in side if port.name.startswith(prefix)]
        for side in (joint.graph.input, joint.graph.output)
    )
    needed, nodes = {port.name for port in outputs}, []
    for node in reversed(joint.graph.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            nodes.append(node)
    names = {prefix + name: name for name in meaningful} | {"": ""}

    def renamed(name: str) -> str:
        return names.setdefault(name, f"value{len(names)}")

    def described(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        return helper.make_value_info(renamed(value.name), value.type)

    graph = helper.make_graph([], "ccr", list(map(described, inputs)), list(map(described, outputs)))
    for index, node in enumerate(reversed(nodes)):
        ends = [list(map(renamed, side)) for side in (node.input, node.output)]
        graph.node.append(helper.make_node(node.op_type, ends[0], ends[1], f"{node.op_type}{index}"))
        graph.node[-1].attribute.extend(node.attribute)
    for weight in sorted(joint.graph.initializer, key=lambda weight: names.get(weight.name, "")):
        if weight.name in needed:
            graph.initializer.append(
                numpy_helper.from_array(numpy_helper.to_array(weight), renamed(weight.name))
            )
    graph.value_info.extend(described(value) for value in joint.graph.value_info if value.name in needed)
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    return helper.make_model(
        graph, opset_imports=joint.opset_import, ir_version=joint.ir_version, producer_name="ccr"
    )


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
