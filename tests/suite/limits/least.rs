//! Every family of op on a device that has no more than the least that we ask for.
//!
//! wgpu refuses a kernel with too many bindings, and a debug build one with too much workgroup memory.

use torch::prelude::*;
use torch::wgpu::{DeviceDescriptor, Limits};
use torch::{BlockFormat, CheckOutcome, Device, Error, Kernel, Quantized, Recurrence};

use crate::custom::{AXPY, axpy};
use crate::embedding::Host;
use crate::fixtures::values;
use crate::kernels::attention::Case;
use crate::support::{Rng, alone, assert_says, assert_within, counted};

fn host_with(required_limits: Limits) -> Host {
    Host::new(&DeviceDescriptor { required_limits, ..Default::default() })
}

/// Runs a test on an engine's device with wgpu's `downlevel_defaults` and no features.
pub(crate) fn on_downlevel<R>(test: impl FnOnce() -> R) -> R {
    let host = host_with(Limits::downlevel_defaults());
    host.share().with(test)
}

/// Other tests compare the results on a large device with their definitions.
fn assert_same_as_on_a_large_device(what: &str, error: f64, work: impl Fn() -> Tensor) {
    let seeded = || (torch::manual_seed(1), values(&work())).1;
    assert_within(what, &on_downlevel(seeded), &alone(seeded), error);
}

#[test]
fn the_self_test_passes() {
    let report = on_downlevel(|| Device::current().unwrap().self_test().unwrap());
    assert!(report.checks.iter().all(|it| it.outcome == CheckOutcome::Passed), "{report}");
}

#[test]
fn recurrent_layers_keep_a_dispatch_for_each_step() {
    for (gates, has_lengths) in [(4, false), (4, true), (3, true)] {
        let run = |steps: usize| {
            let [x, into, within, first] =
                [&[steps, 5, 3][..], &[gates * 22, 3], &[gates * 22, 22], &[2, 5, 22]]
                    .map(torch::rand);
            scope!(<x, into, within, first> {
                let mut layer = Recurrence::new(into - 0.5, within - 0.5).reverse(true);
                if has_lengths {
                    layer = layer.lengths(torch::tensor(&[4, 0, 2, i32::MAX, 1], [5]));
                }
                let (all, last) = match gates {
                    4 => {
                        let (all, (hidden, cell)) = x.lstm(layer, (first.i(0), first.i(1)));
                        (all, hidden + cell)
                    }
                    _ => x.gru(layer, first.i(0)),
                };
                escape!(all + last)
            })
        };
        assert_same_as_on_a_large_device("a recurrent layer", 1e-5, || run(4));
        let [short, long] = on_downlevel(|| [4, 9].map(|it| counted(|| drop(run(it))).dispatches));
        assert_eq!(long - short, 5);
    }
}

#[test]
fn transforms_and_sorts_of_any_length() {
    for length in [512, 1000, 1024, 1021] {
        assert_same_as_on_a_large_device("fft", 1e-3, || torch::rand([3, length, 2]).fft(1));
    }
    assert_same_as_on_a_large_device("sort", 0.0, || torch::rand([700, 5]).argsort(1, true));
    assert_same_as_on_a_large_device("sort", 0.0, || torch::rand([2, 9001]).argsort(1, false));
    assert_same_as_on_a_large_device("topk", 0.0, || torch::rand([20_000]).topk(9, 0, true).1);
}

#[test]
fn weights_in_every_block_format() {
    use BlockFormat::*;
    for format in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K, Iq4Nl, Q2K, Q3K, Iq4Xs] {
        // Any two such bytes are a half under 1, so that every scale is.
        let mut rng = Rng::new(1);
        let bytes = 9 * 256 / format.block_len() * format.block_bytes();
        let bytes: Vec<_> = (0..bytes).map(|_| rng.below(256) as u8 & 0x97).collect();
        assert_same_as_on_a_large_device(&format.to_string(), 1e-4, || {
            let weight = Quantized::from_bytes(format, [9, 256], &bytes).unwrap();
            let (x, bias) = (torch::rand([2, 256]), torch::rand([9]));
            scope!(<x> {
                let x = x + torch::tensor(&[8, 0], [2]).embedding(&weight);
                escape!(x.linear(&weight) + &bias)
            })
        });
    }
}

#[test]
fn a_k_format_is_unpacked_a_strip_at_a_time() {
    on_downlevel(|| {
        let dry = torch::dry_run(|| {
            // As floats it would take 1 GB, which is four times the largest buffer.
            let weight = Quantized::zeros(BlockFormat::Q6K, [128_256, 2048]).unwrap();
            torch::ones([1, 2048]).linear(&weight)
        });
        assert!((1..64 << 20).contains(&dry.arena_bytes()), "{}", dry.arena_bytes());
    });
}

#[test]
fn attention_with_masks_gradients_and_large_heads() {
    let many = Case { queries: 20, keys: 40, ..Case::PLAIN };
    on_downlevel(|| {
        for case in [
            Case { size: 256, keys: 1100, heads: [2, 1], ..Case::PLAIN },
            Case { mask: Some(DType::Bool), ..Case::PLAIN },
            Case { mask: Some(DType::F32), learns: true, size: 16, ..many },
            Case { position: Some(20), size: 128, ..many },
        ] {
            case.checker()();
        }
    });
}

#[test]
fn a_network_trains() {
    assert_same_as_on_a_large_device("a weight", 1e-4, || {
        let (conv, norm) = (nn::Conv2d::new(3, 4, [3, 3], Conv::default()), nn::BatchNorm::new(4));
        let (images, labels) = (torch::rand([4, 3, 6, 6]), torch::arange(4));
        let params = [conv.parameters(), norm.parameters()].concat();
        let mut adam = optim::Adam::new(&params, 0.01);
        for _ in 0..2 {
            scope!(<images> {
                adam.zero_grad();
                let features = norm.forward(conv.forward(images)).max_pool2d(Window::new(2));
                features.mean_dim([2, 3], false).cross_entropy(&labels, torch::Reduction::Mean).backward();
                optim::clip_grad_norm(&params, 1.0);
                adam.step();
            });
        }
        params[0].tensor()
    });
}

/// The least of each limit that `Device::from_wgpu` accepts.
fn least() -> Limits {
    Limits {
        max_storage_buffer_binding_size: 256,
        max_buffer_size: 1 << 20,
        max_uniform_buffer_binding_size: 4096,
        max_uniform_buffers_per_shader_stage: 2,
        max_dynamic_uniform_buffers_per_pipeline_layout: 2,
        ..Limits::downlevel_defaults()
    }
}

#[test]
fn what_fits_runs_at_the_least_of_every_limit_and_the_rest_is_an_error() {
    let host = host_with(least());
    host.share().with(|| {
        let (kernel, x) = (Kernel::new("axpy", AXPY).unwrap(), torch::arange(64.0).view([8, 8]));
        let work = || scope!(<x> { escape!(axpy(&kernel, 2.0, x.matmul(torch::eye(8)), x).sum()) });
        assert_eq!(torch::profiler::profile(work).0.item::<f32>(), 3.0 * 2016.0);
        let largest: Vec<_> = (0..1 << 18).collect();
        assert!(torch::tensor::<i32>(&largest, [1 << 18]).to_vec::<i32>() == largest);
        let outcome = try_scope!({ escape!(torch::ones([5 * 64])) });
        assert!(matches!(outcome, Err(Error::TooManyBindings { needed: 5, .. })), "{outcome:?}");
    });
}

#[test]
fn one_less_than_the_least_is_refused_by_name() {
    macro_rules! refuses {
        ($($limit:ident)*) => {$(
            let host = host_with(Limits { $limit: least().$limit - 1, ..least() });
            let error = Device::from_wgpu(host.device.clone(), host.queue.clone()).unwrap_err();
            assert_says(&error.to_string(), &[stringify!($limit), &least().$limit.to_string()]);
        )*};
    }
    refuses! {
        max_compute_invocations_per_workgroup max_compute_workgroup_size_x
        max_compute_workgroups_per_dimension max_compute_workgroup_storage_size
        max_storage_buffers_per_shader_stage max_storage_buffer_binding_size max_buffer_size
        max_uniform_buffer_binding_size max_uniform_buffers_per_shader_stage
        max_dynamic_uniform_buffers_per_pipeline_layout
    }
}
