//! A rewrite is made once, and later calls pass their own numbers and offsets through it.

use torch::prelude::*;

use crate::fixtures::values;
use crate::support::{alone, counted};

#[test]
fn numbers_and_offsets_pass_through_and_build_nothing() {
    alone(|| {
        let x = torch::arange(40).to_dtype(DType::F32);
        let call = |start: usize, number: f64| {
            let joined = scope!(<x> { escape!(torch::cat(&[x.narrow(0, start, 2) * number, x.narrow(0, 3 * start, 3)], 0).pad(&[0, 1], number)) });
            let start = start as f64;
            let expected = [
                start * number,
                (start + 1.0) * number,
                3.0 * start,
                3.0 * start + 1.0,
                3.0 * start + 2.0,
                number,
            ];
            assert_eq!(values(&joined), expected);
        };
        call(1, 2.0);
        let later = counted(|| {
            [(2, 3.0), (3, -1.0), (5, 0.5)]
                .into_iter()
                .for_each(|(start, number)| call(start, number))
        });
        assert_eq!((later.plans_built, later.layouts_built), (0, 0));
        call(4, 0.0);
    });
}

#[test]
fn a_component_that_changes_from_call_to_call_is_followed() {
    alone(|| {
        let x = torch::arange(12).to_dtype(DType::F32).reshape([4, 3]);
        for (picked, [first, second]) in
            [(1, [1, 1]), (2, [1, 1]), (2, [1, 2]), (1, [2, 1]), (1, [1, 1])]
        {
            let result = scope!(<x> {
                let sum = x.select(1, first) + x.select(1, second) * 100.0;
                escape!(torch::stack(&[sum, sum + 0.25, sum + 0.5], 1).select(1, picked) * 2.0)
            });
            let row = |at: usize| {
                2.0 * ((3 * at + first + 100 * (3 * at + second)) as f64 + 0.25 * picked as f64)
            };
            assert_eq!(values(&result), [0, 1, 2, 3].map(row));
        }
    });
}

#[test]
fn attention_that_stores_its_scores_follows_a_growing_cache() {
    let options = torch::DeviceOptions::default().without(torch::FastPath::FusedAttention);
    crate::support::open(options).with(|| {
        let cache = torch::arange(32).to_dtype(DType::F32).reshape([8, 4]);
        for keys in [2, 3, 5, 2] {
            let mixed = scope!(<cache> {
                let seen = cache.narrow(0, 0, keys);
                escape!(torch::zeros([1, 4]).scaled_dot_product_attention(seen, seen, Attention::default()))
            });
            assert!((values(&mixed)[0] - 2.0 * (keys - 1) as f64).abs() < 1e-5, "{keys} keys");
        }
    });
}
