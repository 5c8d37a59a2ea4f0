"""Compiles a `TetherNetwork` to ONNX Runtime sessions: the matcher in 8 bits, and the per-point network in 32.

Each module runs once in torch on calibration data. Each layer is exported as it runs, with the range that its output
had. This takes a fraction of a second, where torch's own exporter takes many.
"""

import inspect
import operator
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from stir_tracking.frames import Array
from stir_tracking.tracking.tether.cpu import quantized_layers as layers
from stir_tracking.tracking.tether.cpu.kernels import INPUT_SCALE, VOLUME_SCALE, ZERO_POINT
from stir_tracking.tracking.tether.cpu.onnx_graph import GraphBuilder
from stir_tracking.tracking.tether.cpu.quantized_layers import QuantizedTensor
from stir_tracking.tracking.tether.matcher import CALIBRATION_SIDE, create_calibration_image
from stir_tracking.tracking.tether.network import (
    HEAD_OUTPUT_SIZE,
    MAP_PADDING,
    SEARCH_SIDE,
    TEMPLATE_SIDE,
    VOLUME_SIZE,
    ConvBlock,
    TetherNetwork,
    VolumeEmbedding,
    compute_volumes,
    normalize_illumination,
    sample_windows,
)

CALIBRATION_MATCH_COUNT = 128
ELEMENTWISE_OPERATORS = {
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
}


class CompiledNetwork:
    def __init__(self, network: TetherNetwork) -> None:
        # When another process occupies a core, torch's threads wait for each other for seconds.
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            encoder = _EncoderExporter(network.encoder)
            head = _HeadExporter(network.head)
            image = torch.tensor(create_calibration_image(), dtype=torch.float32).permute(2, 0, 1)[None]
            head.run(_create_calibration_volumes(encoder.run(normalize_illumination(image))))
            self._point_sessions = {name: _export_point_module(network, name) for name in network.POINT_MODULES}
        finally:
            torch.set_num_threads(thread_count)
        self._encoder = encoder.session
        self._head = head.session
        graph = GraphBuilder()
        first, second = (graph.add_input(name, np.float32, None, None) for name in ("first", "second"))
        self._product = graph.create_session(graph.add_node("Gemm", first, second, transB=1))

    def encode_image(self, normalized: Array) -> tuple[Array, ...]:
        """Return uint8 maps (rows, columns, channels) around `ZERO_POINT`, padded by `MAP_PADDING`."""
        return tuple(level[0] for level in self._encoder.run(None, {"image": normalized[None]}))

    def run_head(self, volumes: Array) -> Array:
        return self._head.run(None, {f"level{level}": rows for level, rows in enumerate(volumes)})[0]

    def run_module(self, name: str, inputs: Sequence[Array]) -> list[Array]:
        feeds = {f"input{index}": np.asarray(array, np.float32) for index, array in enumerate(inputs)}
        return self._point_sessions[name].run(None, feeds)

    def compute_dot_products(self, first: Array, second: Array) -> Array:
        """Return `first @ second.T`, for which NumPy would wake its pool of spinning threads."""
        return self._product.run(None, {"first": first, "second": second})[0]


def _export_point_module(network: TetherNetwork, name: str) -> Any:
    module: Any = network.get_submodule(name)
    exporter = _FloatExporter(module)
    exporter.run(*(torch.zeros(shape) for shape in module.EXAMPLE_SHAPES))
    return exporter.session


def _trace_module(module: nn.Module) -> fx.GraphModule:
    """fx's own tracer patches every module of the process while it runs, which breaks other threads."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    patched = deepcopy(module)
    for name, layer in patched.named_modules():
        if isinstance(layer, ConvBlock | VolumeEmbedding) or not list(layer.children()):
            layer.forward = lambda *inputs, name=name: tracer.create_proxy("call_module", name, inputs, {})
    inputs = [fx.Proxy(graph.placeholder(name), tracer) for name in inspect.signature(module.forward).parameters]
    graph.output(tracer.create_arg(patched(*inputs)))
    return fx.GraphModule(module, graph)


class _Exporter(fx.Interpreter):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(_trace_module(module))
        self.builder = GraphBuilder()
        self._exported: dict[fx.Node, Any] = {}

    def run_node(self, node: fx.Node) -> Any:
        output = super().run_node(node)
        operation = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
        if node.op in ("placeholder", "output"):
            operation = node.op
        inputs = [self._exported[source] for source in node.all_input_nodes]
        samples = [self.env[source] for source in node.all_input_nodes]
        self._exported[node] = self.export_operation(operation, inputs, samples, output)
        return output

    def export_operation(self, operation: Any, inputs: list[Any], samples: list[Tensor], output: Tensor) -> Any:
        """Add `operation` on the graph's `inputs`. `samples` and `output` are its values on the calibration data."""
        raise NotImplementedError(f"{operation} cannot be exported")


class _EncoderExporter(_Exporter):
    def export_operation(
        self, operation: Any, inputs: list[QuantizedTensor], samples: list[Tensor], output: Tensor
    ) -> QuantizedTensor | None:
        graph = self.builder
        if operation == "placeholder":
            image = graph.add_input("image", np.uint8, 1, None, None, 3)
            return QuantizedTensor(layers.to_nchw(graph, image), np.float32(INPUT_SCALE), np.uint8(ZERO_POINT))
        if operation == "output":
            maps = [layers.to_nhwc(graph, level.name) for level in inputs]
            padding = np.array([0, MAP_PADDING, MAP_PADDING, 0] * 2)
            padded = [graph.add_node("Pad", level, padding, np.uint8(ZERO_POINT)) for level in maps]
            self.session = graph.create_session(*padded)
            return None
        if operation is F.interpolate:
            return layers.add_upsampling(graph, inputs[0], output.shape[1])
        if operation is operator.add:
            return layers.add_sum(graph, inputs, output)
        if isinstance(operation, ConvBlock | nn.Conv2d):
            conv = fuse_conv_bn_eval(operation.conv, operation.norm) if isinstance(operation, ConvBlock) else operation
            if len(inputs) == 1:
                return layers.add_convolution(graph, conv, inputs[0], output)
            convolved = layers.add_convolution(graph, conv, inputs[0], conv(samples[0]))
            return layers.add_sum(graph, [convolved, inputs[1]], output)
        return super().export_operation(operation, inputs, samples, output)


class _FloatExporter(_Exporter):
    """GELU and layer norm are written as the patterns that ONNX Runtime recognizes and fuses."""

    def export_operation(self, operation: Any, inputs: list[str], samples: list[Tensor], output: Tensor) -> str | None:
        add = self.builder.add_node
        if operation == "placeholder":
            leading_axes = [None] * (output.ndim - 1)
            return self.builder.add_input(f"input{len(self._exported)}", np.float32, *leading_axes, output.shape[-1])
        if operation == "output":
            self.session = self.builder.create_session(*inputs)
            return None
        if operation in ELEMENTWISE_OPERATORS:
            return add(ELEMENTWISE_OPERATORS[operation], *inputs)
        if operation is torch.cat:
            return add("Concat", *inputs, axis=-1)
        (x,) = inputs
        if isinstance(operation, nn.Linear):
            x = add("MatMul", x, operation.weight.numpy().T)
            return x if operation.bias is None else add("Add", x, operation.bias.numpy())
        if isinstance(operation, nn.GELU):
            gate = add("Add", add("Erf", add("Div", x, np.float32(2**0.5))), np.float32(1))
            return add("Mul", add("Mul", x, gate), np.float32(0.5))
        if isinstance(operation, nn.LayerNorm):
            centred = add("Sub", x, add("ReduceMean", x, axes=[-1]))
            variance = add("ReduceMean", add("Pow", centred, np.float32(2)), axes=[-1])
            x = add("Div", centred, add("Sqrt", add("Add", variance, np.float32(operation.eps))))
            if operation.elementwise_affine:
                return add("Add", add("Mul", x, operation.weight.numpy()), operation.bias.numpy())
            return x
        return super().export_operation(operation, inputs, samples, output)


class _HeadExporter(_FloatExporter):
    """Quantizes every linear layer but the last, whose precision sets that of a position."""

    def export_operation(self, operation: Any, inputs: list[str], samples: list[Tensor], output: Tensor) -> str | None:
        if operation in ("placeholder", "transpose", "flatten", "float"):  # `_export_embedding` includes these
            return inputs[0] if inputs else ""
        if isinstance(operation, VolumeEmbedding):
            return self._export_embedding(operation)
        if isinstance(operation, nn.Linear) and operation.out_features != HEAD_OUTPUT_SIZE:
            quantized = layers.add_quantization(self.builder, inputs[0], samples[0], is_asymmetric=True)
            return layers.add_linear(self.builder, quantized, operation.weight.numpy(), operation.bias.numpy())
        return super().export_operation(operation, inputs, samples, output)

    def _export_embedding(self, embedding: VolumeEmbedding) -> str:
        # `kernels.compute_volumes` orders a volume by search cell, and then by template cell.
        weights = embedding.compute_centred_weight()[:, :VOLUME_SIZE].unflatten(1, (TEMPLATE_SIDE**2, SEARCH_SIDE**2))
        weights = weights.permute(0, 3, 2, 1).flatten(2)
        outputs = []
        for level, (weight, bias) in enumerate(zip(weights.numpy(), embedding.bias.numpy(), strict=True)):
            name = self.builder.add_input(f"level{level}", np.uint8, None, VOLUME_SIZE)
            volume = QuantizedTensor(name, np.float32(VOLUME_SCALE), np.uint8(ZERO_POINT))
            outputs.append(layers.add_linear(self.builder, volume, weight, bias[0]))
        return self.builder.add_node("Concat", *outputs, axis=1)


def _create_calibration_volumes(features: list[Tensor]) -> Tensor:
    """Return volumes of templates that are matched from 0.1 to 60 pixels away from their true position."""
    rng = np.random.default_rng(0)
    maps = [F.normalize(level) for level in features]
    positions = rng.uniform(0, CALIBRATION_SIDE, (1, CALIBRATION_MATCH_COUNT, 2))
    guesses = positions + rng.normal(size=positions.shape) * np.geomspace(0.1, 60, CALIBRATION_MATCH_COUNT)[:, None]
    templates = sample_windows(maps, torch.tensor(positions).float(), TEMPLATE_SIDE)
    return compute_volumes(templates, maps, torch.tensor(guesses.clip(0, CALIBRATION_SIDE)).float())
