"""Writes tests/fixtures/gpt2.json: what Hugging Face transformers gives for the GPT-2 example's tests.

Needs torch and transformers, and fetches openai-community/gpt2.
"""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a kingdom far beyond the mountains, there lived a young blacksmith who dreamed of",
    "def fibonacci(n):",
]


def greedy(model, prompt, count):
    """Every step sees the whole text, so the key-value cache is not taken on trust."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(prompt):]


def published():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    return [{"prompt": text, "tokens": greedy(model, tokenizer(text).input_ids, 32)} for text in PROMPTS]


def tiny():
    """A small model whose parameters follow a formula that the test repeats."""
    config = GPT2Config(vocab_size=101, n_positions=64, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config).eval()
    for name, parameter in model.transformer.named_parameters():
        at = torch.arange(parameter.numel()) + sum(name.encode())
        gain = 0.1 if name.endswith("bias") else 2
        parameter.copy_((at * at * 7919 % 1009 / 1009 - 0.5).reshape(parameter.shape) * gain)
    prompt = [(7 * at + 3) % 101 for at in range(19)]
    logits = model(torch.tensor([prompt])).logits[0, -1]
    return {"prompt": prompt, "logits": [round(x, 6) for x in logits.tolist()], "tokens": greedy(model, prompt, 40)}


with torch.no_grad():
    fixtures = {"transformers": transformers.__version__, "published": published(), "tiny": tiny()}
path = Path(__file__).parent.parent / "tests/fixtures/gpt2.json"
path.write_text(json.dumps(fixtures) + "\n")
