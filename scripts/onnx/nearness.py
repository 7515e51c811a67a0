"""Compares torch-onnx with ONNX Runtime on a model that makes much of a small difference.

Where activations are rounded to bytes, a change in a float's last place turns a code, and that turns more. No fixed
tolerance suits such a model. The measure is how far ONNX Runtime moves when its weights change in their last place.
"""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from cases import Array, Feed, session_of
from onnx import numpy_helper

# How many times ONNX Runtime is run with changed weights, and how many times its furthest result we may be away.
TRIALS = 4
ALLOWED = 2


class Measure(NamedTuple):
    """A value of the graph, and what is compared of it."""

    title: str
    value: str
    of: Callable[[Array], Array] = np.asarray

    def distance(self, actual: Feed, expected: Feed) -> float:
        """The norm of the difference, over the norm of what is expected."""
        ours, theirs = (self.of(values[self.value].astype(np.float64)) for values in (actual, expected))
        return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) if ours.shape == theirs.shape else np.inf


def by_onnx_runtime(model: onnx.ModelProto, feed: Feed, names: Sequence[str]) -> Feed:
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    return dict(zip(names, session_of(model.SerializeToString()).run(names, feed), strict=True))


def by_torch_onnx(command: Sequence[str | Path], feed: Feed, names: Sequence[str]) -> Feed:
    """`command` is the program, `run`, the model and any options."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [f"--output={name}" for name in names]
        for at, (name, array) in enumerate(feed.items()):
            np.save(f"{folder}/{at}.npy", array)
            arguments.append(f"{name}={folder}/{at}.npy")
        printed = subprocess.check_output([*command, "--out", f"{folder}/out", *arguments], text=True)
        return {name: np.load(line.rsplit(": ", 1)[0]) for name, line in zip(names, printed.splitlines(), strict=True)}


def nudged(model: onnx.ModelProto) -> Iterator[onnx.ModelProto]:
    """Copies whose float weights are each one place up or down. Other small constants may decide shapes, and stay."""
    for seed in range(TRIALS):
        random, copy = np.random.default_rng(seed), onnx.ModelProto()
        copy.CopyFrom(model)
        for weight in copy.graph.initializer:
            if weight.data_type == onnx.TensorProto.FLOAT and (np.prod(weight.dims) > 16 or "_scale" in weight.name):
                array = numpy_helper.to_array(weight)
                ends = random.choice(np.array([-np.inf, np.inf], np.float32), array.shape)
                weight.CopyFrom(numpy_helper.from_array(np.asarray(np.nextafter(array, ends)), weight.name))
        yield copy


def report(title: str, ours: float, theirs: float) -> bool:
    passes = ours <= ALLOWED * theirs < np.inf
    print(f"{'PASS' if passes else 'FAIL'} {title}: {ours:.2g}, and ONNX Runtime {theirs:.2g}", flush=True)
    return passes


def is_as_near_as_itself(program: str, path: Path, feed: Feed, measures: Sequence[Measure], *options: str) -> bool:
    model, names = onnx.load(path), list(dict.fromkeys(measure.value for measure in measures))
    expected = by_onnx_runtime(model, feed, names)
    others = [by_onnx_runtime(copy, feed, names) for copy in nudged(model)]
    ours = by_torch_onnx([program, "run", path, *options], feed, names)
    verdicts = [
        report(
            " ".join([path.parent.name, *options, measure.title]),
            measure.distance(ours, expected),
            max(measure.distance(other, expected) for other in others),
        )
        for measure in measures
    ]
    return all(verdicts)
