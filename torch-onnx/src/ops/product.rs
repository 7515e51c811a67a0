//! Matrix products and Einstein sums.

use super::{Call, Lowered, MANY, Op, one, op};
use crate::values::{Kind, Value};

pub(super) const OPS: &[Op] = &[
    op("Einsum", 1..=MANY, "equation", einsum),
    op("Gemm", 2..=3, "alpha beta transA transB", gemm),
    op("MatMul", 2..=2, "", |call| one(call.input(0).matmul(call.input(1)))),
];

fn gemm<'b>(call: &Call<'b>) -> Lowered<'b> {
    let [_, _] = call.input(1).sizes()?;
    let matrix = |at, flag| match call.input(at) {
        x if call.flag(flag) && x.rank() > 1 => x.transposed(),
        x => x,
    };
    let scaled = |x: Value<'b>, name| match call.float(name, 1.0) {
        1.0 => x,
        scale if x.ty().is_float() => x * scale,
        scale => (x.wide() * scale).cast(x.ty()),
    };
    let product = scaled(matrix(0, "transA").matmul(matrix(1, "transB")), "alpha");
    let bias = call.optional(2).filter(|_| call.float("beta", 1.0) != 0.0);
    one(bias.map_or(product, |bias| (product + scaled(bias, "beta")).reshape(&product.shape())))
}

fn einsum<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (equation, ty) = (call.node.text("equation").unwrap_or("").to_owned(), call.input(0).ty());
    let inputs: Vec<_> = call.inputs().into_iter().map(|it| it.of_type(ty)).collect();
    let shapes: Vec<_> = inputs.iter().map(|it| it.shape()).collect();
    let shape = torch::einsum_shape(&equation, &shapes).map_err(|error| error.to_string())?;
    let sums = |inputs: &[Value<'b>]| {
        let equation = equation.clone();
        call.builder.step(Kind::Other, (inputs[0].ty(), &shape), inputs, move |_, x| {
            torch::einsum(&equation, x)
        })
    };
    one(sums(&inputs)
        .unless_wrapped(|| sums(&inputs.iter().map(|it| it.wide()).collect::<Vec<_>>())))
}
