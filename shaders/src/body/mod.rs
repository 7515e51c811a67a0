//! The ways to lay threads over work, and the size parameters that each takes.

mod attention;
mod draw;
mod few_rows;
mod held_row;
mod map;
mod matmul;
mod rows;
mod team;
mod tile;

pub use attention::{Attention, AttentionParams, Form, Heads, Role};
pub use draw::{Draw, DrawParams};
pub use few_rows::{CooperativeLinear, Linear, Matvec};
pub use held_row::HeldRow;
pub use map::{MapPart, Order};
pub use matmul::{
    Blocks, Coding, MatmulParams, MatrixOperand, OperandWork, Packing, PaddedWindows,
    PartialsParams, SplitParams,
};
pub use rows::{RowTraversal, RowsParams};
pub use team::Team;
pub use tile::{Fragments, Tile, Unit};

use crate::binding::FetchTypes;
use crate::emit::Emitter;
use crate::template::{Template, Vars};
use crate::{Bundled, Expr, Features, Level, Program, Width, bundle, wgsl};

/// The workgroup size of every body that does not choose its own.
pub const THREADS: u32 = 256;

/// The part of a kernel that comes from a template. It has one program, unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Body {
    /// Independent elementwise programs, one for each part.
    Map(Vec<MapPart>),
    /// A team of threads for each row, with any number of reductions. Takes [`RowsParams`] and a [`Team`].
    Rows(RowTraversal),
    /// A tiled matrix product, with the program as its epilogue. Takes [`MatmulParams`] and [`SplitParams`].
    Matmul {
        /// The left and right matrices.
        operands: [MatrixOperand; 2],
        /// The division of work.
        tile: Tile,
        /// Whether `k` is a multiple of the tile's depth.
        whole: bool,
        /// Whether the program's loads by column take the row, as those of a convolution's channels do.
        by_rows: bool,
        /// Elementwise work on one of the matrices.
        prologue: Option<OperandWork>,
    },
    /// The sum of a split product's parts, which are in this binding. Takes [`PartialsParams`].
    Partials(u8),
    /// A product with few rows, in which a team shares each sum. Its epilogue is one scalar wide.
    /// Takes [`MatmulParams`] and a [`Team`].
    Matvec(Matvec),
    /// A product of few rows and one large right matrix that lies along `k`. Its team is the whole workgroup.
    Linear(Linear),
    /// [`Self::Linear`] on matrix units. Takes [`MatmulParams`].
    CooperativeLinear(CooperativeLinear),
    /// [`Self::Linear`] for one row, which threads hold in their registers. Its teams have one lane.
    HeldRow(HeldRow),
    /// A body that a primitive brings along, with the program as its epilogue.
    Template(Template),
    /// Attention, with a program of quads as its epilogue. Takes [`AttentionParams`].
    Attention(Attention),
    /// Independent products or convolutions, which have their own programs.
    Bundle(Vec<Bundled>),
    /// An elementwise program that writes a texture. Takes [`DrawParams`].
    Draw(Draw),
}

impl Body {
    pub(crate) fn param_names(&self) -> Vec<&'static str> {
        match self {
            Self::Map(_) | Self::Bundle(_) => Vec::new(),
            Self::Rows(_) => [RowsParams::NAMES, Team::NAMES].concat(),
            Self::Matmul { .. } => [MatmulParams::NAMES, SplitParams::NAMES].concat(),
            Self::Partials(_) => PartialsParams::NAMES.to_vec(),
            Self::Matvec(_) | Self::Linear(_) | Self::HeldRow(_) => {
                [MatmulParams::NAMES, Team::NAMES].concat()
            }
            Self::CooperativeLinear(_) => MatmulParams::NAMES.to_vec(),
            Self::Template(template) => template.params.clone(),
            Self::Attention(_) => AttentionParams::NAMES.to_vec(),
            Self::Draw(_) => DrawParams::NAMES.to_vec(),
        }
    }

    /// The bindings that the body loads quads from, apart from its programs.
    pub(crate) fn quad_bindings(&self, width: Width) -> Vec<u8> {
        match self {
            Self::Matmul { operands, .. }
            | Self::Matvec(Matvec { operands, .. })
            | Self::Linear(Linear { operands, .. })
            | Self::HeldRow(HeldRow { operands, .. })
            | Self::CooperativeLinear(CooperativeLinear { operands, .. }) => {
                let in_quads =
                    |it: &&MatrixOperand| it.run > if it.packing.is_some() { 4 } else { 1 };
                operands.iter().filter(in_quads).map(|operand| operand.binding).collect()
            }
            Self::Partials(binding) if width == Width::Quad => vec![*binding],
            Self::Attention(attention) => attention.quad_bindings(),
            Self::Template(template) => template.quads.clone(),
            Self::Map(_) | Self::Rows(_) | Self::Partials(_) | Self::Bundle(_) | Self::Draw(_) => {
                Vec::new()
            }
        }
    }

    /// The workgroup memory of the body's tiles, if it has a choice of them.
    pub fn tile_bytes(&self) -> u32 {
        match self {
            Self::Matmul { tile, .. } => tile.workgroup_bytes(),
            Self::Attention(Attention { form, quads, .. }) => form.tile_bytes(*quads),
            Self::Template(template) => template.cooperative_bytes.unwrap_or(0),
            Self::Linear(linear) => linear.workgroup_bytes(),
            Self::CooperativeLinear(linear) => linear.workgroup_bytes(),
            Self::HeldRow(held) => held.workgroup_bytes(),
            Self::Matvec(_) => 16 * THREADS,
            Self::Bundle(parts) => {
                let owners =
                    (0..parts.len()).filter(|&at| bundle::owner_of_memory(parts, at) == at);
                owners.map(|at| parts[at].kernel.body.tile_bytes()).sum()
            }
            _ => 0,
        }
    }

    /// Whether two bodies with as many threads declare the same workgroup memory, but for the length of one array. In a
    /// bundle, both can then use that of the larger.
    pub fn has_memory_like(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Matmul { operands, tile, .. },
                Self::Matmul { operands: theirs, tile: their_tile, .. },
            ) => {
                [tile.unit, their_tile.unit] == [Unit::Thread; 2]
                    || (tile, operands.map(|it| it.along_k))
                        == (their_tile, theirs.map(|it| it.along_k))
            }
            (Self::Template(own), Self::Template(theirs)) => own.wgsl == theirs.wgsl,
            // Products of one row share it, and its prologue.
            (Self::Matvec(_), Self::Matvec(_)) | (Self::HeldRow(_), Self::HeldRow(_)) => true,
            (Self::Linear(own), Self::Linear(theirs)) => {
                own.prologue.and(theirs.prologue).is_some()
            }
            _ => false,
        }
    }

    /// The threads in the workgroup of a body that can be in a bundle.
    pub fn threads(&self) -> u32 {
        match self {
            Self::Matmul { tile, .. } => tile.threads(),
            Self::HeldRow(held) => held.threads,
            Self::Template(template) => template.threads.unwrap_or(THREADS),
            _ => THREADS,
        }
    }

    /// Whether the body runs on matrix units.
    pub fn is_cooperative(&self) -> bool {
        match self {
            Self::Matmul { tile, .. } => tile.unit == Unit::Subgroup,
            Self::CooperativeLinear(_) => true,
            Self::Attention(Attention { form, role, .. }) => {
                form.is_cooperative() && !matches!(role, Role::Join { .. })
            }
            Self::Template(template) => template.cooperative_bytes.is_some(),
            Self::Bundle(parts) => parts.iter().any(|part| part.kernel.body.is_cooperative()),
            _ => false,
        }
    }

    /// `types` has those of each binding.
    pub(crate) fn wgsl(
        &self,
        programs: &[Program],
        types: &[FetchTypes],
        features: Features,
    ) -> String {
        let vars = Vars::default()
            .set("THREADS", THREADS)
            .set("SUBGROUPS", features.subgroups)
            .set("ROLLED", features.rolled_loops)
            .set("LEAN", features.lean);
        let vars = match features.matrix_units.filter(|_| self.is_cooperative()) {
            Some(units) => units.vars(vars),
            None => vars,
        };
        let program = || &programs[0];
        match self {
            Self::Bundle(parts) => bundle::wgsl(parts, types),
            Self::Map(parts) => map::wgsl(&vars, parts, programs),
            Self::Draw(draw) => draw.wgsl(vars, program()),
            Self::Rows(passes) => rows::wgsl(&vars, program(), *passes),
            Self::Matmul { operands, tile, whole, by_rows, prologue } => {
                let vars = vars.set_each(["WHOLE", "BY_ROWS"], [whole, by_rows]);
                matmul::tiled(vars, program(), operands, *tile, prologue.as_ref(), types)
            }
            Self::Partials(binding) => matmul::partials(vars, program(), *binding),
            Self::Matvec(matvec) => few_rows::matvec(vars, programs, matvec, types),
            Self::Linear(linear) => few_rows::linear(vars, programs, linear, types),
            Self::HeldRow(held) => held.wgsl(vars, programs, types),
            Self::CooperativeLinear(linear) => {
                few_rows::cooperative_linear(vars, programs, linear, types)
            }
            Self::Template(template) => {
                let finish = template
                    .batch
                    .map_or_else(|| epilogue(program()), |items| batch_epilogue(program(), items));
                let quad =
                    template.quads.first().map_or("", |&first| &types[usize::from(first)].quad);
                finish
                    + &template.render(
                        vars.set("WIDE", program().width == Width::Quad).set("FETCHED", quad),
                    )
            }
            Self::Attention(attention) => {
                attention::wgsl(vars, program(), attention, types, features)
            }
        }
    }
}

/// Declares `finish` and `finish_quad`, which run a program that has no reduction on a body's results.
fn epilogue(program: &Program) -> String {
    let mut emitter = Emitter::new(program);
    emitter.stores(Level::Element, "true");
    let product = program.values.iter().find(|value| value.expr == Expr::Product);
    let vars = Vars::default()
        .set("WIDE", program.width == Width::Quad)
        .set("PARTNERS", program.takes_partners())
        .set("SHARE", program.share())
        .set("T", product.map_or("f32", |value| value.dtype.register()));
    vars.set("PROGRAM", emitter.finish()).render(wgsl::common::EPILOGUE)
}

/// Declares `finish_all`, which runs such a program on this many results at once.
fn batch_epilogue(program: &Program, items: u32) -> String {
    let mut emitter = Emitter::new(program);
    emitter.stores_of_items(items);
    Vars::default()
        .set("ITEMS", items)
        .set("T", program.width.float_type())
        .set("PROGRAM", emitter.finish())
        .render(wgsl::common::BATCH_EPILOGUE)
}

/// Declares a struct of argument words, which the WGSL knows by the same names.
macro_rules! params {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name { $($(#[$field_doc])* pub $field: u32,)* }

        impl $name {
            pub(crate) const NAMES: &[&str] = &[$(stringify!($field)),*];

            /// The argument words, in order.
            pub fn words(&self) -> Vec<u32> {
                vec![$(self.$field),*]
            }
        }
    };
}
use params;
