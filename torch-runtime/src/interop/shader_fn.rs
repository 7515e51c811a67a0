//! Traces a closure into WGSL for one row, and records the ops that pack its weights. `torch::shader_fn` does this
//! inside a capture, whose replays then pack them again.

use torch_plan::prims;
use torch_plan::row::{self, Lowered, Weight};
use torch_shaders::{DType, MapOp, Signature, Storage};
use wgpu::naga;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::scope::{Call, Handle, with_stack};
use crate::tensor::guard::Guard;
use crate::tensor::{Param, Scope, Temp, Tensor};

/// From this size on, a float rounds to a half's infinity.
const HALF_OVERFLOW: f64 = 65_520.0;

impl Temp<'_> {
    /// Says that this lifted tensor always holds `words`, so that a shader's function can have them as literals.
    #[doc(hidden)]
    #[must_use]
    pub fn known_to_hold(self, words: &[u32]) -> Self {
        with_stack(|stack| stack.note_contents(self.handle, words));
        self
    }
}

impl Scope<'_> {
    /// Whether its ops are being traced for a shader's function.
    #[doc(hidden)]
    pub fn is_in_shader_fn(self) -> bool {
        with_stack(|stack| stack.takes_notes(self.id))
    }
}

impl Device {
    /// The WGSL of `f` without the declaration of its binding, and the buffer that is now being written for that.
    /// `fields` name the results.
    #[doc(hidden)]
    #[track_caller]
    pub fn trace_shader_fn<const N: usize>(
        &self,
        (name, fields): (&str, &[String]),
        examples: &[(&str, &Tensor)],
        halves: bool,
        f: impl for<'s> FnOnce(&[Temp<'s>]) -> [Temp<'s>; N],
    ) -> Result<(String, Param)> {
        let refuse = |reason| Error::ShaderFn { name: name.to_owned(), reason };
        check_names(name, examples, fields, N).map_err(refuse)?;
        let rows = count_rows(examples).map_err(refuse)?;

        let guard = Guard::for_op(self.clone());
        let (call, scope) = (Call::enter("shader_fn"), guard.scope());
        with_stack(|stack| stack.start_notes(scope.id));
        let stand_in = |&(_, like): &(&str, &Tensor)| {
            let zeros = scope.record(prims::Constant::ZERO, like.dtype(), like.shape(), &[]);
            scope.record(prims::Map(MapOp::Cast), like.dtype(), like.shape(), &[zeros])
        };
        let inputs: Vec<_> = examples.iter().map(stand_in).collect();
        let results = Call::suspended(|| f(&inputs));
        let Lowered { function, results, weights } =
            lower(scope, rows, &inputs, &results, halves).map_err(refuse)?;

        let inputs: Vec<_> =
            examples.iter().map(|&(name, it)| (name, it.dtype(), it.numel() / rows)).collect();
        let source = function.wgsl(&Signature { name, inputs: &inputs, results: &results, fields });
        validate(name, &source).map_err(refuse)?;

        let mut parts: Vec<_> = weights.iter().map(|weight| packed(scope, weight)).collect();
        parts.push(scope.record(prims::Constant::ZERO, DType::U32, [4].into(), &[]));
        let words = crate::cat(&parts, 0);
        let (bytes, limit) =
            (4 * words.numel() as u64, self.executor().gpu.limits.max_storage_buffer_binding_size);
        if bytes > limit {
            return Err(refuse(format!(
                "its weights take {bytes} bytes, and one binding covers {limit}"
            )));
        }
        // An upload, unlike an op, is no part of the capture.
        let buffer =
            Param::buffer(Tensor::from_le_bytes::<u32>(&vec![0; bytes as usize], words.shape())?);
        buffer.assign(words);
        drop(call);
        guard.finish((source, buffer))
    }
}

fn check_names(
    name: &str,
    examples: &[(&str, &Tensor)],
    fields: &[String],
    results: usize,
) -> Result<(), String> {
    if results == 0 {
        return Err("it needs a result".to_owned());
    }
    if !fields.is_empty() && fields.len() != results {
        return Err(format!("it has {results} results, and {} names for them", fields.len()));
    }
    let (inputs, fields) = (examples.iter().map(|it| it.0), fields.iter().map(String::as_str));
    for it in inputs.clone().chain(fields).chain([name]) {
        let is_word = it.starts_with(|first: char| first.is_ascii_alphabetic())
            && it.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        if !is_word {
            return Err(format!(
                "{it:?} is no name; start with a letter, and use only letters, digits and `_`"
            ));
        }
        if naga::front::wgsl::parse_str(&format!("fn f({it}: bool) {{}}")).is_err() {
            return Err(format!("{it:?} is a reserved word in WGSL"));
        }
    }
    Ok(())
}

/// The first size that all the examples have.
fn count_rows(examples: &[(&str, &Tensor)]) -> Result<usize, String> {
    let (_, first) = examples.first().ok_or("it needs an input")?;
    let rows = first.shape().first().copied();
    match examples
        .iter()
        .find(|(_, it)| it.dim() == 0 || it.numel() == 0 || Some(it.size(0)) != rows)
    {
        Some((name, it)) => Err(format!(
            "the input {name:?} has the shape {}; each must be [rows, width], with the same rows, and not empty",
            it.shape()
        )),
        None => Ok(first.size(0)),
    }
}

fn lower(
    scope: Scope,
    rows: usize,
    inputs: &[Temp],
    results: &[Temp],
    halves: bool,
) -> Result<Lowered, String> {
    let operands = |temps: &[Temp]| -> Vec<_> {
        with_stack(|stack| temps.iter().map(|it| stack.row_operand(it.handle)).collect())
    };
    if with_stack(|stack| inputs.iter().any(|it| stack.has_run(it.handle))) {
        return Err("a part of it ran apart, as a `try` scope or one with a budget does".to_owned());
    }
    let nodes = with_stack(|stack| stack.row_nodes(scope.id));
    let inputs: Vec<_> = operands(inputs).iter().map(|it| it.node).collect();
    row::lower(&nodes, rows, &inputs, &operands(results), halves)
}

/// Names can still clash with each other, or hide one of WGSL's own.
fn validate(name: &str, source: &str) -> Result<(), String> {
    let whole =
        format!("@group(0) @binding(0) var<storage> {name}_weights: {name}_layout;\n{source}");
    let explain =
        |why: String| format!("its names clash with each other, or with WGSL's own: {why}");
    let module =
        naga::front::wgsl::parse_str(&whole).map_err(|it| explain(it.emit_to_string(&whole)))?;
    let mut validator = naga::valid::Validator::new(
        naga::valid::ValidationFlags::all(),
        naga::valid::Capabilities::all(),
    );
    validator.validate(&module).map(drop).map_err(|it| explain(it.emit_to_string(&whole)))
}

/// The words of one member of the buffer.
#[track_caller]
fn packed<'s>(scope: Scope<'s>, Weight { source, member }: &Weight) -> Temp<'s> {
    let view = with_stack(|stack| stack.own_view(scope.id, source.node as u32));
    let numbers =
        Temp::new(Handle { scope: scope.id, view }).detach().in_memory().relayout(source.layout);
    let numbers = match member.storage {
        Storage::Table { len, .. } => numbers.pad(&[0, member.padded_len() - len], 0),
        Storage::Matrix { inputs, outputs } => {
            let [down, across] = [inputs, outputs].map(|it| it.div_ceil(4));
            let whole = numbers.pad(&[0, 4 * across - outputs, 0, 4 * down - inputs], 0);
            whole.reshape([down, 4, across, 4]).permute([2, 0, 1, 3]).flatten(0, 3)
        }
    };
    match numbers.dtype() {
        DType::Bool => numbers.to_dtype(DType::U32),
        DType::F32 if member.is_halved => {
            let overflows = numbers.abs().ge(HALF_OVERFLOW) & numbers.isfinite();
            let checked =
                numbers.fault_where(overflows, numbers, "a weight is too large for a half");
            checked.to_dtype(DType::F16).view_dtype(DType::U32)
        }
        _ => numbers.view_dtype(DType::U32),
    }
}
