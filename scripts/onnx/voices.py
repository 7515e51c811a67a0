"""Checks Silero, Whisper's merged decoder and a Piper voice against ONNX Runtime, and counts what they read back.

usage: voices.py FOLDER SILERO

SILERO is silero_vad.onnx, which the package silero-vad has. It downloads the others from the Hugging Face Hub, and
needs huggingface_hub and onnxruntime.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from cases import Array
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession

FOLDER = Path(sys.argv[1]).resolve()
RANDOM = np.random.default_rng(1)


def session(name: str, source: str) -> InferenceSession:
    shutil.copy(source, FOLDER / f"{name}.onnx")
    return InferenceSession(source)


def silero() -> dict[str, Array]:
    """Four windows of a buzz, each from the state that the last one left."""
    model, state, probabilities = session("silero", sys.argv[2]), np.zeros((2, 1, 128), np.float32), []
    times = np.arange(4 * 576).reshape(4, 1, 576) / 16000
    windows = np.sum([0.3 * np.sin(2 * np.pi * 130 * tone * times) / tone for tone in range(1, 20)], 0)
    for window in windows.astype(np.float32):
        probability, state = model.run(None, {"input": window, "state": state, "sr": np.array(16000)})
        probabilities.append(probability)
    return {"windows": windows.astype(np.float32), "probabilities": np.stack(probabilities), "state": state}


def whisper() -> dict[str, Array]:
    """A prompt of two tokens, and then four steps of one."""
    model = session("whisper", hf_hub_download("Xenova/whisper-tiny.en", "onnx/decoder_model_merged.onnx"))
    encoded = RANDOM.normal(size=(1, 40, 384)).astype(np.float32)
    tokens = np.array([[50257, 50362, 1374, 881, 318, 257]])
    past = {it.name: np.zeros((1, 6, 0, 64), np.float32) for it in model.get_inputs() if "past" in it.name}
    logits = []
    for start, end in [(0, 2), (2, 3), (3, 4), (4, 5), (5, 6)]:
        step = {"input_ids": tokens[:, start:end], "encoder_hidden_states": encoded}
        values = model.run(None, step | past | {"use_cache_branch": np.array([start > 0])})
        outputs = {port.name: value for port, value in zip(model.get_outputs(), values, strict=True)}
        for name in past:
            if start == 0 or "decoder" in name:
                past[name] = outputs[name.replace("past_key_values", "present")]
        logits.append(outputs["logits"])
    return {"encoded": encoded, "tokens": tokens, "logits": np.concatenate(logits, 1)}


def piper() -> dict[str, Array]:
    """A few phonemes, with no noise."""
    voice = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model = session("piper", voice)
    ids = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 10, 0, 2]])
    feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}
    return {"ids": ids, "speech": model.run(None, feed)[0]}


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, array in (silero() | whisper() | piper()).items():
        np.save(FOLDER / f"{name}.npy", array)
    command = ["cargo", "test", "-p", "torch-onnx", "--test", "voices", "--", "--ignored", "--nocapture"]
    sys.exit(subprocess.run(command, env=os.environ | {"VOICES": str(FOLDER)}).returncode)
