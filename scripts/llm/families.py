"""Small models of the families that differ most from Llama, with settings in the form that published ones have."""

import importlib.util
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
import transformers

Json = dict[str, Any]
WINDOW = 8


def configs(width: int, vocabulary: int) -> dict[str, Json]:
    """Each has four heads, of which two have keys and values."""
    head = width // 4
    pairs = range(head * 3 // 8)
    own: dict[str, Json] = {
        "Gemma3": {
            "model_type": "gemma3_text",
            "num_hidden_layers": 6,
            "head_dim": 2 * head,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 3 * head,
            "rope_local_base_freq": 10000,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            "sliding_window": WINDOW,
            "sliding_window_pattern": 6,
            "attn_logit_softcapping": None,
            "cache_implementation": "hybrid",
        },
        "Phi3": {
            "model_type": "phi3",
            "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 32,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0 + pair / 2 for pair in pairs],
                "long_factor": [2.0 + pair for pair in pairs],
            },
            "sliding_window": 2 * WINDOW,
            "full_attn_mod": 1,
            "interpolate_factor": 1,
            "lm_head_bias": False,
        },
        "SmolLM3": {
            "model_type": "smollm3",
            "num_hidden_layers": 4,
            "rms_norm_eps": 1e-6,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "max_window_layers": 28,
        },
        "Mistral": {"model_type": "mistral", "rms_norm_eps": 1e-5, "sliding_window": WINDOW},
        "Lfm2": {
            "model_type": "lfm2",
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "norm_eps": 1e-5,
            "conv_L_cache": 3,
            "conv_bias": False,
            "conv_dim": width,
            "block_dim": width,
            "block_ff_dim": 3 * width,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 16,
            "block_use_swiglu": True,
            "num_heads": 4,
            "use_pos_enc": True,
        },
        "Qwen2": {
            "model_type": "qwen2",
            "rms_norm_eps": 1e-6,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "max_window_layers": 1,
        },
    }
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": vocabulary, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "rope_theta": 500}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {it["model_type"]: {"architectures": [f"{name}ForCausalLM"], **sizes, **it} for name, it in own.items()}


def save(config: Json, directory: Path, weight: Callable[[str, torch.Size], torch.Tensor]) -> torch.nn.Module:
    """Writes a model whose tensors are made from their names and shapes, and gives it."""
    directory.mkdir(parents=True, exist_ok=True)
    (path := directory / "config.json").write_text(json.dumps(config))
    settings = transformers.AutoConfig.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_config(settings).eval().requires_grad_(False)
    for name, own in model.named_parameters():
        own.copy_(weight(name, own.shape) + ("norm" in name))
    model.save_pretrained(directory)
    path.write_text(json.dumps(config))
    return model


def convert(directory: Path, result: Path) -> None:
    """Runs llama.cpp's converter, which must be on the path, on a model with no tokenizer."""
    spec = importlib.util.spec_from_file_location("converter", shutil.which("convert_hf_to_gguf.py"))
    assert spec and spec.loader, "convert_hf_to_gguf.py is not on the path"
    spec.loader.exec_module(converter := importlib.util.module_from_spec(spec))
    config = json.loads((directory / "config.json").read_text())
    kind = converter.ModelBase.from_model_architecture(config["architectures"][0])
    model = kind(directory, gguf.LlamaFileType.ALL_F32, result, hparams=config, eager=True)
    model.set_vocab = lambda: model.gguf_writer.add_tokenizer_model("none")
    model._create_vocab_sentencepiece = lambda: [range(config["vocab_size"])]
    if not hasattr(kind, "permute") and config["model_type"] != "lfm2":
        model.gguf_writer.add_vocab_size(config["vocab_size"])
    model.write()


def llama_cpp_logits(path: Path, ids: list[int]) -> np.ndarray:
    """The scores after each token, with a cache in `F32`."""
    model = llama_cpp.Llama(str(path), logits_all=True, n_ctx=128, type_k=0, type_v=0, n_threads=1, verbose=False)
    model.eval(ids)
    return np.array(model.scores[: len(ids)])
