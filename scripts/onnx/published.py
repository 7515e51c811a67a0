"""Puts published models through ONNX Runtime's tools, and writes them with its results.

usage: published.py FOLDER [minilm|smollm|kokoro]...

It downloads from the Hugging Face Hub, and needs torch, transformers and onnxruntime-genai. docs/onnx.md has how
near we come. Kokoro's samples cannot be compared one by one: its phases are running sums of a pitch.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from cases import Feed, write_expected
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

FOLDER = Path(sys.argv[1])


def path(name: str) -> Path:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    return FOLDER / name / "model.onnx"


def minilm() -> None:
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


def smollm() -> None:
    """A prompt, and then a step of decoding from its cache."""
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    for precision in ["fp32", "int4"]:
        folder = path(f"smollm_{precision}").parent
        arguments = ["-i", source, "-o", folder, "-p", precision, "-e", "cpu", "-c", folder / "cache"]
        subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *arguments], check=True)
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        caches = [port.name for port in session.get_inputs() if port.name.startswith("past")]
        first: Feed = {"input_ids": np.array([[1, 4093, 198, 1780, 314]]), "attention_mask": np.ones((1, 5), np.int64)}
        first |= {name: np.zeros((1, 3, 0, 64), np.float32) for name in caches}
        presents = session.run([name.replace("past_key_values", "present") for name in caches], first)
        second: Feed = {"input_ids": np.array([[260]]), "attention_mask": np.ones((1, 6), np.int64)}
        write_expected(folder, [first, second | dict(zip(caches, presents, strict=True))])


def kokoro() -> None:
    style = 0.1 * np.random.default_rng(0).standard_normal((1, 256), np.float32)
    feed = {"input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), "style": style, "speed": np.ones(1, np.float32)}
    for name, file in {"kokoro": "model.onnx", "kokoro_int8": "model_quantized.onnx"}.items():
        shutil.copy(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}"), path(name))
        write_expected(FOLDER / name, [feed])


if __name__ == "__main__":
    makers = {make.__name__: make for make in [minilm, smollm, kokoro]}
    for chosen in sys.argv[2:] or makers:
        makers[chosen]()
