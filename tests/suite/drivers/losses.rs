//! Devices that are lost, and submits that are dropped.

use std::time::Duration;

use torch::prelude::*;
use torch::profiler::{FrameProfiler, Profiler};
use torch::{Device, DeviceOptions, wgpu};

use super::{Fault, assert_failed, on_faulty_driver, on_own_and_shared, panics_in, shared};

fn doubled(x: &Tensor) -> torch::Result<Tensor> {
    try_scope!(<x> { escape!(x * 2) })
}

fn read_doubled(x: &Tensor) -> torch::Result<Vec<f32>> {
    doubled(x)?.try_to_vec()
}

/// One frame of an engine, with `work` recorded into it.
fn frame<R>(device: &Device, work: impl FnOnce() -> R) -> R {
    let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
    let result = device.record(&mut encoder, work);
    // On a lost device, what becomes of the engine's own calls is its own affair.
    let _errors = device.wgpu_device().push_error_scope(wgpu::ErrorFilter::Validation);
    device.wgpu_queue().submit([encoder.finish()]);
    result
}

/// Each is the first to meet the loss, and must give an error within a few tries.
const FIRST_CALLS: [fn(&Device, &Tensor) -> torch::Result<()>; 7] = [
    |_, x| read_doubled(x).map(drop),
    |_, x| pollster::block_on(x.read::<f32>()).map(drop),
    |device, _| device.try_synchronize(),
    |_, x| try_scope!(<x> { escape!(x.erf().sum()) })?.try_item::<f32>().map(drop),
    |_, _| {
        Tensor::from_le_bytes::<f32>(&vec![0; 20 << 20], [5 << 20])?.try_to_vec::<f32>().map(drop)
    },
    |_, x| torch::job(|| doubled(x))?.advance(Duration::from_millis(1)).map(drop),
    |device, x| {
        pollster::block_on(frame(device, || Ok::<_, torch::Error>(doubled(x)?.read::<f32>()))?)
            .map(drop)
    },
];

fn survives_a_loss(options: DeviceOptions) {
    for first_call in FIRST_CALLS {
        on_own_and_shared(options.clone(), |device| {
            let (x, mut frames) = (torch::tensor(&[1.0f32, 2.0], [2]), FrameProfiler::start());
            assert_eq!(read_doubled(&x).unwrap(), [2.0, 4.0]);
            let (profiler, arrived) = (Profiler::start(), x.read::<f32>());
            torch::synchronize();
            let recorded = frame(device, || doubled(&x).unwrap());
            let mut in_flight = doubled(&x).unwrap().read::<f32>();
            // Long enough for a watchdog, as far as the choice of polling goes.
            std::thread::sleep(Duration::from_millis(5));

            let _lose = Fault::new("lose", &[]);
            assert_failed(first_call(device, &x), "");
            for call in FIRST_CALLS {
                assert_failed(call(device, &x), "");
            }
            assert_failed(device.check(), "");
            assert_failed(in_flight.try_take().unwrap(), "");
            assert_failed(recorded.try_to_vec::<f32>(), "");
            (0..20).for_each(|_| frames.end_frame());
            drop((profiler.stop(), arrived, recorded, x));
            torch::empty_cache();
            assert_eq!(torch::memory_stats().active_bytes, 0);
        });
    }
}

#[test]
fn a_lost_device_gives_errors_whichever_call_meets_it_first() {
    on_faulty_driver(|| survives_a_loss(DeviceOptions::default()));
}

#[test]
fn where_panics_cannot_be_caught_a_lost_device_causes_none() {
    on_faulty_driver(|| {
        let options = DeviceOptions::default().catch_panics(false);
        assert_eq!(panics_in(|| survives_a_loss(options)), 0);
    });
}

#[test]
fn an_engines_callback_reports_the_loss_and_then_nothing_is_polled() {
    on_faulty_driver(|| {
        let device = shared(wgpu::Features::all(), DeviceOptions::default());
        let told = device.clone();
        device.wgpu_device().set_device_lost_callback(move |_, message| told.report_lost(message));
        let x = device.with(|| torch::ones([2]));
        let _lose = Fault::new("lose", &[]);
        device.wgpu_queue().submit([]);
        let panics = panics_in(|| {
            assert_failed(device.with(|| doubled(&x)), "it was lost: Device is lost");
            assert_failed(device.try_synchronize(), "it was lost");
        });
        assert_eq!(panics, 0);
    });
}

/// A software adapter's threads crash if the process ends while they compile or run a kernel.
#[test]
fn a_thread_that_ends_waits_for_a_software_device_that_has_failed() {
    let host = crate::embedding::Host::plain();
    let device = host.share();
    let x = device.with(|| torch::ones([300, 300]));
    let failing = device.clone();
    let work = move || {
        drop(scope!(device = &failing, <x> { escape!((0..4).fold(x, |x, _| x.matmul(x))) }));
        failing.report_lost("or so the engine thinks");
    };
    std::thread::spawn(work).join().unwrap();
    let is_idle = host.device.poll(wgpu::PollType::Poll).unwrap().is_queue_empty();
    assert!(is_idle || !device.is_software());
}

#[test]
fn a_new_device_works_and_old_tensors_give_an_error_in_its_scopes() {
    on_faulty_driver(|| {
        on_own_and_shared(DeviceOptions::default(), |lost| {
            let old = torch::ones([2]);
            let _lose = Fault::new("lose", &[]);
            assert_failed(old.try_to_vec::<f32>(), "lost");
            let new = Device::new().unwrap().with(|| {
                let new = torch::ones([2]);
                assert_failed(try_scope!(<new, old> { escape!(new + old) }), "lost");
                assert_eq!(read_doubled(&new).unwrap(), [2.0; 2]);
                new
            });
            assert_failed(try_scope!(device = lost, <new> { escape!(new + 1) }), "lost");
        });
    });
}

#[test]
fn work_that_was_dropped_is_never_read_as_a_result() {
    type Case = fn(&Device, &Tensor) -> torch::Result<Vec<f32>>;
    let cases: [Case; 5] = [
        // The read's own submit, which has the kernel too once the read is expected.
        |_, x| (Fault::new("drop", &[]), read_doubled(x)).1,
        |_, x| (Fault::new("drop", &[]), x.try_to_vec()).1,
        // Only the kernel's submit, or only an upload's.
        |_, x| {
            let sum = (Fault::new("drop", &[]), x + x).1;
            sum.try_to_vec()
        },
        |device, _| {
            let uploaded = torch::tensor(&[7.0f32], [1]);
            drop((Fault::new("drop", &[]), device.try_synchronize()));
            uploaded.try_to_vec()
        },
        // The engine's submit.
        |device, x| {
            let sum = (Fault::new("drop", &[]), frame(device, || x + x)).1;
            sum.try_to_vec()
        },
    ];
    on_faulty_driver(|| {
        for (at, case) in cases.into_iter().enumerate() {
            // A discrete GPU is trusted to report what it drops, unless it stands in for Metal.
            let is_gpu = !Device::current().unwrap().is_software();
            on_own_and_shared(DeviceOptions::default().metal_rules(is_gpu), |device| {
                println!("case {at}");
                for _ in 0..2 {
                    assert_eq!(read_doubled(&torch::tensor(&[1.0f32], [1])).unwrap(), [2.0]);
                }
                let x = torch::tensor(&[100.0f32], [1]);
                torch::synchronize();
                assert_failed(case(device, &x), "never ran");
                assert_failed(doubled(&x), "never ran");
            });
        }
    });
}
