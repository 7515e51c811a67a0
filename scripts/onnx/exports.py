"""Exports whole models from PyTorch with random weights, with ONNX Runtime's results at other sizes.

usage: exports.py FOLDER

It needs torch, torchvision, transformers and onnxscript. Check the folders named *_f16 with --atol 0.03,
and the others with --atol 1e-4.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
import transformers
from cases import Feed, write_expected
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor, nn

FOLDER = Path(sys.argv[1])
LAYERS, HEADS, SIZE = 2, 2, 16
Axes = dict[str, dict[int, str]]


def path(name: str) -> Path:
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    return FOLDER / name / "model.onnx"


def export(name: str, module: nn.Module, forward: Callable[..., object], feeds: list[Feed], axes: Axes) -> None:
    """It is traced on the first feed, and checked on the others."""
    outer = nn.ModuleList([module]).eval()
    outer.forward = forward
    traced = tuple(torch.from_numpy(it) for it in feeds[0].values())
    torch.onnx.export(outer, traced, path(name), input_names=list(feeds[0]), dynamic_axes=axes, dynamo=False)
    write_expected(FOLDER / name, feeds[1:])


def decoder() -> None:
    """A Llama with a key-value cache, as it is and in 4 bits."""
    sizes = {"hidden_size": 4 * SIZE, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": HEADS}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=LAYERS, attn_implementation="eager", **sizes)
    llama = transformers.LlamaForCausalLM(config)

    def forward(ids: Tensor, positions: Tensor, mask: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            cache.update(past[layer, 0], past[layer, 1], layer)
        logits = llama(ids, position_ids=positions, attention_mask=mask, past_key_values=cache).logits
        return logits, torch.stack([torch.stack([it.keys, it.values]) for it in cache.layers])

    def feed(new: int, old: int) -> Feed:
        mask = np.triu(np.full((1, 1, new, old + new), np.finfo(np.float32).min, np.float32), old + 1)
        past = torch.randn(LAYERS, 2, 1, HEADS, old, SIZE).numpy()
        ids = torch.randint(200, (1, new)).numpy()
        return {"ids": ids, "positions": np.arange(old, old + new)[None], "mask": mask, "past": past}

    feeds = [feed(3, 2), feed(5, 0), feed(1, 9)]
    axes = {"ids": {1: "new"}, "positions": {1: "new"}, "mask": {2: "new", 3: "all"}, "past": {4: "old"}}
    export("decoder", llama, forward, feeds, axes)
    quantizer = MatMulNBitsQuantizer(onnx.load(path("decoder")), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, path("decoder_4_bits"))
    write_expected(FOLDER / "decoder_4_bits", feeds[1:])


def backbone() -> nn.Module:
    first = [nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(3, 2, ceil_mode=True)]
    return nn.Sequential(*first, nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 5, 1))


def images(dtype: type[np.floating]) -> list[Feed]:
    return [{"image": 3 * torch.randn(1, 3, *size).numpy().astype(dtype)} for size in [(32, 32), (48, 70), (20, 24)]]


def detector() -> None:
    """It drops weak boxes and suppresses overlaps, so its results' shapes depend on the image."""
    net = backbone()

    def forward(image: Tensor) -> tuple[Tensor, Tensor]:
        cells = net(image)[0].flatten(1).T
        cells = cells[cells[:, 4] > cells[:, 4].mean()]
        boxes = torch.cat([10 * cells[:, :2], 10 * cells[:, :2] + cells[:, 2:4].exp()], 1)
        kept = torchvision.ops.nms(boxes, cells[:, 4].sigmoid(), 0.4)
        return boxes[kept], cells[kept, 4]

    export("detector", net, forward, images(np.float32), {"image": {2: "height", 3: "width"}})


def narrow_types() -> None:
    axes, net, half = {"image": {2: "height", 3: "width"}}, backbone(), backbone().half()
    export("net_f16", half, half.forward, images(np.float16), axes)
    export("net", net, net.forward, images(np.float32), axes)
    feeds = iter(images(np.float32))
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    quantization.quantize_static(path("net"), path("net_qdq"), reader, per_channel=True)
    write_expected(FOLDER / "net_qdq", images(np.float32))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    decoder()
    detector()
    narrow_types()
