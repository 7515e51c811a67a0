//! Pooling, resizing and transposed convolution, and their gradients, against their definitions, with
//! options that are drawn at random.

use torch::Interpolation;
use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, counted, on_both_paths};

/// The input pixels that one result is a weighted sum of.
type Taps = Vec<([usize; 4], f64)>;

/// Checks `op` and its gradient, where `taps` gives those of each result. Every other case is of halves.
fn check(
    (case, what): (u64, &str),
    x: &Dense,
    op: impl for<'s> Fn(Temp<'s>) -> Temp<'s>,
    taps: impl Fn(&[usize]) -> Taps,
) {
    let mut shape = torch::Shape::default();
    drop(torch::dry_run(|| scope!({ shape = op(torch::zeros(&x.shape[..])).shape() })));
    let weights = Dense::random(&shape, &mut Rng::new(case));
    let mut slopes = x.map(|_| 0.0);
    let results = Dense::from_fn(&shape, |at| {
        let terms = taps(at).into_iter().map(|(pixel, weight)| {
            let flat = pixel.iter().zip(&x.shape).fold(0, |flat, (at, size)| flat * size + at);
            slopes.data[flat] += weight * weights.get(at);
            weight * x.data[flat]
        });
        terms.sum()
    });
    let (dtype, error) = if case % 2 == 0 { (DType::F32, 2e-5) } else { (DType::F16, 1e-3) };
    on_both_paths(|| {
        // With the channels last in memory, as a texture has them.
        let (stored, weights) = (x.transpose(1, 3).upload().to_dtype(dtype), weights.upload());
        let (actual, slope) = scope!(<stored> {
            let stored = stored.with_grad();
            let actual = op(stored.transpose(1, 3));
            let [slope] = torch::autograd::grad((actual * &weights).sum(), [stored]);
            escape!((actual.detach(), slope.transpose(1, 3)))
        });
        assert_within(what, &actual.to_vec(), &results.data, error);
        assert_within(&format!("the gradient of {what}"), &slope.to_vec(), &slopes.data, error);
    });
}

fn pair(rng: &mut Rng, least: usize, most: usize) -> [usize; 2] {
    [(); 2].map(|()| least + rng.below(most + 1 - least))
}

#[test]
fn pooling() {
    for case in 0..12 {
        let mut rng = Rng::new(case);
        // The last ones are past the size that a thread takes alone.
        let size = if case < 8 { pair(&mut rng, 1, 4) } else { pair(&mut rng, 9, 10) };
        let is_max = case % 4 < 2;
        let (stride, dilation) = (pair(&mut rng, 1, 4), pair(&mut rng, 1, 1 + usize::from(is_max)));
        let padding = size.map(|size| rng.below(size / 2 + 1));
        let sides = pair(&mut rng, 19, 24);
        // With few values, windows have ties.
        let x = Dense::from_fn(&[2, 2, sides[0], sides[1]], |_| rng.below(8) as f64 / 8.0 - 1.0);
        let window = Window::new(size).stride(stride).padding(padding).dilation(dilation);
        let window = window.ceil_mode(case % 3 == 0).count_include_pad(false);
        let taps = |at: &[usize]| -> Taps {
            let place = |axis: usize, tap: usize| {
                let padded = at[2 + axis] * stride[axis] + tap * dilation[axis];
                padded.checked_sub(padding[axis]).filter(|&at| at < sides[axis])
            };
            let all = 0..size[0] * size[1];
            let inside = all.filter_map(|tap| {
                Some([at[0], at[1], place(0, tap / size[1])?, place(1, tap % size[1])?])
            });
            let pixels: Vec<_> = inside.collect();
            let first_largest = pixels.iter().min_by(|a, b| x.get(*b).total_cmp(&x.get(*a)));
            match is_max {
                true => vec![(*first_largest.unwrap(), 1.0)],
                false => pixels.iter().map(|&it| (it, 1.0 / pixels.len() as f64)).collect(),
            }
        };
        let what = format!("{window:?} on {sides:?}");
        check(
            (case, &what),
            &x,
            |x| if is_max { x.max_pool2d(window) } else { x.avg_pool2d(window) },
            taps,
        );
    }
}

/// Large images whose rows are aligned are loaded in quads. The last of these is a view that is not aligned.
#[test]
fn pooling_of_rows_in_quads() {
    let whole = Dense::random(&[1, 2, 192, 200], &mut Rng::new(5));
    for [size, stride, padding, dilation, first] in
        [[2, 2, 0, 1, 0], [3, 2, 1, 1, 4], [5, 1, 2, 1, 0], [3, 1, 1, 3, 0], [3, 2, 1, 1, 2]]
    {
        let x = whole.narrow(3, first, 196);
        let window = Window::new(size).stride(stride).padding(padding).dilation(dilation);
        on_both_paths(|| {
            let stored = whole.upload().to_dtype(DType::F16);
            let pooled =
                scope!(<stored> { escape!(stored.narrow(3, first, 196).max_pool2d(window)) });
            let expected = Dense::from_fn(&pooled.shape(), |at| {
                let pixel = |tap: usize| {
                    let place = |at: usize, tap: usize, side: usize| {
                        (at * stride + tap * dilation).checked_sub(padding).filter(|&it| it < side)
                    };
                    Some(x.get(&[
                        0,
                        at[1],
                        place(at[2], tap / size, 192)?,
                        place(at[3], tap % size, 196)?,
                    ]))
                };
                (0..size * size).filter_map(pixel).fold(f64::NEG_INFINITY, f64::max)
            });
            expected.assert_matches(&format!("{window:?}"), &pooled, 0.0);
        });
    }
}

#[test]
fn resizing() {
    for case in 0..16 {
        let mut rng = Rng::new(100 + case);
        let (from, to) = (pair(&mut rng, 1, 12), pair(&mut rng, 1, 28));
        let x = Dense::random(&[1, 3, from[0], from[1]], &mut rng);
        let linear = Interpolation::linear();
        let modes = [
            Interpolation::nearest(),
            Interpolation::nearest_exact(),
            linear,
            linear.align_corners(true),
        ];
        let mode = case as usize / 4;
        let along = |axis: usize, at: usize| {
            let (last, ratio) = (from[axis] - 1, from[axis] as f32 / to[axis] as f32);
            let source = match mode {
                0 => f64::from(at as f32 * ratio).floor(),
                1 => f64::from((at as f32 + 0.5) * ratio).floor(),
                2 => ((at as f64 + 0.5) * f64::from(ratio) - 0.5).max(0.0),
                _ => (at * last) as f64 / (to[axis] - 1).max(1) as f64,
            };
            [(0, 1.0 - source.fract()), (1, source.fract())]
                .map(|(next, share)| ((source as usize + next).min(last), share))
        };
        let taps = |at: &[usize]| -> Taps {
            let both = along(0, at[2]).map(|(y, down)| {
                along(1, at[3]).map(|(x, across)| ([at[0], at[1], y, x], down * across))
            });
            both.concat()
        };
        let what = format!("{:?} from {from:?} to {to:?}", modes[mode]);
        check((case, &what), &x, |x| x.interpolate(to, modes[mode]), taps);
    }
}

/// A thread then takes several rows.
#[test]
fn resizing_to_a_large_image() {
    let (height, width) = (2051, 2052);
    let x = Dense::random(&[1, 1, 2, 2], &mut Rng::new(3));
    let large = x.upload().upsample_bilinear2d([height, width], true).to_vec::<f64>();
    for (row, col) in [(0, 0), (1, 7), (2, 2051), (1027, 5), (2048, 1000), (2050, 2051)] {
        let (down, across) = (row as f64 / 2050.0, col as f64 / 2051.0);
        let line = |at: usize| x.data[at] + across * (x.data[at + 1] - x.data[at]);
        assert_within(
            "a pixel",
            &[large[row * width + col]],
            &[line(0) + down * (line(2) - line(0))],
            1e-5,
        );
    }
}

#[test]
fn transposed_convolution() {
    for case in 0..10 {
        let mut rng = Rng::new(200 + case);
        let stride = if case < 2 { [1, 1] } else { pair(&mut rng, 1, 4) };
        let (size, dilation, padding) =
            (pair(&mut rng, 1, 4), pair(&mut rng, 1, 3), pair(&mut rng, 0, 2));
        let (groups, sides) = (1 + rng.below(2), pair(&mut rng, 5, 7));
        let x = Dense::random(&[2, 2 * groups, sides[0], sides[1]], &mut rng);
        let weight = Dense::random(&[2 * groups, 3, size[0], size[1]], &mut rng);
        let conv =
            Conv::default().stride(stride).dilation(dilation).padding(padding).groups(groups);
        let conv = conv.output_padding(stride.map(|stride| rng.below(stride)));
        let taps = |at: &[usize]| -> Taps {
            let source = |axis: usize, tap: usize| {
                let spread = (at[2 + axis] + padding[axis]).checked_sub(tap * dilation[axis])?;
                Some(spread / stride[axis])
                    .filter(|&it| spread % stride[axis] == 0 && it < sides[axis])
            };
            let term = |tap: usize| {
                let (input, row, col) =
                    (at[1] / 3 * 2 + tap % 2, tap / 2 / size[1], tap / 2 % size[1]);
                Some((
                    [at[0], input, source(0, row)?, source(1, col)?],
                    weight.get(&[input, at[1] % 3, row, col]),
                ))
            };
            (0..2 * size[0] * size[1]).filter_map(term).collect()
        };
        let what = format!("{conv:?} with {size:?} on {sides:?}");
        check(
            (case, &what),
            &x,
            |x| {
                x.conv_transpose2d(
                    x.scope().tensor(&weight.data, &weight.shape[..]).to_dtype(x.dtype()),
                    conv,
                )
            },
            taps,
        );
    }
}

#[test]
fn a_stride_adds_no_work_on_the_way_back() {
    alone(|| {
        let (x, weight) = (torch::randn([1, 8, 32, 32]), torch::randn([8, 8, 7, 8]));
        let transposed = || x.conv_transpose2d(&weight, Conv::default().stride(4).padding(2));
        let (_, profile) = torch::profiler::profile(transposed);
        let flops: u64 = profile.kernels.iter().map(|kernel| kernel.flops).sum();
        let least = 2 * 32 * 32 * weight.numel() as u64;
        assert!((least..least * 5 / 4).contains(&flops), "{flops} where {least} would do");
    });
}

#[test]
fn pooling_and_resizing_store_nothing_on_the_way() {
    alone(|| {
        let x = torch::randn([2, 3, 20, 20]).to_dtype(DType::F16);
        let window = Window::new(3).stride(2).padding(1);
        assert_eq!(counted(|| drop(x.max_pool2d(window))).dispatches, 1);
        assert_eq!(counted(|| drop(x.avg_pool2d(window))).dispatches, 1);
        assert_eq!(counted(|| drop(x.upsample_bilinear2d(50, false))).dispatches, 1);
    });
}

/// The gradient of the sum of `op`'s result, for ones of this shape.
fn slope_of_ones(shape: &[usize], op: impl for<'s> Fn(Temp<'s>) -> Temp<'s>) -> Vec<f64> {
    let x = Param::new(torch::ones(shape));
    scope!(<x> { op(x).sum().backward() });
    x.grad().unwrap().to_vec()
}

#[test]
fn the_gradient_of_a_pixel_that_fills_a_picture() {
    let linear = Interpolation::linear();
    for how in [Interpolation::nearest(), linear, linear.align_corners(true)] {
        for (from, to) in [([1, 1], [400, 400]), ([2, 2], [600, 500]), ([1, 2], [2, 140_000])] {
            let each = (to[0] * to[1] / (from[0] * from[1])) as f64;
            let slope = slope_of_ones(&from, |x| x.interpolate(to, how));
            assert_within(&format!("{how:?} to {to:?}"), &slope, &vec![each; slope.len()], 1e-4);
        }
    }
}

#[test]
fn the_gradients_of_windows_that_span_a_picture() {
    // The pixels rise, so the last tap of each window wins.
    let slope = slope_of_ones(&[520, 520], |x| {
        let rising = x.scope().arange(520 * 520).reshape([520, 520]);
        (x + rising).max_pool2d(Window::new(2).stride(1).dilation(260))
    });
    let wins = |at: usize| f64::from(at / 520 >= 260 && at % 520 >= 260);
    assert!(slope.iter().enumerate().all(|(at, &slope)| slope == wins(at)));

    let of_kernel = slope_of_ones(&[1, 1, 1, 1], |weight| {
        weight.scope().ones([1, 1, 400, 400]).conv2d(weight, Conv::default())
    });
    assert_eq!(of_kernel, [160_000.0]);
}

#[test]
fn means_of_areas_along_a_long_signal() {
    let (from, to) = (100_000, 44_100);
    let means = (torch::arange(from) * 1.0).interpolate([to], Interpolation::area());
    let mean = |at: usize| (at * from / to + ((at + 1) * from).div_ceil(to) - 1) as f64 / 2.0;
    assert_within("means", &means.to_vec(), &(0..to).map(mean).collect::<Vec<_>>(), 1e-6);
}
