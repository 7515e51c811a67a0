"""Times torch-llm and llama.cpp's Vulkan backend on the same GGUF files of random weights, in tokens a second.

usage: language_models.py FOLDER TORCH_LLM [LLAMA_CPP_BIN]

It needs the `gguf` package. FOLDER takes 7.5 GB of models. Without llama.cpp, it times ours alone.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from numpy.typing import NDArray


class Shape(NamedTuple):
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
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


SHAPES = {
    "SmolLM2-135M": Shape("llama", 30, 576, 9, 3, 64, 1536, 49152),
    "Llama-1B": Shape("llama", 16, 2048, 32, 8, 64, 8192, 128256),
    "Qwen3-0.6B": Shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936),
    "Qwen2-1.5B": Shape("qwen2", 28, 1536, 12, 2, 128, 8960, 151936),
    "Qwen3-4B": Shape("qwen3", 36, 2560, 32, 8, 128, 9728, 151936),
}
DOWNLOADED = {"Llama-1B": "Q4_0", "Qwen3-0.6B": "Q8_0", "Qwen2-1.5B": "Q4_K_M", "Qwen3-4B": "Q4_K_M"}
WORK = [
    *(Work("decoding", *model) for model in DOWNLOADED.items()),
    *(Work("a prompt of 512", *model, prompt=512, tokens=0) for model in DOWNLOADED.items()),
    Work("decoding", "SmolLM2-135M", "Q4_0"),
    Work("decoding", "Llama-1B", "F16"),
    Work("decoding after 4,096 tokens", "Llama-1B", "Q4_0", depth=4096),
    Work("sampling", "Llama-1B", "Q4_0", own_flags="--temperature 0.8 --top-k 40 --top-p 0.95 --penalty 1.1"),
    Work("eight conversations", "Llama-1B", "Q4_0", own_flags="--batch 8"),
]


def noise(kind: Format) -> NDArray[np.generic]:
    """Some blocks of small random weights, a row for each."""
    random, count = np.random.default_rng(0), 100_003
    if kind not in (Format.Q4_K, Format.Q6_K):
        return np.asarray(gguf.quantize(random.normal(0, 0.02, (count, 32)).astype(np.float32), kind))
    # The package cannot round to K-quants, so these are random bytes with scales that give such weights.
    blocks = random.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Format.Q4_K:
        blocks[:, :4] = np.array([6e-5, 4.5e-4], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1e-5], np.float16).view(np.uint8)
    return blocks


def write_model(path: Path, shape: Shape, mix: str) -> None:
    """A model whose matrices repeat the same noise. Q4_K_M has Q6_K for its table, and in every other layer."""
    usual, finer = (Format.Q4_K, Format.Q6_K) if mix == "Q4_K_M" else (Format[mix], Format[mix])
    writer, blocks = gguf.GGUFWriter(path, shape.family), {kind: noise(kind) for kind in (usual, finer)}
    for key, value in {
        "block_count": shape.layers,
        "context_length": 16384,
        "embedding_length": shape.width,
        "feed_forward_length": shape.wide,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head,
        "attention.value_length": shape.head,
        "rope.dimension_count": shape.head,
        "vocab_size": shape.vocabulary,
    }.items():
        writer.add_uint32(f"{shape.family}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    def matrix(name: str, rows: int, length: int, kind: Format = usual) -> None:
        row = length // max(32, gguf.GGML_QUANT_SIZES[kind][0]) * blocks[kind].shape[1]
        writer.add_tensor(f"{name}.weight", np.resize(blocks[kind], (rows, row)), raw_dtype=kind)

    def vector(name: str, length: int, value: float = 1) -> None:
        writer.add_tensor(name, np.full(length, value, np.float32))

    matrix("token_embd", shape.vocabulary, shape.width, finer)
    vector("output_norm.weight", shape.width)
    queries, keys = shape.heads * shape.head, shape.kv_heads * shape.head
    for layer in range(shape.layers):
        block, sensitive = f"blk.{layer}", finer if layer % 2 else usual
        for name, rows, kind in ("q", queries, usual), ("k", keys, usual), ("v", keys, sensitive):
            matrix(f"{block}.attn_{name}", rows, shape.width, kind)
            if shape.family == "qwen2":
                vector(f"{block}.attn_{name}.bias", rows, 0.1)
            if shape.family == "qwen3" and name != "v":
                vector(f"{block}.attn_{name}_norm.weight", shape.head)
        matrix(f"{block}.attn_output", shape.width, queries)
        matrix(f"{block}.ffn_gate", shape.wide, shape.width)
        matrix(f"{block}.ffn_up", shape.wide, shape.width)
        matrix(f"{block}.ffn_down", shape.width, shape.wide, sensitive)
        vector(f"{block}.attn_norm.weight", shape.width)
        vector(f"{block}.ffn_norm.weight", shape.width)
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
            write_model(file, SHAPES[each.shape], each.format)
        rate = ours(torch_llm, file, each)
        theirs = llama_cpp(Path(peer[0]), file, each) if peer and not each.own_flags else None
        against = f"{theirs:,.0f} | {rate / theirs:.2f}×" if theirs else "|"
        print(f"| {each.shape}, {each.format}, {each.title} | {rate:,.0f} | {against} |", flush=True)
