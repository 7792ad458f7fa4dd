"""Builds small ONNX graphs in code and creates onnxruntime sessions for them."""

import os

# onnxruntime reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from collections.abc import Sequence
from typing import Any, TypeAlias

import onnxruntime
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from data_plane.embedded.config import Floats

Session: TypeAlias = onnxruntime.InferenceSession
MICROSOFT = "com.microsoft"


class Graph:
    """An ONNX graph builder. Each method that adds a value returns the value's name."""

    def __init__(self) -> None:
        self._inputs: list[ValueInfoProto] = []
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, Floats] = {}

    def input(self, name: str, element: int = TensorProto.FLOAT) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element, None))
        return name

    def constant(self, array: Floats) -> str:
        name = f"constant{len(self._constants)}"
        self._constants[name] = array
        return name

    def node(
        self, operator: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Add an operator and return the name of its first output."""
        outputs = outputs or [f"value{len(self._nodes)}"]
        self._nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def session(self, outputs: Sequence[str], threads: int) -> Session:
        # Keep the constants outside the protobuf, which is slow to copy and limited to 2 GB.
        stubs = [_external(name, array) for name, array in self._constants.items()]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        model = helper.make_model(
            helper.make_graph(self._nodes, "graph", self._inputs, results, stubs),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT, 1)],
            ir_version=9,
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        # Sessions run one after another, so an idle session's threads must not spin.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in self._constants.values()]
        if values:
            options.add_external_initializers(list(self._constants), values)
        return Session(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _external(name: str, array: Floats) -> TensorProto:
    stub = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
    stub.data_location = TensorProto.EXTERNAL
    stub.external_data.add(key="location", value="memory")
    return stub
