"""Compares `torch-llm` with llama.cpp and with transformers.

usage: compare.py PROGRAM FOLDER [--published]

Small random models of each family are quantised by llama.cpp's own tool, and their logits and token
ids compared. With --published, SmolLM2-135M-Instruct is fetched, and its greedy tokens are compared too.
"""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import families
import gguf
import llama_cpp
import numpy as np
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

PROGRAM, FOLDER = sys.argv[1], Path(sys.argv[2])
PUBLISHED = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL"]
FORMATS += ["Q2_K", "Q3_K_M", "IQ4_XS"]
TEXTS = [
    "Hello, world!  It's 12345 o'clock.\n\n\tDon'T stop",
    "Crème brûlée à São Paulo, naïve cafe\u0301 — Straße",
    "😀 👩‍👩‍👧 🇸🇪!",
    "Привет, мир. 你好，世界。こんにちは 안녕하세요 مرحبا नमस्ते ๓",
]
IDS = [1, 50, 7, 200, 31, 31, 9, 120]
# The largest error of a logit, as a share of the largest logit. llama.cpp rounds what it multiplies by blocks to 8
# bits. So each file is also compared with llama.cpp on its values as F32.
TOLERANCE, TOLERANCE_AS_F32 = 5e-2, 2e-3

Result = tuple[str, bool]


def ours(command: str, model: Path | str, *arguments: str) -> str:
    run = subprocess.run([PROGRAM, command, "--model", model, *arguments], check=True, stdout=subprocess.PIPE)
    return "".join(run.stdout.decode().splitlines()[-1:])


def joined(ids: list[int]) -> str:
    return ",".join(map(str, ids))


def start(path: Path, family: str, vocabulary: int) -> gguf.GGUFWriter:
    """A file with two random layers, to which a tokenizer is still to be added."""
    out, random, head = gguf.GGUFWriter(path, family), np.random.default_rng(0), 64
    out.add_block_count(2)
    out.add_context_length(128)
    out.add_embedding_length(256)
    out.add_feed_forward_length(512)
    out.add_head_count(4)
    out.add_head_count_kv(2)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_rope_freq_base(5e4)
    out.add_vocab_size(vocabulary)
    layer = {"attn_norm": [256], "attn_q": [256, 256], "attn_k": [128, 256], "attn_v": [128, 256], "ffn_norm": [256]}
    layer |= {"attn_output": [256, 256], "ffn_gate": [512, 256], "ffn_up": [512, 256], "ffn_down": [256, 512]}
    layer |= {"attn_q_norm": [head], "attn_k_norm": [head]} if family == "qwen3" else {}
    shapes = {f"blk.{at}.{name}.weight": shape for at in range(2) for name, shape in layer.items()}
    shapes |= {"token_embd.weight": [vocabulary, 256], "output_norm.weight": [256]}
    if family == "qwen2":
        shapes |= {f"blk.{at}.attn_{name}.bias": layer[f"attn_{name}"][:1] for at in range(2) for name in "qkv"}
    for name, shape in shapes.items():
        out.add_tensor(name, (random.normal(0, 0.06, shape) + ("norm" in name)).astype(np.float32))
    return out


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def quantise(source: Path, result: Path, name: str) -> None:
    subprocess.run(["llama-quantize", "--allow-requantize", source, result, name], check=True, capture_output=True)


def error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def our_logits(model: Path, ids: list[int]) -> np.ndarray:
    ours("logits", model, "--dtype", "f32", "--ids", joined(ids), "--output", str(FOLDER / "logits.npy"))
    return np.load(FOLDER / "logits.npy")


def same_logits(source: Path, name: str, ids: list[int]) -> Result:
    quantise(source, path := source.with_stem(f"{source.stem}-{name}"), name)
    quantise(path, plain := FOLDER / "plain.gguf", "F32")
    actual = our_logits(path, ids)
    own, as_f32 = (error(actual, families.llama_cpp_logits(file, ids)) for file in (path, plain))
    text = f"logits of {path.name}: off by {own:.1e}, and by {as_f32:.1e} as F32"
    return text, own < TOLERANCE and as_f32 < TOLERANCE_AS_F32


def logits() -> Iterator[Result]:
    for family in ["llama", "qwen2", "qwen3"]:
        out = start(source := FOLDER / f"{family}.gguf", family, 256)
        out.add_tokenizer_model("none")
        finish(out)
        for name in FORMATS if family == "llama" else ["F32", "Q4_K_M"]:
            yield same_logits(source, name, IDS)


def converted() -> Iterator[Result]:
    """Each later family as a directory, and as llama.cpp's converter writes that, past its window."""
    torch.manual_seed(0)
    ids = IDS * 5
    for family, config in families.configs(256, 256).items():
        model = families.save(config, directory := FOLDER / family, lambda _, shape: 0.03 * torch.randn(shape))
        own = error(our_logits(directory, ids), model(torch.tensor([ids]), use_cache=False).logits[0].numpy())
        yield f"logits of the directory {family}: off by {own:.1e}", own < 1e-4
        families.convert(directory, source := FOLDER / f"converted-{family}.gguf")
        yield from (same_logits(source, name, ids) for name in ["F32", "Q4_K_M"])


def same_ids(path: Path) -> Result:
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    expected = [joined(theirs.tokenize(text.encode(), special=True)) for text in TEXTS]
    return f"token ids of {path.name}", [ours("tokenize", path, "--prompt", text) for text in TEXTS] == expected


def token_ids() -> Iterator[Result]:
    """A vocabulary that is learnt from the texts with no cuts, so that a wrong cut changes its ids."""
    learnt = Tokenizer(models.BPE())
    learnt.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|endoftext|>"]
    settings = {"vocab_size": 420, "initial_alphabet": alphabet, "special_tokens": special, "show_progress": False}
    learnt.train_from_iterator(TEXTS, trainers.BpeTrainer(**settings))
    model = json.loads(learnt.to_str())["model"]
    for pre in ["gpt-2", "smollm", "llama-bpe", "qwen2"]:
        out = start(path := FOLDER / f"{pre}.gguf", "llama", len(model["vocab"]))
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre(pre)
        out.add_token_list(list(model["vocab"]))
        out.add_token_types([3] + [1] * (len(model["vocab"]) - 1))
        out.add_token_merges([" ".join(pair) for pair in model["merges"]])
        out.add_bos_token_id(0)
        out.add_eos_token_id(0)
        finish(out)
        yield same_ids(path)

    written, settings = io.BytesIO(), {"model_type": "bpe", "vocab_size": 350, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS[:2]), model_writer=written, **settings)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    out = start(path := FOLDER / "sentencepiece.gguf", "llama", len(pieces))
    out.add_tokenizer_model("llama")
    out.add_token_list([pieces.id_to_piece(at) for at in range(len(pieces))])
    out.add_token_scores([pieces.get_score(at) for at in range(len(pieces))])
    out.add_token_types([2, 3, 3] + [6] * 256 + [1] * (len(pieces) - 259))
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    finish(out)
    yield same_ids(path)


def published() -> Iterator[Result]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED)
    model = transformers.AutoModelForCausalLM.from_pretrained(PUBLISHED, dtype=torch.float32).requires_grad_(False)
    for prompt in ["The capital of France is", "Once upon a time", "def fibonacci(n):"]:
        ids = torch.tensor([tokenizer.encode(prompt)])
        for _ in range(32):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
        actual = ours("complete", PUBLISHED, "--dtype", "f32", "--prompt", prompt, "--tokens", "32")
        yield f"greedy tokens after {prompt!r}", actual == joined(ids[0, -32:].tolist())


FOLDER.mkdir(parents=True, exist_ok=True)
failures = 0
for checks in [logits, converted, token_ids, *([published] if "--published" in sys.argv else [])]:
    for text, passed in checks():
        print("PASS" if passed else "FAIL", text, flush=True)
        failures += not passed
sys.exit(failures > 0)
