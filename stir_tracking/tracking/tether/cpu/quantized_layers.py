"""8-bit layers, expressed in the ONNX operators that the runtime executes fastest.

A `sample` is the layer's floating-point output on calibration data, which sets the quantization range.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor, nn

from stir_tracking.frames import Array
from stir_tracking.tracking.tether.cpu.kernels import ZERO_POINT
from stir_tracking.tracking.tether.cpu.onnx_graph import GraphBuilder

# Without VNNI, larger weights overflow the processor's 16-bit sums. With this limit, all processors agree.
MAX_WEIGHT = 63


class QuantizedTensor(NamedTuple):
    """A uint8 tensor of the graph, whose value is scale * (byte - zero_point)."""

    name: str
    scale: np.float32
    zero_point: np.uint8


def to_nchw(graph: GraphBuilder, name: str) -> str:
    """ONNX specifies channels first. The runtime keeps them last, and cancels these against its own transposes."""
    return graph.add_node("Transpose", name, perm=[0, 3, 1, 2])


def to_nhwc(graph: GraphBuilder, name: str) -> str:
    return graph.add_node("Transpose", name, perm=[0, 2, 3, 1])


def add_quantization(graph: GraphBuilder, name: str, sample: Tensor, is_asymmetric: bool = False) -> QuantizedTensor:
    parameters = _compute_quantization(sample, is_asymmetric)
    return QuantizedTensor(graph.add_node("QuantizeLinear", name, *parameters), *parameters)


def add_sum(graph: GraphBuilder, terms: list[QuantizedTensor], sample: Tensor) -> QuantizedTensor:
    total = graph.add_node("Add", *(graph.add_node("DequantizeLinear", *term) for term in terms))
    return add_quantization(graph, total, sample)


def add_linear(graph: GraphBuilder, x: QuantizedTensor, weight: Array, bias: Array) -> str:
    """Return the name of the float32 output."""
    integers, scales = _quantize_weights(weight)
    sums = graph.add_node("MatMulInteger", x.name, integers.T, x.zero_point)
    sums = graph.add_node("Cast", sums, to=TensorProto.FLOAT)
    return graph.add_node("Add", graph.add_node("Mul", sums, scales * x.scale), bias)


def add_convolution(graph: GraphBuilder, conv: nn.Conv2d, x: QuantizedTensor, sample: Tensor) -> QuantizedTensor:
    weight = conv.weight.detach()
    bias = conv.get_parameter("bias").detach()
    parameters = _compute_quantization(sample)

    def add_qlinear_conv(name: str, weight: Tensor, bias: Tensor, **attributes: Any) -> str:
        integers, scales = _quantize_weights(weight.numpy())
        integer_bias = (bias.numpy() / (scales * x.scale)).round().astype(np.int32)
        weight_inputs = integers, scales, np.zeros(len(scales), np.int8)
        return graph.add_node("QLinearConv", name, *x[1:], *weight_inputs, *parameters, integer_bias, **attributes)

    if conv.in_channels != 3:
        output = add_qlinear_conv(x.name, weight, bias, strides=conv.stride, pads=conv.padding * 2)
        return QuantizedTensor(output, *parameters)

    # The fast kernel needs many channels. So four adjacent pixels are packed as one, which yields two outputs.
    padded = graph.add_node("Pad", to_nhwc(graph, x.name), np.array([0, 1, 1, 0, 0, 1, 3, 0]), x.zero_point)
    packed = to_nchw(graph, graph.add_node("Reshape", padded, np.array([0, 0, -1, 12])))
    packed_weight = torch.cat([F.pad(weight, (0, 4)), F.pad(weight, (2, 2))])
    packed_weight = packed_weight.unflatten(3, (2, 4)).permute(0, 4, 1, 2, 3).flatten(1, 2)
    output = to_nhwc(graph, add_qlinear_conv(packed, packed_weight, bias.repeat(2), strides=(2, 1)))
    output = graph.add_node("Reshape", output, np.array([0, 0, -1, len(bias)]))
    return QuantizedTensor(to_nchw(graph, output), *parameters)


def add_upsampling(graph: GraphBuilder, x: QuantizedTensor, channels: int) -> QuantizedTensor:
    """Bilinear 2x upsampling as repetition and a blur, which is five times faster than the runtime's Resize."""
    add = graph.add_node
    one, two = np.int64(1), np.int64(2)
    name = to_nhwc(graph, x.name)
    for axis in (2, 1):
        count = add("Gather", add("Shape", name), np.int64(axis))
        indices = add("Div", add("Range", -one, add("Add", add("Mul", count, two), one), one), two)
        name = add("Gather", name, add("Min", indices, add("Sub", count, one)), axis=axis)
    kernel = np.tile(np.outer([1, 2, 1], [1, 2, 1]).astype(np.int8), (channels, 1, 1, 1))
    weight_inputs = kernel, np.float32(1 / 16), np.int8(0)
    return x._replace(name=add("QLinearConv", to_nchw(graph, name), *x[1:], *weight_inputs, *x[1:], group=channels))


def _compute_quantization(sample: Tensor, is_asymmetric: bool = False) -> tuple[np.float32, np.uint8]:
    """Return the scale and zero point. A ReLU's output range starts at zero, so quantization performs that ReLU."""
    low = min(float(sample.min()), 0.0)
    high = max(float(sample.max()), 1e-6)
    if low and not is_asymmetric:
        return np.float32(max(high, -low) / (ZERO_POINT - 1)), np.uint8(ZERO_POINT)
    return np.float32((high - low) / 255), np.uint8(round(255 * low / (low - high)))


def _quantize_weights(weights: Array) -> tuple[Array, Array]:
    """Return int8 weights, and a scale for each output channel."""
    rows = weights.reshape(len(weights), -1)
    scales = np.maximum(abs(rows).max(1), 1e-6) / MAX_WEIGHT
    return (rows / scales[:, None]).round().astype(np.int8).reshape(weights.shape), scales.astype(np.float32)
