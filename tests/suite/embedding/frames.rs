//! Work in the host's encoder, and beside the host's own work on the queue.

use std::sync::mpsc;

use torch::prelude::*;
use torch::profiler::{FrameProfiler, Profiler};
use torch::wgpu::{self, BufferUsages as Usages};
use torch::{Device, Error};

use super::Host;
use crate::support::{MIB, Rng, assert_says, counted};

/// Adds `amount`, by way of an arena.
#[scoped]
#[profiled]
fn add(x: &Tensor, amount: f32) -> Tensor {
    let same = (x.unsqueeze(1) * torch::ones([2])).matmul(torch::full([2, 1], 0.5));
    escape!(same.matmul(torch::ones([1, 1])).squeeze(1) + amount)
}

fn on_both_hosts(test: impl Fn(&Host, &Device)) {
    for host in [Host::plain(), Host::raised()] {
        let device = host.share();
        device.with(|| test(&host, &device));
    }
}

#[test]
fn a_frame_with_uploads_replays_and_reads_is_the_hosts_one_submit() {
    on_both_hosts(|host, device| {
        let usage = Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST;
        let [before, input, output] = [1.0, 0.0, 0.0].map(|word| host.buffer(&[word; 8], usage));
        let imported = Tensor::from_buffer(&input, 0, [8], DType::F32).unwrap();
        let mut warm = None;
        for frame in 0..6u8 {
            let mut encoder = host.encoder();
            encoder.copy_buffer_to_buffer(&before, 0, &input, 0, None);
            let mut reads = Vec::new();
            let run = counted(|| {
                device.record(&mut encoder, || {
                    // More arguments than the first buffer for them holds.
                    let mut x = imported.clone();
                    for step in 0..150u8 {
                        x = add(&(x + torch::tensor(&[f32::from(frame); 8], [8])), step.into());
                        reads.extend((step % 50 == 0).then(|| x.read::<f32>()));
                    }
                    x.copy_to_buffer(&output, 0).unwrap();
                });
            });
            encoder.clear_buffer(&input, 0, None);
            assert!(reads[0].try_take().is_none());
            host.submit(encoder);

            let after =
                |steps: u32| [(1 + steps * u32::from(frame) + (0..steps).sum::<u32>()) as f32; 8];
            assert_eq!(host.download(output.slice(..)), after(150));
            for (mut read, steps) in reads.into_iter().zip([1, 51, 101]) {
                assert_eq!(read.try_take().unwrap().unwrap(), after(steps));
            }
            let stats = torch::memory_stats();
            assert_eq!((run.submits, stats.active_bytes), (0, 0));
            if frame >= 2 {
                assert_eq!(*warm.get_or_insert(stats.device_allocs), stats.device_allocs);
            }
        }
    });
}

#[test]
fn memory_is_reused_within_an_encoder() {
    let host = Host::plain();
    let (device, mut encoder) = (host.share(), host.encoder());
    let x = device.record(&mut encoder, || {
        let mut x = (0..20).fold(torch::zeros([MIB as usize / 4]), |x, _| add(&x, 1.0));
        let before = torch::memory_stats().active_bytes;
        x.assign_at(0, 0, torch::scalar(7.0).reshape([1]));
        assert!(torch::memory_stats().active_bytes < before + MIB);
        x
    });
    assert!(device.memory_stats().peak_active_bytes < 6 * MIB, "{:?}", device.memory_stats());
    host.submit(encoder);
    assert_eq!(x.narrow(0, 0, 2).to_vec::<f32>(), [7.0, 20.0]);
}

/// Each tensor is one number throughout, which plain arithmetic follows.
#[test]
fn work_on_the_queue_and_in_waiting_encoders_never_meets() {
    on_both_hosts(|host, device| {
        let mut rng = Rng::new(3);
        let fresh = |value: f32| (torch::tensor(&[value; 64], [64]), value);
        let mut ready: Vec<_> = (0..4u8).map(|at| fresh(at.into())).collect();
        let change = |rng: &mut Rng, tensors: &mut Vec<(Tensor, f32)>| {
            let (to, from, amount) = (rng.below(4), rng.below(4), rng.below(9) as f32);
            match rng.below(4) {
                0 => tensors[to] = fresh(amount),
                1 => tensors[to] = (add(&tensors[from].0, amount), tensors[from].1 + amount),
                2 => tensors[to] = tensors[from].clone(),
                _ => {
                    let (tensor, value) = &mut tensors[to];
                    scope!({ tensor.assign(lift!(*tensor) + amount) });
                    *value += amount;
                }
            }
        };
        for _ in 0..15 {
            let mut waiting = Vec::new();
            for _ in 0..=rng.below(3) {
                let (mut encoder, mut own) = (host.encoder(), ready.clone());
                for _ in 0..=rng.below(2) {
                    device.record(&mut encoder, || (0..5).for_each(|_| change(&mut rng, &mut own)));
                    (0..5).for_each(|_| change(&mut rng, &mut ready));
                }
                waiting.push((encoder, own));
            }
            // They share nothing that they write, so any order will do.
            let mut all = ready.clone();
            while !waiting.is_empty() {
                let (encoder, own) = waiting.swap_remove(rng.below(waiting.len()));
                host.submit(encoder);
                all.extend(own);
            }
            for (tensor, value) in &all {
                assert_eq!(tensor.to_vec::<f32>(), [*value; 64]);
            }
            ready = (0..4).map(|_| rng.pick(&all).clone()).collect();
        }
    });
}

#[test]
fn a_result_is_refused_until_its_encoder_is_submitted() {
    let host = Host::plain();
    let (device, mut encoder) = (host.share(), host.encoder());
    let old = device.with(|| torch::ones([2]));
    let line = line!() + 1;
    let new = device.record(&mut encoder, || {
        let new = add(&old, 1.0);
        assert!(matches!(new.try_to_vec::<f32>(), Err(Error::NotSubmitted { .. })));
        assert_eq!(old.to_vec::<f32>(), [1.0; 2]);
        new
    });
    let error = try_scope!(device = &device, <new> { escape!(new + 1) }).unwrap_err();
    assert_says(&error.to_string(), &[&format!("frames.rs:{line}:"), "not been submitted"]);
    let mut read = new.read::<f32>();
    host.wait();
    assert!(read.try_take().is_none());
    host.submit(encoder);
    assert_eq!(pollster::block_on(read).unwrap(), [2.0; 2]);
}

#[test]
fn a_dropped_encoder_fails_its_results_and_leaks_nothing() {
    on_both_hosts(|host, device| {
        let (old, mut encoder, profiler) = (torch::ones([2]), host.encoder(), Profiler::start());
        let (new, mut read) = device.record(&mut encoder, || {
            let new = add(&old, 1.0);
            let read = new.read::<f32>();
            (new, read)
        });
        assert!(profiler.stop().kernels.iter().all(|kernel| kernel.gpu.is_none()));
        drop(encoder);
        assert!(matches!(read.try_take(), Some(Err(Error::Discarded { .. }))));
        assert!(matches!(new.try_to_vec::<f32>(), Err(Error::Discarded { .. })));
        assert!(matches!(new.export(), Err(Error::Discarded { .. })));
        drop(new);
        assert_eq!(
            (torch::memory_stats().active_bytes, add(&old, 2.0).to_vec::<f32>()),
            (256, vec![3.0; 2])
        );
    });
}

#[test]
fn a_panic_gives_the_encoder_back_and_a_scope_around_keeps_its_order() {
    let host = Host::plain();
    let (device, mut encoder) = (host.share(), host.encoder());
    let mut kept = None;
    let outer = scope!(device = &device, {
        let outer = escape!(torch::ones([2]) * 3);
        crate::support::panic_of(|| {
            device.record(&mut encoder, || {
                kept = Some(add(&outer, 1.0));
                torch::synchronize();
                panic!("the game's own bug");
            })
        });
        outer
    });
    assert_eq!(outer.to_vec::<f32>(), [3.0; 2]);
    host.submit(encoder);
    assert_eq!(kept.unwrap().to_vec::<f32>(), [4.0; 2]);
}

#[test]
fn spans_in_the_hosts_encoder_are_timed() {
    let host = Host::raised();
    let device = host.share();
    device.with(|| {
        let (x, mut profiler) = (torch::ones([64]), FrameProfiler::start());
        let run = counted(|| {
            for _ in 0..20 {
                let mut encoder = host.encoder();
                device.record(&mut encoder, || add(&x, 1.0));
                device.record(&mut encoder, || add(&x, 2.0));
                host.submit(encoder);
                host.wait();
                profiler.end_frame();
            }
        });
        let spans = profiler.spans();
        assert_eq!((run.submits, &*spans[0].name, spans[0].frames), (0, "add", 20));
        assert_eq!(
            spans[0].gpu.is_some(),
            host.device.features().contains(wgpu::Features::TIMESTAMP_QUERY)
        );
    });
}

#[test]
fn a_hosts_callback_may_run_scopes_from_inside_our_calls() {
    on_both_hosts(|host, device| {
        let (x, _profiler) = (torch::ones([4]), FrameProfiler::start());
        let (sender, results) = mpsc::channel();
        for round in 0..4u8 {
            torch::synchronize();
            let (own, sender) = (x.clone(), sender.clone());
            host.queue.on_submitted_work_done(move || {
                sender.send(add(&own, round.into()).to_vec::<f32>()).unwrap();
            });
            let mut encoder = host.encoder();
            match round {
                0 => drop(add(&x, 1.0)),
                1 => scope!(<x> { assert_eq!((x + 1).sum().item::<f32>(), 8.0) }),
                2 => device.record(&mut encoder, torch::synchronize),
                _ => drop(x.read::<f32>()),
            }
            assert_eq!(results.try_recv().unwrap(), [f32::from(round) + 1.0; 4]);
        }
    });
}

const SPIN: &str = "
@group(0) @binding(0) var<storage, read_write> state: array<u32>;
@compute @workgroup_size(1) fn main() {
    var x = state[0];
    for (var round = 0u; round < 60000u; round++) { x = x * x + round; }
    state[0] = x;
}";

/// It counts nothing in time: the host's work must just be unfinished when all our calls are back.
#[test]
fn with_long_work_queued_nothing_blocks() {
    let host = Host::raised();
    let device = host.share();
    let source = wgpu::ShaderSource::Wgsl(SPIN.into());
    let module =
        host.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let pipeline = host.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &module,
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let state = host.buffer(&[0.0], Usages::STORAGE);
    let group = host.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: state.as_entire_binding() }],
    });
    // A call that waits always finds the work finished. One that does not, finds it so only if it was too short.
    let came_back_first = |dispatches: usize| {
        let (x, mut frames, profiler) =
            (torch::ones([4]), FrameProfiler::start(), Profiler::start());
        let mut encoder = host.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(0, &group, &[]);
        (0..dispatches).for_each(|_| pass.dispatch_workgroups(1, 1, 1));
        drop(pass);
        let (recorded, mut read) = device.record(&mut encoder, || {
            let recorded = add(&x, 1.0);
            let read = recorded.read::<f32>();
            (recorded, read)
        });
        let (sender, finished) = mpsc::channel();
        encoder.on_submitted_work_done(move || sender.send(()).unwrap_or_default());
        host.submit(encoder);

        // Mesa's software driver makes any submit wait for the one before.
        if !device.is_software() {
            drop(add(&recorded, 1.0).read::<f32>());
        }
        let mut next = host.encoder();
        // The arena is back although the GPU has not got to it: only the two tensors are left.
        assert_eq!(device.record(&mut next, torch::memory_stats).active_bytes, 512);
        device.record(&mut next, || add(&recorded, 1.0).export().unwrap());
        let early = read.try_take();
        frames.end_frame();
        frames.spans();
        let profile = profiler.stop_async();
        host.device.poll(wgpu::PollType::Poll).unwrap();
        let first = finished.try_recv().is_err();

        host.submit(next);
        assert_eq!(early.unwrap_or_else(|| pollster::block_on(read)).unwrap(), [2.0; 4]);
        assert!(!pollster::block_on(profile).kernels.is_empty());
        first
    };
    assert!(device.with(|| [1, 200, 1000, 5000, 20_000].into_iter().any(came_back_first)));
}
