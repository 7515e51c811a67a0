//! Work on two neighbouring results of a product, which stays in its kernel: gates and rotations.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{Rng, alone, assert_within, counted, on_both_paths, on_matrix_units};

/// Checks both, and gives the dispatches that each took.
fn check([m, k, n]: [usize; 3], dtype: DType) -> [u64; 2] {
    let mut rng = Rng::new(21);
    let [x, weight, shift] = [&[m, k][..], &[n, k], &[n / 2]].map(|it| Dense::random(it, &mut rng));
    let product = x.matmul(&weight.transpose(0, 1));
    let gated = Dense::from_fn(&[m, n / 2], |at| {
        let [gate, value] = [0, 1].map(|it| product.get(&[at[0], 2 * at[1] + it]));
        gate.max(0.0) - 0.5 * value + shift.get(&at[1..])
    });
    let turned =
        Dense::from_fn(&[m, n], |at| product.get(at) - 0.5 * product.get(&[at[0], at[1] ^ 1]));

    let [x, weight, shift] = [&x, &weight, &shift].map(|it| it.upload().to_dtype(dtype));
    let error = if dtype == DType::F16 { 5e-2 } else { 2e-4 };
    [(gated, true), (turned, false)].map(|(expected, is_gate)| {
        let mut actual = None;
        let work = counted(|| {
            actual = Some(scope!(<x> {
                let pairs = x.linear(&weight).unflatten(1, [n / 2, 2]);
                escape!(match is_gate {
                    true => pairs.select(2, 0).relu() - pairs.select(2, 1) * 0.5 + &shift,
                    false => pairs - pairs.flip(2) * 0.5,
                })
            }));
        });
        let what = format!("{m}x{k}x{n} in {dtype}, gated: {is_gate}");
        assert_within(&what, &actual.unwrap().to_vec(), &expected.data, error);
        work.dispatches
    })
}

#[test]
fn each_kind_of_product_combines_neighbours_itself() {
    for sizes in [[1, 40, 24], [6, 9, 16], [5, 264, 264], [37, 50, 40]] {
        on_both_paths(|| _ = check(sizes, DType::F32));
        assert_eq!(alone(|| check(sizes, DType::F32)), [1; 2], "{sizes:?}");
    }
    on_both_paths(|| _ = check([21, 20, 24], DType::F16));
    // The kernel that adds up the parts of a long sum does it.
    assert_eq!(alone(|| check([20, 4096, 24], DType::F32)), [2; 2]);
}

#[test]
fn matrix_units_combine_neighbours() {
    for sizes in [[7, 1032, 72], [13, 264, 264], [37, 64, 40]] {
        on_matrix_units(|| _ = check(sizes, DType::F16));
    }
}

#[test]
fn pairs_that_a_thread_does_not_have_together_are_read_back() {
    assert_eq!(alone(|| check([37, 50, 42], DType::F32)), [2; 2]);
}

#[test]
fn a_product_that_is_needed_whole_is_still_stored() {
    let mut rng = Rng::new(22);
    let [x, weight] = [[3, 12], [16, 12]].map(|it| Dense::random(&it, &mut rng));
    let product = x.matmul(&weight.transpose(0, 1));
    let odd = Dense::from_fn(&[3, 8], |at| product.get(&[at[0], 2 * at[1] + 1]) + 1.0);
    on_both_paths(|| {
        for escapes_itself in [true, false] {
            let (x, weight) = (x.upload(), weight.upload());
            let [whole, half] = scope!(<x> {
                let all = x.linear(&weight);
                let whole = if escapes_itself { all } else { all.neg().neg() };
                escape!([whole, all.unflatten(1, [8, 2]).select(2, 1) + 1])
            });
            product.assert_matches("the whole", &whole, 1e-5);
            odd.assert_matches("its odd columns", &half, 1e-5);
        }
    });
}
