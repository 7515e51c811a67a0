//! What it costs to make a workload fit in a small arena.

use torch::prelude::*;

use crate::workload::{Prepared, Size, Workload};
use crate::{Arguments, MIB, Result};

/// Prints the arena and the time with and without `fit`, and checks that the results are the same.
pub(crate) fn report(workload: &Workload, arguments: &Arguments) -> Result<()> {
    let prepare = || workload.prepared(Size::STATED);
    let plan_of = |prepared: &mut Prepared| torch::dry_run(&mut prepared.call).split().1;
    let mut whole = prepare();
    let plan = plan_of(&mut whole);
    print!("{:<21} {:>7.1} MiB of arena", workload.name, plan.arena_bytes() as f64 / MIB);
    let Some(arena) = workload.arena_mib else {
        println!();
        return Ok(());
    };
    // A limit counts results too. A first step of training makes the optimiser's state, which later ones write in place.
    let fitted = |mut prepared: Prepared, results: u64| {
        let mut call = prepared.call;
        prepared.call = Box::new(move || scope!(fit = (arena << 20) + results, { call() }));
        prepared
    };
    let mut first = fitted(prepare(), plan.escaped_bytes());
    let cut = plan_of(&mut first);
    print!(", {:>6.1} with `fit`", cut.arena_bytes() as f64 / MIB);
    if arguments.plan {
        println!();
        cut.arenas().iter().filter(|it| it.fit.is_some()).for_each(|it| eprintln!("{it}"));
        eprintln!("{}", cut.describe());
        return Ok(());
    }
    let error = workload.compare(&first.outcome()?, &whole.outcome()?)?;
    drop(first);

    let time = |prepared: &mut Prepared| -> Result<f64> {
        if !arguments.no_tune {
            torch::Device::current()?.tune(&mut prepared.call)?;
        }
        Ok(workload.time(&mut prepared.call)?.median)
    };
    let plain = time(&mut whole)?;
    let show = |prepared: &mut Prepared| {
        if arguments.profile {
            eprintln!("{}", torch::profiler::profile(&mut prepared.call).1.key_averages().table());
        }
    };
    show(&mut whole);
    let results = plan_of(&mut whole).escaped_bytes();
    let mut warm = fitted(whole, results);
    let micros = time(&mut warm)?;
    show(&mut warm);
    let (dispatches, arena) = (warm.costs().0, plan_of(&mut warm).arena_bytes() as f64 / MIB);
    println!(
        " ({arena:.1} once warm): {micros:.0} us against {plain:.0}, {:.2} times, {dispatches} dispatches, error {error:.0e}",
        micros / plain
    );
    Ok(())
}
