"""Builds an ONNX graph one operator at a time, and opens it in ONNX Runtime."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from stir_tracking.frames import Array

OPSET_VERSION = 13
IR_VERSION = 7

# ORT_DISABLE_TELEMETRY has no effect in a program that imported onnxruntime before this package.
onnxruntime.disable_telemetry_events()


class GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def add_input(self, name: str, dtype: type, *shape: int | None) -> str:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def add_node(self, operator: str, *inputs: str | Array | np.generic, **attributes: Any) -> str:
        """Return the name of the node's output. `inputs` are constants, or names that this builder returned."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, [f"node{len(self._nodes)}"], **attributes))
        return str(self._nodes[-1].output[0])

    def create_session(self, *output_names: str) -> onnxruntime.InferenceSession:
        """The session runs in the caller's thread alone: a pool's threads wait for each other on a busy machine."""
        outputs = [helper.make_empty_tensor_value_info(name) for name in output_names]
        graph = helper.make_graph(self._nodes, "tether", self._inputs, outputs, self._constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET_VERSION)], ir_version=IR_VERSION)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _add_constant(self, value: Array | np.generic) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)
