"""The baseline of a plain export: the whole path as one ONNX graph, with the library's default settings."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ccr_bench.latency.timing import Case, Job
from ccr_export.widen import widen
from ccr_runtime import Forward, manifest
from ccr_runtime.backends.ort_cpu import CpuSession, session_options
from ccr_runtime.backends.ort_cuda import cuda_session
from ccr_runtime.bundle import Bundle
from ccr_runtime.fusion import to_faces, to_levels, to_picture

Runner = Callable[[np.ndarray], np.ndarray]


def whole_graph(bundle: Bundle, case: Case) -> onnx.ModelProto:
    """The bundle's own graphs joined by the fusion, at a fixed batch: picture in, picture out."""
    nodes: list[onnx.NodeProto] = []
    weights: dict[str, onnx.TensorProto] = {}
    batch, models = len(case.faces), {}

    def add(operator: str, *inputs: str) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"value{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def inline(engine: str, *inputs: str) -> list[str]:
        if engine not in models:
            models[engine] = onnx.load_from_string(bundle.onnx(engine))
        graph, prefix = models[engine].graph, f"{len(nodes)}/"
        names = {port.name: name for port, name in zip(graph.input, inputs, strict=True)}
        for weight in graph.initializer:
            name = names[weight.name] = f"{engine}/{weight.name}"
            weights[name] = numpy_helper.from_array(numpy_helper.to_array(weight), name)
        for node in graph.node:
            ends = [
                [name and names.get(name, prefix + name) for name in side]
                for side in (node.input, node.output)
            ]
            nodes.append(helper.make_node(node.op_type, ends[0], ends[1]))
            nodes[-1].attribute.extend(node.attribute)
        return [prefix + port.name for port in graph.output]

    (latent,) = inline(manifest.ENCODER, "picture")
    for index, step in enumerate(case.steps):
        if isinstance(step, Forward) and step.style:
            style = f"style{index}"
            weights[style] = numpy_helper.from_array(step.style.values, style)
        else:
            (style,) = inline(manifest.extractor(step.domain), "picture")
        attention, scale, shift = inline(manifest.translator(step.domain), latent, style)
        change = add("Add", add("Mul", scale, latent), shift)
        latent = add("Add", latent, add("Mul", add("Sigmoid", add("Neg", attention)), change))
    (edited,) = inline(manifest.GENERATOR, latent)

    encoder = models[manifest.ENCODER]
    kind, shape = encoder.graph.input[0].type.tensor_type.elem_type, [batch, 3, *case.faces.shape[1:3]]
    ports = [[helper.make_tensor_value_info(name, kind, shape)] for name in ("picture", edited)]
    graph = helper.make_graph(nodes, "path", ports[0], ports[1], list(weights.values()))
    return helper.make_model(graph, opset_imports=encoder.opset_import, ir_version=encoder.ir_version)


def _onnxruntime(graph: onnx.ModelProto) -> Runner:
    session = CpuSession(widen(graph).SerializeToString(), session_options(None))
    return lambda picture: session(picture)[0]


def _openvino(graph: onnx.ModelProto) -> Runner:
    from ccr_runtime.backends.openvino import openvino

    core = openvino.Core()
    request = core.compile_model(
        core.read_model(widen(graph).SerializeToString()), "CPU"
    ).create_infer_request()
    return lambda picture: np.asarray(request.infer([picture], share_inputs=True, share_outputs=True)[0])


def _onnxruntime_cuda(graph: onnx.ModelProto) -> Runner:
    session = cuda_session(graph.SerializeToString(), 0)
    dtype = helper.tensor_dtype_to_np_dtype(graph.graph.input[0].type.tensor_type.elem_type)
    return lambda picture: np.asarray(session.run(None, {"picture": picture.astype(dtype)})[0])


LIBRARIES = {"ONNX Runtime": _onnxruntime, "OpenVINO": _openvino, "ONNX Runtime CUDA": _onnxruntime_cuda}


class WholeGraph:
    def __init__(self, bundle: Bundle, library: str) -> None:
        self.name = f"one graph, {library}"
        self.on_gpu = library.endswith("CUDA")
        self._bundle, self._load = bundle, LIBRARIES[library]

    def prepare(self, case: Case) -> Job:
        run = self._load(whole_graph(self._bundle, case))
        return Job(lambda: to_faces(to_levels(run(to_picture(case.faces)))))
