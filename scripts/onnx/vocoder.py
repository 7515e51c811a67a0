"""Checks that after a ranged warm-up, the vocoder of a published Piper voice compiles nothing at any length.

usage: vocoder.py FOLDER

It downloads from the Hugging Face Hub, and needs huggingface_hub and onnx.
"""

import os
import subprocess
import sys
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx.utils import Extractor


def cut_out(target: Path) -> None:
    """Saves the part of the voice that turns latent frames into samples."""
    voice = onnx.load(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    latents = next(node.input[0] for node in voice.graph.node if node.name == "/dec/conv_pre/Conv")
    port = onnx.helper.make_tensor_value_info(latents, onnx.TensorProto.FLOAT, [1, 192, "frames"])
    voice.graph.value_info.append(port)
    target.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(Extractor(voice).extract_model([latents], ["output"]), target)


if __name__ == "__main__":
    vocoder = Path(sys.argv[1]).resolve() / "vocoder.onnx"
    cut_out(vocoder)
    command = ["cargo", "test", "--test", "vocoder", "--", "--ignored", "--nocapture"]
    sys.exit(subprocess.run(command, env=os.environ | {"VOCODER": str(vocoder)}).returncode)
