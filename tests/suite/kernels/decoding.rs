//! What a batch of sequences at their own positions needs: attention, rotation, cache writes and top-k.

use torch::prelude::*;

use crate::fixtures::values;
use crate::reference::Dense;
use crate::support::{Rng, alone, counted, on_both_paths};

#[test]
fn each_sequence_sees_the_keys_up_to_its_own_position_and_length() {
    let (positions, lengths, mut rng) = ([0, 290, -1, 17], [300, 200, 300, 5], Rng::new(1));
    let [k, v] = [(); 2].map(|()| Dense::random(&[4, 1, 300, 8], &mut rng));
    let cases = [(1, false), (1, true), (3, false), (3, true), (12, false)];
    let windowed = [(1, true), (3, false), (12, false)].map(|it| (it, Some(140)));
    for ((queries, has_lengths), window) in cases.map(|it| (it, None)).into_iter().chain(windowed) {
        let q = Dense::random(&[4, 2, queries, 8], &mut rng);
        let scores = q.matmul(&k.transpose(2, 3));
        let hidden = Dense::from_fn(&scores.shape, |at| {
            let behind = positions[at[0]] + at[2] as i32 - at[3] as i32;
            let is_seen = (0..window.map_or(i32::MAX, |it| it as i32)).contains(&behind)
                && (!has_lengths || at[3] < lengths[at[0]]);
            if is_seen { scores.get(at) / 8f64.sqrt() } else { f64::NEG_INFINITY }
        });
        let expected = hidden.softmax(3).map(|it| if it.is_nan() { 0.0 } else { it }).matmul(&v);
        on_both_paths(|| {
            let options = Attention::causal_from(torch::tensor(&positions, [4]));
            let options = window.into_iter().fold(options, Attention::window);
            let options =
                if has_lengths { options.lengths(torch::tensor(&lengths, [4])) } else { options };
            let mixed = q.upload().scaled_dot_product_attention(k.upload(), v.upload(), options);
            expected.assert_matches(
                &format!("{queries} queries, {has_lengths}, {window:?}"),
                &mixed,
                1e-5,
            );
        });
    }
}

#[test]
fn what_a_cache_holds_past_the_position_reaches_no_result() {
    let mut rng = Rng::new(4);
    let [q, k, v] =
        [[1, 2, 1, 8], [1, 2, 5, 8], [1, 2, 5, 8]].map(|it| Dense::random(&it, &mut rng));
    let expected = q.matmul(&k.transpose(2, 3)).map(|it| it / 8f64.sqrt()).softmax(3).matmul(&v);
    let check = || {
        for stale in [200, 1100] {
            let [k, v] = [&k, &v].map(|it| it.upload().pad(&[0, 0, 0, stale], f32::NAN));
            let options = Attention::causal_from(torch::tensor(&[4], [1]));
            expected.assert_matches(
                "a cache",
                &q.upload().scaled_dot_product_attention(k, v, options),
                1e-5,
            );
        }
    };
    alone(check);
    // There, the fused kernel has no binding for the positions.
    crate::limits::least::on_downlevel(check);
}

#[test]
fn a_mask_from_positions_is_one_kernel() {
    alone(|| {
        let work = counted(|| {
            let mask =
                scope!({ escape!(torch::arange(3).unsqueeze(1) - torch::arange(2).flip(0)) });
            assert_eq!(mask.to_vec::<i32>(), [-1, 0, 0, 1, 1, 2]);
        });
        assert_eq!(work.dispatches, 1);
    });
}

/// Heads that share their keys are then one workgroup's, for each part of those.
#[test]
fn grouped_heads_at_their_own_positions_in_a_long_cache() {
    let (positions, mut rng) = ([1090, -1, 70], Rng::new(3));
    let [q, k, v] =
        [[3, 4, 1, 8], [3, 1, 1100, 8], [3, 1, 1100, 8]].map(|it| Dense::random(&it, &mut rng));
    let scores = q.matmul(&k.transpose(2, 3));
    for window in [None, Some(1030)] {
        let hidden = Dense::from_fn(&scores.shape, |at| {
            let seen = 0..window.map_or(i32::MAX, |it| it as i32);
            match seen.contains(&(positions[at[0]] - at[3] as i32)) {
                true => scores.get(at) / 8f64.sqrt(),
                false => f64::NEG_INFINITY,
            }
        });
        let expected = hidden.softmax(3).map(|it| if it.is_nan() { 0.0 } else { it }).matmul(&v);
        let check = || {
            let options = Attention::causal_from(torch::tensor(&positions, [3]));
            let options = window.into_iter().fold(options, Attention::window);
            let mixed = q.upload().scaled_dot_product_attention(k.upload(), v.upload(), options);
            crate::support::assert_within("grouped heads", &values(&mixed), &expected.data, 1e-6);
        };
        on_both_paths(check);
    }
}

#[test]
fn an_indexed_write_touches_only_its_rows() {
    for dtype in [DType::F32, DType::F16] {
        on_both_paths(|| {
            let mut cache = torch::zeros([1000, 3]).to_dtype(dtype);
            let (rows, new) = (
                torch::tensor(&[999, -1, 2], [3]),
                torch::arange(9).reshape([3, 3]).to_dtype(dtype),
            );
            scope!({ cache.assign(lift!(cache).index_copy_or_skip(0, &rows, &new)) });
            let all = values(&cache);
            assert_eq!(
                (&all[6..9], &all[2997..], all.iter().sum::<f64>()),
                (&[6.0, 7.0, 8.0][..], &[0.0, 1.0, 2.0][..], 24.0)
            );

            // These two have no bit in common, so a mixture would be neither.
            let rivals = scope!({
                let source = (torch::arange(4096) % 2).eq(0).where_cond(2.0, 1.0).to_dtype(dtype);
                escape!(source.narrow(0, 0, 2).scatter(
                    0,
                    torch::arange(4096).floor_divide(2048),
                    source
                ))
            });
            assert!(values(&rivals).iter().all(|it| [1.0, 2.0].contains(it)));
        });
    }
}

#[test]
fn an_indexed_write_copies_nothing() {
    alone(|| {
        let (mut cache, rows) = (torch::zeros([1000, 3]), torch::tensor(&[999, 2], [2]));
        let new = torch::ones([2, 3]);
        let counts = counted(|| scope!({ cache.assign(lift!(cache).index_copy(0, &rows, &new)) }));
        assert_eq!((counts.dispatches, counts.writes_not_in_place), (1, 0));
    });
}

#[test]
fn the_sampler_of_torch_llm_gives_each_known_draw() {
    on_both_paths(|| {
        for (name, drawn, known) in crate::draws::cases() {
            assert_eq!(drawn.to_vec::<usize>(), known, "{name}");
        }
    });
}
