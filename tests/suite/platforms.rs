//! What other backends and players' machines need, as far as any one driver can show it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use torch::prelude::*;
use torch::profiler::{FrameProfiler, profile};
use torch::wgpu::{self, PollType};
use torch::{CheckOutcome, Device, DeviceOptions, Error, FastPath, Kernel, ShaderCompiler};

use crate::backends::{NOTICES, sources};
use crate::embedding::Host;
use crate::kernels::attention::Case;
use crate::support::{alone, counted, on_both_paths, open};

#[test]
fn the_self_test_passes_and_leaves_the_device_as_it_was() {
    alone(|| {
        let device = Device::current().unwrap();
        let (paths, seed) = (device.fast_paths(), torch::get_rng_state());
        // Not even a scope and an encoder around it matter.
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        let report = device.record(&mut encoder, || scope!({ device.self_test().unwrap() }));
        assert!(report.checks.iter().all(|it| it.outcome == CheckOutcome::Passed), "{report}");
        assert_eq!(report.to_string().lines().count(), 2 + report.checks.len());
        assert_eq!((device.fast_paths(), torch::get_rng_state()), (paths, seed));
        assert_eq!(torch::memory_stats().total_allocs, 0);
    });
}

#[test]
fn a_fast_path_can_be_left_off_from_the_start() {
    let options = DeviceOptions::default().fusion(true);
    let attention = |options| {
        open(options).with(|| {
            let x = torch::ones([2, 20, 8]);
            let attend = || drop(x.scaled_dot_product_attention(&x, &x, Attention::default()));
            counted(attend).dispatches
        })
    };
    assert!(
        attention(options.clone().without(FastPath::FusedAttention)) > attention(options.clone())
    );
    let paths = open(options.without(FastPath::Subgroups)).fast_paths();
    assert!(!paths.contains(&FastPath::Subgroups) && !paths.contains(&FastPath::MatrixUnits));
}

#[test]
fn fxc_is_named_once_in_the_log() {
    let compilers = [(); 2].map(|()| open(DeviceOptions::default()).shader_compiler());
    let notices = NOTICES.lock().unwrap().iter().filter(|it| it.contains("dxcompiler.dll")).count();
    assert_eq!(notices, usize::from(compilers == [ShaderCompiler::Fxc; 2]));
}

/// `scripts/windows` times FXC on each kernel of the suite, so these have to be among them.
#[test]
fn attention_with_heads_of_128() {
    for (queries, dtype) in [(1, DType::F32), (40, DType::F32), (40, DType::F16)] {
        on_both_paths(
            Case { queries, size: 128, dtype, position: Some(30), ..Case::PLAIN }.checker(),
        );
    }
}

/// FXC gets these forms, whatever the GPU.
#[test]
fn kernels_with_rolled_loops() {
    let options = DeviceOptions::default().fusion(true).without(FastPath::UnrolledLoops);
    for options in [options.clone(), options.without(FastPath::ManyRegisters)] {
        let report = open(options).self_test().unwrap();
        assert!(report.checks.iter().all(|it| it.outcome == CheckOutcome::Passed), "{report}");
    }
}

/// `Surface::configure` waits for the queue, and fails unless that is then empty.
#[test]
fn while_submits_are_paused_the_queue_can_be_emptied() {
    let host = Host::plain();
    let (device, is_over) = (host.share(), AtomicBool::new(false));
    let x = device.with(|| torch::ones([1 << 12]));
    std::thread::scope(|threads| {
        let play = || {
            while !is_over.load(Relaxed) {
                assert_eq!((x.exp() * 0.0 + 1).sum().item::<f32>(), 4096.0);
            }
        };
        let players = [(); 2].map(|()| threads.spawn(play));
        let resize = |_| {
            let before = device.counters().submits;
            while device.counters().submits < before + 3 && !players[0].is_finished() {
                std::thread::yield_now();
            }
            let _pause = device.pause_submits();
            // This thread's own work goes through.
            drop(x.exp());
            let status = host.device.poll(PollType::wait_indefinitely());
            let submitted = device.counters().submits;
            std::thread::sleep(Duration::from_millis(1));
            // Each player may have been between its submit and counting it.
            status.is_ok_and(|status| status.is_queue_empty())
                && device.counters().submits <= submitted + 2
        };
        let emptied = (0..100).map(resize).filter(|&emptied| emptied).count();
        is_over.store(true, Relaxed);
        assert_eq!(emptied, 100);
    });
}

#[test]
fn a_run_that_could_outlast_a_watchdog_is_split_and_in_a_frame_is_not() {
    // Poisoning large memory takes submits of its own.
    Device::with_options(DeviceOptions::default().fusion(true).poison(false)).unwrap().with(|| {
        let device = Device::current().unwrap();
        // About half a second on the slowest device of its kind.
        let (side, layers) = match device.is_software() {
            true => (400, 16),
            // Wine calls lavapipe a GPU. It would take half an hour over a GPU's share of arithmetic.
            false if device.name().contains("llvmpipe") => (4, 31_000),
            false => (2048, 60),
        };
        let (x, w) = (torch::ones([side, side]), torch::eye(side));
        let run =
            |layers| scope!(<x> { escape!((0..layers).fold(x, |x, _| x.matmul(&w) + 1).mean()) });
        let check = |mean: Tensor| assert_eq!(mean.item::<f32>().round(), (layers + 1) as f32);

        assert_eq!(counted(|| drop(run(1))).submits, 1);
        let mut mean = None;
        assert!(counted(|| mean = Some(run(layers))).submits >= 4);
        check(mean.take().unwrap());

        let (mut frames, (timed, profile)) = (FrameProfiler::start(), profile(|| run(layers)));
        check(timed);
        let has_clock = device.wgpu_device().features().contains(wgpu::Features::TIMESTAMP_QUERY);
        assert!(profile.kernels.iter().all(|kernel| kernel.gpu.is_some() == has_clock));
        // A span's time is taken across the submits.
        check({
            profile_span!("long");
            run(layers)
        });
        for _ in 0..20 {
            frames.end_frame();
            torch::synchronize();
        }
        assert_eq!(frames.spans()[0].gpu.is_some(), has_clock);

        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        assert_eq!(counted(|| mean = Some(device.record(&mut encoder, || run(layers)))).submits, 0);
        device.wgpu_queue().submit([encoder.finish()]);
        check(mean.unwrap());
    });
}

#[test]
fn under_metals_rules_times_arrive_by_a_later_submit() {
    let host = Host::raised();
    let options = DeviceOptions::default().metal_rules(true);
    let device =
        Device::from_wgpu_with(host.device.clone(), host.queue.clone(), None, options).unwrap();
    let has_clock = host.device.features().contains(wgpu::Features::TIMESTAMP_QUERY);
    device.with(|| {
        let (x, mut timed) = (torch::ones([64]), Vec::new());
        torch::synchronize();
        let work = counted(|| timed.push(profile(|| x.exp()).1));
        assert_eq!(work.submits, 1 + u64::from(has_clock));
        for is_submitted in [false, true] {
            let frame = || {
                let mut encoder = host.encoder();
                device.record(&mut encoder, || x.exp());
                is_submitted.then(|| host.submit(encoder))
            };
            timed.push(profile(frame).1);
        }
        let has_time = timed.iter().map(|profile| profile.kernels[0].gpu.is_some());
        assert_eq!(has_time.collect::<Vec<_>>(), [has_clock, false, has_clock]);
    });
}

#[test]
fn an_input_of_a_kernel_with_barriers_is_copied_only_if_it_is_declared_read_only() {
    let source = "
        @group(0) @binding(0) var<storage, ACCESS> given: array<f32>;
        @group(0) @binding(1) var<storage, read_write> turned: array<f32>;
        var<workgroup> both: array<f32, 2>;
        @compute @workgroup_size(2) fn main(@builtin(local_invocation_index) lane: u32) {
            both[lane] = given[lane];
            workgroupBarrier();
            turned[lane] = both[1u - lane];
        }";
    let peaks = ["read", "read_write"].map(|access| {
        alone(|| {
            let kernel = Kernel::new("turn", &source.replace("ACCESS", access)).unwrap();
            let x = torch::tensor(&[1.0, 2.0], [2]);
            let mut capture = torch::capture(&[("x", &x)], |it| {
                let x = &it[0];
                scope!(<x> {
                    let call = kernel.on(x.scope()).input("given", x * 2);
                    let [turned] = call.output_uninit("turned", [2]).run([2]);
                    [escape!(turned + 1)]
                })
            })
            .unwrap();
            let compiled = torch::counters().pipelines_compiled;
            assert_eq!(capture.replay(&[&x]).unwrap()[0].to_vec::<f32>(), [5.0, 3.0]);
            assert_eq!(torch::counters().pipelines_compiled, compiled, "{access}");
            torch::memory_stats().peak_active_bytes
        })
    });
    assert!(peaks[1] < peaks[0], "{peaks:?}");
}

#[test]
fn a_kernel_with_barriers_keeps_its_inputs_read_only_wherever_they_lie() {
    alone(|| {
        let kernel = Kernel::new("segment_sums", include_str!("segment_sums.wgsl")).unwrap();
        let compiled = sources().into_iter().find(|it| it.contains("ends[segment.x]")).unwrap();
        assert_eq!(compiled.matches("read_write").count(), 1, "{compiled}");

        let ends = torch::tensor(&[0u32, 2, 2, 8], [4]);
        let sums = |values: Temp| {
            let call = kernel.on(values.scope()).input("ends", &ends).input("values", values);
            let [sums] = call.output_uninit("sums", [3]).run_workgroups([3]);
            torch::Escape::escape(sums * 1)
        };
        // Inputs from the result's slab, from its arena, and from a buffer of their own.
        let (small, large) = (torch::arange(8.0), torch::arange(100_000.0));
        let all = || scope!(<small, large> { [sums(small), sums(small * 1), sums(large), sums(large * 1)] });
        let check = |all: [Tensor; 4]| {
            all.iter().for_each(|it| assert_eq!(it.to_vec::<f32>(), [1.0, 0.0, 27.0]))
        };
        (0..2).for_each(|_| check(all()));
        let warm = torch::memory_stats().device_allocs;
        check(all());
        assert_eq!(torch::memory_stats().device_allocs, warm);

        let mut job = torch::job(all).unwrap();
        check(
            std::iter::repeat_with(|| job.advance(Duration::ZERO).unwrap())
                .flatten()
                .next()
                .unwrap(),
        );
        let device = Device::current().unwrap();
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        let twice = device.record(&mut encoder, || [all(), all()]);
        device.wgpu_queue().submit([encoder.finish()]);
        twice.into_iter().for_each(check);
    });
}

#[test]
fn an_exported_range_can_be_imported_and_used_beside_its_tensor() {
    alone(|| {
        let x = torch::arange(64.0);
        let range = x.export().unwrap();
        let view = |skip: usize| {
            let offset = range.offset() + 4 * skip as u64;
            Tensor::from_buffer(range.buffer(), offset, [8], DType::F32).unwrap()
        };
        let (same, shifted) = (view(0), view(3));
        let sum = scope!(<x, same, shifted> { escape!(x.narrow(0, 0, 8) + same + shifted) });
        assert_eq!(
            sum.to_vec::<f32>(),
            (0..8u8).map(|at| f32::from(3 * at + 3)).collect::<Vec<_>>()
        );
        assert_eq!((shifted + 0).to_vec::<f32>()[0], 3.0);
    });
}

#[test]
fn destroying_the_engines_device_with_a_read_in_flight_is_an_error() {
    let host = Host::plain();
    host.share().with(|| {
        let x = torch::ones([2]);
        let (arrived, mut in_flight) = (x.read::<f32>(), (torch::synchronize(), x.read::<f32>()).1);
        host.lose();
        host.wait();
        drop(arrived);
        assert!(matches!(in_flight.try_take(), Some(Err(Error::Device { .. }))));
    });
}

#[cfg(feature = "files")]
#[test]
fn a_file_can_be_saved_over_while_it_is_open() {
    use torch::safetensors::{SafeTensors, save};
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let versions = [1.0, 2.0, 3.0].map(|value| {
        save(&path, [("w", &torch::full([2], value))]).unwrap();
        (value, SafeTensors::open(&path).unwrap())
    });
    for (value, file) in versions {
        assert_eq!(file.load("w").unwrap().to_vec::<f64>(), [value; 2]);
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
}
