//! The host's buffers as tensors, tensors as buffers, and structs in and out.

use torch::prelude::*;
use torch::wgpu::{self, BufferUsages as Usages};
use torch::{Error, f16};

use super::Host;
use crate::support::{Rng, alone, assert_says, counted, panic_of};

fn counting(len: usize) -> Vec<f32> {
    (0..len).map(|at| at as f32).collect()
}

#[test]
fn any_range_of_a_buffer_is_a_live_view_that_is_never_written() {
    let (host, mut rng) = (Host::plain(), Rng::new(1));
    host.share().with(|| {
        for _ in 0..40 {
            let (start, len) = (*rng.pick(&[0, 1, 7, 64, 128]), 1 + rng.below(70));
            let mut words = counting(start + len + rng.below(5));
            let usage = *rng.pick(&[Usages::STORAGE, Usages::VERTEX]);
            let buffer = host.buffer(&words, usage | Usages::COPY_SRC | Usages::COPY_DST);
            let mut x = Tensor::from_buffer(&buffer, 4 * start as u64, [len], DType::F32).unwrap();

            words[start] = -1.0;
            host.queue.write_buffer(&buffer, 4 * start as u64, &(-1f32).to_le_bytes());
            assert_eq!(x.to_vec::<f32>(), words[start..start + len]);
            assert_eq!(x.sum().item::<f32>(), words[start..start + len].iter().sum::<f32>());
            scope!({ x.assign(lift!(x) * 2) });
            assert!(
                x.to_vec::<f32>().into_iter().eq(words[start..][..len].iter().map(|x| 2.0 * x))
            );
            assert_eq!(host.download(buffer.slice(..)), words);
        }
    });
}

#[test]
fn an_imported_buffer_is_bound_where_it_lies_and_never_enters_the_pool() {
    let host = Host::plain();
    host.share().with(|| {
        let words = counting(1 << 16);
        let buffer = host.buffer(&words, Usages::STORAGE | Usages::COPY_SRC);
        let x = Tensor::from_buffer(&buffer, 0, [1 << 16], DType::F32).unwrap();
        assert_eq!(x.max().item::<f32>(), 65_535.0);
        assert!(torch::memory_stats().peak_active_bytes < 1 << 16);
        drop(x);
        for _ in 0..10 {
            assert_ne!(*torch::ones([1 << 16]).export().unwrap().buffer(), buffer);
        }
        assert_eq!(host.download(buffer.slice(..)), words);
    });
}

#[test]
fn a_buffer_that_only_kernels_can_read_is_still_read_and_handed_on() {
    let host = Host::plain();
    host.share().with(|| {
        let x =
            Tensor::from_buffer(&host.buffer(&counting(4), Usages::STORAGE), 0, [3], DType::F32);
        let x = x.unwrap();
        assert_eq!(x.to_vec::<f32>(), counting(3));
        assert_eq!(pollster::block_on(x.read::<f32>()).unwrap(), counting(3));
        assert_eq!(host.download(x.export().unwrap().slice()), counting(3));
    });
}

#[test]
fn overlapping_views_meet_in_one_kernel() {
    let host = Host::plain();
    host.share().with(|| {
        let views = |usage| {
            let buffer = host.buffer(&counting(192), usage);
            [0, 256].map(|offset| Tensor::from_buffer(&buffer, offset, [128], DType::F32).unwrap())
        };
        let [a, b] = views(Usages::STORAGE | Usages::COPY_SRC);
        assert_eq!((b - a).to_vec::<f32>(), [64.0; 128]);
        let [a, b] = views(Usages::STORAGE);
        let error = try_scope!(<a, b> { escape!(b - a) }).unwrap_err();
        assert_says(&error.to_string(), &["overlap", "COPY_SRC"]);
    });
}

#[test]
fn a_buffer_that_does_not_suit_is_refused_with_the_cause() {
    let host = Host::plain();
    host.share().with(|| {
        let buffer = host.buffer(&counting(6), Usages::STORAGE);
        let wrap = |offset, len| Tensor::from_buffer(&buffer, offset, [len], DType::F32);
        let says = |error: Error, parts| assert_says(&error.to_string(), parts);
        says(wrap(0, 7).unwrap_err(), &["24 bytes", "28 are needed"]);
        says(wrap(u64::MAX - 3, 1).unwrap_err(), &["24 bytes"]);
        says(wrap(2, 1).unwrap_err(), &["multiples of 4"]);
        says(wrap(4, 1).unwrap_err(), &["COPY_SRC", "256"]);
        says(wrap(0, 6).unwrap_err(), &["COPY_SRC", "32 bytes"]);
        assert!(matches!(wrap(0, usize::MAX), Err(Error::TooLarge { .. })));
        assert_eq!(wrap(24, 0).unwrap().sum().item::<f32>(), 0.0);
        says(torch::ones([2]).copy_to_buffer(&buffer, 0).unwrap_err(), &["COPY_DST"]);
        says(torch::ones([6]).copy_to_buffer(&buffer, 4).unwrap_err(), &["24 bytes"]);
        let odd = torch::tensor(&[f16::ONE], [1]);
        says(odd.copy_to_buffer(&buffer, 0).unwrap_err(), &["multiples of 4"]);
    });
}

#[test]
fn a_tensor_is_copied_into_exactly_its_range() {
    let host = Host::plain();
    host.share().with(|| {
        let usage = Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST;
        let buffer = host.buffer(&counting(6), usage);
        torch::full([3], 9.0).copy_to_buffer(&buffer, 8).unwrap();
        Tensor::from_buffer(&buffer, 4, [2], DType::F32)
            .unwrap()
            .copy_to_buffer(&buffer, 0)
            .unwrap();
        torch::zeros([0]).copy_to_buffer(&buffer, 24).unwrap();
        assert_eq!(host.download(buffer.slice(..)), [1.0, 9.0, 9.0, 9.0, 9.0, 5.0]);
    });
}

#[test]
fn an_exported_range_is_left_alone_by_100_more_scopes() {
    let host = Host::plain();
    host.share().with(|| {
        let mut x = torch::arange(1000.0);
        let range = x.export().unwrap();
        for round in 0..100 {
            scope!({ x.assign(lift!(x) + torch::ones([1000])) });
            if round == 50 {
                x = torch::zeros([1000]);
                torch::empty_cache();
            }
        }
        assert_eq!((range.size(), host.download(range.slice())), (4000, counting(1000)));
        drop(range);

        // Once the range is dropped, writes are in place again.
        let before = torch::memory_stats().total_allocs;
        x.export().unwrap();
        scope!({ x.assign(lift!(x) + 1) });
        assert_eq!(torch::memory_stats().total_allocs, before);
    });
}

const POINTS: &str = "
@group(0) @binding(0) var<storage, read> shades: array<f32>;
struct Point { @builtin(position) at: vec4f, @location(0) shade: f32 }
@vertex fn place(@location(0) x: f32, @builtin(vertex_index) index: u32) -> Point {
    return Point(vec4(x, 0.0, 0.0, 1.0), shades[index]);
}
@fragment fn paint(point: Point) -> @location(0) vec4f { return vec4(point.shade); }";

#[test]
fn a_frame_draws_from_vertex_index_storage_and_indirect_tensors() {
    let host = Host::plain();
    let (device, format) = (host.share(), wgpu::TextureFormat::R32Float);
    let source = wgpu::ShaderSource::Wgsl(POINTS.into());
    let module =
        host.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let layout = wgpu::VertexBufferLayout {
        array_stride: 4,
        step_mode: wgpu::VertexStepMode::Vertex,
        attributes: &wgpu::vertex_attr_array![0 => Float32],
    };
    // Versions of wgpu differ in whether a layout is optional.
    #[allow(clippy::useless_conversion)]
    let buffers = &[layout.into()];
    let pipeline = host.device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            buffers,
        },
        fragment: Some(wgpu::FragmentState {
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            targets: &[Some(format.into())],
        }),
        primitive: wgpu::PrimitiveState {
            topology: wgpu::PrimitiveTopology::PointList,
            ..Default::default()
        },
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    });
    let size = wgpu::Extent3d { width: 4, height: 1, depth_or_array_layers: 1 };
    let target = host.device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size,
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
        view_formats: &[],
        #[cfg(feature = "wgpu-31")]
        texture_binding_view_dimension: None,
    });

    let mut encoder = host.encoder();
    let [places, shades, indices, draw] = device.record(&mut encoder, || {
        let tensors = scope!({
            let (at, two_from_the_second) = (torch::arange(4.0), torch::tensor(&[4, 2, 2, 0], [4]));
            escape!([
                at / 2 - 0.75,
                at + 10,
                3 - torch::arange(4),
                two_from_the_second.floor_divide(2)
            ])
        });
        tensors.map(|tensor| tensor.export().unwrap())
    });
    let group = host.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: shades.binding() }],
    });
    let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        color_attachments: &[Some(wgpu::RenderPassColorAttachment {
            view: &target.create_view(&Default::default()),
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        })],
        ..Default::default()
    });
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &group, &[]);
    pass.set_vertex_buffer(0, places.slice());
    pass.set_index_buffer(indices.slice(), wgpu::IndexFormat::Uint32);
    pass.draw_indexed(0..1, 0, 0..1);
    pass.draw_indirect(draw.buffer(), draw.offset());
    drop((pass, places, shades, indices, draw));
    let pixels = host.buffer(&[0.0; 4], Usages::COPY_SRC | Usages::COPY_DST);
    let to = wgpu::TexelCopyBufferInfo { buffer: &pixels, layout: Default::default() };
    encoder.copy_texture_to_buffer(target.as_image_copy(), to, size);
    host.submit(encoder);
    assert_eq!(host.download(pixels.slice(..)), [0.0, 11.0, 12.0, 13.0]);
}

#[test]
fn structs_go_in_and_out_bit_for_bit() {
    alone(|| {
        let agents = [[[1.0f32, 2.0, 3.0], [0.5; 3]], [[4.0, 5.0, 6.0], [-1.0; 3]]];
        let x = Tensor::from_pod(&agents, DType::F32);
        assert_eq!((x.shape(), x.to_pod_vec::<[[f32; 3]; 2]>()), ([2, 6].into(), agents.to_vec()));
        let moved = x.narrow(1, 0, 3) + x.narrow(1, 3, 3);
        assert_eq!(
            pollster::block_on(moved.read_pod::<[f32; 3]>()).unwrap(),
            [[1.5, 2.5, 3.5], [3.0, 4.0, 5.0]]
        );

        let not_numbers = [0x7fa0_0001_ffff_ffffu64, 1];
        for dtype in [DType::F32, DType::F16, DType::I32, DType::U32] {
            assert_eq!(Tensor::from_pod(&not_numbers, dtype).to_pod_vec::<u64>(), not_numbers);
        }
        assert_eq!(Tensor::from_pod::<[u16; 3]>(&[], DType::F16).to_pod_vec::<[u16; 3]>().len(), 0);
        assert_says(
            &panic_of(|| Tensor::from_pod(&[[0u8; 6]], DType::F32)),
            &["[u8; 6]", "6 bytes"],
        );
        assert_says(&panic_of(|| Tensor::from_pod(&[2u32], DType::Bool)), &["U32"]);
        let message = panic_of(|| torch::ones([4, 3]).to_pod_vec::<[f32; 4]>());
        assert_says(&message, &["to_pod_vec", "[4, 3]", "12 bytes", "16"]);
    });
}

#[test]
fn a_result_that_is_read_each_round_rides_in_its_scopes_submit() {
    alone(|| {
        let mut x = torch::zeros([4]);
        for round in 1..=20 {
            let run = counted(|| {
                let (first, unread) = scope!({
                    x.assign(lift!(x) + torch::tensor(&[1.0f32; 4], [4]));
                    escape!((lift!(x).sum(), lift!(x) * 2))
                });
                // The copy has the contents as they were, whatever comes after it.
                let read = x.read::<f32>();
                assert_eq!(first.item::<f32>(), 4.0 * round as f32);
                assert_eq!(pollster::block_on(read).unwrap(), [round as f32; 4]);
                drop(unread);
            });
            assert_eq!(run.submits, if round == 1 { 3 } else { 1 });
        }
        assert_eq!(
            counted(|| assert_eq!(scope!({ torch::arange(4).sum().item::<i32>() }), 6)).submits,
            1
        );
    });
}

#[test]
fn a_scope_writes_the_engines_buffer_in_place() {
    type Step = (for<'s> fn(Temp<'s>) -> Temp<'s>, fn(usize) -> f32, u64);
    // Each with its result at a position, and its dispatches. The second reads other elements than it writes.
    let steps: [Step; 2] = [
        (|x| x * 2.0 + 1.0, |at| 2.0 * at as f32 + 129.0, 1),
        (|x| x.flip(0), |at| 191.0 - at as f32, 1),
    ];
    let host = Host::plain();
    host.share().with(|| {
        for (at, (step, result, dispatches)) in steps.into_iter().enumerate() {
            let old = Vec::from_iter((0..256).map(|it| it as f32));
            let buffer =
                host.buffer(&old, wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC);
            let particles = Tensor::from_buffer(&buffer, 256, [128], DType::F32).unwrap();
            let update =
                || scope!(<particles> { step(particles).copy_to_buffer(&buffer, 256).unwrap() });
            assert_eq!(torch::dry_run(update).peak_bytes() == 0, at == 0);
            let mut dropped = host.encoder();
            torch::Device::current().unwrap().record(&mut dropped, update);
            drop(dropped);
            assert_eq!(crate::support::counted(update).dispatches, dispatches);

            let new = Vec::from_iter((0..128).map(result));
            assert_eq!(host.download(buffer.slice(..)), [&old[..64], &new, &old[192..]].concat());
            assert_eq!(particles.to_vec::<f32>(), new);
            // A range that overlaps the tensor's gets the old values.
            scope!(<particles> { particles.copy_to_buffer(&buffer, 0).unwrap() });
            assert_eq!(host.download(buffer.slice(..512)), new);
            let refusal = torch::ones([3]).copy_to_buffer(&buffer, 0).unwrap_err();
            assert_says(&refusal.to_string(), &["COPY_DST", "one of 16"]);
        }
    });
}
