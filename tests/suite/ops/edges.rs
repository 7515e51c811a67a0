//! Values and gradients of the kinds that users of other libraries have reported. The expected ones
//! are PyTorch's.

use torch::prelude::*;
use torch::{DeviceOptions, Error};

use crate::support::{MIB, alone, assert_close, assert_says, on_both_paths, open, panic_of};

fn floats(values: &[f64]) -> Tensor {
    torch::tensor(values, [values.len()])
}

fn halves(values: &[f64]) -> Tensor {
    floats(values).to_dtype(DType::F16)
}

#[test]
fn a_small_value_that_is_far_off_is_not_close() {
    assert_close("near", &[1.0, 1.01e-5], &[1.0, 1e-5], 1e-4);
    for (actual, expected) in [([1.4e-9, 0.0], [1e-9, 0.0]), ([1.0, 1.4e-5], [1.0, 1e-5])] {
        assert_says(&panic_of(|| assert_close("far", &actual, &expected, 1e-4)), &["far"]);
    }
}

#[test]
fn attention_of_halves_scales_its_scores_before_any_is_rounded() {
    on_both_paths(|| {
        for size in [6, 8] {
            let rows = |values: &[f64]| halves(values).unsqueeze(1).expand([values.len(), size]);
            let (query, key, value) =
                (Param::new(rows(&[120.0])), rows(&[110.0, 100.0]), rows(&[1.0, 3.0]));
            let plain =
                query.tensor().scaled_dot_product_attention(&key, &value, Attention::default());
            let learning = scope!({
                let mixed =
                    lift!(query).scaled_dot_product_attention(&key, &value, Attention::default());
                mixed.sum().backward();
                escape!(mixed.detach())
            });
            assert_eq!(
                [plain.to_vec::<f32>(), learning.to_vec()],
                [1.0; 2].map(|it| vec![it; size])
            );
            assert_eq!(query.grad().unwrap().to_vec::<f32>(), vec![0.0; size]);
        }
    });
}

#[test]
fn a_number_is_a_half_in_a_comparison_and_a_float_in_arithmetic() {
    for fusion in [true, false] {
        open(DeviceOptions::default().fusion(fusion)).with(|| {
            let x = halves(&[0.1, 0.3]);
            let [equal, greater, filled, padded] = scope!(<x> {
                let padded = x.narrow(0, 0, 1).pad(&[0, 1], 0.3);
                escape!([x.eq(0.1), x.gt(0.3), x.full_like(0.1).eq(x), padded.eq(x)])
            });
            let answers = [equal, greater, filled, padded].map(|it| it.to_vec::<bool>());
            assert_eq!(answers, [[true, false], [false, false], [true, false], [true, true]]);
            assert_eq!(
                scope!(<x> { escape!(x.full_like(0.1).to_dtype(DType::F32)) }).to_vec::<f64>(),
                [0.0999755859375; 2]
            );
            let small = halves(&[0.03]);
            assert_eq!(
                [&small * 200_000, 200_000 * &small].map(|it| it.item::<f32>()),
                [6000.0; 2]
            );
        });
    }
}

#[test]
fn remainders_and_whole_quotients_are_exact() {
    on_both_paths(|| {
        assert_eq!((floats(&[3e9, 2e10, -6e8]) % 7).to_vec::<f32>(), [4.0, 1.0, 2.0]);
        assert_eq!(floats(&[6.0]).floor_divide(0.2).item::<f32>(), 29.0);
        // Rust's `%` is C's `fmod`, which is exact.
        let mut rng = crate::support::Rng::new(1);
        let mut draw = || {
            (0..4096)
                .map(|_| (rng.unit() * 1.1f64.powi(rng.below(900) as i32 - 400)) as f32)
                .collect::<Vec<_>>()
        };
        let (a, b) = (draw(), draw());
        let expected: Vec<f64> = a.iter().zip(&b).map(|(a, b)| (a % b).into()).collect();
        let actual = torch::tensor(&a, [4096]).fmod(torch::tensor(&b, [4096]));
        assert_close("fmod", &actual.to_vec(), &expected, 0.0);

        let whole = torch::arange(1.0..4096.0);
        let exact = scope!(<whole> {
            let square = whole * whole;
            escape!((square.sqrt().eq(whole) & (square / whole).eq(whole) & (whole * 7 / 7).eq(whole)).all())
        });
        assert!(exact.item::<bool>());
    });
}

#[test]
fn logarithms_of_powers_are_whole() {
    on_both_paths(|| {
        let powers = |base: f64, from: i32, to: i32| {
            let exponents: Vec<f64> = (from..=to).map(f64::from).collect();
            (floats(&exponents.iter().map(|&it| base.powf(it)).collect::<Vec<_>>()), exponents)
        };
        let (twos, exponents) = powers(2.0, -126, 127);
        assert_eq!(twos.log2().to_vec::<f64>(), exponents);
        assert_eq!(floats(&exponents).exp2().to_vec::<f32>(), twos.to_vec::<f32>());
        let (tens, exponents) = powers(10.0, -30, 30);
        assert_eq!(tens.log10().to_vec::<f64>(), exponents);
        assert_eq!(floats(&[999_999.0]).log10().floor().item::<f32>(), 5.0);
    });
}

#[test]
fn lerp_is_exact_at_its_ends_and_clamp_keeps_a_nan_bound() {
    on_both_paths(|| {
        let (far, near) = (floats(&[1e8, 1000.0]), floats(&[1.0, 0.001]));
        assert_eq!(
            [far.lerp(&near, 1), near.lerp(&far, 0)].map(|it| it.to_vec::<f32>()),
            [[1.0, 0.001]; 2]
        );
        let clamped = floats(&[0.5, 4.0]).clamp(floats(&[f64::NAN, 0.0]), floats(&[1.0, f64::NAN]));
        assert!(clamped.to_vec::<f32>().iter().all(|it| it.is_nan()));
    });
}

#[test]
fn a_nan_pixel_spoils_only_the_windows_that_hold_it() {
    for side in [4, 5] {
        let mut image = torch::ones([side, side]);
        image.assign_at(0, 0, floats(&[f64::NAN]).pad(&[0, side - 1], 1));
        assert_close(
            "means",
            &image.adaptive_avg_pool2d(2).to_vec(),
            &[f64::NAN, 1.0, 1.0, 1.0],
            1e-6,
        );
    }
}

#[test]
fn an_image_comes_back_as_bytes() {
    let image = torch::tensor(&[0u8, 128, 255], [3]);
    assert_eq!(image.to_vec::<u8>(), [0, 128, 255]);
    assert_eq!((&image - 128).to_vec::<i8>(), [-128, 0, 127]);
    let error = (&image + 1).try_to_vec::<u8>().unwrap_err();
    assert!(matches!(error, Error::OutOfRange { value: 256, .. }));
    assert_says(&error.to_string(), &["256", "u8"]);
    assert_says(&panic_of(|| (&image / 2).to_vec::<u8>()), &["to_dtype(DType::I32)"]);
    assert_says(&panic_of(|| (&image / 2).to_vec::<torch::bf16>()), &["read it as f32"]);

    let mut words = torch::tensor(&[0u32], [1]);
    words.assign(u32::MAX);
    assert_eq!((words.item::<u32>(), words.try_item::<u16>().is_err()), (u32::MAX, true));
}

#[test]
fn a_parameter_has_one_gradient_however_often_it_is_lifted() {
    let layer = nn::Linear::new(2, 1);
    let x = torch::tensor(&[3.0f32, 5.0], [1, 2]);
    let [slope] = scope!(<x> {
        let y = layer.forward(x).sum() + layer.forward(x * 2).sum();
        escape!(torch::autograd::grad(y, [lift!(layer.weight)]))
    });
    assert_eq!(slope.to_vec::<f32>(), [9.0, 15.0]);
}

#[test]
fn a_batch_of_zero_gives_every_parameter_a_gradient_of_zero() {
    let (conv, head) = (nn::Conv2d::new(1, 2, [3, 3], Conv::default()), nn::Linear::new(8, 3));
    scope!({
        let features = conv.forward(torch::zeros([0, 1, 4, 4])).relu().flatten(1, -1);
        head.forward(features).cross_entropy(torch::full([0], 0), Reduction::Mean).backward();
    });
    for param in conv.parameters().into_iter().chain(head.parameters()) {
        assert_eq!(param.grad().unwrap().to_vec::<f32>(), vec![0.0; param.shape().numel()]);
    }
}

#[test]
fn the_memory_for_a_gradient_follows_the_size_of_the_data() {
    type Reader = for<'s> fn(Temp<'s>, usize) -> Temp<'s>;
    // Each gives a number, and the last element of the gradient of their sum.
    let readers: [(Reader, f32); 5] = [
        (|x, at| x.select(1, at).sum() + x.select(1, at).sum() * 2, 3.0),
        (|x, at| x.select(1, at).exp().sum() + x.select(1, at).sum() + x.select(1, at).sum(), 3.0),
        (|x, at| x.narrow(1, at.saturating_sub(3), at.min(3) + 1).exp().sum(), 1.0),
        (|x, at| x.narrow(1, 0, at + 1).linear(x.scope().ones([2, 64])).sum(), 2.0),
        (|x, _| x.linear(x.scope().ones([2, 64])).sum() / 40, 2.0),
    ];
    alone(|| {
        for (number, (reader, last)) in readers.into_iter().enumerate() {
            let gradient = |x: &Param| {
                scope!(<x> { (0..x.size(1)).map(|at| reader(x, at)).reduce(|a, b| a + b).unwrap().backward() });
            };
            let long = Param::new(torch::zeros([16, 300, 64]));
            let arena = torch::dry_run(|| gradient(&long)).arena_bytes();
            assert!(arena < 24 * MIB, "reader {number} needs {arena} bytes for 1.2 MB");
            let short = Param::new(torch::zeros([2, 40, 64]));
            gradient(&short);
            let actual = short.grad().unwrap().i((-1, -1, -1)).item();
            assert_close(&format!("reader {number}"), &[actual], &[last.into()], 1e-5);
        }
    });
}

#[test]
fn the_sine_of_any_angle_is_right() {
    let mut rng = crate::support::Rng::new(3);
    let sizes = (0..1280).map(|at| 2f64.powf(f64::from(at) / 10.0) * (0.5 + rng.unit() / 4.0));
    let angles: Vec<f32> = sizes.flat_map(|it| [it as f32, -it as f32]).collect();
    crate::support::on_both_paths(|| {
        let x = torch::tensor(&angles, [angles.len()]);
        // MinGW's own `f64::sin` loses digits past 2⁴⁰.
        for (actual, exact) in [(x.sin(), libm::sin as fn(f64) -> f64), (x.cos(), libm::cos)] {
            let expected: Vec<_> = angles.iter().map(|&it| exact(it.into())).collect();
            crate::support::assert_within("the sine", &actual.to_vec(), &expected, 2e-7);
        }
    });
}
