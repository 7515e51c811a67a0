"""Writes folders in the layout that `torch-onnx check` takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

Array: TypeAlias = np.ndarray
Feed: TypeAlias = dict[str, Array]


def write_set(folder: Path, number: int, inputs: Sequence[object], outputs: Sequence[object]) -> None:
    """Each value is an array, a TensorProto, or a list of arrays for a sequence."""
    data = folder / f"test_data_set_{number}"
    data.mkdir(parents=True, exist_ok=True)
    for kind, values in {"input": inputs, "output": outputs}.items():
        for at, value in enumerate(values):
            if isinstance(value, list):
                message = numpy_helper.from_list(value)
            else:
                message = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))
            (data / f"{kind}_{at}.pb").write_bytes(message.SerializeToString())


def session_of(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    # Each thread of a DynamicQuantizeLSTM rounds its own share of a batch, so results depend on how many there are.
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_expected(folder: Path, feeds: Sequence[Feed]) -> None:
    """Adds what ONNX Runtime gives for each feed to a folder that has a model.onnx."""
    session = session_of(folder / "model.onnx")
    for number, feed in enumerate(feeds):
        write_set(folder, number, [feed[port.name] for port in session.get_inputs()], session.run(None, feed))
