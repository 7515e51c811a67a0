//! What the frames cost, and the moves against the chances that `f64` gives them.

use torch::nn::Linear;

use super::*;
use crate::town::View;

#[test]
fn frames_of_every_size_compile_allocate_and_submit_nothing() {
    let report = play(&mut Engine::headless().unwrap(), MAX_NPCS + 1).unwrap();
    assert_eq!(report.crowd, [0, 500]);
    // All but the last frames' answers have come.
    assert!((123_750..=125_250).contains(&report.moves), "{report:?}");
    assert_eq!(report.held_bytes[0], report.held_bytes[1], "{report:?}");
    assert_eq!((report.buffers_created, report.pipelines_compiled, report.submits), (0, 0, 0));
}

fn linear(layer: &Linear, inputs: &[f64]) -> Vec<f64> {
    let [weight, bias] =
        [&layer.weight, layer.bias.as_ref().unwrap()].map(|param| param.tensor().to_vec::<f32>());
    let output = |(row, bias): (&[f32], f32)| {
        row.iter().zip(inputs).fold(f64::from(bias), |sum, (&w, x)| sum + f64::from(w) * x)
    };
    weight.chunks(inputs.len()).zip(bias).map(output).collect()
}

#[test]
fn moves_are_drawn_with_the_chances_of_the_masked_softmax() {
    const DRAWS: usize = 20_000;
    Engine::headless().unwrap().torch.with(|| {
        torch::manual_seed(1);
        let policy = Policy::new();
        // Large, so that the chances are far from even.
        let walls = std::array::from_fn(|at| 8.0 * (at % 3) as f32);
        let view = View { walls, blocked: [false, true, false, false, true] };
        let moves = policy.choose(&vec![view; DRAWS]).unwrap().to_vec::<i32>();

        let relu = |values: Vec<f64>| values.iter().map(|value| value.max(0.0)).collect::<Vec<_>>();
        let [first, second, head] = &policy.layers;
        let logits =
            linear(head, &relu(linear(second, &relu(linear(first, &walls.map(f64::from))))));
        let odds = |at: usize| if view.blocked[at] { 0.0 } else { logits[at].exp() };
        for at in 0..5 {
            let chance = odds(at) / (0..5).map(odds).sum::<f64>();
            let share = moves.iter().filter(|&&it| it == at as i32).count() as f64 / DRAWS as f64;
            let deviation = (chance * (1.0 - chance) / DRAWS as f64).sqrt();
            assert!((share - chance).abs() <= 4.0 * deviation, "{at}: {share}, not {chance}");
        }
    });
}
