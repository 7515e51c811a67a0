//! Budgets, running out of memory, and losing the device.

use torch::prelude::*;
use torch::{Device, Error};

use crate::fixtures::values;
use crate::support::{MIB, alone, assert_says, counted, panic_of};

fn all_held() -> u64 {
    let stats = torch::memory_stats();
    stats.active_bytes + stats.pooled_bytes + stats.slack_bytes
}

fn mebibytes(count: usize) -> [usize; 2] {
    [512 * count, 512]
}

#[scoped(try)]
fn wide(state: &mut Tensor, count: usize) -> torch::Result<Tensor> {
    state.assign(lift!(state) + 1);
    let noise = torch::randn(mebibytes(count));
    let edge = noise.narrow(1, 0, 128).exp();
    Ok(escape!(noise.t().sum() + edge.t().sum()))
}

#[test]
fn a_device_budget_gives_back_idle_memory_and_then_refuses() {
    alone(|| {
        let (device, mut state) = (Device::current().unwrap(), torch::scalar(0));
        drop([3, 5].map(|count| torch::ones(mebibytes(count))));
        device.set_budget(Some(9 * MIB));
        wide(&mut state, 6).unwrap();
        assert!(all_held() <= 9 * MIB);

        let before = torch::memory_stats().active_bytes;
        let mut outcome = None;
        assert_eq!(counted(|| outcome = wide(&mut state, 8).err()).dispatches, 0);
        let error = outcome.unwrap();
        let Error::OverBudget { needed, allowed, largest, .. } = &error else { panic!("{error}") };
        assert!((10 * MIB..11 * MIB).contains(needed) && *allowed == 9 * MIB, "{error}");
        assert_eq!(
            largest
                .iter()
                .take(2)
                .map(|culprit| (culprit.variable, culprit.bytes))
                .collect::<Vec<_>>(),
            [(Some("noise"), 8 * MIB), (Some("edge"), 2 * MIB)]
        );
        assert_says(
            &error.to_string(),
            &[
                "9437184",
                &format!(
                    "8.00 MB  `noise`, randn at tests/suite/budgets.rs:{}",
                    largest[0].location.line()
                ),
            ],
        );
        assert!(matches!(
            Tensor::from_le_bytes::<f32>(&vec![0; 10 << 20], mebibytes(10)),
            Err(Error::OverBudget { .. })
        ));
        assert_eq!((torch::memory_stats().active_bytes, state.item::<i32>()), (before, 1));

        wide(&mut state, 1).unwrap();
        device.set_budget(Some(0));
        assert_eq!((torch::memory_stats().pooled_bytes, state.item::<i32>()), (0, 2));
        device.set_budget(None);
        wide(&mut state, 8).unwrap();
    });
}

#[test]
fn a_scope_budget_counts_its_uploads_and_what_it_kept_from_earlier_reads() {
    let data = vec![1.0f32; 1000];
    assert!(try_scope!(budget = 5000, { escape!(torch::tensor(&data, [1000]).sum()) }).is_ok());
    assert!(try_scope!(budget = 5000, { escape!(torch::tensor(&data, [1000]).exp()) }).is_err());
    let mut state = torch::scalar(0);
    let outcome = try_scope!(budget = 5000, {
        state.assign(1);
        assert_eq!(torch::ones([1000]).exp().to_vec::<f32>().len(), 1000);
        state.assign(2);
        escape!(torch::ones([1000]))
    });
    // The write before the read is whole, and the one after it never began.
    assert!(matches!(outcome, Err(Error::OverBudget { .. })) && state.item::<i32>() == 1);
}

#[test]
fn a_failure_at_each_allocation_of_a_training_step_changes_nothing() {
    alone(|| {
        let device = Device::current().unwrap();
        let model = nn::Sequential::new()
            .then(nn::Linear::new(4, 8))
            .then(nn::BatchNorm::new(8))
            .then(nn::Linear::new(8, 1));
        let mut adam = optim::Adam::new(&model, 0.1);
        let state = |adam: &optim::Adam| {
            [model.state_dict(), adam.state_dict()]
                .concat()
                .iter()
                .map(|(_, param)| values(&param.tensor()))
                .collect::<Vec<_>>()
        };
        let totals = || {
            (
                torch::memory_stats().active_bytes,
                torch::memory_stats().num_tensors,
                torch::memory_stats().num_bytes,
            )
        };
        let (data, before) =
            ((0..64).map(|at| at as f32).collect::<Vec<_>>(), (state(&adam), totals()));
        let step = |adam: &mut optim::Adam, panics: bool| {
            try_scope!({
                let loss = model.forward(torch::tensor(&data, [16, 4])).square().mean();
                loss.backward();
                adam.step();
                assert!(!panics, "in mid-scope");
                escape!(loss.detach())
            })
        };

        panic_of(|| step(&mut adam, true));
        adam.zero_grad();
        assert_eq!((state(&adam), totals()), before);
        let succeeds_after = (0..).find(|&requests| {
            torch::empty_cache();
            device.fail_allocations_after(Some(requests));
            let outcome = step(&mut adam, false);
            device.fail_allocations_after(None);
            if let Err(error) = &outcome {
                adam.zero_grad();
                assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
                assert_eq!((state(&adam), totals()), before, "after {requests} requests");
            }
            outcome.is_ok()
        });
        // The upload, six gradients, the loss and the arena.
        assert!(succeeds_after >= Some(9), "{succeeds_after:?}");
        assert_ne!(state(&adam), before.0);
    });
}

#[test]
#[ignore = "fills a real GPU's memory"]
fn a_real_out_of_memory_is_survived() {
    let device = Device::new().unwrap();
    assert!(!device.is_software(), "this would fill the host's memory");
    device.with(|| {
        let (mut state, mut hoard) = (torch::scalar(0), Vec::new());
        let error = loop {
            match try_scope!({
                state.assign(lift!(state) + 1);
                let block = torch::ones([1 << 28]);
                escape!(block)
            }) {
                Ok(block) => hoard.push(block),
                Err(error) => break error,
            }
        };
        println!("after {} GiB: {error}", hoard.len());
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        assert_eq!(state.item::<i32>() as usize, hoard.len());
        hoard.truncate(1);
        assert_eq!(torch::ones([3 << 27]).max().item::<f32>(), 1.0);
    });
}

#[test]
fn a_lost_device_gives_errors() {
    alone(|| {
        let (device, x) = (Device::current().unwrap(), torch::ones([4]));
        let profiler = torch::profiler::Profiler::start();
        let early = x.exp().read::<f32>();
        device.wgpu_device().destroy();
        // It may have finished first, but it must end.
        drop(pollster::block_on(early));
        let lost = |error: Error| assert!(matches!(error, Error::Device { .. }), "{error}");
        lost(x.try_to_vec::<f32>().unwrap_err());
        lost(pollster::block_on(x.read::<f32>()).unwrap_err());
        lost(try_scope!(<x> { escape!(x.tanh()) }).unwrap_err());
        lost(Tensor::from_le_bytes::<f32>(&[0; 8], [2]).unwrap_err());
        lost(device.try_synchronize().unwrap_err());
        assert_eq!(profiler.stop().kernels.len(), 1);
    });
}

#[test]
fn a_dry_run_gives_sizes_and_warms_up_without_running() {
    alone(|| {
        let (mut state, rng, mut escaped) = (torch::scalar(0), torch::get_rng_state(), None);
        let frame = |state: &mut Tensor| wide(state, 4).unwrap().tanh();
        let mut dry = None;
        let planning = counted(|| dry = Some(torch::dry_run(|| escaped = Some(frame(&mut state)))));
        let dry = dry.unwrap();
        assert_eq!(
            (
                planning.dispatches,
                planning.pipelines_compiled,
                torch::get_rng_state(),
                state.item::<i32>()
            ),
            (0, 0, rng, 0)
        );
        assert!(matches!(escaped.unwrap().try_item::<f32>(), Err(Error::DryRun)));
        assert!(torch::memory_stats().peak_bytes < MIB);
        let (planned, arenas) = (dry.arena_bytes(), dry.arenas());
        assert_eq!((arenas.len(), arenas[0].name, dry.escaped_bytes()), (1, "wide", 512));

        dry.warm_up().join().unwrap().unwrap();
        let real = counted(|| drop(frame(&mut state)));
        assert_eq!((real.pipelines_compiled, real.plans_built, state.item::<i32>()), (0, 0, 1));
        assert_eq!(torch::arenas()[0].bytes, planned);
    });
}
