"""Writes small models in forms that the node tests lack, with ONNX Runtime's results.

usage: spellings.py FOLDER

Most are old opsets' spellings. The others are loops, branches and quantised weights of a real size.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from cases import Array, write_expected
from onnx import numpy_helper

RANDOM = np.random.default_rng(1)
IMAGE = "float[2,3,5,6] x"
SCALES = "<float[4] s = {1, 1, 2, 1.5}>"


def codes(dtype: type[np.integer], *shape: int) -> Array:
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def floats(*shape: int, scale: float = 0.3) -> Array:
    return (scale * RANDOM.standard_normal(shape)).astype(np.float32)


# The opset, the inputs, the graph that gives y, and its larger weights.
CASES: dict[str, tuple[int, str, str, dict[str, Array]]] = {
    "softmax_flattens": (9, IMAGE, "{y = Softmax(x)}", {}),
    "log_softmax_flattens": (11, IMAGE, "{y = LogSoftmax<axis=-2>(x)}", {}),
    "hardmax_flattens": (11, IMAGE, "{y = Hardmax<axis=2>(x)}", {}),
    "slice": (9, IMAGE, "{y = Slice<starts=[1,-4], ends=[9223372036854775807,-1], axes=[1,3]>(x)}", {}),
    "slice_back": (10, IMAGE, "<int64[1] a={-1}, int64[1] b={-9223372036854775807}, int64[1] c={-2}>"
                              "{y = Slice(x, a, b, a, c)}", {}),
    "clip": (9, IMAGE, "{y = Clip<min=-0.5>(x)}", {}),
    "pad": (9, IMAGE, "{y = Pad<pads=[0,0,1,2,0,0,-1,0], value=3.0>(x)}", {}),
    "pad_reflect": (9, IMAGE, '{y = Pad<pads=[0,0,2,1,0,0,1,3], mode="reflect">(x)}', {}),
    "split": (11, IMAGE, "{a, y = Split<axis=-1, split=[2,4]>(x)}", {}),
    "squeeze": (11, IMAGE, "{a = Unsqueeze<axes=[-1,0]>(x) y = Squeeze<axes=[0]>(a)}", {}),
    "reduce": (11, IMAGE, "{a = ReduceSum<axes=[1], keepdims=0>(x) y = ReduceMean<axes=[0,-1]>(a)}", {}),
    "top_k": (9, IMAGE, "{y, i = TopK<k=2, axis=2>(x)}", {}),
    "upsample_7": (7, IMAGE, "{y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)}", {}),
    "upsample_9": (9, IMAGE, SCALES + '{y = Upsample<mode="linear">(x, s)}', {}),
    "resize_10": (10, IMAGE, SCALES + "{y = Resize(x, s)}", {}),
    "resize_10_down": (10, IMAGE, "<float[4] s = {1, 1, 0.6, 0.7}>{y = Resize(x, s)}", {}),
    "dropout": (7, IMAGE, "{y = Dropout<ratio=0.5>(x)}", {}),
    "batch_norm": (7, IMAGE, "{v = Abs(w) y = BatchNormalization<spatial=1>(x, w, w, w, v)}", {"w": floats(3)}),
    "integer_div": (9, IMAGE, "<float k={9}, int64 d={-2}>"
                              "{a = Mul(x, k) b = Cast<to=7>(a) c = Div(b, d) y = Cast<to=1>(c)}", {}),
    "negative_indices": (9, IMAGE, "<float k={1}>{a = Sub(x, k) b = Sign(a) c = Cast<to=7>(b) y = Gather(w, c)}",
                         {"w": floats(4, 2)}),
    "conv_3d": (11, "float[2,4,5,4,3] x", "{y = Conv<group=2, pads=[1,0,1,2,1,0], strides=[2,1,1]>(x, w)}",
                {"w": floats(6, 2, 3, 2, 2)}),
    "conv_transpose_1d": (11, "float[1,4,7] x", "{y = ConvTranspose<pads=[2,1], strides=[3], group=2>(x, w)}",
                          {"w": floats(4, 3, 5)}),
    "gru_lengths": (7, "float[4,3,5] x", '<int32[3] n={4,1,3}>{y = GRU<hidden_size=2, direction="bidirectional", '
                    "linear_before_reset=1>(x, w, r, b, n)}",
                    {"w": floats(2, 6, 5), "r": floats(2, 6, 2), "b": floats(2, 12)}),
    "lstm_reverse": (7, "float[4,3,5] x", '{y = LSTM<hidden_size=2, direction="reverse", clip=0.4>(x, w, r, b)}',
                     {"w": floats(1, 8, 5), "r": floats(1, 8, 2), "b": floats(1, 16)}),
    "branch_on_data": (11, IMAGE, "<float k={0}>{m = ReduceSum<keepdims=0>(x) c = Less(m, k) y = If(c)"
                       "<then_branch = a () => (float[] p) {p = Neg(x)}, else_branch = b () => (float[] q) "
                       "{q = Concat<axis=0>(x, x)}>}", {}),
    "loop_on_data": (13, IMAGE, "<bool t={1}, float k={40}, int64 n={9223372036854775807}>{z, y = Loop(n, t, x)"
                     "<body = b (int64 i, bool c, float[] s) => (bool d, float[] u, float[] v) "
                     "{u = Add(s, s) v = Tanh(s) m = ReduceMax<keepdims=0>(u) d = Less(m, k)}>}", {}),
    "qdq": (13, "float[3,96] x", "{a = Abs(s) d = DequantizeLinear(w, a, z) y = MatMul(x, d)}",
            {"w": codes(np.int8, 96, 67), "s": floats(67, scale=0.01), "z": codes(np.int8, 67)}),
    "integer_product": (11, "float[3,96] x", "{q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z, k) "
                        "y = Cast<to=1>(p)}", {"w": codes(np.uint8, 96, 64), "k": codes(np.uint8)}),
    "integer_sums": (14, "float[3,2048] x", "<uint8 k={200}, int32 d={1000}>{a = Cast<to=9>(x) b = Cast<to=2>(a) "
                     "c = Mul(b, k) p = MatMulInteger(c, w) r = Mod(p, d) y = Cast<to=1>(r)}",
                     {"w": codes(np.uint8, 2048, 8)}),
    "empty_auto_pad": (11, IMAGE, '{c = Conv<auto_pad="", pads=[1,1,1,1]>(x, w) '
                       'y = MaxPool<auto_pad="", kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c)}',
                       {"w": floats(2, 3, 3, 3)}),
    "sequence": (13, IMAGE, "<int64 k={2}, int64 z={0}, int64 m={-2}>{s = SplitToSequence<axis=2>(x, k) "
                 "a = SequenceAt(s, m) t = SequenceErase(s, z) b = Neg(a) u = SequenceInsert(t, b, z) "
                 "v = SequenceInsert(u, a) y = ConcatFromSequence<axis=2>(v)}", {}),
    "sequence_in_a_loop": (13, IMAGE, "<bool t={1}, float k={40}, int64 n={99}>{e = SequenceEmpty() "
                           "z, all = Loop(n, t, x, e)<body = b (int64 i, bool c, float[] s, seq(float[]) l) => "
                           "(bool d, float[] u, seq(float[]) m) {u = Add(s, s) v = Tanh(s) m = SequenceInsert(l, v) "
                           "h = ReduceMax<keepdims=0>(u) d = Less(h, k)}> "
                           "y = ConcatFromSequence<axis=1, new_axis=1>(all)}", {}),
    "sequence_map": (17, IMAGE, "{s = SplitToSequence<axis=1, keepdims=0>(x) t = SequenceMap(s, w)"
                     "<body = b (float[] p, float[] q) => (float[] r) {r = Mul(p, q)}> "
                     "y = ConcatFromSequence<axis=0>(t)}", {"w": floats(6)}),
    "regions": (16, IMAGE, '<int64[3] n={1,0,1}, float[3,4] r={0,1,9,7, 3,3,4,4, -3,2,14,11}>'
                "{y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>(x, r, n)}", {}),
    "regions_10": (10, IMAGE, '<int64[3] n={1,0,1}, float[3,4] r={0,1,5,4, 3,3,3,3, -3,2,8,6}>'
                   '{y = RoiAlign<mode="max", output_height=2, sampling_ratio=2>(x, r, n)}', {}),
    "four_bits": (21, "float[3,80] x", "{y = com.microsoft.MatMulNBits<K=80, N=100, bits=4, block_size=32>"
                  "(x, w, s, z)}", {"w": codes(np.uint8, 100, 3, 16), "s": floats(300), "z": codes(np.uint8, 200)}),
}  # fmt: skip
# These scales put many positions just beside a tie.
for placing in ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]:
    for rounding in ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]:
        resize = f'Resize<coordinate_transformation_mode="{placing}", nearest_mode="{rounding}">'
        constants = "<float[4] s={1, 0.8, 1.2, 0.6}, int64[4] n={1, 20, 14, 25}>"
        body = f"{constants}{{a = {resize}(x, , s) y = {resize}(a, , , n)}}"
        CASES[f"nearest_{placing}_{rounding}"] = (13, "float[1,30,35,25] x", body, {})
        body = f"<float[4] s={{1, 1, 2, 3}}>{{a = {resize}(x, , s) y = Conv(a, w)}}"
        CASES[f"repeated_{placing}_{rounding}"] = (13, IMAGE, body, {"w": floats(2, 3, 3, 3)})
    resize = f'Resize<coordinate_transformation_mode="{placing}", mode="linear">'
    constants = "<float[4] s={1, 1, 2, 1.7}, int64[4] n={2, 3, 7, 13}, float[4] t={1, 1, 2, 2}>"
    body = f"{constants}{{a = {resize}(x, , s) b = {resize}(a, , , n) y = {resize}(b, , t)}}"
    CASES[f"linear_{placing}"] = (13, IMAGE, body, {})
for mode in ["edge", "reflect", "wrap"]:
    body = f'<int64[8] p={{0,0,2,1,0,0,-1,3}}>{{a = Pad<mode="{mode}">(x, p) y = Conv(a, w)}}'
    CASES[f"conv_of_{mode}_padding"] = (19, IMAGE, body, {"w": floats(2, 3, 3, 3)})
# A mask that is all zeros is left out, and any other is not.
for fill in [0, 1]:
    body = (
        f"<bool t={{{fill}}}, float z={{0}}, int64[4] n={{1,1,5,5}}>{{c = Expand(t, n) m = Where(c, w, z) "
        "k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) a = Add(s, m) p = Softmax<axis=-1>(a) y = MatMul(p, x)}"
    )
    CASES[f"attention_mask_{fill}"] = (13, "float[1,2,5,8] x", body, {"w": floats(5, 5, scale=2)})


def main() -> None:
    for name, (opset, inputs, body, weights) in CASES.items():
        header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(f"{header} main ({inputs}) => (float[] y) {body}")
        model.graph.initializer.extend(numpy_helper.from_array(np.asarray(it), key) for key, it in weights.items())
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        x = floats(*(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim), scale=1)
        write_expected(folder, [{"x": x}, {"x": -x}])


if __name__ == "__main__":
    main()
