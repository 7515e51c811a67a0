"""The workloads of examples/bench on PyTorch with CUDA, in true f32.

`python3 pytorch.py [--compile] NAME…` prints a line of JSON for each: its eager time, its time under a
CUDA graph, and its memory. `--compile` adds its time under torch.compile, where that runs.
"""

import json
import statistics
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from pytorch_models import BUILDERS

WARM_UP_SECONDS = 0.5
BATCHES = 15

torch.backends.cuda.matmul.allow_tf32 = False
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


def random(*shape, scale=1.0, dtype=torch.float32):
    return (torch.randn(*shape, device="cuda") * scale).to(dtype)


def batch(call, calls):
    """The microseconds of one of `calls` calls."""
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def micros(call, calls, key="micros"):
    batch(call, 1)
    start = time.perf_counter()
    while time.perf_counter() - start < WARM_UP_SECONDS:
        batch(call, calls)
    times = [batch(call, calls) for _ in range(BATCHES)]
    return {key: statistics.median(times), f"{key}_range": [min(times), max(times)]}


def graphed(call):
    """`call` as a CUDA graph. The warm-up before a capture must run on a side stream."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay():
        graph.replay()
        return result

    return replay


def timed(call, calls, before=lambda: None, after=lambda result: None):
    """Each of its times. `before` and `after` move data, which a graph cannot hold."""

    def whole(middle):
        return lambda: (before(), after(middle()))

    figures = micros(whole(call), calls)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call()
    figures["peak_bytes"] = torch.cuda.max_memory_allocated() - held
    figures |= micros(whole(graphed(call)), calls, "graph_micros")
    if "--compile" in sys.argv:
        torch.compiler.reset()
        try:
            compiled = torch.compile(call)
            figures |= micros(whole(compiled), calls, "compiled_micros")
            in_graph = micros(whole(graphed(compiled)), calls, "compiled_micros")
            figures |= min(figures, in_graph, key=lambda it: it["compiled_micros"])
        except Exception as error:
            print(f"torch.compile failed: {error}", file=sys.stderr)
    return figures


def model(build, calls):
    with torch.device("cuda"):
        call = build()
    return timed(call, calls)


def mlp(*sizes):
    pairs = zip(sizes, sizes[1:])
    return [(random(n, k, scale=k**-0.5), random(n, scale=0.1)) for k, n in pairs]


def forward(layers, x):
    for layer in layers[:-1]:
        x = F.linear(x, *layer).relu()
    return F.linear(x, *layers[-1])


def policy():
    layers, observations, x = mlp(64, 256, 256, 256, 16), torch.randn(256, 64), random(256, 64)
    return timed(lambda: forward(layers, x).softmax(1), 50, lambda: x.copy_(observations), torch.Tensor.cpu)


def particles():
    start = random(4096, 4), random(4096, 4)

    def call():
        p, v = start
        for _ in range(20):
            d = p - p.mean(0, keepdim=True)
            r = (d * d).sum(1, keepdim=True) + 0.1
            v = v * 0.99 - d / (r * r.sqrt()) * 0.01
            p = p + v * 0.01
        return p, v

    return timed(call, 5)


def train():
    layers, x = mlp(784, 1024, 1024, 10), random(256, 784)
    classes = torch.randint(10, (256,), device="cuda")
    sgd = torch.optim.SGD([part.requires_grad_() for layer in layers for part in layer], lr=0.01)

    def call():
        sgd.zero_grad()
        F.cross_entropy(forward(layers, x), classes).backward()
        sgd.step()

    return timed(call, 20)


def transformer(tokens, dtype):
    """Twelve GPT-2 blocks. One token is decoded against a cache of 256; more attend to each other."""
    small = partial(random, scale=0.02, dtype=dtype)

    def block():
        norms = [(small(768) + 1, small(768)) for _ in range(2)]
        shapes = (2304, 768), (768, 768), (3072, 768), (768, 3072)
        cache = [random(1, 12, 256, 64, dtype=dtype) for _ in range(2)]
        return norms, [(small(*shape), small(shape[0])) for shape in shapes], cache

    blocks, start = [block() for _ in range(12)], random(1, tokens, 768, dtype=dtype)

    def call():
        x = start
        for (norm1, norm2), (qkv, out, up, down), (keys, values) in blocks:
            parts = F.linear(F.layer_norm(x, (768,), *norm1), *qkv).split(768, 2)
            q, k, v = (part.view(1, tokens, 12, 64).transpose(1, 2) for part in parts)
            if tokens == 1:
                keys[:, :, 255:], values[:, :, 255:] = k, v
                k, v = keys, values
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=tokens > 1)
            x = x + F.linear(mixed.transpose(1, 2).reshape(1, tokens, 768), *out)
            x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (768,), *norm2), *up)), *down)
        return x

    return timed(call, 5)


def gram():
    def call():
        x = torch.randn(1024, 1024, device="cuda")
        return (x @ x.t()).sum()

    return timed(call, 20, after=torch.Tensor.item)


def conv():
    image = random(1, 3, 720, 1280)
    weights = [random(o, i, 3, 3, scale=0.1) for i, o in ((3, 16), (16, 16), (16, 16), (16, 3))]

    def call():
        x = image
        for weight in weights[:-1]:
            x = F.conv2d(x, weight, padding=1).relu()
        return F.conv2d(x, weights[-1], padding=1)

    return timed(call, 10)


def matmul(dtype):
    a, b = random(4096, 4096, dtype=dtype), random(4096, 4096, dtype=dtype)
    return timed(lambda: a @ b, 10)


def chain():
    a, b = random(1 << 26), random(1 << 26)
    return timed(lambda: ((a * b + a).tanh() * 0.5 + b).relu() * a - 1.0, 10)


def softmax():
    scores = random(8192, 4096)
    return timed(lambda: scores.softmax(1), 20)


def ragged():
    before, weight = torch.cuda.memory_reserved(), random(1024, 1024)

    def call():
        for step in range(300):
            ((torch.ones(64 + 27 * step, 1024, device="cuda") @ weight).relu() @ weight).sum().item()

    return {"micros": batch(call, 1), "held_bytes": torch.cuda.memory_reserved() - before}


WORKLOADS = {
    "policy": policy,
    "particles": particles,
    "train": train,
    "decode_f32": partial(transformer, 1, torch.float32),
    "decode_f16": partial(transformer, 1, torch.float16),
    "prefill_f32": partial(transformer, 512, torch.float32),
    "prefill_f16": partial(transformer, 512, torch.float16),
    "gram": gram,
    "conv": conv,
    "matmul_f32": partial(matmul, torch.float32),
    "matmul_f16": partial(matmul, torch.float16),
    "chain": chain,
    "sum": lambda: timed(random(1 << 26).sum, 20),
    "softmax": softmax,
    "ragged": ragged,
} | {name: partial(model, *how) for name, how in BUILDERS.items()}

if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--compile"] or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        sys.exit(f"error: unknown workload {min(unknown)}")
    for name in names:
        print(json.dumps({"name": name} | WORKLOADS[name]()), flush=True)
        torch.cuda.empty_cache()
