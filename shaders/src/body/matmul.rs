//! The tiled product, and how every product reads its matrices.

use super::{Fragments, Tile, Unit, epilogue, params};
use crate::binding::FetchTypes;
use crate::emit::Emitter;
use crate::template::Vars;
use crate::{Addressing, Program, Width, wgsl};

params! {
    /// The sizes of a batch of `[m, k] × [k, n]` products.
    MatmulParams {
        /// The number of products.
        batch,
        /// The rows of the result.
        m,
        /// The columns of the result.
        n,
        /// The length of each sum.
        k,
    }
}

params! {
    /// How a tiled product is split along `k`. These words follow its [`MatmulParams`].
    SplitParams {
        /// The steps in a part: a multiple of the tile's depth.
        part_k,
    }
}

params! {
    /// The sizes of a [`Body::Partials`](super::Body::Partials).
    PartialsParams {
        /// The elements of the product.
        count,
        /// How many parts each element's sum has.
        parts,
    }
}

/// How one matrix of a product is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixOperand {
    /// The matrix's binding.
    pub binding: u8,
    /// From the batch index to its first element.
    pub batch: Addressing,
    /// From a row of the left matrix, or a column of the right, to its distance from the first.
    pub line: Addressing,
    /// From a step of `k` to its distance from the first. With several axes here and in `line`, the
    /// matrix can be the windows of an image, which makes the product a convolution.
    pub step: Addressing,
    /// Whether the matrix is read in runs along `k`, or else across lines.
    pub along_k: bool,
    /// How many aligned neighbours one load takes: 1, 4, or a *packet* of 16 bytes, which is 8 halves or more codes.
    pub run: u32,
    /// Set if the binding holds codes, not values. It is then read in quads or packets along `k`.
    pub packing: Option<Packing>,
    /// Set for windows that reach past their image. `line` and `step` are then unused.
    pub padded: Option<PaddedWindows>,
}

/// Elementwise work on one matrix of a tiled product, which is done as that is staged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OperandWork {
    /// 0 for the left matrix, and 1 for the right.
    pub side: usize,
    /// How many neighbouring steps of `k` share a line of the work's operands. Each product of a batch has its own lines.
    pub steps: u32,
    /// Declares `activation_0`, a function of an element and its line.
    pub wgsl: String,
}

/// The windows of an image with zeros around it, as the right matrix of an implicit GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PaddedWindows {
    /// The height and width of a window.
    pub size: [u32; 2],
    /// The position of the argument words, which are the windows in a row and the distance between channels, and then
    /// pairs for y and x: the stride, padding and dilation, the image's size, and its own strides.
    pub args: u16,
}

/// The bindings of a matrix in [`Blocks`], beside that of its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The format of the planes.
    pub blocks: Blocks,
    /// The bindings of the scales, and then of whichever the format has of zero points, high bits and subscales.
    pub planes: [u8; 3],
    /// Whether the scales are halves, and the device has that type.
    pub has_half_scales: bool,
}

/// How a matrix is cut into blocks of small integers. Each plane of those fills 32-bit words from the lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// The size of a code, or of its low part: 2, 4 or 8.
    pub bits: u8,
    /// How many more bits a code has, in a plane of their own: 0, 1 or 2.
    pub high_bits: u8,
    /// How many neighbours along `k` share a scale, which is a multiple of 4. `None` is a whole line.
    pub length: Option<u16>,
    /// Whether parts of a block multiply its scale by an integer of their own. With [`Coding::Offset`], each
    /// 32 codes have a byte for the scale and one for the offset. If codes have 2 bits, each 16 have a nibble for
    /// either. With [`Coding::Levels`] each 32 have a signed byte, and otherwise each 16 have.
    pub has_subscales: bool,
    /// How a code becomes a value.
    pub coding: Coding,
}

/// How a code of some [`Blocks`] becomes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coding {
    /// `(code - middle) * scale`.
    Centred,
    /// `(code - zero point) * scale`.
    ZeroPoint,
    /// `code * scale + offset`. Each scale is followed by its offset.
    Offset,
    /// `LEVELS[code] * scale`.
    Levels,
}

impl Blocks {
    /// What the codes of [`Coding::Levels`] stand for. They are those of GGUF's IQ4_NL.
    pub const LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

    /// How many codes a word of subscales serves.
    pub fn codes_per_subscale_word(self) -> usize {
        if self.coding == Coding::Levels { 128 } else { 64 }
    }

    /// The codes in a packet of 16 bytes, or of 8 if they have 2 bits, if those are sure to share a block.
    pub fn packet(self) -> Option<u32> {
        let codes = 128 / u32::from(self.bits.max(4));
        self.length.is_none_or(|length| u32::from(length).is_multiple_of(codes)).then_some(codes)
    }

    /// Whether each value is just `(nibble - 8) * scale`.
    pub(super) fn is_nibbles(self) -> bool {
        (self.bits, self.high_bits, self.coding) == (4, 0, Coding::Centred) && !self.has_subscales
    }

    /// The code of 0 in [`Coding::Centred`].
    pub fn middle(self) -> u32 {
        1 << (self.bits + self.high_bits - 1)
    }
}

impl Packing {
    /// What `blocks.wgsl` and `int8_dot.wgsl` name, for codes in the binding `codes`.
    pub(super) fn vars(self, codes: u8, in_packets: bool) -> Vars {
        let Self { blocks, planes: [scales, second, third], has_half_scales } = self;
        let levels = Blocks::LEVELS.as_chunks().0.iter().map(|quad| {
            format!(
                "{:#x}u",
                u32::from_le_bytes(quad.map(|level: i8| level.cast_unsigned() ^ 0x80))
            )
        });
        let middle = match blocks.coding {
            Coding::Levels => 128,
            Coding::Offset => 0,
            Coding::Centred | Coding::ZeroPoint => blocks.middle(),
        };
        Vars::default()
            .set_each(["CODES", "SCALES"], [codes, scales])
            .set_each(["ZEROS", "HIGH"], [second; 2])
            .set("SUBSCALES", if blocks.high_bits > 0 { third } else { second })
            .set_each(["BITS", "HIGH_BITS"], [blocks.bits, blocks.high_bits])
            .set_each(["HAS_HIGH", "HAS_SUBSCALES"], [blocks.high_bits > 0, blocks.has_subscales])
            .set("IN_BLOCKS", blocks.length.is_some())
            .set("BLOCK", blocks.length.unwrap_or(0))
            .set("SCALE", if has_half_scales { "f16" } else { "f32" })
            .set("MIDDLE", middle)
            .set("IN_PACKETS", in_packets)
            .set("IS_PLAIN", blocks.high_bits == 0 && blocks.coding != Coding::Levels)
            .set("HAS_ZEROS", blocks.coding == Coding::ZeroPoint)
            .set("HAS_OFFSETS", blocks.coding == Coding::Offset)
            .set("HAS_LEVELS", blocks.coding == Coding::Levels)
            .set("LEVELS", levels.collect::<Vec<_>>().join(", "))
            .set("SUBSCALED_QUADS", blocks.codes_per_subscale_word() / 4)
            .set_each(["IN_NIBBLES", "IN_TWO_BITS"], [blocks.bits <= 4, blocks.bits == 2])
    }
}

/// What templates call the left and the right matrix.
const SIDES: [&str; 2] = ["a", "b"];

impl MatrixOperand {
    /// The values that an operand's templates name. Kernels compute with the type `element`.
    pub(super) fn vars(
        &self,
        vars: &Vars,
        side: usize,
        element: &'static str,
        types: &[FetchTypes],
    ) -> Vars {
        let quad = self.quad(side, types);
        let PaddedWindows { size, args } =
            self.padded.unwrap_or(PaddedWindows { size: [1; 2], args: 0 });
        let packing = self.packing.map(|it| it.vars(self.binding, self.run > 8));
        let pair = |at| format!("vec2(args.a{}, args.a{})", args + at, args + at + 1);
        vars.clone()
            .set_each(["PADDED", "HAS_WORK"], [self.padded.is_some(), false])
            .set_each(["WINDOW_Y", "WINDOW_X"], size)
            .set_each(
                ["WINDOWS_IN_ROW", "CHANNEL"],
                [0, 1].map(|at| format!("args.a{}", args + at)),
            )
            .set_each(["STRIDE", "PADDING"], [2, 4].map(pair))
            .set_each(["DILATION", "IMAGE_SIZE"], [6, 8].map(pair))
            .set("IMAGE_STRIDES", pair(10))
            .set("SIDE", SIDES[side])
            .set("EXTENT", ["args.m", "args.n"][side])
            .set("B", self.binding)
            .set("ORIGIN", self.batch.wgsl("batch"))
            .set("LINE", self.line.wgsl("line"))
            .set("STEP", self.step.wgsl("k"))
            .set("ALONG_K", self.along_k)
            .set("K_STRIDE", u32::from(self.along_k))
            .set("IN_RUNS", self.run > 1)
            .set("RUN", self.run.max(4))
            .set("OCTETS", self.run == 8)
            .set("RUN_QUADS", self.run.div_ceil(4))
            .set("IN_PACKETS", self.run > 8)
            .set("FETCH", self.fetch())
            .set("PACKED", self.packing.is_some())
            .set("PACKING", packing.map(|it| it.render(wgsl::matmul::BLOCKS)).unwrap_or_default())
            .set("E", element)
            .set("QUAD", &quad)
            .set("ELEMENT", &types[usize::from(self.binding)].element)
            .set("FETCHED", self.fetched(side, types))
    }

    /// The function that loads a run.
    pub(super) fn fetch(&self) -> &'static str {
        match (self.packing, self.run) {
            (Some(_), ..=4) => "fetch_packed",
            (Some(_), _) => "fetch_packet",
            (None, 8) => "raw",
            (None, _) => "fetch4",
        }
    }

    /// The type of a run as it was fetched.
    pub(super) fn fetched(&self, side: usize, types: &[FetchTypes]) -> String {
        match self.run {
            8 => "vec4u".to_owned(),
            9.. => "Packet".to_owned(),
            _ => self.quad(side, types),
        }
    }

    /// The type of four values as they were fetched.
    pub(super) fn quad(&self, side: usize, types: &[FetchTypes]) -> String {
        match (self.packing, self.run) {
            (Some(_), _) => "Packed".to_owned(),
            (None, 1) => format!("Scattered_{}", SIDES[side]),
            (None, _) => types[usize::from(self.binding)].quad.clone(),
        }
    }
}

pub(super) fn tiled(
    vars: Vars,
    program: &Program,
    operands: &[MatrixOperand; 2],
    tile: Tile,
    work: Option<&OperandWork>,
    types: &[FetchTypes],
) -> String {
    let (threads, Tile { slices, depth, .. }, width) = (tile.threads(), tile, program.width);
    let fragments = Fragments { units: tile.units, blocks: tile.blocks, slices };
    let spreads = tile.spreads_results() && !program.halved;
    let vars = fragments
        .vars(vars, width)
        .set("THREADS", threads)
        .set("DEPTH", depth)
        .set_each(["TILE_M", "TILE_N"], tile.size())
        .set_each(["HALVED", "SPREADS"], [program.halved, spreads])
        .set_each(["SHARE", "WIDTH"], [program.share(), width.elements()])
        .set("WIDE", width == Width::Quad);
    let items = match tile.unit {
        Unit::Subgroup => Some(fragments.items(width) / program.share()),
        Unit::Thread if spreads => Some((16 / width.elements()).div_ceil(slices)),
        Unit::Thread => (width == Width::Quad).then_some(4),
    };
    let vars = vars.set("ITEMS", items.unwrap_or(0));
    let mut source = match items {
        Some(items) => {
            let mut emitter = Emitter::new(program);
            emitter.stores_of_items(items);
            vars.clone().set("PROGRAM", emitter.finish()).render(wgsl::matmul::TILE_EPILOGUE)
        }
        None => epilogue(program),
    };
    source += &vars.clone().render(wgsl::matmul::TILE);
    for (side, (operand, lines)) in operands.iter().zip(tile.size()).enumerate() {
        // A thread fetches a run at once, or a block of four runs that it transposes.
        let (element, across, unit_quads, template) = match tile.unit {
            Unit::Thread => {
                ("f32", lines / 4, if operand.along_k { 4 } else { 1 }, wgsl::matmul::TILED_STAGE)
            }
            Unit::Subgroup => {
                let run = operand.run.max(4);
                let across = if operand.along_k { depth } else { lines } / run;
                ("f16", across, run / 4, wgsl::matmul::COOPERATIVE_STAGE)
            }
        };
        let units = lines * depth / 4 / unit_quads;
        let vars = operand
            .vars(&vars, side, element, types)
            .set("ACROSS", across)
            .set("RUNS", units)
            .set("SPARE_THREADS", units < threads)
            .set("FETCHES", units.div_ceil(threads))
            .set("FETCHED_QUADS", units.div_ceil(threads) * unit_quads);
        let vars = match work.filter(|work| work.side == side) {
            Some(work) => {
                vars.set("HAS_WORK", true).set("WORK", &work.wgsl).set("LINE_STEPS", work.steps)
            }
            None => vars,
        };
        source += &(vars.clone().render(wgsl::matmul::OPERAND) + &vars.render(template));
    }
    let order = |row_major| if row_major { "rows" } else { "columns" };
    source
        + &match tile.unit {
            Unit::Thread => vars
                .set("WORKGROUP_BYTES", tile.workgroup_bytes())
                .set("DENSE", tile.dense)
                .set("CROWDED", tile.is_crowded())
                .set("TRADES", tile.trades_blocks())
                .set("OWNED", (tile.blocks[0] * tile.blocks[1]) >> u32::from(tile.trades_blocks()))
                .set("SLICE_DEPTH", depth / slices)
                .render(wgsl::matmul::TILED),
            Unit::Subgroup => vars
                .set("STEPS", depth / 16)
                .set("PLACES_EACH", 8 / width.elements() / program.share())
                .set_each(
                    ["A_ORDER", "B_ORDER"],
                    [operands[0].along_k, !operands[1].along_k].map(order),
                )
                .render(wgsl::matmul::COOPERATIVE),
        }
}

pub(super) fn partials(vars: Vars, program: &Program, binding: u8) -> String {
    let width = if program.halved { Width::Quad } else { program.width };
    let [sum, load] = if width == Width::Quad { ["vec4f", "load4"] } else { ["f32", "load"] };
    let vars = vars.set("WIDTH", width.elements()).set("SUM", sum).set("HALVED", program.halved);
    epilogue(program)
        + &vars.set("LOAD", format!("{load}_{binding}")).render(wgsl::matmul::PARTIALS)
}
