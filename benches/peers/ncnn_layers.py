"""Times one 3×3 layer on ncnn's Vulkan backend, in halves and in f32, and prints a line of JSON for each size.

It needs the `ncnn` package. A layer's time is the difference between a long stack and a short one, in which the upload
and the read cancel.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import ncnn
import numpy as np

# Channels, height and width, by the names that examples/bench gives them.
SIZES = {"conv_540p": (64, 540, 960), "conv_135p": (128, 135, 240)}
LAYERS = 16
RUNS = 12
HALF_OPTIONS = ("use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic")


def write_stack(folder: Path, channels: int, layers: int) -> None:
    """A layer from three channels, then `layers` more with ReLU, and then a crop that leaves little to read back."""
    random, inputs = np.random.default_rng(0), [3, *[channels] * layers]
    convolutions = [
        f"Convolution conv{at} 1 1 blob{at} blob{at + 1} 0={channels} 1=3 4=1 6={9 * count * channels} 9=1"
        for at, count in enumerate(inputs)
    ]
    nodes = ["Input input 0 1 blob0", *convolutions, f"Crop crop 1 1 blob{len(inputs)} out 3=4 4=4 5={channels}"]
    (folder / "param").write_text("\n".join(["7767517", f"{len(nodes)} {len(nodes)}", *nodes, ""]))
    with open(folder / "bin", "wb") as weights:
        for count in inputs:
            # Four zero bytes say that floats follow.
            weights.write(bytes(4))
            weights.write(random.normal(0, (4.5 * count) ** -0.5, 9 * count * channels).astype(np.float32).tobytes())


def stack_micros(size: tuple[int, int, int], layers: int, in_halves: bool) -> float:
    channels, height, width = size
    image = np.random.default_rng(1).normal(size=(3, height, width)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder, ncnn.Net() as net:
        write_stack(Path(folder), channels, layers)
        net.opt.use_vulkan_compute = True
        for option in HALF_OPTIONS:
            setattr(net.opt, option, in_halves)
        if net.load_param(f"{folder}/param") or net.load_model(f"{folder}/bin"):
            raise RuntimeError("ncnn did not load the stack")

        def run() -> float:
            start = time.perf_counter()
            with net.create_extractor() as extractor:
                extractor.input("blob0", ncnn.Mat(image))
                if extractor.extract("out")[0]:
                    raise RuntimeError("ncnn did not run the stack")
            return (time.perf_counter() - start) * 1e6

        # The first half raises the GPU's clock.
        return statistics.median([run() for _ in range(2 * RUNS)][RUNS:])


if __name__ == "__main__":
    for name, size in SIZES.items():
        micros = {
            kind: (stack_micros(size, LAYERS, in_halves) - stack_micros(size, 0, in_halves)) / LAYERS
            for kind, in_halves in (("f32_micros", False), ("f16_micros", True))
        }
        print(json.dumps({"name": name, **micros}), flush=True)
