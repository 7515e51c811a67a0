//! The sampler against transformers' processors, and against a sort.

use super::draws::{cases, sample};
use super::{alone, by_formula, fixture};
use crate::sampler::Draw;

#[test]
fn evenly_spread_numbers_draw_each_token_as_often_as_its_probability() {
    const DRAWS: usize = 500;
    let settings = [
        (1.0, 0.5, 5, 1.0, 0.0),
        (1.0, 0.2, 64, 0.6, 0.0),
        (1.0, 0.3, 64, 1.0, 0.4),
        (3.0, 2.0, 64, 0.9, 0.05),
        (1.0, 3.0, 80, 1.0, 0.0),
        (3.0, 2.0, 0, 0.9, 0.0),
        (1.0, 2.0, 90, 0.95, 0.2),
    ];
    alone(|| {
        for ((penalty, temperature, top_k, top_p, min_p), expected) in
            settings.into_iter().zip(fixture::<Vec<Vec<f64>>>("/sampling"))
        {
            let draw =
                Draw { penalty, temperature, top_k, top_p, min_p, window: 9, ..Draw::GREEDY };
            let draws = (0..DRAWS)
                .map(|at| Draw { uniform: (at as f32 + 0.5) / DRAWS as f32, ..draw.clone() });
            // The first is outside the window, and the last past the position.
            let history = [50, 3, 7, 7, 20, 21, 22, 23, 24, 25, 51];
            let drawn =
                sample(&(by_formula("scores", &[100]) * 4), &history, draws).to_vec::<usize>();
            for (token, probability) in expected.into_iter().enumerate() {
                let count = drawn.iter().filter(|&&it| it == token).count() as f64;
                let slack = if probability == 0.0 { 0.0 } else { 1.01 };
                assert!(
                    (count - probability * DRAWS as f64).abs() <= slack,
                    "{draw:?} draws {token} {count} times, for {probability}"
                );
            }
        }
    });
}

#[test]
fn each_known_draw() {
    alone(|| {
        cases()
            .for_each(|(name, drawn, known)| assert_eq!(drawn.to_vec::<usize>(), known, "{name}"))
    });
}
