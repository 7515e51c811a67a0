//! The distributions of random numbers.

use torch::prelude::*;

use crate::support::alone;

const DRAWS: usize = 200_000;

/// Pearson's test of 32 bins that should be equally likely. Chance gives over 70 once in 10,000 times.
#[track_caller]
fn assert_even(what: &str, bins: impl Iterator<Item = usize>) {
    let mut counts = [0.0f64; 32];
    bins.for_each(|bin| counts[bin] += 1.0);
    let mean = counts.iter().sum::<f64>() / 32.0;
    let statistic: f64 = counts.iter().map(|count| (count - mean).powi(2) / mean).sum();
    assert!(statistic < 70.0, "{what}: {counts:?}");
}

#[test]
fn integers_are_even_over_any_range() {
    alone(|| {
        torch::manual_seed(1);
        let whole = i64::from(i32::MIN)..1 << 31;
        for range in [0..32, -48..48, 0..1_700_000_000, -1_500_000_000..1_500_000_000, whole] {
            let draws = torch::randint(range.clone(), [DRAWS]).to_vec::<i64>();
            assert!(draws.iter().all(|draw| range.contains(draw)), "{range:?}");
            let offsets = draws.iter().map(|draw| draw - range.start);
            let bin = |offset| (offset * 32 / (range.end - range.start)) as usize;
            assert_even(&format!("{range:?}"), offsets.clone().map(bin));
            assert_even(&format!("low bits of {range:?}"), offsets.map(|it| it as usize % 32));
        }
        assert_eq!(torch::randint(7..8, [3]).to_vec::<i32>(), [7; 3]);
    });
}

#[test]
fn uniform_floats_are_even_and_below_one() {
    alone(|| {
        torch::manual_seed(2);
        for dtype in [DType::F32, DType::F16] {
            let draws = torch::zeros([DRAWS]).to_dtype(dtype).rand_like().to_vec::<f64>();
            assert!(draws.iter().all(|draw| (0.0..1.0).contains(draw)));
            assert_even(&dtype.to_string(), draws.iter().map(|draw| (draw * 32.0) as usize));
        }
    });
}

/// A pair of normal numbers has an even angle, and an even `exp(-r² / 2)`.
#[test]
fn normal_floats_are_normal() {
    alone(|| {
        torch::manual_seed(3);
        let draws = torch::randn([DRAWS]).to_vec::<f64>();
        let pairs = || draws.chunks(2).map(|pair| (pair[0], pair[1]));
        let bin = |share: f64| (share * 32.0).min(31.0) as usize;
        assert_even("angles", pairs().map(|(x, y)| bin(y.atan2(x) / std::f64::consts::TAU + 0.5)));
        assert_even("radii", pairs().map(|(x, y)| bin((-(x * x + y * y) / 2.0).exp())));
    });
}

#[test]
fn a_weight_of_zero_is_never_drawn() {
    alone(|| {
        torch::manual_seed(4);
        for size in [1e-30, 0.1, 1e37] {
            let weights = (torch::arange(DRAWS) % 2) * size;
            let draws = weights.multinomial(DRAWS, true).to_vec::<usize>();
            assert!(draws.iter().all(|draw| draw % 2 == 1), "beside weights of {size}");
            assert_even("positions", draws.iter().map(|draw| draw * 32 / DRAWS));
        }
        let least = torch::tensor(&[0.0, f32::MIN_POSITIVE, 0.0, 1.0], [4]).expand([1000, 4]);
        assert!(least.multinomial(2, false).to_vec::<i32>().chunks(2).all(|pair| pair == [3, 1]));
    });
}

/// These are what release 6d83dcc drew.
#[test]
fn a_seed_keeps_its_floats() {
    alone(|| {
        torch::manual_seed(5);
        let first = torch::rand([2]).to_vec::<f32>();
        drop(torch::randint(0..10, [2]));
        let (second, normal) =
            (torch::rand([2]).to_vec::<f32>(), torch::randn([2]).to_vec::<f64>());
        assert_eq!([first, second], [[0.92381334, 0.7657148], [0.04876089, 0.96494085]]);
        crate::support::assert_close("randn", &normal, &[-0.8228938, 0.7033887], 1e-3);
    });
}
