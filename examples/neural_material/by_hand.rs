//! What one would write without `shader_fn`: the network a second time, and its weights packed by hand. It comes in
//! several forms, since the best depends on the GPU.

use std::fmt;

use torch::prelude::*;
use torch::wgpu::{self, util::DeviceExt};

use crate::engine::Engine;
use crate::material::{LEVELS, LOG2_ROWS, Net, RESOLUTIONS};

/// Each layer's name, its quads of inputs and of outputs, and the values that it takes.
const LAYERS: [(&str, usize, usize, &str); 3] =
    [("first", LEVELS / 2, 16, "features"), ("second", 16, 16, "first"), ("last", 16, 1, "second")];

#[derive(Clone, Copy)]
pub(crate) struct ByHand {
    pub(crate) half: bool,
    /// Whether the layers are in a uniform buffer, which takes a second binding and holds only a small network.
    pub(crate) uniform: bool,
    pub(crate) unrolled: bool,
}

impl fmt::Display for ByHand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let space = if self.uniform { "uniform" } else { "storage" };
        write!(f, "by hand, {space} layers, {}", if self.unrolled { "unrolled" } else { "loops" })
    }
}

impl ByHand {
    pub(crate) fn all(half: bool) -> [Self; 4] {
        [0, 1, 2, 3].map(|it| Self { half, uniform: it >= 2, unrolled: it % 2 == 1 })
    }

    /// `fn material`, with the grid at the binding 0 and the layers at 1.
    pub(crate) fn wgsl(self) -> String {
        let blocks: usize = LAYERS.iter().map(|layer| layer.1 * layer.2).sum();
        let (row_type, row, block_type, block) = match self.half {
            false => ("vec2f", "grid[at]", "mat4x4f", "layers.blocks[at]"),
            true => (
                "u32",
                "unpack2x16float(grid[at])",
                "array<vec4u, 2>",
                "mat4x4f(unpacked(layers.blocks[at][0].xy), unpacked(layers.blocks[at][0].zw), \
                 unpacked(layers.blocks[at][1].xy), unpacked(layers.blocks[at][1].zw))",
            ),
        };
        let space = if self.uniform { "uniform" } else { "storage" };
        format!(
            "{}
            struct Layers {{ blocks: array<{block_type}, {blocks}>, biases: Biases }}
            @group(0) @binding(0) var<storage> grid: array<{row_type}>;
            @group(0) @binding(1) var<{space}> layers: Layers;
            fn row(at: u32) -> vec2f {{ return {row}; }}
            fn block(at: u32) -> mat4x4f {{ return {block}; }}
            fn material(point: vec2f) -> vec3f {{ let uv = saturate(point); {} {} return last0.xyz; }}",
            include_str!("by_hand.wgsl"),
            features(),
            self.layers()
        )
    }

    fn layers(self) -> String {
        let (mut lines, mut start) = (String::new(), 0);
        for (name, inputs, outputs, taken) in LAYERS {
            let quad = |at: &str| {
                let term = |input| {
                    format!(" + block({}u + {at} * {inputs}u) * {taken}{input}", start + input)
                };
                let sum = format!(
                    "layers.biases.{name}[{at}]{}",
                    (0..inputs).map(term).collect::<String>()
                );
                if name == "last" { sum } else { format!("max({sum}, vec4f())") }
            };
            let is_loop = !self.unrolled && outputs > 1;
            if is_loop {
                lines += &format!("var {name}: array<vec4f, {outputs}>;\n");
                lines += &format!(
                    "for (var at = 0u; at < {outputs}u; at++) {{ {name}[at] = {}; }}\n",
                    quad("at")
                );
            }
            for at in 0..outputs {
                let value = if is_loop { format!("{name}[{at}]") } else { quad(&format!("{at}u")) };
                lines += &format!("let {name}{at} = {value};\n");
            }
            start += inputs * outputs;
        }
        lines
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
        for (layer, (_, inputs, outputs, _)) in net.layers.iter().zip(LAYERS) {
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

/// The statements that look up each two levels.
fn features() -> String {
    let ([coarsest, finest], mut first) = (RESOLUTIONS.map(|it| it as f64), 0);
    let mut level = |at: usize| {
        let cells = (coarsest * (finest / coarsest).powf(at as f64 / (LEVELS - 1) as f64)) as u32;
        let rows = (cells + 1).pow(2).min(1 << LOG2_ROWS);
        first += rows;
        format!("level(uv, {cells}u, {}u, {rows}u)", first - rows)
    };
    (0..LEVELS / 2)
        .map(|at| format!("let features{at} = vec4({}, {});\n", level(2 * at), level(2 * at + 1)))
        .collect()
}
