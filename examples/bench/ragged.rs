//! Memory and time when no two calls have the same size.

use std::time::Instant;

use torch::prelude::*;

use crate::Result;

pub(crate) const NAME: &str = "ragged";

/// Runs 300 growing batches through two products, from cold. Gives the microseconds that all took,
/// and the most bytes held.
pub(crate) fn run() -> Result<(f64, u64)> {
    const WIDTH: usize = 1024;
    let weight = torch::randn([WIDTH, WIDTH]);
    let rows: Vec<f64> = weight.try_to_vec()?;
    // Every row of the batch is ones, so each adds the same to the sum.
    let hidden = (0..WIDTH).map(|col| rows[col..].iter().step_by(WIDTH).sum::<f64>().max(0.0));
    let each: f64 =
        hidden.zip(rows.chunks(WIDTH)).map(|(x, row)| x * row.iter().sum::<f64>()).sum();

    torch::reset_peak_memory_stats();
    let (start, mut held) = (Instant::now(), 0);
    for batch in (0..300).map(|step| 64 + 27 * step) {
        let sum = scope!(<weight> {
            escape!(torch::ones([batch, WIDTH]).matmul(weight).relu().matmul(weight).sum())
        });
        if (sum.try_item::<f64>()? / (each * batch as f64) - 1.0).abs() > 1e-3 {
            return Err(format!("{NAME} is wrong for a batch of {batch}").into());
        }
        let stats = torch::memory_stats();
        held = held.max(stats.peak_bytes + stats.slack_bytes);
    }
    Ok((start.elapsed().as_secs_f64() * 1e6, held))
}
