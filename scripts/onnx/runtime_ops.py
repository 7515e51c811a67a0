"""Writes a small model for each form of ONNX Runtime's own ops, with its results.

usage: runtime_ops.py FOLDER

Check FOLDER/codes/* with --atol 1, as a tie may round either way. Check FOLDER/rounded/* with --atol 0.03, as
ONNX Runtime rounds activations there that we keep; with --round-activations it is as exact as the rest. Check
FOLDER/exact/* with --atol 1e-5.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from cases import Array, Feed, write_expected
from onnx import TensorProto, helper, numpy_helper
from spellings import RANDOM, codes, floats


class Case(NamedTuple):
    """One node. An input that is a `Given` is fed, an array is a weight, and None is left out.

    Where ONNX Runtime has no kernel for a CPU, `twin` spells the node out, with its inputs named x0, x1 and so on.
    """

    name: str
    op: str
    inputs: list["Given | Array | TensorProto | None"]
    attributes: Mapping[str, object] = {}
    outputs: str = "y"
    twin: str = ""


class Given(NamedTuple):
    array: Array


def x(*shape: int) -> Given:
    return Given(floats(*shape, scale=1))


def ids(*values: object, dtype: type[np.integer] = np.int32) -> Given:
    return Given(np.array(values, dtype))


def scale(value: float = 0.02, *shape: int) -> Array:
    return (value * RANDOM.uniform(0.7, 1.3, shape)).astype(np.float32) if shape else np.array(value, np.float32)


def quantised(*shape: int, dtype: type[np.integer] = np.uint8) -> list[Given | Array]:
    """Codes, their scale and their zero point."""
    return [Given(codes(dtype, *shape)), scale(), np.array(120 if dtype == np.uint8 else -5, dtype)]


def attention() -> Iterator[Case]:
    heads, weights = {"num_heads": 2}, [floats(8, 24), floats(24)]
    padding = ids([1, 1, 1, 0, 0], [0, 1, 1, 1, 1])
    masks = {"none": None, "ends": ids(3, 5), "starts": ids(4, 5, 1, 2), "raw": padding}
    masks["pairs"] = Given(np.tril(np.ones((2, 5, 5), np.int32)))
    for name, mask in masks.items():
        yield Case(f"attention_mask_{name}", "Attention", [x(2, 5, 8), *weights, mask], heads)
    causal = heads | {"unidirectional": 1}
    yield Case("attention_bias", "Attention", [x(2, 5, 8), *weights, padding, None, x(1, 2, 5, 5)], heads)
    inputs = [x(2, 3, 8), *weights, padding, x(2, 2, 2, 2, 4)]
    yield Case("attention_past", "Attention", inputs, causal | {"scale": 0.3}, "y present")
    widths = heads | {"qkv_hidden_sizes": [8, 8, 12], "mask_filter_value": -2.0}
    yield Case("attention_widths", "Attention", [x(2, 5, 8), floats(8, 28), floats(28), padding], widths)
    for width in [8, 64]:
        inputs = [Given(codes(np.uint8, 2, 5, width)), codes(np.int8, width, 96), floats(96), scale(), scale(0.001, 96)]
        inputs += [ids(3, 5), np.array(128, np.uint8), np.zeros(96, np.int8)]
        yield Case(f"attention_quantised_{width}", "QAttention", inputs, heads)

    yield Case("heads_cross", "MultiHeadAttention", [x(2, 3, 8), x(2, 5, 8), x(2, 5, 12), floats(28), padding], heads)
    yield Case("heads_split", "MultiHeadAttention", [x(2, 3, 8), x(2, 2, 5, 4), x(2, 2, 5, 4), floats(24)], heads)
    inputs = [x(2, 3, 8), x(2, 3, 8), x(2, 3, 8), None, None, x(2, 1, 3, 5), x(2, 2, 2, 4), x(2, 2, 2, 4)]
    yield Case("heads_past", "MultiHeadAttention", inputs, causal, "y keys values")

    tables = [floats(16, 8), floats(16, 8)]
    for name, positions in {"start": ids(3, dtype=np.int64), "each": ids([0, 4, 2], [9, 1, 1], dtype=np.int64)}.items():
        yield Case(f"rotary_{name}", "RotaryEmbedding", [x(2, 3, 32), positions, *tables])
        part = {"interleaved": 1, "rotary_embedding_dim": 16, "num_heads": 2}
        yield Case(f"rotary_{name}_part", "RotaryEmbedding", [x(2, 2, 3, 24), positions, *tables], part)

    # The lengths of the sequences, how many of their tokens are new, and the room in the cache.
    steps = {"prompt": ([4], 4, 0), "padded": ([4, 2], 4, 6), "step": ([5, 3], 1, 4), "room": ([3, 6], 1, 9)}
    steps["more"] = ([7], 3, 4)
    forms: dict[str, dict[str, object]] = {
        "plain": {},
        "rotary": {"do_rotary": 1, "scale": 0.4},
        "packed": {"do_rotary": 1, "rotary_interleaved": 1},
        "window": {"local_window_size": 2},
        "capped": {"softcap": 1.5, "smooth_softmax": 1},
        "sink": {},
        "bias": {},
        "whole": {"causal": 0},
    }
    for step, (lengths, new, room) in steps.items():
        for form, attributes in forms.items():
            batch, total = len(lengths), max(lengths)
            given = [x(batch, new, 64), x(batch, new, 32), x(batch, new, 32)]
            inputs = [*([x(batch, new, 128), None, None] if form == "packed" else given)]
            inputs += [x(batch, 2, room, 16), x(batch, 2, room, 16), ids(*np.array(lengths) - 1), ids(total)]
            inputs += [*(tables if "do_rotary" in attributes else [None, None]), None]
            inputs += [x(batch, 1, new, total) if form == "bias" else None, floats(4) if form == "sink" else None]
            groups = attributes | {"num_heads": 4, "kv_num_heads": 2}
            yield Case(f"groups_{step}_{form}", "GroupQueryAttention", inputs, groups, "y keys values")


def norms() -> Iterator[Case]:
    vectors = [floats(8), floats(8), floats(8)]
    yield Case("skip", "SkipLayerNormalization", [x(2, 3, 8), x(2, 3, 8), *vectors], {"epsilon": 0.1}, "y - - sum")
    yield Case("skip_shared", "SkipLayerNormalization", [x(2, 3, 8), x(3, 8), vectors[0]])
    yield Case("skip_rms", "SkipSimplifiedLayerNormalization", [x(2, 3, 8), x(2, 3, 8), *vectors[:2]], {}, "y - - sum")
    words, kinds = ids([3, 0, 9], [1, 1, 4]), ids([0, 0, 1], [1, 0, 1])
    tables = [floats(10, 8), floats(6, 8), floats(2, 8)]
    inputs = [words, kinds, *tables, *vectors[:2], ids([1, 1, 0], [1, 1, 1])]
    yield Case("embed", "EmbedLayerNormalization", inputs, {}, "y lengths sum")
    inputs = [words, None, *tables[:2], None, *vectors[:2], None, ids([5, 2, 2])]
    yield Case("embed_positions", "EmbedLayerNormalization", inputs, {}, "y lengths")
    inputs = [words, kinds, *(codes(np.uint8, *it.shape) for it in [*tables, *vectors[:2]]), ids([1, 0, 0], [1, 1, 1])]
    inputs += [*(scale(0.01 * it) for it in range(1, 6)), *(codes(np.uint8) for _ in range(5))]
    yield Case("embed_quantised", "QEmbedLayerNormalization", inputs, {}, "y lengths")


def fusions() -> Iterator[Case]:
    yield Case("gelu", "Gelu", [x(3, 8)])
    yield Case("quick_gelu", "QuickGelu", [x(3, 8)])
    yield Case("bias_gelu", "BiasGelu", [x(3, 8), floats(8)])
    yield Case("fast_gelu", "FastGelu", [x(3, 8), floats(8)])
    yield Case("transposed", "TransposeMatMul", [x(4, 3), x(4, 5)], {"transA": 1})
    yield Case("triangle", "Trilu", [x(4, 4)])
    yield Case("grid", "GridSample", [x(1, 2, 4, 4), x(1, 3, 3, 2)], {"mode": "nearest"})
    yield Case("product", "FusedMatMul", [x(2, 4, 3), x(5, 4)], {"alpha": 0.5, "transA": 1, "transB": 1})
    batches = {"transBatchA": 1, "transBatchB": 1, "transB": 1}
    yield Case("product_batches", "FusedMatMul", [x(4, 2, 3, 5), x(6, 2, 3, 5)], batches)
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.3, "alpha": 2.0, "transB": 1}
    yield Case("gemm", "FusedGemm", [x(3, 4), floats(5, 4), floats(5)], leaky)
    for name, numbers in {"Relu": [], "Clip": [-0.2, 0.4], "HardSigmoid": [0.3, 0.1]}.items():
        attributes = {"activation": name, "pads": [1] * 4} | ({"activation_params": numbers} if numbers else {})
        yield Case(
            f"conv_{name}", "FusedConv", [x(1, 2, 4, 4), floats(3, 2, 3, 3), floats(3), x(1, 3, 4, 4)], attributes
        )
    yield Case(
        "pool_last", "NhwcMaxPool", [Given(codes(np.int8, 1, 5, 4, 3))], {"kernel_shape": [2, 3], "pads": [1] * 4}
    )


def quantisation() -> Iterator[Case]:
    for dtype in [np.uint8, np.int8]:
        kind, result = dtype.__name__, quantised(dtype=dtype)[1:]
        a, b, image = quantised(3, 8, dtype=dtype), quantised(8, dtype=dtype), quantised(2, 3, 4, 5, dtype=dtype)
        unit = [scale(1 / 256), np.array(np.iinfo(dtype).min, dtype)]
        window = {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}
        last = {"channels_last": 1}
        forms: list[tuple[str, str, list[Given | Array], Mapping[str, object]]] = [
            ("add", "Add", [*a, *b, *result], {}),
            ("mul", "Mul", [*a, *b, *result], {}),
            ("sigmoid", "Sigmoid", [*a, *unit], {}),
            ("leaky", "LeakyRelu", [*a, *result], {"alpha": 0.2}),
            ("softmax", "Softmax", [*image, *unit], {"axis": 1, "opset": 13}),
            ("softmax_flat", "Softmax", [*image, *unit], {"axis": 2, "opset": 11}),
            ("concat", "Concat", [scale(0.03), result[1], *a, *quantised(2, 8, dtype=dtype)], {"axis": 0}),
            ("where", "Where", [Given(floats(3, 8) > 0), *a, *b, scale(0.03), result[1]], {}),
            ("pool", "AveragePool", [*image, *result], window),
            ("pool_last", "AveragePool", [*image, *result], window | last | {"count_include_pad": 1}),
            ("global", "GlobalAveragePool", [*image, scale(0.005), result[1]], last),
            (
                "conv",
                "Conv",
                [*image, codes(np.int8, 2, 5, 2, 2), scale(0.002, 2), np.zeros(2, np.int8), *result],
                last,
            ),
        ]
        for name, op, inputs, attributes in forms:
            yield Case(f"{name}_{kind}_codes", f"QLinear{op}", inputs, attributes)

    yield Case("to_codes", "QuantizeLinear", [x(3, 4), scale(), np.array(3, np.int8)])
    yield Case("from_bytes", "DequantizeLinear", [*quantised(3, 4)])
    for depth in [8, 96]:
        a, weight = quantised(3, depth), [codes(np.int8, depth, 64), scale(0.002, 64), codes(np.int8, 64) // 8]
        bias = codes(np.int16, 64).astype(np.int32)
        yield Case(f"gemm_{depth}", "QGemm", [*a, *weight, bias], {"alpha": 0.5})
        inputs = [*a, weight[0].T, *weight[1:], bias, scale(0.05), a[2]]
        yield Case(f"gemm_{depth}_codes", "QGemm", inputs, {"transB": 1})
        inputs = [a[0], weight[0], a[1], weight[1], a[2], weight[2], floats(64)]
        yield Case(f"to_float_{depth}", "MatMulIntegerToFloat", inputs)
        yield Case(f"dynamic_{depth}", "DynamicQuantizeMatMul", [x(2, 3, depth), *weight, floats(64)])
    inputs = [x(2, 256), codes(np.int8, 256, 256), scale(0.0005, 256), None, floats(256)]
    yield Case("dynamic_rounded", "DynamicQuantizeMatMul", inputs)
    inputs = [x(4, 2, 6), codes(np.int8, 2, 6, 32), codes(np.int8, 2, 8, 32), floats(2, 64), None, None, None, None]
    inputs += [scale(0.003, 2, 32), np.zeros((2, 32), np.int8), scale(0.003, 2), np.zeros(2, np.int8)]
    both = {"hidden_size": 8, "direction": "bidirectional"}
    yield Case("lstm_rounded", "DynamicQuantizeLSTM", inputs, both, "y state memory")

    for rows in [5, 200]:
        picks, blocks = ids([1, -1, 4], [0, 0, 2], dtype=np.int64), {"block_size": 16}
        for bits in [4, 8]:
            inputs = [codes(np.uint8, rows, 6 * bits), picks, floats(rows, 3)]
            yield Case(f"rows_{rows}_{bits}", "GatherBlockQuantized", inputs, blocks | {"bits": bits})
            inputs = [*inputs, codes(np.uint8, rows, (3 * bits + 7) // 8)]
            yield Case(f"rows_{rows}_{bits}_zeros", "GatherBlockQuantized", inputs, blocks | {"bits": bits})
        for kind in [TensorProto.INT4, TensorProto.UINT4]:
            table, zeros = (
                helper.make_tensor("", kind, [rows, it], RANDOM.bytes(rows * it // 2), True) for it in [32, 2]
            )
            inputs = [table, picks, floats(rows, 2)]
            yield Case(f"rows_{rows}_type_{kind}", "GatherBlockQuantized", inputs, blocks)
            yield Case(f"rows_{rows}_type_{kind}_zeros", "GatherBlockQuantized", [*inputs, zeros], blocks)
            yield Case(f"columns_{rows}_type_{kind}", "GatherBlockQuantized", inputs, blocks | {"gather_axis": 1})
    for kind in [0, 1]:
        sizes = {"K": 90, "N": 101, "block_size": 64, "quant_type": kind}
        yield Case(f"bnb4_{kind}", "MatMulBnb4", [x(3, 90), codes(np.uint8, 4545), floats(143)], sizes)
    sizes = {"K": 64, "N": 80, "block_size": 32, "weight_prepacked": 0}
    yield Case(
        "bits", "MatMulNBits", [x(3, 64), codes(np.uint8, 80, 2, 16), floats(80, 2), None, None, floats(80)], sizes
    )
    for bits, depth, block in [(4, 64, 32), (4, 80, 32), (4, 48, 16), (4, 256, 128), (8, 64, 32), (2, 64, 32)]:
        count = -(-depth // block)
        inputs = [x(2, 3, depth), codes(np.uint8, 80, count, block * bits // 8), floats(80, count, scale=0.01)]
        sizes = {"K": depth, "N": 80, "block_size": block, "bits": bits, "accuracy_level": 4}
        yield Case(f"bits_{bits}_by_bytes_{depth}_{block}", "MatMulNBits", inputs, sizes)


def for_gpus() -> Iterator[Case]:
    def shaped(name: str, source: str, *sizes: int) -> str:
        return f"{name}_sizes = Constant<value_ints={list(sizes)}>() {name} = Reshape({source}, {name}_sizes) "

    first, last = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"
    norm = f"a = {first}(s) n = GroupNormalization<num_groups=2>(a, x1, x2) e = Sigmoid(n) g = Mul(n, e) y = {last}(g)"
    image, groups = [x(2, 3, 3, 4), floats(4), floats(4)], {"groups": 2, "activation": 1}
    yield Case("group_norm", "GroupNorm", image, groups, twin="s = Identity(x0) " + norm)
    skip = shaped("k", "x3", 2, 1, 1, 4) + "s = Sum(x0, k, x4) "
    yield Case("group_norm_skip", "SkipGroupNorm", [*image, x(2, 4), floats(4)], groups, "y s", skip + norm)
    yield Case("bias_add", "BiasAdd", [x(2, 3, 8), floats(8), x(2, 3, 8)], twin="y = Sum(x0, x1, x2)")
    twin = "s = Add(x0, x1) a, b = Split<axis=2, num_outputs=2>(s) g = Gelu(b) y = Mul(a, g)"
    yield Case("split_gelu", "BiasSplitGelu", [x(2, 3, 8), floats(8)], twin=twin)
    twin = f"a = {first}(x0) w = {first}(x1) c = Conv(a, w, x2) y = {last}(c)"
    yield Case("conv_last", "NhwcConv", [x(1, 4, 5, 2), floats(3, 2, 3, 2), floats(3)], twin=twin)
    twin = 'p = Gemm(x0, x1, x2) y = Gelu<approximate="tanh">(p)'
    yield Case("gemm_gelu", "GemmFastGelu", [x(3, 4), floats(4, 5), floats(5)], twin=twin)
    twin = "a = DequantizeLinear(x0, x1, x2) k = Constant<value_ints=[1]>() m = ReduceMean(a, k) "
    twin += "y = QuantizeLinear(m, x3, x4)"
    inputs = [*quantised(3, 4), *quantised()[1:]]
    yield Case("mean_codes", "QLinearReduceMean", inputs, {"axes": [1], "keepdims": 1}, twin=twin)

    heads, attend = {"num_heads": 2}, "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v)"
    pair = shaped("k", "b", 2, 3, 8) + shaped("v", "c", 2, 3, 8) + attend
    twin = "a, b, c = Split<axis=3, num_outputs=3>(x0) " + shaped("q", "a", 2, 3, 8) + pair
    yield Case("heads_packed", "MultiHeadAttention", [x(2, 3, 2, 3, 4)], heads, twin=twin)
    twin = "q = Identity(x0) b, c = Split<axis=3, num_outputs=2>(x1) " + pair
    yield Case("heads_packed_keys", "MultiHeadAttention", [x(2, 3, 8), x(2, 3, 2, 2, 4)], heads, twin=twin)
    twin = ""
    for name, source, weight in [("q", "x0", "x14"), ("k", "x1", "x15")]:
        twin += shaped(f"{name}1", source, 1, 3, -1, 16)
        twin += f"{name}2 = SimplifiedLayerNormalization<epsilon=0.1>({name}1, {weight}) "
        twin += shaped(name, f"{name}2", 1, 3, -1)
    twin += "y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>"
    twin += "(q, k, x2, x3, x4, x5, x6, x7, x8)"
    inputs = [x(1, 3, 32), x(1, 3, 16), x(1, 3, 16), x(1, 1, 2, 16), x(1, 1, 2, 16), ids(4), ids(5)]
    inputs += [floats(8, 8), floats(8, 8), *[None] * 5, floats(16), floats(16)]
    normed = heads | {"kv_num_heads": 1, "do_rotary": 1, "qk_norm_epsilon": 0.1}
    yield Case("groups_normed", "GroupQueryAttention", inputs, normed, "y keys values", twin)


def write(case: Case, folder: Path) -> None:
    names = ["" if value is None else f"x{at}" for at, value in enumerate(case.inputs)]
    feed: Feed = {}
    weights = []
    for name, value in zip(names, case.inputs, strict=True):
        if isinstance(value, Given):
            feed[name] = value.array
        elif value is not None:
            weights.append(TensorProto())
            weights[-1].CopyFrom(
                value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value))
            )
            weights[-1].name = name
    outputs = [name.strip("-") for name in case.outputs.split()]
    node = helper.make_node(case.op, names, outputs, domain="com.microsoft", **case.attributes)
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feed.items()}
    ports = [helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feed.items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]

    def save(nodes: Sequence[onnx.NodeProto]) -> None:
        graph = helper.make_graph(nodes, case.name, ports, results, weights)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")

    folder.mkdir(parents=True, exist_ok=True)
    save(onnx.parser.parse_graph(f"twin () => () {{{case.twin}}}").node or [node])
    write_expected(folder, [feed])
    save([node])


if __name__ == "__main__":
    for family in [attention, norms, fusions, quantisation, for_gpus]:
        for each in family():
            group = next((it for it in ["codes", "rounded"] if each.name.endswith(it)), "exact")
            write(each, Path(sys.argv[1]) / group / each.name)
