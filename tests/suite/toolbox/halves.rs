//! Parameters in halves: they learn as `F32` ones do, and `half()` loses no value.

use torch::prelude::*;

use crate::fixtures::values;
use crate::support::{alone, assert_says, assert_within};

fn half_one() -> Param {
    Param::new(torch::ones([2]).to_dtype(DType::F16))
}

/// With a gradient of 1, a step of SGD or of Adam is the learning rate.
fn step(weight: &Param, optimizer: &mut dyn Optimizer) {
    scope!(<weight> {
        weight.sum().backward();
        optimizer.step();
        optimizer.zero_grad();
    });
}

type NewOptimizer = fn(&Param) -> Box<dyn Optimizer>;

fn optimizers() -> [NewOptimizer; 2] {
    [|it| Box::new(optim::Adam::new(it, 1e-4)), |it| Box::new(optim::Sgd::new(it, 1e-4))]
}

#[track_caller]
fn assert_rounds_to(weight: &Param, expected: [f64; 2]) {
    assert_eq!(values(&weight.tensor()), expected.map(|it| torch::f16::from_f64(it).to_f64()));
}

#[test]
fn small_steps_add_up_and_a_write_from_outside_stays() {
    for make in optimizers() {
        let weight = half_one();
        let mut optimizer = make(&weight);
        (0..100).for_each(|_| step(&weight, &mut *optimizer));
        assert_rounds_to(&weight, [0.99; 2]);
        weight.assign_at(0, 1, 0.75);
        (0..50).for_each(|_| step(&weight, &mut *optimizer));
        assert_rounds_to(&weight, [0.985, 0.745]);
    }
}

#[test]
fn a_module_may_become_halves_after_its_optimiser_is_made() {
    alone(|| {
        for first_use in 0..3 {
            let weight = Param::new(torch::ones([2]));
            let mut adam = optim::Adam::new(&weight, 1e-4);
            weight.half();
            let mut work = || step(&weight, &mut adam);
            match first_use {
                0 => drop(
                    try_scope!(budget = 0, {
                        work();
                        escape!(torch::ones([4]))
                    })
                    .unwrap_err(),
                ),
                1 => drop(torch::dry_run(&mut work)),
                _ => {}
            }
            let mut capture = torch::capture(&[], |_| {
                work();
                []
            });
            for _ in 0..50 {
                capture.as_mut().unwrap().replay(&[]).unwrap();
            }
            (0..50).for_each(|_| work());
            assert_rounds_to(&weight, [0.99; 2]);
        }
    });
}

#[cfg(feature = "files")]
#[test]
fn a_run_in_halves_resumes_as_if_unbroken() {
    use torch::checkpoint::Checkpoint;
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for make in optimizers() {
        // Two steps are too few to move a half, so all progress passes through the file.
        let mut weight = Param::new(torch::ones([2]));
        let mut optimizer = make(&weight);
        for _ in 0..10 {
            (0..2).for_each(|_| step(&weight, &mut *optimizer));
            Checkpoint::new(&weight).optimizer(&*optimizer).save(&path).unwrap();
            weight = half_one();
            optimizer = make(&weight);
            Checkpoint::new(&weight).optimizer(&*optimizer).load(&path).unwrap();
        }
        assert_rounds_to(&weight, [0.998; 2]);
        weight.float();
        Checkpoint::new(&weight).optimizer(&*optimizer).load(&path).unwrap();
        assert_within("the weight as F32", &values(&weight.tensor()), &[0.998; 2], 2e-6);
    }
}

#[test]
fn half_leaves_what_halves_cannot_hold() {
    alone(|| {
        let mut norm = nn::BatchNorm::new(2);
        norm.running_var.assign(torch::tensor(&[1e5f32, 1.0], [2]));
        norm.eval();
        norm.half();
        let x = torch::full([1, 2], 1000.0).to_dtype(DType::F16);
        let y = scope!(<x> { escape!(norm.forward(x).detach()) });
        assert_eq!(y.dtype(), DType::F16);
        assert_within("the norm", &values(&y), &[10f64.sqrt(), 1000.0], 1e-3);

        let own = [[7e4f32, 1.0], [1e-8, 0.0], [f32::INFINITY, 1e-8], [1.0, 1e-8], [0.0; 2]]
            .map(|pair| Param::buffer(torch::tensor(&pair, [2])));
        own.half();
        use DType::{F16, F32};
        assert_eq!(own.map(|it| it.dtype()), [F32, F32, F32, F16, F16]);
        let bias = Param::new(torch::full([2], 1e-9));
        bias.half();
        assert_eq!(bias.dtype(), F16);

        bias.load_state_dict(&Param::new(torch::full([2], 65519.0)).state_dict());
        assert_eq!(values(&bias.tensor()), [65504.0; 2]);
        bias.load_state_dict(&Param::new(torch::full([2], 7e4)).state_dict());
        let error = bias.tensor().try_to_vec::<f32>().unwrap_err();
        assert_says(&error.to_string(), &["too large for f16", "70000"]);
    });
}

#[test]
fn statistics_and_block_scales_never_become_halves() {
    alone(|| {
        let norm = nn::BatchNorm::new(1);
        norm.half();
        let x = torch::tensor(&[-1000.0f32, 1000.0], [2, 1]).to_dtype(DType::F16);
        scope!(<x> { let _ = norm.forward(x); });
        assert_within("the variance", &values(&norm.running_var.tensor()), &[200_000.9], 1e-6);

        let (scales, int8) = (torch::tensor(&[1e-8f32, 1.0], [2, 1]), torch::Quantization::Int8);
        let weight = torch::Quantized::affine([2, 4], int8, &[3; 8], scales, &[2; 2]).unwrap();
        weight.half();
        assert_eq!(weight.dequantize().to_vec::<f32>(), [[1e-8; 4], [1.0; 4]].concat());
    });
}
