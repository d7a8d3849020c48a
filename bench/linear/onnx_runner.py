"""ONNX Runtime's MatMulNBits, in a worker process whose environment has neither torch nor qfx."""

import math

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ..common.timing import measure_seconds

# With more rows, one matmul amortizes the overhead of a run, and a run over all copies would take seconds.
_MAX_ROTATED_ROW_COUNT = 128


class MatMulNBitsRunner:
    """Runs `copy_count` matmuls in one graph, so that the threads spin between them as they do in a model."""

    def __init__(self, n, k, block_size, copy_count, thread_count):
        self._k, self._copy_count = k, copy_count
        self._sessions = {count: _create_session(n, k, block_size, count, thread_count) for count in (1, copy_count)}

    def prepare_input(self, m):
        self._matmul_count = self._copy_count if m <= _MAX_ROTATED_ROW_COUNT else 1
        self._inputs = {"x": np.random.default_rng(0).standard_normal((m, self._k), dtype=np.float32)}

    def measure_matmul(self):
        """Runs the graph once. Returns the seconds per matmul."""
        return measure_seconds(self._sessions[self._matmul_count].run, None, self._inputs) / self._matmul_count


def _create_session(n, k, block_size, matmul_count, thread_count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Otherwise the threads keep spinning after a run, while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = _build_model(n, k, block_size, matmul_count)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _build_model(n, k, block_size, matmul_count):
    """Returns a graph of independent matmuls with int8 activations (accuracy level 4) and no zero points."""
    block_count, generator = math.ceil(k / block_size), np.random.default_rng(0)
    codes = generator.integers(256, size=(n, block_count, block_size // 2), dtype=np.uint8)
    attributes = {"K": k, "N": n, "bits": 4, "block_size": block_size, "accuracy_level": 4, "domain": "com.microsoft"}
    nodes, initializers = [], []
    for index in range(matmul_count):
        codes[0, 0, :2] = divmod(index, 256)  # ONNX Runtime could deduplicate equal weights
        arrays = {f"codes{index}": codes, f"scales{index}": generator.random(n * block_count, dtype=np.float32)}
        initializers += [numpy_helper.from_array(array, name) for name, array in arrays.items()]
        nodes.append(helper.make_node("MatMulNBits", ["x", *arrays], [f"y{index}"], **attributes))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", k])]
    outputs = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, ["m", n]) for node in nodes]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "linears", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
