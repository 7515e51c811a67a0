//! Making, reading and using positions.

use torch::Error;
use torch::prelude::*;

use crate::support::{alone, assert_says, counted, on_both_paths};

#[test]
fn randint_is_even_over_any_range() {
    alone(|| {
        torch::manual_seed(1);
        let small = scope!({ escape!(torch::randint(-2..3, [50_000])) }).to_vec::<i32>();
        assert!(small.iter().all(|draw| (-2..3).contains(draw)));
        for value in -2..3 {
            // Four standard deviations.
            let count = small.iter().filter(|&&draw| draw == value).count();
            assert!(count.abs_diff(10_000) < 360, "{value} came {count} times");
        }
        let (least, most) = (i64::from(i32::MIN), i64::from(i32::MAX));
        for (range, bits) in [(least..most + 1, 32), (0..1 << 30, 30)] {
            let draws = torch::randint(range, [10_000]).to_vec::<i32>();
            for bit in 0..32 {
                let count = draws.iter().filter(|&&draw| draw >> bit & 1 == 1).count();
                assert!(if bit < bits { count.abs_diff(5000) < 200 } else { count == 0 }, "{bit}");
            }
        }
        assert_eq!(torch::randint(most..most + 1, [2]).to_vec::<i32>(), [i32::MAX; 2]);
    });
}

#[test]
fn linspace_ends_exactly() {
    let line = scope!({ escape!(torch::linspace(0.1, -0.7, 1000)) }).to_vec::<f32>();
    assert_eq!([line[0], line[999]], [0.1, -0.7]);
    assert_eq!(torch::linspace(0, 1, 0).shape(), [0]);
}

#[test]
fn indices_go_in_and_out_as_usize() {
    let indices = torch::tensor(&[2usize, 0, i32::MAX as usize], [3]);
    assert_eq!(indices.dtype(), DType::I32);
    assert_eq!(indices.to_vec::<usize>(), [2, 0, i32::MAX as usize]);
    let negative = &indices - 1;
    for read in [negative.try_to_vec::<usize>(), pollster::block_on(negative.read())] {
        assert_says(&read.unwrap_err().to_string(), &["-1", "usize"]);
    }
    let too_large = Tensor::from_le_bytes::<usize>(&(1usize << 31).to_le_bytes(), [1]);
    assert!(matches!(too_large, Err(Error::OutOfRange { value: 2_147_483_648, .. })));
}

#[test]
fn values_with_fewer_dimensions_fill_one_position() {
    on_both_paths(|| {
        let mut table = torch::zeros([3, 2]);
        table.assign_at(0, 0, torch::tensor(&[1, 2], [2]));
        table.assign_at(0, -1, 7.0);
        assert_eq!(table.to_vec::<f32>(), [1.0, 2.0, 0.0, 0.0, 7.0, 7.0]);
        scope!({ table.assign_at(1, 1, torch::arange(3)) });
        assert_eq!(table.to_vec::<f32>(), [1.0, 0.0, 0.0, 1.0, 7.0, 2.0]);
    });
}

#[test]
fn a_stencil_of_rolls_is_one_kernel() {
    alone(|| {
        let x = torch::rand([1, 2, 8, 8]);
        let stencil = || scope!(<x> { escape!(x.roll(1, 2) + x.roll(-1, 2) + x.roll(1, 3) + x.roll(-1, 3) - x) });
        assert_eq!(counted(|| drop(stencil())).dispatches, 1);
    });
}
