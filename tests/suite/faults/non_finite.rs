//! The op that first makes a NaN or an infinity, on a device that checks for those.

use std::time::Duration;

use torch::prelude::*;
use torch::{Device, DeviceOptions, Kernel};

use super::{assert_fault, fault_of};
use crate::support::{alone, assert_close, assert_says, open};

const FINITE: &str = "its inputs are finite";
const INF: f64 = f64::INFINITY;

/// Runs a test with the fast kernels and with portable ones, each on a device of its own.
fn checking(test: impl Fn(&Device)) {
    for portable in [false, true] {
        let device = open(DeviceOptions::default().portable(portable).check_finite(true));
        device.with(|| test(&device));
    }
}

fn floats(values: &[f32]) -> Tensor {
    torch::tensor(values, [values.len()])
}

/// The op of each fault that no read has given.
fn untaken(device: &Device) -> Vec<&'static str> {
    device.synchronize();
    device.take_faults().iter().map(|fault| fault.op).collect()
}

#[test]
fn each_kind_of_op_is_named_with_its_line_and_value() {
    checking(|_| {
        let (x, large) = (floats(&[4.0, 0.0, 1.0]), torch::full([8, 8], 1e38));
        assert_fault(x.log(), "log", -INF, FINITE);
        assert_fault((&x - 2).sqrt(), "sqrt", f64::NAN, FINITE);
        assert_fault(1 / &x, "div", INF, FINITE);
        assert_fault(x.acos(), "acos", f64::NAN, FINITE);
        assert_fault((&x * 1e5).to_dtype(DType::F16), "to_dtype", INF, FINITE);
        assert_fault(large.sum(), "sum", INF, FINITE);
        assert_fault(large.cumsum(1), "cumsum", INF, FINITE);
        assert_fault(large.matmul(torch::ones([8, 8])), "matmul", INF, FINITE);
        let (image, filter) = (large.reshape([1, 1, 8, 8]), torch::ones([1, 1, 3, 3]));
        assert_fault(image.conv2d(&filter, Conv::default()), "conv2d", INF, FINITE);
        let zeros = torch::zeros([8, 8]).to_dtype(DType::I32);
        assert_fault(large.scatter_add(0, &zeros, &large), "scatter_add", INF, FINITE);
    });
}

#[test]
fn a_users_kernel_is_named() {
    const SQUARE: &str = "
        @group(0) @binding(0) var<storage, read_write> values: array<f32>;
        @compute @workgroup_size(1) fn main() { values[0] *= values[0]; }";
    checking(|device| {
        let (kernel, mut x) = (Kernel::new("squared", SQUARE).unwrap(), floats(&[1e10]));
        for expected in [&[][..], &["squared"], &[]] {
            x = scope!(<x> {
                let [squared] = kernel.on(x.scope()).update("values", x).run([1]);
                escape!(squared)
            });
            assert_eq!(untaken(device), expected);
        }
    });
}

#[test]
fn only_the_first_op_is_reported_though_later_ones_hide_or_worsen_its_value() {
    checking(|device| {
        let x = floats(&[2.0, 0.0]);
        let (line, (hidden, worse, apart)) = (
            line!() + 2,
            scope!(<x> {
                let logs = x.log();
                escape!((logs.exp().sum(), (logs * 0.0).exp() + 1, x.exp()))
            }),
        );
        let later = worse.tanh();
        assert_eq!(untaken(device), ["log"]);
        for fault in [hidden, worse, later].iter().map(fault_of) {
            assert_eq!((fault.op, fault.location.line(), fault.backward), ("log", line, false));
        }
        assert_eq!(apart.to_vec::<f32>()[1], 1.0);
    });
}

#[test]
fn a_gradient_is_charged_to_its_op_and_spoils_the_step() {
    checking(|_| {
        let (good, bad) = (Param::new(floats(&[1.0])), Param::new(floats(&[0.0, 4.0])));
        let mut sgd = optim::Sgd::new(&[good.clone(), bad.clone()], 0.5);
        let line = line!() + 2;
        let loss = scope!(<good, bad> {
            let loss = (bad * 3).sqrt().sum() + good.square().sum();
            loss.backward();
            sgd.step();
            escape!(loss.detach())
        });
        assert!(loss.item::<f32>().is_finite());
        assert_eq!(good.tensor().item::<f32>(), 0.0);
        let fault = fault_of(&bad.tensor());
        assert_eq!((fault.op, fault.location.line(), fault.backward), ("sqrt", line, true));
        assert_says(&fault.to_string(), &["the gradient of sqrt at", ": inf"]);
    });
}

#[test]
fn a_nan_that_only_a_gradient_uses_is_found() {
    checking(|_| {
        for is_last_op in [false, true] {
            let x = Param::new(floats(&[-1.0]));
            scope!(<x> { if is_last_op { x.sqrt() } else { x.sqrt() * 2 }.backward() });
            let fault = fault_of(&x.grad().unwrap());
            assert_eq!((fault.op, fault.backward), ("sqrt", is_last_op));
        }
    });
}

#[test]
fn an_infinity_that_the_program_supplies_is_no_fault_until_it_becomes_a_nan() {
    checking(|device| {
        let (scores, hidden) = (floats(&[1.0, 1.0, 5.0]), torch::arange(3).eq(2));
        let masked = scores.masked_fill(&hidden, f32::NEG_INFINITY);
        assert_eq!((&masked * 2).softmax(0).to_vec::<f32>(), [0.5, 0.5, 0.0]);
        assert_eq!((&scores + f32::INFINITY).to_vec::<f32>(), [f32::INFINITY; 3]);
        assert!((floats(&[f32::NAN]) * 2).item::<f32>().is_nan());
        assert_eq!(untaken(device), [""; 0]);

        // An infinity that is reported hides only what comes of it in its own scope.
        let _unread = scope!(<scores> { escape!((scores * 1e3).exp() * 0.0) });
        assert_eq!(untaken(device), ["exp"]);
        let _unread = masked.narrow(0, 2, 1).softmax(0);
        assert_eq!(untaken(device), ["softmax"]);
        assert_fault(&masked * 0.0, "mul", f64::NAN, "an infinity among its inputs");
    });
}

#[test]
fn ops_and_gradients_can_be_exempted() {
    checking(|device| {
        let x = Param::new(floats(&[0.0]));
        scope!(<x> { torch::allow_non_finite(|| x.log()).sum().backward() });
        scope!(<x> {
            let root = x.sqrt().sum();
            torch::allow_non_finite(|| root.backward());
        });
        assert_eq!((x.grad().unwrap().item::<f32>(), untaken(device)), (f32::INFINITY, vec![]));
        assert_fault(x.tensor().log(), "log", -INF, FINITE);
    });
}

#[test]
fn it_is_found_in_an_engines_encoder_a_job_and_each_replay() {
    checking(|device| {
        let (zero, one) = (floats(&[0.0]), floats(&[1.0]));
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        let _drawn = device.record(&mut encoder, || zero.rsqrt() + 1);
        device.wgpu_queue().submit([encoder.finish()]);
        assert_eq!(untaken(device), ["rsqrt"]);

        let mut job = torch::job(|| zero.log() + 1).unwrap();
        while job.advance(Duration::ZERO).unwrap().is_none() {}
        assert_eq!(untaken(device), ["log"]);

        let mut capture = torch::capture(&[("x", &one)], |x| [x[0].reciprocal() + 1]).unwrap();
        for (input, expected) in [(&one, &[][..]), (&zero, &["reciprocal"]), (&one, &[])] {
            capture.replay(&[input]).unwrap();
            assert_eq!(untaken(device), expected);
        }
    });
}

#[test]
fn healthy_training_gives_the_same_numbers_and_no_fault() {
    let train = || {
        torch::manual_seed(3);
        let (conv, norm) =
            (nn::Conv2d::new(1, 4, [3, 3], Conv::default()), nn::LayerNorm::new([16]));
        let (images, classes) = (torch::randn([2, 1, 6, 6]), torch::arange(2));
        // The second parameter never gets a gradient.
        let mut adam = optim::Adam::new(&[conv.weight.clone(), Param::new(floats(&[1.0]))], 0.01);
        let step = |_| {
            scope!(<images, classes> {
                let x = torch::recompute(|| norm.forward(conv.forward(images).gelu().reshape([2, 1, 4, 16])));
                let x = x.scaled_dot_product_attention(x, x, torch::Attention::causal());
                let loss = x.reshape([2, 64]).cross_entropy(classes, torch::CrossEntropy::default());
                // A read in the middle splits the run.
                let early = loss.item::<f64>();
                loss.backward();
                adam.step();
                early
            })
        };
        (0..3).map(step).collect::<Vec<_>>()
    };
    let expected = alone(train);
    assert!(expected[2] < expected[0]);
    checking(|device| {
        assert_close("losses", &train(), &expected, 1e-5);
        assert_eq!(untaken(device), [""; 0]);
    });
}
