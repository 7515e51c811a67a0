//! Draws whose tokens are known. The suite and the browser's checks take this file in too, with `sampler.rs`, to run
//! its kernels on each backend.

use torch::prelude::*;

use crate::sampler::{Allowed, DRAWN, Draw, MASKS, Sampler, Step, context, mask_words};

/// The tokens of each seat's last mask, unless the vocabulary is too small for them. Its other masks are empty.
const MASKED: [usize; 3] = [7, 2047, 3000];
const LAST: Allowed = Allowed::Mask(MASKS - 1);

/// A token for each of these draws, all from the same scores and at the last position but one of `history`.
pub(crate) fn sample(
    logits: &Tensor,
    history: &[i32],
    draws: impl Iterator<Item = Draw>,
) -> Tensor {
    listed(logits, history, draws).select(1, 0)
}

/// The same tokens, each with its candidates after it.
fn listed(logits: &Tensor, history: &[i32], draws: impl Iterator<Item = Draw>) -> Tensor {
    let step = |draw| Step { token: None, position: history.len() - 2, adapter: None, draw };
    let steps: Vec<_> = draws.map(step).collect();
    let mut masks = vec![0; MASKS * mask_words(logits.numel())];
    let last = &mut masks[(MASKS - 1) * mask_words(logits.numel())..];
    for token in MASKED.into_iter().filter(|&token| token < logits.numel()) {
        last[token / 32] |= 1 << (token % 32);
    }
    let history = [history.repeat(steps.len()), masks.repeat(steps.len())].concat();
    let words: Vec<_> = steps.iter().flat_map(|step| Step::words(Some(step))).collect();
    let (sampler, seats) = (Sampler::new().unwrap(), steps.len());
    scope!({
        let [_, drawn] = sampler.sample(
            lift!(logits).expand([seats, logits.numel()]),
            torch::tensor(&history, [history.len()]),
            torch::tensor(&words, [seats, Step::WORDS]),
            torch::full([seats], -1),
        );
        escape!(drawn)
    })
}

/// A name, the tokens that were drawn, and those that should have been.
pub(crate) type Case = (String, Tensor, Vec<usize>);

pub(crate) fn cases() -> impl Iterator<Item = Case> {
    ranks().into_iter().chain([
        penalties_and_masks(),
        cases_and_biases(),
        candidates(),
        among_many(),
        among_all(),
        not_finite(),
    ])
}

/// The candidates are those that a stable sort puts first, wherever they lie.
fn ranks() -> Vec<Case> {
    const LARGE: usize = 151_937;
    type Score<'a> = &'a dyn Fn(usize) -> f32;
    let noise = |at: usize| (at as u64 * at as u64 * 7919 % 1_000_003) as f32 / 1e6 - 0.5;
    let kinds: [(&str, usize, Score); 7] = [
        ("noise", LARGE, &noise),
        ("a few", 5, &noise),
        ("all equal", LARGE, &|_| -1.0),
        ("many ties", 9000, &|at| (noise(at) * 8.0).round() * if at % 2 == 0 { 1.0 } else { -1.0 }),
        ("rising", LARGE, &|at| at as f32 / LARGE as f32),
        ("one thread's", LARGE, &|at| noise(at) + f32::from(at / 32 % 128 == 7)),
        ("the last", 1025, &|at| noise(at) + f32::from(at == 1024)),
    ];
    let case = |(name, count, score): (&str, usize, Score)| {
        let scores: Vec<_> = (0..count).map(score).collect();
        let mut order: Vec<_> = (0..count).collect();
        order.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
        let wanted = [(1, 0), (7, 1), (7, 6), (64, 0), (64, 37), (64, 63)];
        let wanted = wanted.map(|(top_k, rank)| (top_k, rank.min(count - 1)));
        // At this temperature all are as likely, so the random number names a rank.
        let draws = wanted.into_iter().map(|(top_k, rank)| {
            let uniform = (rank as f32 + 0.5) / top_k.min(count) as f32;
            Draw { temperature: 1e6, top_k, uniform, ..Draw::GREEDY }
        });
        let drawn = sample(&torch::tensor(&scores, [count]), &[0, 0], draws);
        (name.to_owned(), drawn, wanted.map(|(_, rank)| order[rank]).into())
    };
    kinds.map(case).into()
}

/// Of 5,000 tokens, a hundred have scores that rise with their ids, and the rest are far below. The least and the greatest
/// random number draw the first and the last that are kept, since these all lie in the chunks of rising threads.
fn among_many() -> Case {
    let scores: Vec<_> = (0..5000)
        .map(|at| if at % 40 == 0 && at < 4000 { at as f32 / 4000.0 } else { -99.0 })
        .collect();
    // The weights are e^(i / 100) for i under 100: the last 81 have 87.8% of their sum, and the last 80 have 87.1%.
    let many = |top_k, top_p, min_p, uniform| Draw {
        temperature: 1.0,
        top_k,
        top_p,
        min_p,
        uniform,
        ..Draw::GREEDY
    };
    let draws = [
        many(70, 1.0, 0.0, 0.0),
        many(70, 1.0, 0.0, 0.9999),
        many(0, 0.875, 0.0, 0.0),
        many(0, 1.0, 0.5, 0.0),
        many(0, 0.0, 0.0, 0.5),
        // Half of the weight lies before ln((1 + e) / 2).
        many(0, 1.0, 1e-9, 0.5),
    ];
    let drawn = sample(&torch::tensor(&scores, [5000]), &[0, 0], draws.into_iter());
    ("among many".to_owned(), drawn, [30, 99, 19, 30, 99, 62].map(|it| 40 * it).into())
}

/// Equal scores are all kept, and make the longest search.
fn among_all() -> Case {
    let draw = |uniform| Draw { temperature: 1.0, top_k: 100, top_p: 0.5, uniform, ..Draw::GREEDY };
    let drawn = sample(&torch::ones([37 * 4096]), &[0, 0], [0.0, 0.999_999].map(draw).into_iter());
    ("among all".to_owned(), drawn, vec![0, 37 * 4096 - 1])
}

/// Each way to draw gives -1, even where the score at fault is not that of a token which may be drawn.
fn not_finite() -> Case {
    let drawn = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|fault| {
        let mut scores = vec![1.0; 1500];
        scores[1234] = fault;
        let warm = |top_k| Draw { temperature: 1.0, top_k, top_p: 0.9, ..Draw::GREEDY };
        let draws =
            [Draw::GREEDY, warm(40), warm(0), Draw { allowed: Allowed::Only(7), ..Draw::GREEDY }];
        sample(&torch::tensor(&scores, [1500]), &[0, 0], draws.into_iter()) + 1
    });
    ("not finite".to_owned(), torch::cat(&drawn, 0), vec![0; 16])
}

fn five_thousand() -> Tensor {
    let mut scores = vec![0.0f32; 5000];
    for (token, score) in
        [(4999, 9.0), (1024, 8.0), (31, 7.0), (2047, -1.0), (3000, -1.5), (7, -3.0)]
    {
        scores[token] = score;
    }
    torch::tensor(&scores, [5000])
}

/// The last three tokens are 4, 5 and 6.
fn cases_and_biases() -> Case {
    let [any, both, other] = [&[6][..], &[4, 5, 6], &[3, 5, 6]].map(context);
    let cased =
        |cases: &[_]| Draw { allowed: Allowed::Only(1), cases: cases.to_vec(), ..Draw::GREEDY };
    let biased = |biases: &[_]| Draw { biases: biases.to_vec(), ..Draw::GREEDY };
    let draws = [
        cased(&[(other, Allowed::All), ((None, 5), Allowed::All)]),
        cased(&[(other, Allowed::All), (any, LAST)]),
        cased(&[(both, Allowed::Only(4000)), (any, LAST)]),
        biased(&[(4999, -1.5)]),
        biased(&[(1024, 0.5), (3000, 11.0)]),
        Draw { allowed: LAST, ..biased(&[(31, 50.0), (7, 2.5)]) },
        // Token 6 has (0 + 17) / 2, and would have 0 / 2 + 17 in the other order.
        Draw { penalty: 2.0, window: 1, ..biased(&[(6, 17.0)]) },
    ];
    let drawn = sample(&five_thousand(), &[4, 5, 6, 9], draws.into_iter());
    ("cases and biases".to_owned(), drawn, vec![1, 2047, 4000, 1024, 3000, 7, 4999])
}

/// A mask comes before the likeliest tokens are chosen. Each token here is one more than its id.
fn candidates() -> Case {
    let warm = |top_k, allowed| Draw { allowed, ..Draw::plain(1.0, top_k, 1.0, 0.0) };
    let draws = [warm(2, Allowed::All), warm(2, LAST), warm(64, LAST)];
    let drawn = listed(&five_thousand(), &[0, 0], draws.into_iter()) + 1;
    let rows: [&[usize]; 3] = [&[5000, 5000, 1025], &[2048, 2048, 3001], &[2048, 2048, 3001, 8]];
    let known = rows.map(|row| [row, &vec![0; DRAWN - row.len()]].concat());
    ("candidates".to_owned(), drawn.flatten(0, 1), known.concat())
}

fn penalties_and_masks() -> Case {
    // The two best are 300 and 700 tokens old.
    let mut history = vec![2047; 702];
    (history[0], history[400]) = (1024, 4999);
    let penalised = |window| Draw { penalty: 2.0, window, ..Draw::GREEDY };
    let among = |window| Draw { allowed: LAST, ..penalised(window) };
    let warm = Draw { temperature: 1e6, top_k: 40, uniform: 0.99, ..among(0) };
    let draws = [penalised(300), penalised(301), penalised(usize::MAX), among(0), among(1), warm];
    let drawn = sample(&five_thousand(), &history, draws.into_iter());
    ("penalties and masks".to_owned(), drawn, vec![4999, 1024, 31, 2047, 3000, 7])
}
