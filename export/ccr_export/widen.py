"""FP16 graphs in FP32 arithmetic: one form to run fast on CPUs, and one that rounds as a GPU would."""

import copy

import onnx
from onnx import TensorProto, helper, numpy_helper

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


def widen(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same graph with FP32 tensors. Weights stay FP16 in the file, behind casts that fold at load."""
    model = copy.deepcopy(model)
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == _HALF:
            value.type.tensor_type.elem_type = _FLOAT
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == _HALF:
                attribute.i = _FLOAT
            elif attribute.t.data_type == _HALF:
                attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype("f4")))
    for weight in graph.initializer:
        if weight.data_type == _HALF:
            graph.node.insert(0, helper.make_node("Cast", [f"{weight.name}.fp16"], [weight.name], to=_FLOAT))
            weight.name += ".fp16"
    return model


def round_like_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """`widen`, with every FP16 result rounded to FP16, so that lost digits and overflow show on a CPU.

    Run it with graph optimisation off.
    """
    typed = onnx.shape_inference.infer_shapes(model).graph
    halves = {v.name for v in (*typed.value_info, *typed.output) if v.type.tensor_type.elem_type == _HALF}
    model = widen(model)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves:
                node.output[index] = f"{name}.exact"
                nodes.append(helper.make_node("Cast", [f"{name}.exact"], [f"{name}.rounded"], to=_HALF))
                nodes.append(helper.make_node("Cast", [f"{name}.rounded"], [name], to=_FLOAT))
    nodes = copy.deepcopy(nodes)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model
