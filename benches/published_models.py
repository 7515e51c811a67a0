"""Times published architectures in halves, in PyTorch and, from ONNX, in torch-scope. Prints a table of the two.

usage: published_models.py PROGRAM [--no-compile] [--folder FOLDER] [NAME…]

PROGRAM is a release build of the example `published`. This needs a GPU with CUDA and Vulkan, and torch, torchvision,
timm, transformers and onnxscript. Models are exported and compiled side by side, and then timed one at a time.
"""

import argparse
import json
import logging
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent / "peers"))
import architectures  # noqa: E402
import pytorch  # noqa: E402

Figures = dict[str, float]

# A batch has as many calls as take this long, up to MAX_CALLS. The example does the same.
BATCH_MICROS = 20_000
MAX_CALLS = 50
# Our error against PyTorch in f32 may be this many times that of PyTorch's own halves.
ERROR_ALLOWANCE = 2


def export(model: torch.nn.Module, x: torch.Tensor, stem: Path) -> torch.Tensor:
    """Writes the files that the example reads, and gives the result in f32."""
    expected = model(x).cpu()
    np.save(f"{stem}.in.npy", x.cpu().numpy())
    np.save(f"{stem}.out.npy", expected.numpy())
    torch.onnx.export(model.cpu(), (x.cpu(),), f"{stem}.onnx", input_names=["x"], verbose=False)
    return expected


def micros(call: Callable[[], object], key: str) -> Figures:
    pytorch.batch(call, 3)
    calls = min(max(int(BATCH_MICROS / pytorch.batch(call, 1)), 1), MAX_CALLS)
    figures: Figures = pytorch.micros(call, calls, key)
    return figures


def time_pytorch(stem: Path, compiles: bool, all_ready: Barrier, turn: Lock) -> None:
    """Exports one model, and writes PyTorch's figures for it."""
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    try:
        model, x = architectures.build(stem.name, "cuda")
        expected = export(model, x, stem)
        model, x = model.cuda().half(), x.half()
        compiled = torch.compile(model) if compiles else model
        compiled(x)
    finally:
        all_ready.wait()
    with turn:
        figures = {"error": ((model(x).float().cpu() - expected).norm() / expected.norm()).item()}
        figures |= micros(lambda: model(x), "micros")
        figures |= micros(pytorch.graphed(lambda: model(x)), "graph_micros")
        if compiles:
            figures |= micros(pytorch.graphed(lambda: compiled(x)), "compiled_micros")
        Path(f"{stem}.json").write_text(json.dumps(figures))


def time_ours(program: Path, stem: Path, device: str) -> Figures:
    """A process of its own with empty shader caches, so that its first result is a cold start."""
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(["XDG_CACHE_HOME", "__GL_SHADER_DISK_CACHE_PATH"], empty)
        output = subprocess.check_output([program, "--device", device, stem], env=os.environ | caches)
    figures: Figures = json.loads(output)
    return figures


def best(figures: Figures) -> float:
    return min(time for key, time in figures.items() if key.endswith("micros"))


def report(program: Path, stems: list[Path]) -> bool:
    """Prints the table, and tells whether all our values are right."""
    print("| Model | Ours | Dispatches | No matrix units | Portable | CUDA graph | Compiled | Speed | Cold, s |")
    print("|---" + "|---:" * 8 + "|")
    speeds, is_right = [], True
    for stem in stems:
        theirs: Figures = json.loads(Path(f"{stem}.json").read_text())
        ours = [time_ours(program, stem, device) for device in ("native", "no-matrix-units", "portable")]
        if not all(figures["error"] <= ERROR_ALLOWANCE * theirs["error"] for figures in ours):
            errors = [figures["error"] for figures in ours]
            print(f"{stem.name} is wrong: its errors are {errors}, and PyTorch's {theirs['error']}", file=sys.stderr)
            is_right = False
        speeds.append(best(theirs) / best(ours[0]))
        counts = [best(ours[0]), ours[0]["dispatches"], best(ours[1]), best(ours[2])]
        counts += [theirs["graph_micros"], theirs.get("compiled_micros", float("nan"))]
        cells = [f"`{stem.name}`", *(f"{count:,.0f}" for count in counts)]
        print("|", " | ".join([*cells, f"{speeds[-1]:.2f}×", f"{ours[0]['cold_seconds']:.1f}"]), "|", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(speeds):.2f}× PyTorch's best")
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(architectures.TUNED)}")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--folder", type=Path, help="keep the exported models here")
    arguments = parser.parse_intermixed_args()
    names = arguments.names or list(architectures.TUNED)
    if unknown := set(names) - set(architectures.TUNED | architectures.OTHERS):
        parser.error(f"there is no model {min(unknown)}")

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        stems, spawn = [folder / name for name in names], multiprocessing.get_context("spawn")
        shared = (not arguments.no_compile, spawn.Barrier(len(names)), spawn.Lock())
        workers = [spawn.Process(target=time_pytorch, args=(stem, *shared)) for stem in stems]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        timed = [stem for stem, worker in zip(stems, workers, strict=True) if worker.exitcode == 0]
        sys.exit(not (report(arguments.program.resolve(), timed) and timed == stems))


if __name__ == "__main__":
    main()
