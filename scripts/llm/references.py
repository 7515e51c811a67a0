"""What transformers and llama.cpp make of texts and conversations, as cases for torch-llm/src/tests/texts.rs."""

import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import jinja2
import numpy as np
import transformers

Json = dict[str, Any]
Messages = list[dict[str, str]]
Ask = Callable[[str, Json], Json]


def conversations(system: str, turns: list[str]) -> list[Messages]:
    """Each prompt of a conversation whose turns alternate, with the system's message and without."""
    messages = [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(turns)]
    starts: list[Messages] = [[], [{"role": "system", "content": system}]]
    return [start + messages[:count] for start in starts for count in range(1, len(turns) + 1, 2)]


def from_transformers(directory: Path, texts: list[str], chats: list[Messages]) -> Json:
    """A conversation that its template refuses is left out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    case: Json = {"texts": [[text, tokenizer.encode(text)] for text in texts], "chats": []}
    for messages in chats:
        try:
            text = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, enable_thinking=False, tokenize=False
            )
        except (jinja2.TemplateError, TypeError):
            continue
        # We never lose a message, as a template with no system role or none for plain text can.
        if messages[0]["content"].split()[0] in text:
            case["chats"].append([messages, tokenizer.encode(text, add_special_tokens=False)])
    return case


def shapes(family: str, vocabulary: int) -> dict[str, list[int]]:
    """Those of a model with one small layer."""
    layer = {"attn_norm": [32], "attn_q": [32, 32], "attn_k": [16, 32], "attn_v": [16, 32], "attn_output": [32, 32]}
    layer |= {"ffn_norm": [32], "ffn_gate": [64, 32], "ffn_up": [64, 32], "ffn_down": [32, 64]}
    layer |= {"attn_q_norm": [8], "attn_k_norm": [8]} if family == "qwen3" else {}
    whole = {"token_embd": [vocabulary, 32], "output_norm": [32]} | {f"blk.0.{name}": it for name, it in layer.items()}
    return {f"{name}.weight": shape for name, shape in whole.items()}


def sizes(family: str) -> Json:
    own = {"block_count": 1, "context_length": 128, "embedding_length": 32, "feed_forward_length": 64}
    own |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    keys = {f"{family}.{key}": value for key, value in own.items()}
    return {"general.architecture": family, f"{family}.attention.layer_norm_rms_epsilon": 1e-5, **keys}


def write_gguf(path: Path, metadata: Json, tensors: dict[str, np.ndarray] | None = None) -> None:
    """With no tensors given, it has zeros."""
    out = gguf.GGUFWriter(path, family := metadata["general.architecture"])
    adders = {bool: out.add_bool, int: out.add_uint32, float: out.add_float32, str: out.add_string, list: out.add_array}
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            adders[type(value)](key, value)
    zeros = shapes(family, len(metadata["tokenizer.ggml.tokens"]))
    for name, tensor in (tensors or {name: np.zeros(shape, np.float32) for name, shape in zeros.items()}).items():
        out.add_tensor(name, tensor)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@contextmanager
def llama_server(model: Path) -> Iterator[tuple[Ask, list[int]]]:
    """A function that posts to llama.cpp's server, and the model's end tokens."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --threads 1 --parallel 1 --ctx-size 256 --no-warmup --fit off --verbose"
    flags += " --cache-type-k f32 --cache-type-v f32 --flash-attn off --reasoning off --offline"
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route: str, body: Json) -> Json:
        with client.open(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode()) as answer:
            return dict(json.load(answer))

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(["llama-server", "--model", model, *flags.split()], stdout=log, stderr=log)
        try:
            while True:
                try:
                    ask("tokenize", {"content": ""})
                    break
                except OSError:
                    if server.poll() is not None:
                        raise ChildProcessError(f"llama.cpp does not open {model}") from None
                    time.sleep(0.02)
            log.seek(0)
            yield ask, sorted({int(it) for it in re.findall(r"EOG token\s+= (\d+)", log.read())})
        finally:
            server.kill()
            server.wait()


def from_llama_cpp(path: Path, texts: list[str], chats: list[Messages]) -> Json:
    """A conversation that its template refuses is left out."""
    with llama_server(path) as (ask, ends):

        def encode(text: str) -> list[int]:
            return list(ask("tokenize", {"content": text, "add_special": True})["tokens"])

        case: Json = {"texts": [[text, encode(text)] for text in texts], "chats": [], "ends": ends}
        for messages in chats:
            try:
                body = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
                case["chats"].append([messages, encode(ask("apply-template", body)["prompt"])])
            except urllib.error.HTTPError:
                continue
        return case
