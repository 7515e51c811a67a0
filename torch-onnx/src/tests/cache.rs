//! A decoder's keys and values, from step to step.

use super::*;
use crate::{Cache, Feed};

const WIDTH: usize = 32;

/// Two heads of attention, in which `x` is the query and the new key and value. `between` may take the place of `all`
/// as `present`.
fn decoder(between: &str) -> Model {
    let mut steps = vec![
        node("all = Concat past x").int("axis", 2),
        node("keys = Transpose all").ints("perm", &[0, 1, 3, 2]),
    ];
    steps.extend(nodes("scores = MatMul x keys; weights = Softmax scores; y = MatMul weights all"));
    steps.extend(nodes(between));
    let bounds = [ints("from", &[1], &[-3]), ints("to", &[1], &[99]), ints("axis", &[1], &[2])];
    let mut graph = graph("x -> present y", steps, bounds);
    graph.input.push(shaped("past", 1, &[-1, 2, -1, WIDTH as i64]));
    load(graph)
}

fn token(seed: usize) -> torch::Tensor {
    noisy(seed as u32, &[1, 2, 1, WIDTH])
}

/// What the last of these tokens gets from all of them, worked out in `f64`.
fn attended(seeds: std::ops::RangeInclusive<usize>) -> Vec<f64> {
    let tokens: Vec<Vec<f64>> = seeds.map(|seed| token(seed).to_vec()).collect();
    let element = |at: usize| {
        let (head, query) =
            (at / WIDTH * WIDTH..(at / WIDTH + 1) * WIDTH, &tokens[tokens.len() - 1]);
        let power = |key: &Vec<f64>| head.clone().map(|at| query[at] * key[at]).sum::<f64>().exp();
        tokens.iter().map(|it| power(it) * it[at]).sum::<f64>()
            / tokens.iter().map(power).sum::<f64>()
    };
    (0..2 * WIDTH).map(element).collect()
}

#[test]
fn a_step_writes_only_its_own_position() {
    alone(|| {
        let mut cache = Cache::new(&decoder("present = Identity all"), 1, 6).unwrap();
        let mut taken = Vec::new();
        for step in 0..6 {
            let x = token(step);
            let (held, _) = (active_bytes(), torch::reset_peak_memory_stats());
            let outputs = cache.run([("x", &x)]).unwrap();
            taken.push(torch::memory_stats().peak_active_bytes - held);
            assert_near(&outputs["y"], &attended(0..=step), 1e-5);
            assert_eq!((outputs.iter().len(), cache.len()), (1, step + 1));
        }
        // A copy of the past would take more with each step.
        assert!(
            taken[1..].iter().all(|&bytes| bytes == taken[1] && bytes < 3 * 8 * WIDTH as u64),
            "{taken:?}"
        );
        assert_fails(
            cache.run([("x", token(6))]),
            &["\"all\" (Concat)", "7 positions", "capacity of 6"],
        );
        assert_fails(cache.run([("x", noisy(1, &[2, 2, 1, WIDTH]))]), &["does not fit a cache"]);
        assert_eq!(cache.len(), 6);
    });
}

#[test]
fn an_output_that_is_no_extension_takes_the_place_of_the_past() {
    alone(|| {
        let mut cache = Cache::new(&decoder("present = Slice all from to axis"), 1, 4).unwrap();
        for step in 0..6_usize {
            let outputs = cache.run([("x", token(step))]).unwrap();
            assert_near(&outputs["y"], &attended(step.saturating_sub(3)..=step), 1e-5);
        }
    });
}

#[test]
fn a_merged_decoder_keeps_what_its_first_step_gave() {
    alone(|| {
        let first = graph("-> a b", nodes("a = Identity x; b = Neg x"), []);
        let later = [node("a = Concat past.own x").int("axis", 1), node("b = Identity nothing")];
        let later = graph("-> a b", later, [floats("nothing", &[0, 1], [])]);
        let mut steps = vec![
            node("present.own present.cross = If goes_on")
                .graph("then_branch", later)
                .graph("else_branch", first),
        ];
        steps.push(node("y = Concat present.own past.cross").int("axis", 1));
        let mut graph = graph("x -> y present.own present.cross", steps, []);
        graph.input.extend(["past.own", "past.cross"].map(|name| shaped(name, 1, &[-1, -1])));
        graph.input.push(shaped("goes_on", 9, &[1]));
        let mut cache = Cache::new(&load(graph), 1, 8).unwrap();
        for (x, expected) in [
            (&[1.0f32, 2.0][..], &[1.0, 2.0][..]),
            (&[3.0], &[1.0, 2.0, 3.0, -1.0, -2.0]),
            (&[4.0], &[1.0, 2.0, 3.0, 4.0, -1.0, -2.0]),
        ] {
            let inputs = [
                ("x", Feed::from(torch::tensor(x, [1, x.len()]))),
                ("goes_on", (!cache.is_empty()).into()),
            ];
            let mut job = torch::job(|| cache.run(inputs)).unwrap();
            assert_near(
                &job.advance(std::time::Duration::MAX).unwrap().unwrap().unwrap()["y"],
                expected,
                0.0,
            );
        }
    });
}

#[test]
fn a_step_that_was_dropped_is_never_taken_for_done() {
    alone(|| {
        let (model, device, x) =
            (decoder("present = Identity all"), Device::current().unwrap(), token(0));
        let mut cache = Cache::new(&model, 1, 4).unwrap();
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        device.record(&mut encoder, || cache.run([("x", &x)])).unwrap();
        drop(encoder);
        assert_fails(cache.run([("x", &x)]), &["\"past\" lacks the positions", "new cache"]);

        assert_fails(Cache::new(&load(layer()), 1, 4), &["with_pairs"]);
        assert_fails(
            Cache::with_pairs(&model, [("x", "y")], 1, 4),
            &["\"x\" has no declared shape"],
        );
        assert_fails(
            Cache::with_pairs(&model, [("past", "next")], 1, 4),
            &["\"next\" are not both"],
        );
        assert_fails(Cache::new(&model, 1, usize::MAX), &["too large"]);
    });
}
