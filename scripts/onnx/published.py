"""Puts published models through ONNX Runtime's tools, and checks torch-onnx against its results.

usage: published.py TORCH_ONNX FOLDER [minilm|smollm|kokoro]...

It downloads from the Hugging Face Hub, and needs torch, transformers and onnxruntime-genai. docs/onnx.md has how
near we come.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from cases import Array, Feed, session_of, write_expected
from huggingface_hub import hf_hub_download, snapshot_download
from nearness import Measure, by_onnx_runtime, is_as_near_as_itself
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

PROGRAM, FOLDER = sys.argv[1], Path(sys.argv[2])


def path(name: str) -> Path:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    return FOLDER / name / "model.onnx"


def check(atol: float, *names: str) -> bool:
    return subprocess.run([PROGRAM, "check", "--atol", str(atol), *(FOLDER / name for name in names)]).returncode == 0


def minilm() -> Iterator[bool]:
    """At the four levels that Optimum names, and in 8 bits."""
    repository = "Xenova/all-MiniLM-L6-v2"
    ids = np.array([[101, 1996, 5202, 3957, 2017, 1037, 4690, 1012, 102], [101, 2054, 2003, 2023, 102, 0, 0, 0, 0]])
    feeds = [{"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}]
    for level in range(1, 5):
        options = FusionOptions("bert")
        options.enable_gelu_approximation = level >= 3
        source = hf_hub_download(repository, "onnx/model.onnx")
        model = optimize_model(source, "bert", 12, 384, options, min(level, 2), only_onnxruntime=level == 1)
        if level == 4:
            model.convert_float_to_float16(keep_io_types=True)
        model.save_model_to_file(str(path(f"minilm_o{level}")))
        write_expected(FOLDER / f"minilm_o{level}", feeds)
    for name, file in {"minilm": "model.onnx", "minilm_int8": "model_quantized.onnx"}.items():
        shutil.copy(hf_hub_download(repository, f"onnx/{file}"), path(name))
        write_expected(FOLDER / name, feeds)
    yield check(1e-4, "minilm", "minilm_o1", "minilm_o2", "minilm_o3")
    yield check(0.004, "minilm_o4")
    states = [Measure("hidden states", "last_hidden_state")]
    yield is_as_near_as_itself(PROGRAM, path("minilm_int8"), feeds[0], states, "--round-activations")


def smollm() -> Iterator[bool]:
    """A prompt, and then a step of decoding from its cache."""
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    for precision in ["fp32", "int4"]:
        folder = path(f"smollm_{precision}").parent
        arguments = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", folder / "cache"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments], check=True)
        session = session_of(folder / "model.onnx")
        caches = [port.name for port in session.get_inputs() if port.name.startswith("past")]
        first: Feed = {"input_ids": np.array([[1, 4093, 198, 1780, 314]]), "attention_mask": np.ones((1, 5), np.int64)}
        first |= {name: np.zeros((1, 3, 0, 64), np.float32) for name in caches}
        presents = session.run([name.replace("past_key_values", "present") for name in caches], first)
        second: Feed = {"input_ids": np.array([[260]]), "attention_mask": np.ones((1, 6), np.int64)}
        second |= dict(zip(caches, presents, strict=True))
        write_expected(folder, [first, second])
    yield check(1e-3, "smollm_fp32")
    for title, feed in {"prompt": first, "next token": second}.items():
        for options in [[], ["--round-activations"]]:
            yield is_as_near_as_itself(PROGRAM, path("smollm_int4"), feed, [Measure(title, "logits")], *options)


def spectrum(waveform: Array) -> Array:
    """The logarithms of the magnitudes in windows of 21 ms, less their mean."""
    windows = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), 512)[::128] * np.hanning(512)
    levels: Array = np.log(np.abs(np.fft.rfft(windows)) + 1e-5)
    return levels - levels.mean()


def pin(source: Path, feed: Feed, value: str, target: Path) -> Feed:
    """Saves a model with one of its float values as an input. It gives a feed with ONNX Runtime's value of that."""
    model = onnx.load(source)
    model.graph.node.remove(next(node for node in model.graph.node if value in node.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, None))
    onnx.save(model, target)
    return feed | by_onnx_runtime(onnx.load(source), feed, [value])


def kokoro() -> Iterator[bool]:
    """In three parts, since two of its steps turn the least difference into other samples.

    Durations are rounded to whole frames. The vocoder reads the phases of a source, even in bands that are silent.
    """
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    feed = {"input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), "style": style, "speed": np.ones(1, np.float32)}
    sound = [
        Measure("pitch", "/encoder/F0_proj/Conv_output_0"),
        Measure("energy", "/encoder/N_proj/Conv_output_0"),
        Measure("spectrum", "waveform", spectrum),
    ]
    for name, file in {"kokoro": "model.onnx", "kokoro_int8": "model_quantized.onnx"}.items():
        whole, timed, sourced = path(name), path(f"{name}_given_durations"), path(f"{name}_given_source")
        shutil.copy(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}"), whole)
        with_durations = pin(whole, feed, "/encoder/Round_output_0", timed)
        with_source = pin(timed, with_durations, "/decoder/decoder/generator/Concat_3_output_0", sourced)
        for options in [[], ["--round-activations"]] if "int8" in name else [[]]:
            yield is_as_near_as_itself(PROGRAM, whole, feed, [Measure("durations", "/encoder/Div_output_0")], *options)
            yield is_as_near_as_itself(PROGRAM, timed, with_durations, sound, *options)
            yield is_as_near_as_itself(PROGRAM, sourced, with_source, [Measure("samples", "waveform")], *options)


if __name__ == "__main__":
    checks = {make.__name__: make for make in [minilm, smollm, kokoro]}
    verdicts = [verdict for chosen in sys.argv[3:] or checks for verdict in checks[chosen]()]
    sys.exit(not all(verdicts))
