//! What one would write without `shader_fn`: the network a second time, and its weights packed by hand. It comes in
//! several forms, since the best depends on the GPU.

use std::fmt;

use torch::prelude::*;
use torch::wgpu::{self, util::DeviceExt};

use crate::engine::Engine;
use crate::material::{LEVELS, LOG2_ROWS, Net, RESOLUTIONS};

/// Each layer's quads of inputs and of outputs.
const LAYERS: [[usize; 2]; 3] = [[LEVELS / 2, 16], [16, 16], [16, 1]];

#[derive(Clone, Copy)]
pub(crate) struct ByHand {
    pub(crate) half: bool,
    /// Whether the layers are in a uniform buffer, which takes a second binding and holds only a small network.
    pub(crate) uniform: bool,
    /// How many of the two hidden layers are written out, and not loops.
    pub(crate) unrolled: usize,
    pub(crate) products: Products,
}

/// How a block of 4×4 weights is added to a sum.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Products {
    Matrices,
    Chains,
    /// Chains in `f16`, which need a feature and lose digits. The generated function does neither.
    ChainsOfHalves,
}

impl fmt::Display for ByHand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let space = if self.uniform { "uniform" } else { "storage" };
        let products = match self.products {
            Products::Matrices => "mat4x4f products",
            Products::Chains => "fma on vec4f",
            Products::ChainsOfHalves => "fma on vec4h",
        };
        write!(f, "by hand, {space} layers, {} unrolled, {products}", self.unrolled)
    }
}

impl ByHand {
    pub(crate) fn all(half: bool, features: wgpu::Features) -> impl Iterator<Item = Self> {
        let has_halves = half && features.contains(wgpu::Features::SHADER_F16);
        let products = [Products::Matrices, Products::Chains, Products::ChainsOfHalves];
        products.into_iter().take(2 + usize::from(has_halves)).flat_map(move |products| {
            (0..6).map(move |at| Self { half, uniform: at >= 3, unrolled: at % 3, products })
        })
    }

    /// `fn material`, with the grid at the binding 0 and the layers at 1.
    pub(crate) fn wgsl(self) -> String {
        let blocks: usize = LAYERS.iter().map(|[inputs, outputs]| inputs * outputs).sum();
        let (row_type, row) =
            if self.half { ("u32", "unpack2x16float(grid[at])") } else { ("vec2f", "grid[at]") };
        let (start, block_type, columns) = match (self.products, self.half) {
            (Products::ChainsOfHalves, _) => (
                "enable f16; alias Quad = vec4h; struct Block { a: Quad, b: Quad, c: Quad, d: Quad }",
                "Block",
                "it.a, it.b, it.c, it.d",
            ),
            (_, true) => (
                "alias Quad = vec4f;",
                "array<vec4u, 2>",
                "unpacked(it[0].xy), unpacked(it[0].zw), unpacked(it[1].xy), unpacked(it[1].zw)",
            ),
            (_, false) => ("alias Quad = vec4f;", "mat4x4f", "it[0], it[1], it[2], it[3]"),
        };
        let sum = match self.products {
            Products::Matrices => "sum + w * x",
            _ => "fma(w[3], x.wwww, fma(w[2], x.zzzz, fma(w[1], x.yyyy, fma(w[0], x.xxxx, sum))))",
        };
        let space = if self.uniform { "uniform" } else { "storage" };
        format!(
            "{start}
            {}
            struct Layers {{ blocks: array<{block_type}, {blocks}>, biases: Biases }}
            @group(0) @binding(0) var<storage> grid: array<{row_type}>;
            @group(0) @binding(1) var<{space}> layers: Layers;
            fn row(at: u32) -> vec2f {{ return {row}; }}
            fn add(sum: Quad, at: u32, x: Quad) -> Quad {{
                let it = layers.blocks[at];
                let w = mat4x4({columns});
                return {sum};
            }}
            fn material(point: vec2f) -> vec3f {{ let uv = saturate(point); {} {} return vec3f(last.xyz); }}",
            include_str!("by_hand.wgsl"),
            features(),
            self.layers()
        )
    }

    /// Each quad of the second layer goes straight into the last, so only the first is kept.
    fn layers(self) -> String {
        let [[features, hidden], ..] = LAYERS;
        let quad = |name: &str, start: usize, inputs: usize, taken: &str| {
            let bias = format!("Quad(layers.biases.{name}[at])");
            let add = |sum, input| {
                format!("add({sum}, {}u + at * {inputs}u, {taken}[{input}])", start + input)
            };
            format!("max({}, Quad())", (0..inputs).fold(bias, add))
        };
        let for_each_quad = |is_unrolled: bool, statement: String| match is_unrolled {
            true => {
                (0..hidden).map(|at| format!("{{ const at = {at}u; {statement} }}\n")).collect()
            }
            false => format!("for (var at = 0u; at < {hidden}u; at++) {{ {statement} }}\n"),
        };
        let [first, second] = [
            quad("first", 0, features, "features"),
            quad("second", features * hidden, hidden, "first"),
        ];
        let before_last = (features + hidden) * hidden;
        format!(
            "var first: array<Quad, {hidden}>; {} var last = Quad(layers.biases.last[0]); {}",
            for_each_quad(self.unrolled > 0, format!("first[at] = {first};")),
            for_each_quad(
                self.unrolled > 1,
                format!("last = add(last, {before_last}u + at, {second});")
            ),
        )
    }

    /// The grid and the layers.
    pub(crate) fn buffers(self, engine: &Engine, net: &Net) -> [wgpu::Buffer; 2] {
        let bytes = |numbers: Tensor, half: bool| -> Vec<u8> {
            let numbers = numbers.to_vec::<f32>().into_iter();
            match half {
                true => numbers.flat_map(|it| torch::f16::from_f32(it).to_le_bytes()).collect(),
                false => numbers.flat_map(f32::to_le_bytes).collect(),
            }
        };
        let (mut blocks, mut biases) = (Vec::new(), Vec::new());
        for (layer, [inputs, outputs]) in net.layers.iter().zip(LAYERS) {
            let missing = 4 * outputs - layer.weight.shape()[0];
            let weight = layer.weight.tensor().pad(&[0, 0, 0, missing], 0);
            blocks.extend(bytes(
                weight.reshape([outputs, 4, inputs, 4]).permute([0, 2, 3, 1]),
                self.half,
            ));
            biases.extend(
                layer.bias.iter().flat_map(|it| bytes(it.tensor().pad(&[0, missing], 0), false)),
            );
        }
        [bytes(net.grid.weight.tensor(), self.half), [blocks, biases].concat()].map(|contents| {
            let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::UNIFORM;
            engine.device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
                label: None,
                contents: &contents,
                usage,
            })
        })
    }
}

/// The statement that looks up each level.
fn features() -> String {
    let ([coarsest, finest], mut first) = (RESOLUTIONS.map(|it| it as f64), 0);
    let mut level = |at: usize| {
        let cells = (coarsest * (finest / coarsest).powf(at as f64 / (LEVELS - 1) as f64)) as u32;
        let rows = (cells + 1).pow(2).min(1 << LOG2_ROWS);
        first += rows;
        format!("level(uv, {cells}u, {}u, {rows}u)", first - rows)
    };
    let quads = (0..LEVELS / 2)
        .map(|at| format!("Quad(vec4({}, {})),\n", level(2 * at), level(2 * at + 1)));
    format!("let features = array({});", quads.collect::<String>())
}
