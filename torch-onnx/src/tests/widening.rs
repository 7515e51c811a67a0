//! A convolution that overflows halves is made in `F32`, and one that does not costs nothing more.

use torch::{DType, Tensor, escape, scope};

use super::*;

const CHANNELS: usize = 128;
const PIXELS: usize = 1100;
const SHAPE: [usize; 3] = [1, CHANNELS, PIXELS];
/// Inputs up to this fit in halves, and the first convolution's results do not.
const LARGE: f64 = 5e4;
const SHRINK: f32 = 1.0 / 65_536.0;

/// The weights of the first convolution, which multiply an input by up to about 500, or of the second.
fn weights(seed: u32) -> impl Iterator<Item = f32> {
    noise(seed).take(CHANNELS * CHANNELS).map(|it| (it * 256.0).round() / 32.0)
}

/// Two convolutions, with a step between them that brings large values back into range. Its nodes work in `dtype`.
fn network(dtype: DType, last: &str) -> Model {
    let stored = |name: &str, dims: &[i64], numbers: Vec<f32>| match dtype {
        DType::F16 => {
            let bits = numbers.iter().flat_map(|&it| torch::f16::from_f32(it).to_le_bytes());
            proto::Tensor { data_type: 10, raw_data: bits.collect(), ..floats(name, dims, []) }
        }
        _ => floats(name, dims, numbers),
    };
    let dims = [CHANNELS as i64, CHANNELS as i64, 1];
    let initializers = [
        stored("w", &dims, weights(1).collect()),
        stored("u", &dims, weights(2).collect()),
        stored("k", &[], vec![SHRINK]),
    ];
    let text = format!("first = Conv x w; r = Relu first; s = Mul r k; second = Conv s u; {last}");
    let main = Graph {
        input: vec![port("x", if dtype == DType::F16 { 10 } else { 1 })],
        ..graph("-> y", nodes(&text), initializers)
    };
    load_with(&Options::default().half(dtype == DType::F32), &file(main)).unwrap()
}

fn plain_network() -> Model {
    network(DType::F32, "y = Identity second")
}

/// Each pixel is the same, so one is all that [`assert_right`] has to work out.
fn image(scale: f64) -> Tensor {
    let pixels = noise(3).take(CHANNELS).flat_map(|it| [it * scale as f32; PIXELS]);
    torch::tensor(&pixels.collect::<Vec<_>>(), SHAPE)
}

/// Compares with the network in `f64`, to a part in 200 of the largest result.
#[track_caller]
fn assert_right(y: &Tensor, scale: f64) {
    let layer = |seed, x: Vec<f64>| -> Vec<f64> {
        let sum = |row: &[f32]| row.iter().zip(&x).map(|(&w, x)| f64::from(w) * x).sum();
        weights(seed).collect::<Vec<_>>().chunks(CHANNELS).map(sum).collect()
    };
    let first = layer(1, noise(3).take(CHANNELS).map(|it| f64::from(it) * scale).collect());
    assert_eq!(first.iter().any(|it| *it > 65_504.0), scale == LARGE);
    let second = layer(2, first.iter().map(|it| it.max(0.0) * f64::from(SHRINK)).collect());
    let largest = second.iter().fold(0.0, |all, it| it.abs().max(all));
    let expected: Vec<_> = second.iter().flat_map(|&it| [it; PIXELS]).collect();
    assert_near(y, &expected, largest / 200.0);
}

fn run(model: &Model, scale: f64) -> Tensor {
    model.run([("x", image(scale))]).unwrap()[0].clone()
}

fn widened(model: &Model) -> Vec<String> {
    let crate::widening::Widened::Nodes(labels) = model.0.widening.widened() else { panic!() };
    labels.iter().map(|label| label.to_string()).collect()
}

#[test]
fn only_the_convolution_that_overflows_is_made_in_f32_and_a_capture_remembers() {
    for dtype in [DType::F32, DType::F16] {
        alone(|| {
            let model = network(dtype, "y = Identity second");
            assert_right(&run(&model, 100.0), 100.0);
            assert!(widened(&model).is_empty());
            assert_right(&run(&model, LARGE), LARGE);
            assert_eq!(widened(&model), ["first"]);
            assert!(Device::current().unwrap().take_faults().is_empty());

            let x = image(LARGE);
            let mut capture =
                torch::capture(&[("x", &x)], |x| model.run([("x", &x[0])]).unwrap()).unwrap();
            assert_right(&capture.replay(&[&x]).unwrap()[0], LARGE);
        });
    }
}

#[test]
fn an_overflow_is_mended_in_a_scope_in_a_started_run_and_before_a_read_of_shapes() {
    alone(|| {
        let (model, x) = (plain_network(), image(LARGE));
        assert_right(&scope!(<x> { escape!(model.run([("x", x)]).unwrap()[0]) }), LARGE);

        let model = plain_network();
        for scale in [100.0, LARGE] {
            assert_right(
                &pollster::block_on(model.start([("x", image(scale))])).unwrap()[0],
                scale,
            );
        }

        let model = network(DType::F32, "is = Equal second second; y = Compress second is");
        assert_right(&run(&model, LARGE), LARGE);
        assert_eq!(widened(&model), ["first"]);
    });
}

#[test]
fn warm_runs_of_a_program_that_never_blocks_do_not_either_and_mend_themselves_after_a_fault() {
    alone(|| {
        let (models, x) = ([plain_network(), plain_network()], image(100.0));
        let captured = {
            let mut capture =
                torch::capture(&[("x", &x)], |x| models[0].run([("x", &x[0])]).unwrap()).unwrap();
            dispatches(|| capture.replay(&[&x]))
        };
        // A run that waits has one more dispatch, for its witness.
        let counts = [0, 1, 0, 1].map(|at| dispatches(|| models[at].run([("x", &x)])) - captured);
        assert_eq!(counts, [1, 1, 0, 0]);

        let read = pollster::block_on(run(&models[0], LARGE).read::<f32>());
        assert_fails(read.map_err(Into::into), &["`first`", "halves is not finite"]);
        assert_right(&run(&models[0], LARGE), LARGE);
    });
}

#[test]
fn a_model_that_is_only_ever_run_where_it_cannot_wait_mends_itself_too() {
    alone(|| {
        let (model, x) = (plain_network(), image(LARGE));
        let in_a_job = || {
            let mut job = torch::job(|| model.run([("x", &x)]).unwrap()[0].clone()).unwrap();
            std::iter::repeat_with(|| job.advance(std::time::Duration::from_secs(1)).unwrap())
                .flatten()
                .next()
                .unwrap()
        };
        assert_fails(
            in_a_job().try_to_vec::<f32>().map_err(Into::into),
            &["`first`", "later runs"],
        );
        assert_right(&in_a_job(), LARGE);
    });
}

#[test]
fn an_input_that_is_not_finite_passes_through_and_widens_nothing() {
    alone(|| {
        let model = plain_network();
        for scale in [f64::NAN, f64::INFINITY] {
            assert!(!run(&model, scale).isfinite().any().item::<bool>());
            assert!(widened(&model).is_empty());
        }
    });
}

#[test]
fn a_warm_up_covers_the_runs_that_wait_and_those_that_do_not() {
    let in_a_scope = |model: &Model, x: &Tensor| scope!(<x> { escape!(model.run([("x", x + 0.0)]).unwrap()[0] * 1.0) });
    let plain = |model: &Model, x: &Tensor| model.run([("x", x)]).unwrap()[0].clone();
    for call in [plain, in_a_scope] {
        let device = torch::Device::new().unwrap();
        device.with(|| {
            let (model, x) = (plain_network(), image(1.0));
            torch::warm_up([PIXELS], |_| call(&model, &torch::zeros(SHAPE))).finish().unwrap();
            device.set_late_compile_policy(torch::LateCompilePolicy::Forbid);
            let waits = || torch::__private::blocking_reads(&device);
            assert!(model.0.widening.is_worth_blocking(&device) && waits() == 0);
            let results = [call(&model, &x), call(&model, &x)];
            results.iter().for_each(|y| assert_right(y, 1.0));
        });
    }
}
