"""The whole models and the ops of examples/bench, for pytorch.py to time.

Each builder makes its inputs on the default device, and gives the call.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Call = Callable[[], object]


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups)


def infer(model: nn.Module, shape: list[int], dtype: torch.dtype, forward: Callable[[Tensor], object]) -> Call:
    model.to(dtype).requires_grad_(False).eval()
    x = torch.randn(shape, dtype=dtype)
    return lambda: forward(x)


def resnet(batch: int, dtype: torch.dtype) -> Call:
    def block(inputs: int, outputs: int) -> nn.Module:
        stride = outputs // inputs
        shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        return nn.ModuleList([conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3), shortcut])

    stem, head = conv(3, 64, 7, 2), nn.Linear(512, 1000)
    blocks = [block(*pair) for pair in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]

    def forward(x: Tensor) -> Tensor:
        x = F.max_pool2d(stem(x).relu(), 3, stride=2, padding=1)
        for first, second, shortcut in blocks:
            x = (second(first(x).relu()) + shortcut(x)).relu()
        return head(x.mean((2, 3)))

    return infer(nn.ModuleList([stem, *blocks, head]), [batch, 3, 224, 224], dtype, forward)


def unet(dtype: torch.dtype) -> Call:
    widths = (9, 32), (32, 48), (48, 64), (64, 96), (160, 64), (112, 48), (80, 32), (32, 3)
    layers = [conv(*pair, 3) for pair in widths]

    def forward(x: Tensor) -> Tensor:
        skips = []
        for layer in layers[:3]:
            skips.append(layer(x).relu())
            x = F.max_pool2d(skips[-1], 2)
        x = layers[3](x).relu()
        for layer in layers[4:7]:
            skip = skips.pop()
            x = layer(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1)).relu()
        return layers[7](x)

    return infer(nn.ModuleList(layers), [1, 9, 1080, 1920], dtype, forward)


def mobile() -> Call:
    model = nn.Sequential(conv(3, 16, 3, 2), nn.ReLU6())
    widths = pairwise([16, 24, 24, 32, 32, 64, 64, 96, 160, 160])
    for (inputs, outputs), stride in zip(widths, [2, 1, 2, 1, 2, 1, 1, 2, 1], strict=True):
        wide = 6 * inputs
        model.extend([conv(inputs, wide, 1), nn.ReLU6(), conv(wide, wide, 3, stride, wide), nn.ReLU6()])
        model.append(conv(wide, outputs, 1))
    return infer(model, [1, 3, 512, 512], torch.half, model)


def pixel_mlp() -> Call:
    model = nn.Sequential()
    for inputs, outputs in pairwise([32, 64, 64, 64, 4]):
        model.extend([nn.Linear(inputs, outputs, bias=False), nn.ReLU() if outputs > 4 else nn.Sigmoid()])
    return infer(model, [1920 * 1080, 32], torch.half, model)


def lstm() -> Call:
    model = nn.LSTM(128, 256)
    return infer(model, [64, 64, 128], torch.float, model)


def learn(model: nn.Module, loss: Callable[[], Tensor], decay: float = 0.0) -> Call:
    adam = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=decay, fused=True, capturable=True)

    def call() -> None:
        loss().backward()
        adam.step()
        adam.zero_grad()

    return call


def train_gpt(batch: int, length: int) -> Call:
    width, count = 384, 8192

    def block() -> nn.Module:
        feed_forward = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        into_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        return nn.ModuleList([into_heads, nn.Linear(width, width), nn.Sequential(*feed_forward)])

    tokens, blocks, head = nn.Embedding(count, width), [block() for _ in range(6)], nn.Linear(width, count)
    ids = torch.randint(count, (batch, length))

    def loss() -> Tensor:
        x = tokens(ids)
        for into_heads, out, feed_forward in blocks:
            query, key, value = into_heads(x).unflatten(2, (3, 6, -1)).permute(2, 0, 3, 1, 4)
            x = x + out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
            x = x + feed_forward(x)
        return F.cross_entropy(head(x).flatten(0, 1), ids.flatten())

    return learn(nn.ModuleList([tokens, *blocks, head]), loss, decay=0.01)


def train_cnn() -> Call:
    model = nn.Sequential()
    for inputs, outputs in pairwise([3, 32, 64, 128]):
        model.extend([conv(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(128 * 8 * 8, 10)])
    images, labels = torch.randn(128, 3, 64, 64), torch.randint(10, (128,))
    return learn(model, lambda: F.cross_entropy(model(images), labels))


def train_field() -> Call:
    entries, samples = 1 << 20, 1 << 16
    table = nn.Embedding(entries, 2)
    decoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    corners = torch.randint(entries, (samples, 16, 4))
    shares, colours = torch.randn(samples, 16, 4, 1), torch.randn(samples, 3)

    def loss() -> Tensor:
        return F.mse_loss(decoder((table(corners) * shares).sum(2).flatten(1)), colours)

    return learn(nn.ModuleList([table, decoder]), loss)


def on(shape: list[int], op: Callable[[Tensor], object]) -> Call:
    x = torch.randn(shape)
    return lambda: op(x)


def attend(queries: int, keys: int, shared: int) -> Call:
    query = torch.randn(1, 16, queries, 128, dtype=torch.half)
    key, value = torch.randn(2, 1, shared, keys, 128, dtype=torch.half)
    return lambda: F.scaled_dot_product_attention(query, key, value, is_causal=queries > 1, enable_gqa=shared < 16)


def scatter_add() -> Call:
    index, terms = torch.randint(1 << 16, (1 << 20,)), torch.randn(1 << 20)
    return on([1 << 16], lambda totals: totals.scatter_add(0, index, terms))


def attractions(positions: Tensor) -> Tensor:
    apart = positions.unsqueeze(0) - positions.unsqueeze(1)
    return (apart * (apart.square().sum(2, keepdim=True) + 0.01).pow(-1.5)).sum(1)


def warp() -> Call:
    grid = torch.rand(1, 1080, 1920, 2) * 2 - 1
    return on([1, 4, 1080, 1920], lambda image: F.grid_sample(image, grid, align_corners=False))


def deconv() -> Call:
    layer = nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1, bias=False)
    return infer(layer, [1, 64, 540, 960], torch.half, layer)


# Each builder, and the calls in one of its batches.
BUILDERS: dict[str, tuple[Callable[[], Call], int]] = {
    "resnet18_b1_f32": (partial(resnet, 1, torch.float), 10),
    "resnet18_b1_f16": (partial(resnet, 1, torch.half), 10),
    "resnet18_b32_f16": (partial(resnet, 32, torch.half), 4),
    "unet_1080p_f32": (partial(unet, torch.float), 2),
    "unet_1080p_f16": (partial(unet, torch.half), 2),
    "mobile_512_f16": (mobile, 20),
    "pixel_mlp_f16": (pixel_mlp, 10),
    "lstm_64_steps": (lstm, 10),
    "train_gpt_256": (partial(train_gpt, 16, 256), 2),
    "train_gpt_2048": (partial(train_gpt, 2, 2048), 2),
    "train_cnn": (train_cnn, 4),
    "train_field": (train_field, 10),
    "attend_4096_f16": (partial(attend, 4096, 4096, 16), 10),
    "attend_1_of_8192_f16": (partial(attend, 1, 8192, 4), 50),
    "sort_1m": (partial(on, [1 << 20], lambda x: x.argsort(stable=True)), 10),
    "topk_40_of_152k": (partial(on, [1, 151_936], lambda x: x.topk(40)), 20),
    "cumsum_16m": (partial(on, [1 << 24], lambda x: x.cumsum(0)), 20),
    "scatter_add_1m": (scatter_add, 50),
    "bones_100k_4x4": (partial(on, [100_000, 4, 4], lambda x: x @ x), 50),
    "nbody_8192": (partial(on, [8192, 3], attractions), 10),
    "upscale_to_4k": (partial(on, [1, 4, 1080, 1920], partial(F.interpolate, scale_factor=2, mode="bilinear")), 20),
    "warp_1080p": (warp, 20),
    "deconv_f16": (deconv, 5),
}
