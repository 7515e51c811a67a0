//! Ops that the user supplies.

use std::sync::Arc;

use torch::{DType, Scope, Temp, try_scope};

use crate::ElementType;
use crate::element::Number;
use crate::file::Node;
use crate::ops::{Call, Lowered};
use crate::values::{Kind, filled};

pub(crate) type CustomOp =
    Arc<dyn for<'s> Fn(&CustomCall<'_, 's>) -> Result<Vec<Temp<'s>>, String> + Send + Sync>;

/// A node, as the function of an [op of your own](crate::Options::op) sees it.
pub struct CustomCall<'a, 's> {
    node: &'a Node,
    scope: Scope<'s>,
    /// Those that are not left out.
    inputs: &'a [Temp<'s>],
}

impl<'s> CustomCall<'_, 's> {
    /// The scope that the node is recorded in.
    pub fn scope(&self) -> Scope<'s> {
        self.scope
    }

    /// The input at this position, or an error if the node has none there.
    pub fn input(&self, at: usize) -> Result<Temp<'s>, String> {
        self.node.input(at).ok_or_else(|| format!("it has no input {at}"))?;
        Ok(self.inputs[self.node.inputs[..at].iter().flatten().count()])
    }

    /// An attribute that is an integer.
    pub fn int(&self, name: &str) -> Option<i64> {
        self.node.int(name)
    }

    /// An attribute that is a float.
    pub fn float(&self, name: &str) -> Option<f64> {
        self.node.float(name)
    }

    /// An attribute that is text.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.node.text(name)
    }

    /// An attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        self.node.ints(name)
    }

    /// An attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Option<&[f64]> {
        self.node.floats(name)
    }
}

/// Learns the op's results from a dry run on zeros. Each result's step then calls it.
/// Under `half` it gets `float32` as halves.
pub(crate) fn lower<'b>(op: &CustomOp, call: &Call<'b>, half: bool) -> Lowered<'b> {
    call.expect_tensors()?;
    let (builder, operands) = (call.builder, call.inputs());
    let dtype_of =
        |ty: ElementType| if half && ty == ElementType::F32 { DType::F16 } else { ty.dtype() };
    let mut described = Ok(Err(String::new()));
    torch::dry_run(|| {
        described = try_scope!({
            let scope = torch::zeros([]).scope();
            let zeros = |it: &crate::values::Value| {
                filled(scope, it.shape(), dtype_of(it.ty()), Number::Int(0))
            };
            let inputs: Vec<_> = operands.iter().map(zeros).collect();
            let results = op(&CustomCall { node: &call.node, scope, inputs: &inputs });
            results.map(|all| all.iter().map(|it| (it.shape(), it.dtype())).collect::<Vec<_>>())
        });
    });

    let described = described.map_err(|error| error.to_string())??;
    let steps = described.into_iter().enumerate().map(|(at, (shape, dtype))| {
        let own = operands.iter().map(|it| it.ty()).find(|&ty| dtype_of(ty) == dtype);
        let ty = own.unwrap_or(match dtype {
            DType::F32 => ElementType::F32,
            DType::F16 => ElementType::F16,
            DType::U32 => ElementType::U32,
            DType::Bool => ElementType::Bool,
            _ => ElementType::I64,
        });
        let (op, node, dtype) = (op.clone(), call.node.clone(), ty.computed_as());
        let dtypes: Vec<_> = operands.iter().map(|it| dtype_of(it.ty())).collect();
        builder.step(Kind::Other, (ty, &shape), &operands, move |scope, inputs| {
            let inputs: Vec<_> =
                inputs.iter().zip(&dtypes).map(|(it, &dtype)| it.to_dtype(dtype)).collect();
            let results = op(&CustomCall { node: &node, scope, inputs: &inputs });
            results.expect("an op that took these shapes once takes them again")[at].to_dtype(dtype)
        })
    });
    Ok(steps.collect())
}
