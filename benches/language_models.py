"""Times torch-llm and llama.cpp's Vulkan backend on the same GGUF files of random weights, in tokens a second.

usage: language_models.py FOLDER TORCH_LLM [LLAMA_CPP_BIN]

It needs the `gguf` package. FOLDER takes 3.5 GB of models. Without llama.cpp, it times ours alone.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    kv_heads: int
    wide: int
    vocabulary: int


class Work(NamedTuple):
    title: str
    shape: str
    format: str
    prompt: int = 0
    tokens: int = 128
    depth: int = 0
    # Flags that llama-bench has no match for.
    own_flags: str = ""


SHAPES = {"135M": Shape(30, 576, 9, 3, 1536, 49152), "1B": Shape(16, 2048, 32, 8, 8192, 128256)}
WORK = [
    Work("decoding", "135M", "Q4_0"),
    Work("decoding", "1B", "Q4_0"),
    Work("decoding", "1B", "F16"),
    Work("decoding after 4,096 tokens", "1B", "Q4_0", depth=4096),
    Work("a prompt of 512", "1B", "Q4_0", prompt=512, tokens=0),
    Work("sampling", "1B", "Q4_0", own_flags="--temperature 0.8 --top-k 40 --top-p 0.95 --penalty 1.1"),
    Work("eight conversations", "1B", "Q4_0", own_flags="--batch 8"),
]


def write_model(path: Path, shape: Shape, kind: gguf.GGMLQuantizationType) -> None:
    """A Llama whose matrices all have one format, and repeat the same noise."""
    writer, keys = gguf.GGUFWriter(path, "llama"), shape.width // shape.heads * shape.kv_heads
    for key, value in {
        "block_count": shape.layers,
        "context_length": 16384,
        "embedding_length": shape.width,
        "feed_forward_length": shape.wide,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "rope.dimension_count": shape.width // shape.heads,
        "vocab_size": shape.vocabulary,
    }.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    blocks = gguf.quantize(np.random.default_rng(0).normal(0, 0.02, (100_003, 32)).astype(np.float32), kind)
    matrices = {"token_embd": (shape.vocabulary, shape.width)}
    norms = ["output_norm"]
    for layer in range(shape.layers):
        rows = dict(attn_q=shape.width, attn_k=keys, attn_v=keys, attn_output=shape.width)
        rows |= dict(ffn_gate=shape.wide, ffn_up=shape.wide)
        matrices |= {f"blk.{layer}.{name}": (count, shape.width) for name, count in rows.items()}
        matrices[f"blk.{layer}.ffn_down"] = shape.width, shape.wide
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name, (count, length) in matrices.items():
        writer.add_tensor(f"{name}.weight", np.resize(blocks, (count, length // 32 * blocks.shape[1])), raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ours(program: str, model: Path, work: Work) -> float:
    sizes = f"--prompt {work.prompt} --tokens {work.tokens} --depth {work.depth} {work.own_flags}"
    rates = json.loads(subprocess.check_output([program, "bench", "--model", model, *sizes.split()]))
    return float(rates["prompt" if work.prompt else "decode"])


def llama_cpp(folder: Path, model: Path, work: Work) -> float:
    """With flash attention, and the better of its two kinds of cooperative matrices. As ours does, it has half a
    second to raise the GPU's clock before the five rounds that count."""
    rounds = 55 if work.prompt else 8
    flags = f"-p {work.prompt} -n {work.tokens} -d {work.depth} -r {rounds} -ngl 99 -fa 1 -o json".split()
    command = [str(folder / "llama-bench"), "-m", str(model), *flags]
    settings = [{}, {"GGML_VK_DISABLE_COOPMAT2": "1"}]
    outputs = [subprocess.check_output(command, env=os.environ | it, stderr=subprocess.DEVNULL) for it in settings]
    return max(float(np.median(json.loads(output)[0]["samples_ts"][-5:])) for output in outputs)


if __name__ == "__main__":
    models, torch_llm, *peer = sys.argv[1:]
    print("| Work | Ours | llama.cpp | Speed against it |\n|---|---:|---:|---:|")
    for each in WORK:
        file = Path(models) / f"{each.shape}-{each.format}.gguf"
        if not file.exists():
            write_model(file, SHAPES[each.shape], gguf.GGMLQuantizationType[each.format])
        rate = ours(torch_llm, file, each)
        theirs = llama_cpp(Path(peer[0]), file, each) if peer and not each.own_flags else None
        against = f"{theirs:,.0f} | {rate / theirs:.2f}×" if theirs else "|"
        print(f"| {each.shape}, {each.format}, {each.title} | {rate:,.0f} | {against} |", flush=True)
