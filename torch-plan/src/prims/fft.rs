//! Fourier transforms. The kernel takes those that are short enough for one workgroup, and selection composes the rest.

use torch_shaders::{THREADS, Template, Vars, Width, wgsl};

use super::{Instance, Primitive};
use crate::Target;
use crate::error::Result;
use crate::ir::{Class, Describer};
use crate::lower::{Builder, Context, Step, params};

/// The operand is `[…, length, 1]` or, with imaginary parts, `[…, length, 2]`. The result is `[…, bins, 2]`, with no
/// scaling. The length's prime factors are small.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fft {
    pub is_inverse: bool,
}

impl Fft {
    /// The most points that a workgroup holds. Each point is held twice, and takes 8 bytes.
    pub(crate) fn max_length(target: &Target) -> usize {
        if target.workgroup_bytes() >= 16 * 1024 { 1024 } else { 512 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lines {
    lines: u32,
    length: u32,
    is_complex: bool,
    is_inverse: bool,
}

impl Primitive for Fft {
    type Structure = ();
    type Sizes = Lines;

    fn describe(&self, node: &mut Describer) -> ((), Lines) {
        let view = node.layout(0);
        node.in_memory(&[view.merged()]);
        let (length, parts) = (view.shape[view.shape.len() - 2], view.shape[view.shape.len() - 1]);
        let lines = (view.shape.numel() / (length * parts)) as u32;
        let is_inverse = self.is_inverse;
        ((), Lines { lines, length: length as u32, is_complex: parts == 2, is_inverse })
    }

    fn class((): ()) -> Class {
        Class::EPILOGUE
    }

    /// The usual count for an FFT: 5 n log₂ n.
    fn flops(node: Instance<Self>) -> u64 {
        let Lines { lines, length, .. } = node.sizes;
        5 * u64::from(lines) * u64::from(length * length.next_power_of_two().ilog2())
    }

    fn lower(node: Instance<Self>, cx: Context) -> Result<Step> {
        let Lines { lines, length, is_complex, is_inverse } = node.sizes;
        let (bins, is_inverse) = (node.numel() / (2 * lines), u32::from(is_inverse));
        let capacity = Self::max_length(cx.target) as u32;
        let mut builder = Builder::new(cx);
        let vars = Vars::default()
            .set("SIGNAL", builder.bind_node(node.operand(0)))
            .set("ADDRESS", builder.addresses(node.id, 0, 0).wgsl("at"))
            .set("CAPACITY", capacity)
            .set("THREADS", THREADS)
            .set("IS_COMPLEX", is_complex);
        let template = Template::new(wgsl::fft::STOCKHAM, vars);
        builder.add_program(cx.group, Width::Scalar);
        let workgroups = lines.div_ceil(capacity / length);
        let params = params![lines, length, bins, is_inverse];
        Ok(builder.finish_template(template, &params, workgroups)?.into())
    }
}
