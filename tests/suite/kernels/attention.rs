//! Attention in one kernel, against its definition.

use torch::prelude::*;

use crate::reference::Dense;
use crate::support::{
    Rng, alone, assert_says, assert_within, counted, has_matrix_units, on_both_paths, open,
    panic_of,
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) heads: [usize; 2],
    pub(crate) queries: usize,
    pub(crate) keys: usize,
    pub(crate) size: usize,
    pub(crate) position: Option<usize>,
    pub(crate) window: Option<usize>,
    pub(crate) mask: Option<DType>,
    pub(crate) dtype: DType,
    /// Whether its gradients are checked too.
    pub(crate) learns: bool,
}

impl Case {
    pub(crate) const PLAIN: Self = Self {
        heads: [2, 2],
        queries: 1,
        keys: 70,
        size: 64,
        position: None,
        window: None,
        mask: None,
        dtype: DType::F32,
        learns: false,
    };

    /// Gives what checks it on the default device.
    pub(crate) fn checker(self) -> impl Fn() {
        let Self { heads: [heads, shared], queries, keys, size, mask, dtype, learns, .. } = self;
        let Self { position, window, .. } = self;
        let is_hidden = |query: usize, key: usize| {
            position.is_some_and(|position| {
                key > position + query || window.is_some_and(|it| key + it <= position + query)
            })
        };
        let mut rng = Rng::new(13);
        let query = Dense::random(&[2, heads, queries, size], &mut rng);
        let [key, value] = [(); 2].map(|()| Dense::random(&[2, shared, keys + 3, size], &mut rng));
        // The first query of the first sample sees nothing through a mask of truth values.
        let bias = Dense::from_fn(&[2, 1, queries, keys], |at| {
            if at[0] + at[2] == 0 { -1.0 } else { rng.unit() }
        });

        let owners: Vec<_> = (0..heads).map(|head| head / (heads / shared)).collect();
        let used = |cache: &Dense| cache.narrow(2, 1, keys).take(1, &owners);
        let products = query.matmul(&used(&key).transpose(2, 3));
        let scores = Dense::from_fn(&products.shape, |at| {
            let (score, bias) = (products.get(at) / (size as f64).sqrt(), bias.get(at));
            match mask {
                _ if is_hidden(at[2], at[3]) => f64::NEG_INFINITY,
                Some(DType::Bool) if bias <= 0.0 => f64::NEG_INFINITY,
                Some(DType::F32) => score + bias,
                _ => score,
            }
        });
        let weights = scores.softmax(3).map(|weight| if weight.is_nan() { 0.0 } else { weight });
        let expected = weights.matmul(&used(&value));

        let pull = Dense::random(&expected.shape, &mut rng);
        let gradients = learns.then(|| {
            let slopes = pull.matmul(&used(&value).transpose(2, 3));
            let means = slopes.zip(&weights, |a, b| a * b).sum(3);
            let slopes =
                slopes.zip(&means, |a, b| a - b).zip(&weights, |a, b| a * b / (size as f64).sqrt());
            // Each head of the cache gets the sum over its group, and its unused rows get nothing.
            let into_cache = |grad: Dense| {
                let sums = grad.reshape(&[2, shared, heads / shared, keys, size]).sum(2);
                key.map(|_| 0.0).put(2, 1, &sums.reshape(&[2, shared, keys, size]))
            };
            let of_key = into_cache(slopes.transpose(2, 3).matmul(&query));
            [slopes.matmul(&used(&key)), of_key, into_cache(weights.transpose(2, 3).matmul(&pull))]
        });

        move || {
            let [query, key, value] =
                [&query, &key, &value].map(|dense| dense.upload().to_dtype(dtype));
            let options = position.map_or_else(Attention::default, Attention::causal_from);
            let options = window.into_iter().fold(options, Attention::window);
            let options = match mask {
                Some(DType::Bool) => options.mask(bias.upload().gt(0)),
                Some(_) => options.mask(bias.upload()),
                None => options,
            };
            let (mixed, slopes) = scope!(<query, key, value> {
                let inputs = [query, key, value].map(|it| if learns { it.with_grad() } else { it });
                let [key, value] = [inputs[1], inputs[2]].map(|cache| cache.narrow(2, 1, keys));
                let mixed = inputs[0].scaled_dot_product_attention(key, value, options);
                let slopes = learns.then(|| torch::autograd::grad((mixed * pull.upload()).sum(), inputs));
                escape!((mixed.detach(), slopes))
            });
            let what = format!("{self:?}");
            for (actual, expected) in slopes.iter().flatten().zip(gradients.iter().flatten()) {
                let error = if dtype == DType::F16 { 2e-3 } else { 2e-5 };
                assert_within(
                    &format!("a gradient of {what}"),
                    &actual.to_vec(),
                    &expected.data,
                    error,
                );
            }
            match dtype {
                // Matrix units take the weights as halves.
                DType::F16 => assert_within(&what, &mixed.to_vec(), &expected.data, 1e-3),
                _ => expected.assert_matches(&what, &mixed, 2e-5),
            }
        }
    }
}

#[test]
fn few_queries() {
    for case in [
        Case::PLAIN,
        Case { keys: 1, size: 4, ..Case::PLAIN },
        Case { queries: 3, keys: 600, size: 20, position: Some(520), ..Case::PLAIN },
        Case { heads: [6, 2], size: 132, mask: Some(DType::Bool), ..Case::PLAIN },
        Case { heads: [3, 1], mask: Some(DType::F32), dtype: DType::F16, ..Case::PLAIN },
    ] {
        on_both_paths(case.checker());
    }
}

#[test]
fn many_keys_are_split_among_workgroups() {
    let long = Case { heads: [2, 1], keys: 1100, size: 16, ..Case::PLAIN };
    on_both_paths(
        Case { queries: 2, position: Some(700), mask: Some(DType::Bool), ..long }.checker(),
    );
    on_both_paths(Case { keys: 8300, size: 4, dtype: DType::F16, ..long }.checker());
    on_both_paths(Case { heads: [8, 2], size: 72, mask: Some(DType::F32), ..long }.checker());
    on_both_paths(Case { heads: [3, 1], position: Some(900), ..long }.checker());
    alone(|| assert_eq!(counted(long.checker()).dispatches, 2));
}

/// Under the causal mask, the last part of the first queries' keys is empty.
#[test]
fn many_keys_of_many_queries_are_split_among_workgroups() {
    let long = Case { heads: [1, 1], queries: 390, keys: 1030, size: 4, ..Case::PLAIN };
    for case in [Case { position: Some(0), ..long }, Case { mask: Some(DType::Bool), ..long }] {
        alone(|| {
            case.checker()();
            let [query, key] = [390, 1030].map(|rows| torch::ones([2, rows, 4]));
            let attend = || query.scaled_dot_product_attention(&key, &key, Attention::default());
            let plan = torch::dry_run(attend).describe();
            assert_eq!(plan.contains("held"), plan.contains(", then attention"), "{plan}");
        });
    }
}

#[test]
fn gradients() {
    let many = Case { queries: 45, size: 16, learns: true, ..Case::PLAIN };
    for case in [
        Case { queries: 70, position: Some(0), ..many },
        Case { heads: [4, 2], size: 72, keys: 37, mask: Some(DType::Bool), ..many },
        Case {
            heads: [3, 1],
            position: Some(20),
            mask: Some(DType::F32),
            dtype: DType::F16,
            ..many
        },
    ] {
        on_both_paths(case.checker());
    }
}

#[test]
fn sliding_windows() {
    let few = Case { size: 8, position: Some(60), window: Some(20), ..Case::PLAIN };
    let many = Case { queries: 100, keys: 130, position: Some(30), window: Some(41), ..few };
    for case in [
        Case { queries: 3, ..few },
        // Its window has slid past the last key by the third query.
        Case { queries: 3, position: Some(87), ..few },
        Case { heads: [2, 1], keys: 1500, position: Some(1400), window: Some(1100), ..few },
        Case { learns: true, ..many },
        Case { position: Some(100), window: Some(1), mask: Some(DType::Bool), ..many },
    ] {
        on_both_paths(case.checker());
    }
    let long = Case { heads: [1, 1], queries: 390, keys: 1100, size: 4, ..Case::PLAIN };
    alone(Case { position: Some(800), window: Some(700), ..long }.checker());
}

/// A NaN that a kernel has read would reach its result, even with a weight of 0.
#[test]
fn keys_before_the_windows_are_not_read() {
    open(torch::DeviceOptions::default().fusion(true)).with(|| {
        for queries in [1, 100] {
            let cache = torch::ones([1, queries + 19, 8]).pad(&[0, 0, 2000, 0], f32::NAN);
            let options = Attention::causal_from(2019).window(20);
            let query = torch::ones([1, queries, 8]);
            let mixed = query.scaled_dot_product_attention(&cache, &cache, options);
            assert_within("a window", &mixed.to_vec(), &vec![1.0; 8 * queries], 1e-6);
        }
    });
}

#[test]
fn a_window_needs_a_key_and_causal_attention() {
    assert_says(&panic_of(|| drop(Attention::causal().window(0))), &["at least one key"]);
    assert_says(&panic_of(|| drop(Attention::default().window(8))), &["needs causal attention"]);
}

#[test]
fn memory_for_gradients_grows_with_the_sequence_and_not_its_square() {
    alone(|| {
        let arena = |len: usize| {
            let x = Param::new(torch::zeros([2, len, 64]));
            let step = || scope!(<x> { x.scaled_dot_product_attention(x, x, Attention::causal()).square().sum().backward() });
            torch::dry_run(step).arena_bytes()
        };
        assert!(arena(2000) < 11 * arena(200));
    });
}

#[test]
fn many_queries() {
    let many = Case { queries: 70, ..Case::PLAIN };
    for case in [
        Case { position: Some(0), ..many },
        Case { queries: 9, keys: 131, size: 12, position: Some(100), ..many },
        Case { heads: [4, 2], size: 80, mask: Some(DType::Bool), ..many },
        Case { keys: 5, mask: Some(DType::F32), dtype: DType::F16, ..many },
    ] {
        on_both_paths(case.checker());
    }
}

#[test]
fn many_queries_of_halves() {
    alone(|| {
        let x = torch::ones([4, 150, 64]).to_dtype(DType::F16);
        let attend =
            || scope!(<x> { escape!(x.scaled_dot_product_attention(x, x, Attention::causal())) });
        let plan = torch::dry_run(attend).describe();
        assert_eq!(
            plan.contains("subgroups") || plan.contains("resident"),
            has_matrix_units("attention"),
            "{plan}"
        );
    });
    let many = Case { queries: 150, keys: 150, dtype: DType::F16, ..Case::PLAIN };
    for case in [
        Case { position: Some(0), ..many },
        Case { queries: 9, size: 48, position: Some(100), ..many },
        Case { heads: [2, 1], queries: 33, size: 128, mask: Some(DType::Bool), ..many },
    ] {
        alone(case.checker());
    }
}

#[test]
fn no_score_is_stored() {
    alone(|| {
        let x = torch::randn([2, 512, 16]);
        torch::reset_peak_memory_stats();
        let work = counted(|| {
            scope!(<x> {
                escape!(x.scaled_dot_product_attention(x, x, Attention::causal()).transpose(0, 1))
            });
        });
        assert_eq!(work.dispatches, 1);
        assert_eq!(torch::memory_stats().peak_active_bytes, 2 * 4 * x.numel() as u64);
    });
}

#[test]
fn a_growing_cache_is_replayed_with_no_new_layout() {
    alone(|| {
        let (query, mut cache) = (torch::randn([4, 1, 16]), torch::zeros([4, 64, 16]));
        let mut step = |seen: usize| {
            scope!(<query> {
                cache.assign_at(1, seen, query);
                let so_far = lift!(cache).narrow(1, 0, seen + 1);
                escape!(query.scaled_dot_product_attention(so_far, so_far, Attention::causal_from(seen)))
            })
        };
        step(0);
        assert_eq!(counted(|| (1..64).for_each(|seen| drop(step(seen)))).layouts_built, 0);
    });
}
