//! Who holds each byte: snapshots, wgpu's own report, varying shapes, and many threads.

use torch::Device;
use torch::prelude::*;

use crate::support::{Rng, alone, assert_says, held, panic_of};

#[test]
fn a_loop_that_hoards_is_found_by_its_line() {
    alone(|| {
        let (mut state, made) = (torch::ones([8]), line!());
        let (mut history, mut line, before) = (Vec::new(), 0, torch::memory_snapshot());
        assert_eq!((before.bytes(), before.tensors().next().unwrap().location.line()), (32, made));
        for _ in 0..10 {
            scope!({
                state = escape!(lift!(state) * 2);
                line = line!() + 1;
                history.push(escape!(lift!(state).narrow(0, 0, 3)));
            });
        }
        let grown = torch::memory_snapshot() - before;
        assert!(
            grown.tensors().all(|tensor| tensor.location.line() == line && tensor.shape == [3])
        );
        assert_eq!((grown.tensors().len(), grown.bytes()), (10, 120));
        assert_says(&grown.to_string(), &[&format!("accounts.rs:{line}"), "f32[3]", "120 B"]);
    });
}

#[test]
fn assert_no_leaks_allows_updates_and_names_leaks() {
    alone(|| {
        let (mut state, mut kept) = (torch::ones([8]), None);
        torch::assert_no_leaks(|| state.assign(state.exp()));
        let (message, line) =
            (panic_of(|| torch::assert_no_leaks(|| kept = Some(state.sum()))), line!());
        assert_says(&message, &["leaked", "accounts.rs:"]);
        assert!(
            [line - 1, line].iter().any(|line| message.contains(&format!("accounts.rs:{line} "))),
            "{message}"
        );
    });
}

#[test]
fn our_counts_are_those_of_wgpus_allocator() {
    alone(|| {
        let device = Device::current().unwrap();
        let agree = || {
            torch::synchronize();
            let report = device.wgpu_device().generate_allocator_report().unwrap();
            let blocks =
                || report.allocations.iter().filter(|block| block.name.starts_with("torch-scope"));
            let (theirs, ours) =
                (blocks().map(|block| block.size).sum::<u64>(), torch::memory_stats());
            let ours =
                ours.active_bytes + ours.pooled_bytes + ours.slack_bytes + ours.transfer_bytes;
            // A driver may pad each buffer. DX12 rounds it up to 64 KB.
            let is_dx12 = device.wgpu_device().adapter_info().backend == torch::wgpu::Backend::Dx12;
            let padding = if is_dx12 { 64 << 10 } else { 256 };
            assert!(
                (ours..=ours + padding * blocks().count() as u64).contains(&theirs),
                "{ours} against {theirs}"
            );
            theirs
        };
        let (small, large) = (torch::ones([5]), torch::ones([700, 700]));
        torch::profiler::profile(|| scope!(<large> { (large.exp().t() + large).to_vec::<f32>() }));
        assert!(agree() > 5 << 20);
        large.delete();
        torch::empty_cache();
        assert!(agree() < 1 << 20);
        assert_eq!(small.sum().item::<f32>(), 5.0);
    });
}

#[test]
fn varying_shapes_stay_within_a_quarter_above_the_largest_live_set() {
    alone(|| {
        let mut rng = Rng::new(5);
        for round in 0..120 {
            let rows = if round < 60 { 300 + 27 * round } else { 1 + rng.below(2000) };
            drop(scope!({ escape!(torch::ones([rows, 256]).exp().t() + 1) }));
            let peak = torch::memory_stats().peak_active_bytes;
            assert!(
                held() <= (peak * 5 / 4).max(1 << 20),
                "round {round}: {:?}",
                torch::memory_stats()
            );
        }
    });
}

#[test]
fn eight_threads_share_a_device_and_its_tensors() {
    alone(|| {
        let (device, shared) = (Device::current().unwrap(), torch::arange(30_000));
        let (before, dispatches) = (torch::memory_stats(), torch::counters().dispatches);
        let work = |thread: i32| {
            let mut own = shared.clone();
            for round in 1..=40 {
                scope!(<shared> { own.assign(shared.flip(0) + thread * round) });
                assert!(
                    own.to_vec::<i32>()
                        .into_iter()
                        .eq((0..30_000).rev().map(|at| at + thread * round))
                );
                if round % 16 == thread {
                    torch::empty_cache();
                }
            }
        };
        std::thread::scope(|threads| {
            for thread in 0..8 {
                let (device, work) = (&device, &work);
                threads.spawn(move || device.with(|| work(thread)));
            }
        });
        let after = torch::memory_stats();
        assert_eq!(
            (after.active_bytes, after.num_tensors, after.num_bytes),
            (before.active_bytes, before.num_tensors, before.num_bytes)
        );
        // Each thread copies once, and writes in place from then on.
        assert_eq!(
            (after.total_allocs - before.total_allocs, torch::counters().dispatches - dispatches),
            (8, 8 * 40)
        );
        assert!(shared.to_vec::<i32>().into_iter().eq(0..30_000));
    });
}

#[test]
fn devices_come_and_go_while_other_threads_work() {
    std::thread::scope(|threads| {
        for thread in 0..4 {
            threads.spawn(move || {
                for _ in 0..5 {
                    alone(|| {
                        assert_eq!((torch::memory_stats(), torch::counters()), Default::default());
                        assert_eq!(torch::full([9], thread).sum().item::<i32>(), 9 * thread);
                    });
                }
            });
        }
    });
}
