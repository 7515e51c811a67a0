//! Where pixels lie in the stage of a kernel that copies them into workgroup memory.
//!
//! A stride becomes a stride of 1 over *sites*: with a stride of 2, a site is a block of 2×2 pixels, each of which is a
//! *phase*. The stage has a *plane* of sites for each phase, unless the kernel folds phases into channels.
//!
//! The result is cut into *strips* of columns. In a strip, the rows of all images follow each other, and a workgroup takes
//! a run of those *positions*. The sites under a strip are numbered in the same way, with longer rows.

use torch_shaders::Vars;

use super::{PadMode, Problem};
use crate::lower::{Builder, params};

#[derive(Clone, Copy)]
pub(super) struct Sites<'a> {
    pub(super) problem: &'a Problem,
    /// The rows and columns of phases in a site.
    pub(super) phases: [u32; 2],
}

/// The width of the strips.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Cut {
    /// The positions in a strip's row, and the sites in it. Where the two are equal there is one strip, whose rows end
    /// in positions that have no result.
    pub(super) line: u32,
    pub(super) pitch: u32,
    /// How many sites a workgroup stages.
    pub(super) sites: u32,
}

impl<'a> Sites<'a> {
    /// `None` if a dilated window also has a stride.
    pub(super) fn of(problem: &'a Problem) -> Option<Self> {
        let &Problem { conv, window, .. } = problem;
        let is_plain = |axis: usize| conv.stride[axis] == 1 || conv.dilation[axis] == 1;
        let phases = [0, 1].map(|axis| conv.stride[axis].min(window[axis]));
        (is_plain(0) && is_plain(1)).then_some(Self { problem, phases })
    }

    /// The size of the window in sites that it has taps in.
    pub(super) fn taps(self) -> [u32; 2] {
        [0, 1].map(|axis| self.problem.window[axis].div_ceil(self.phases[axis]))
    }

    /// The distance between two of those sites.
    fn spacing(self, axis: usize) -> u32 {
        let conv = self.problem.conv;
        conv.dilation[axis] * self.phases[axis].div_ceil(conv.stride[axis])
    }

    /// The distance in sites from a window's first tap to its last.
    fn reach(self, axis: usize) -> u32 {
        (self.taps()[axis] - 1) * self.spacing(axis)
    }

    /// The sites in a column or a row of one image. The zeros before the next image also pad the end of this image.
    fn span(self, axis: usize) -> u32 {
        let &Problem { conv, size, out_size, .. } = self.problem;
        let (stride, padding) = (conv.stride[axis], conv.padding[axis]);
        let whole = out_size[axis] + self.reach(axis);
        if conv.border != PadMode::Zeros || padding.cast_signed() < 0 {
            return whole;
        }
        let after = whole.saturating_sub((size[axis] + padding).div_ceil(stride));
        let before = (padding + stride).saturating_sub(self.phases[axis].max(stride)) / stride;
        whole - before.min(after).min(self.reach(axis))
    }

    /// The cuts for a workgroup that has this many `positions`. Each row of sites starts at a multiple of `run`.
    pub(super) fn cuts(self, positions: u32, run: u32) -> impl Iterator<Item = Cut> + use<> {
        const MOST_SITES: u32 = 4096;
        let [down, across] = [0, 1].map(|axis| self.reach(axis));
        let whole = self.span(1).next_multiple_of(run.max(self.problem.width().elements()));
        let strips = (4..=positions.ilog2())
            .map(move |bits| (1 << bits, ((1 << bits) + across).next_multiple_of(run)));
        strips.chain([(whole, whole)]).filter_map(move |(line, pitch)| {
            let own = match line == pitch {
                true => positions + across,
                false => (positions / line).checked_mul(pitch)?,
            };
            let sites = down.checked_mul(pitch)?.checked_add(own)?;
            (sites <= MOST_SITES).then(|| Cut { line, pitch, sites: sites.next_multiple_of(4) })
        })
    }

    /// How many runs of this many `positions` cover all results.
    pub(super) fn runs(self, cut: Cut, positions: u32) -> u32 {
        let in_strip = u64::from(self.problem.images * self.span(0)) * u64::from(cut.line);
        self.problem.out_size[1].div_ceil(cut.line) * in_strip.div_ceil(positions.into()) as u32
    }

    /// Adds what `conv/sites.wgsl` names, and gives its arguments.
    pub(super) fn vars(
        self,
        Cut { line, pitch, sites }: Cut,
        planes: [u32; 2],
        builder: &mut Builder,
        vars: Vars,
    ) -> (Vars, [(&'static str, u32); 3]) {
        // Strips have few widths, which are worth a pipeline each.
        let size =
            |(name, size)| if line == pitch { format!("args.{name}") } else { format!("{size}u") };
        let divisions = [line, pitch].map(|size| match line == pitch {
            true => builder.division(size),
            false => format!("vec2(x / {size}u, x % {size}u)"),
        });
        let (rows, strips) = (self.span(0), self.problem.out_size[1].div_ceil(line));
        let vars = vars
            .set_each(["LINE", "PITCH"], [("line", line), ("pitch", pitch)].map(size))
            .set_each(["BY_LINE", "BY_PITCH"], divisions)
            .set_each(["BY_ROWS", "BY_STRIPS"], [rows, strips].map(|it| builder.division(it)))
            .set_each(["STRIDE_Y", "STRIDE_X"], self.problem.conv.stride)
            .set_each(["SPACING_Y", "SPACING_X"], [0, 1].map(|axis| self.spacing(axis)))
            .set_each(["PLANES_Y", "PLANES_X"], planes)
            .set("IN_PLANES", planes != [1; 2])
            .set("SITES", sites);
        (vars, params![line, pitch, rows])
    }
}
