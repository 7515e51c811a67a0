"""Times five exported models in torch-onnx and in ONNX Runtime's WebGPU provider: µs for upload, run and read.

usage: onnx_models.py export FOLDER [NAME…]
       onnx_models.py time FOLDER TORCH_ONNX [NAME…]

Exporting needs torch, torchvision, transformers and onnxscript, and timing onnxruntime and onnxruntime-ep-webgpu.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnxruntime import OrtEpDevice

NAMES = ["policy", "resnet18", "mobilenet_v2", "vit_b_16", "minilm_128"]


def export(name: str, path: Path) -> None:
    """The weights are random."""
    import torch
    from torch import nn

    if name == "policy":
        hidden = [layer for width in (64, 256, 256) for layer in (nn.Linear(width, 256), nn.ReLU())]
        model, x = nn.Sequential(*hidden, nn.Linear(256, 16), nn.Softmax(1)), torch.randn(256, 64)
    elif name == "minilm_128":
        from transformers import BertConfig, BertModel

        config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
        model, x = nn.ModuleList([BertModel(config)]), torch.ones(1, 128, dtype=torch.int64)
        model.forward = lambda ids: model[0](ids).last_hidden_state.mean(1)
    else:
        import torchvision

        model, x = torchvision.models.get_model(name), torch.randn(1, 3, 224, 224)
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], verbose=False)


def micros(call: Callable[[], object]) -> float:
    """As `torch-onnx profile` takes it: the median of warm calls, after half a second of others."""
    call()
    start = time.perf_counter()
    times: list[float] = []
    while not times or (len(times) < 200 and time.perf_counter() - start < 1.5):
        began = time.perf_counter()
        call()
        if began - start > 0.5:
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def time_peer(path: Path, gpu: "OrtEpDevice", capture: bool) -> float:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.add_provider_for_devices([gpu], {"enableGraphCapture": "1"} if capture else {})
    session = ort.InferenceSession(path, options)
    given, result = session.get_inputs()[0], session.get_outputs()[0]
    x = np.ones(given.shape, np.int64 if "int64" in given.type else np.float32)
    if not capture:
        return micros(lambda: session.run(None, {"x": x}))

    # A captured graph reads and writes fixed buffers.
    memory, binding = gpu.memory_info(ort.OrtDeviceMemoryType.DEFAULT), session.io_binding()
    on_host = [ort.OrtValue.ortvalue_from_numpy(it) for it in (x, np.zeros(result.shape, np.float32))]
    on_gpu = [
        ort.OrtValue.ortvalue_from_shape_and_type(it.shape(), it.numpy().dtype, memory_info=memory) for it in on_host
    ]
    binding.bind_ortvalue_input("x", on_gpu[0])
    binding.bind_ortvalue_output(result.name, on_gpu[1])

    def call() -> None:
        ort.copy_tensors(on_host[:1], on_gpu[:1])
        session.run_with_iobinding(binding)
        ort.copy_tensors(on_gpu[1:], on_host[1:])

    return micros(call)


def time_all(folder: Path, program: str, names: list[str]) -> None:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as webgpu

    ort.set_default_logger_severity(3)
    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    gpu = next(device for device in ort.get_ep_devices() if device.ep_name == webgpu.get_ep_name())
    for name in names:
        path = folder / f"{name}.onnx"
        figures = {"name": name, **json.loads(subprocess.check_output([program, "profile", "--json", path]))}
        for key, capture in {"peer_micros": False, "peer_capture_micros": True}.items():
            try:
                figures[key] = round(time_peer(path, gpu, capture), 1)
            except Exception as error:  # It refuses to capture a graph that has a node on the CPU.
                figures[key] = str(error)[:200]
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "export":
        for each in sys.argv[3:] or NAMES:
            export(each, Path(sys.argv[2]) / f"{each}.onnx")
    else:
        time_all(Path(sys.argv[2]), sys.argv[3], sys.argv[4:] or NAMES)
