//! Tests the reducing kernels under every subgroup size. No one adapter has them all, so the
//! subgroup's built-ins are replaced with an imitation in workgroup memory.

use torch_shaders::{
    Addressing, ArgSpace, Binding, Body, DType, Destination, Expr, Features, Instruction,
    KernelSpec, Level, Program, ReduceOp, RowTraversal, RowsParams, Space, Store, THREADS, Team,
    Width,
};
use wgpu::util::{BufferInitDescriptor, DeviceExt};

use crate::gpu::{DeviceOptions, Gpu, mapped};

const ROWS: u32 = 37;
const COLS: u32 = 300;

/// A shuffle that leaves the subgroup gives a value that spoils the sum.
const IMITATION: &str = "
var<private> place: u32;
var<workgroup> offered: array<u32, 256>;
fn shuffle_xor(value: u32, mask: u32) -> u32 {
    offered[place] = value;
    workgroupBarrier();
    let other = select(1000000u, offered[place ^ mask], mask < FILLED);
    workgroupBarrier();
    return other;
}";

/// A kernel for subgroups of `size`, in each of which `filled` threads run.
fn row_sums(size: u32, filled: u32) -> String {
    let value = |expr, level| Instruction { expr, dtype: DType::U32, level };
    let program = Program {
        values: vec![
            value(Expr::Load(0, Addressing::Flat), Level::Element),
            value(Expr::Reduce(ReduceOp::Sum, 0), Level::Row),
        ],
        stores: vec![Store {
            binding: 1,
            to: Destination::Own(Addressing::Flat),
            value: 1,
            level: Level::Row,
        }],
        width: Width::Scalar,
        halved: false,
    };
    let kernel = KernelSpec {
        body: Body::Rows(RowTraversal::Looped(2)),
        programs: vec![program],
        bindings: vec![Binding { dtype: DType::U32, space: Space::Pages(1) }; 2],
        arg_words: 9,
        arg_space: ArgSpace::Uniform,
        features: Features {
            page_bytes: 1 << 20,
            subgroups: true,
            f16: false,
            matrix_units: None,
            float_atomics: false,
            reciprocals: false,
            rolled_loops: false,
            lean: false,
            bounds_checks: false,
        },
    };
    // Subgroups need not be made of neighbouring threads.
    let numbering = "place = (thread * 77u + 5u) % 256u;
        let width = SIZE; let subgroups = 256u / FILLED;
        let subgroup = place / FILLED; let invocation = place % FILLED; let full =";
    let replacements = [
        ("@builtin(num_subgroups) subgroups: u32,", ""),
        ("@builtin(subgroup_id) subgroup: u32,", ""),
        ("@builtin(subgroup_size) width: u32,", ""),
        ("@builtin(subgroup_invocation_id) invocation: u32,", ""),
        ("let full =", numbering),
        ("subgroupShuffleXor", "shuffle_xor"),
    ];
    let source = replacements.into_iter().fold(kernel.wgsl(), |source, (real, imitated)| {
        assert!(source.contains(real), "the kernel has no `{real}`");
        source.replace(real, imitated)
    });
    format!("const SIZE = {size}u; const FILLED = {filled}u;{IMITATION}\n{source}")
}

fn run(gpu: &Gpu, pipeline: &wgpu::ComputePipeline, elements: &[u32], team: Team) -> Vec<u32> {
    use wgpu::BufferUsages as Usage;
    let buffer = |words: &[u32], usage| {
        gpu.device.create_buffer_init(&BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(words),
            usage,
        })
    };
    let params = RowsParams { rows: ROWS, cols: COLS, inner: 1, parts: 1, part_cols: COLS };
    let zeros = [0; ROWS as usize];
    let bound = [
        buffer(elements, Usage::STORAGE),
        buffer(&zeros, Usage::STORAGE | Usage::COPY_SRC),
        buffer(&[params.words(), team.words(), vec![0; 2]].concat(), Usage::UNIFORM),
    ];
    let entries = [0, 1, 2].map(|binding| wgpu::BindGroupEntry {
        binding,
        resource: bound[binding as usize].as_entire_binding(),
    });
    let layout = pipeline.get_bind_group_layout(0);
    let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &layout,
        entries: &entries,
    });

    let (mut encoder, sums) = (gpu.encoder(), buffer(&zeros, Usage::MAP_READ | Usage::COPY_DST));
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.dispatch_workgroups(team.workgroups(ROWS), 1, 1);
    drop(pass);
    encoder.copy_buffer_to_buffer(&bound[1], 0, &sums, 0, None);
    encoder.map_buffer_on_submit(&sums, wgpu::MapMode::Read, .., Result::unwrap);
    gpu.queue.submit([encoder.finish()]);
    gpu.wait_for_all().unwrap();
    bytemuck::pod_collect_to_vec(&mapped(gpu, &sums).unwrap())
}

#[test]
fn every_team_sums_rightly_under_subgroups_of_4_to_128_full_or_not() {
    let gpu = pollster::block_on(Gpu::open(&DeviceOptions::default())).unwrap();
    let elements: Vec<u32> = (0..ROWS * COLS).map(|at| at * at % 1009).collect();
    let expected: Vec<u32> = elements.chunks(COLS as usize).map(|row| row.iter().sum()).collect();
    for (size, filled) in [(4, 4), (8, 8), (16, 16), (32, 32), (64, 64), (128, 128), (32, 8)] {
        let source = wgpu::ShaderSource::Wgsl(row_sums(size, filled).into());
        let module =
            gpu.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let pipeline = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        gpu.check().unwrap();
        for lanes in (0..=THREADS.ilog2()).map(|bits| 1 << bits) {
            for team in [Team::adjacent(lanes), Team::interleaved(lanes)] {
                assert_eq!(
                    run(&gpu, &pipeline, &elements, team),
                    expected,
                    "{team:?} in subgroups of {size} with {filled} threads"
                );
            }
        }
    }
}
