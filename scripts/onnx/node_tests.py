"""Runs ONNX's own node tests. Each must pass or be refused by name.

usage: node_tests.py TORCH_ONNX FOLDER [EVERY]

The tests are written into FOLDER, unless it is there already. With EVERY, one in that many is run.
"""

import re
import subprocess
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

# Each is a pattern of names, with the rtol and atol that those get in place of 1e-3 and 1e-7. docs/onnx.md has why.
LOOSER = [
    (r"(?i)bfloat16|bf16", "0.015625", "1e-7"),
    (r"attention.*fp16_expanded", "2e-3", "1e-7"),
    (r"small_log_probability_float16.*expanded", "1e-3", "1e-3"),
    (r"dft|stft|sce_small_loss", "1e-3", "1e-5"),
    (r"dynamicquantizelinear(_expanded)?$", "1e-3", "1"),
]
# These give another answer than the test expects. docs/onnx.md has why.
DIFFERENT = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_log1p_near_negative_one_float64",
}
LEAST_SHARE_PASSING = 0.79


def write(folder: Path, every: int) -> None:
    """Leaves out what has no place on a GPU: training, random numbers, text, 8-bit floats, and optional values."""
    import onnx
    from cases import write_set
    from onnx.backend.test.loader import load_model_tests

    warnings.simplefilter("ignore")
    foreign = re.compile(
        r"ai\.onnx\.ml|preview\.training|Bernoulli|Random|Multinomial|ImageDecoder|TfIdf"
        # The type of a value, and not that of an attribute, which is printed as `mode: string = "linear"`.
        r"|\b(string|float[468]e\w+|complex\d+|optional|map)\b[\[( ](?!=)"
    )
    for case in sorted(load_model_tests(kind="node"), key=lambda case: case.name)[::every]:
        if "training" in case.name or foreign.search(onnx.printer.to_text(case.model)):
            continue
        for number, (inputs, outputs) in enumerate(case.data_sets):
            write_set(folder / case.name, number, inputs, outputs)
        onnx.save(case.model, folder / case.name / "model.onnx")


def check(program: str, folder: Path) -> list[str]:
    """The line that each test gives."""
    groups = defaultdict(list)
    for name in sorted(path.name for path in folder.glob("test_*")):
        groups[next((limits[1:] for limits in LOOSER if re.search(limits[0], name)), ("1e-3", "1e-7"))].append(name)

    def run(batch: tuple[tuple[str, ...], list[str]]) -> list[str]:
        (rtol, atol), names = batch
        command = [program, "check", "--rtol", rtol, "--atol", atol, *names]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        lines = done.stdout.splitlines()
        return lines + [f"CRASH {name}: {done.stderr.strip()}" for name in names[len(lines) :]]

    batches = [(limits, names[at : at + 64]) for limits, names in groups.items() for at in range(0, len(names), 64)]
    with ThreadPoolExecutor(cpu_count()) as pool:
        return [line for lines in pool.map(run, batches) for line in lines]


def verdict(line: str) -> str:
    if line.startswith("PASS"):
        return "passed"
    if line.split()[1].rstrip(":") in DIFFERENT:
        return "known to differ"
    is_refusal = re.search(r"unsupported ops|the node|not supported|does not fit in", line)
    return "refused" if line.startswith("FAIL") and is_refusal and "wrong output" not in line else "wrong"


def main() -> int:
    program, folder = str(Path(sys.argv[1]).resolve()), Path(sys.argv[2])
    if not folder.exists():
        write(folder, int(sys.argv[3]) if len(sys.argv) > 3 else 1)
    lines = check(program, folder)
    (folder / "results.txt").write_text("\n".join(lines))
    counts = Counter(map(verdict, lines))
    print(*(line for line in lines if verdict(line) == "wrong"), sep="\n")
    print(f"{len(lines)} node tests:", ", ".join(f"{count} {what}" for what, count in counts.most_common()))
    return int(counts["wrong"] > 0 or counts["passed"] <= LEAST_SHARE_PASSING * len(lines))


if __name__ == "__main__":
    sys.exit(main())
