//! The memory calls, and the ways in which a long-running program's memory can creep.

use torch::prelude::*;

use crate::support::{MIB, alone, counted, held};

#[test]
fn tensors_are_counted_exactly() {
    alone(|| {
        let tensor = torch::ones([3, 2]);
        let clone = tensor.clone();
        let counts = || (torch::memory_stats().num_tensors, torch::memory_stats().num_bytes);
        assert_eq!(counts(), (1, 24));
        tensor.delete();
        assert_eq!((counts(), clone.to_vec::<f32>()), ((1, 24), vec![1.0; 6]));
        clone.delete();
        assert_eq!((counts(), torch::memory_stats().active_bytes), ((0, 0), 0));
    });
}

#[test]
fn after_a_scope_only_its_escapes_are_active() {
    alone(|| {
        let x = torch::ones([512, 512]);
        let y = scope!(<x> { escape!((x.t() + x).t() + x) });
        let stats = torch::memory_stats();
        assert_eq!(
            (stats.active_bytes, stats.pooled_bytes, stats.peak_active_bytes, stats.peak_bytes),
            (2 * MIB, MIB, 3 * MIB, 3 * MIB)
        );

        torch::cuda::empty_cache();
        let emptied = torch::webgpu::memory_stats();
        assert_eq!(
            (emptied.active_bytes, emptied.pooled_bytes, emptied.peak_bytes),
            (2 * MIB, 0, 3 * MIB)
        );

        torch::reset_peak_memory_stats();
        let mut expected = emptied;
        (expected.peak_bytes, expected.peak_active_bytes) = (2 * MIB, 2 * MIB);
        assert_eq!(torch::memory_stats(), expected);
        assert_eq!(y.max().item::<f32>(), 3.0);
    });
}

#[test]
fn the_summary_has_its_rows_and_touches_no_gpu() {
    alone(|| {
        let _kept = torch::ones([3, 1 << 17]);
        drop(torch::ones([1 << 17]));
        let mut summary = String::new();
        assert_eq!(counted(|| summary = torch::memory_summary()).submits, 0);
        let lines: Vec<_> = summary
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        let rule = "-".repeat(28);
        assert_eq!(
            lines,
            [
                "GPU Memory Summary",
                &rule,
                "Active Memory: 1.50 MB",
                "Pooled Memory: 0.50 MB",
                "Slack Memory: 0.00 MB",
                &format!(
                    "Transfers: {:.2} MB",
                    torch::memory_stats().transfer_bytes as f64 / MIB as f64
                ),
                "Peak Memory: 2.00 MB",
                "Total Allocs: 2",
                &rule
            ]
        );
    });
}

#[test]
fn each_device_has_its_own_accounts() {
    let (a, b) = (torch::Device::new().unwrap(), torch::Device::new().unwrap());
    let tensor = a.with(|| torch::ones([4]));
    assert_eq!(tensor.device(), a);
    assert_eq!((a.memory_stats().num_tensors, a.counters().dispatches), (1, 1));
    assert_eq!((b.memory_stats(), b.counters()), Default::default());
}

#[scoped]
fn frame(x: &Tensor) -> Tensor {
    escape!(x.exp().t() + x)
}

#[test]
fn discarded_escapes_leave_nothing_and_raise_no_peak() {
    alone(|| {
        let x = torch::ones([16, 16]);
        drop(frame(&x));
        let warm = torch::memory_stats();
        (0..1000).for_each(|_| drop(frame(&x)));
        let inside = counted(|| scope!({ (0..1000).for_each(|_| drop(frame(&x))) }));
        let after = torch::memory_stats();
        assert_eq!(
            (after.num_tensors, after.peak_bytes, after.device_allocs),
            (warm.num_tensors, warm.peak_bytes, warm.device_allocs)
        );
        assert_eq!(inside.dispatches, 0);
    });
}

#[test]
fn a_chain_reuses_its_arena() {
    alone(|| {
        let (x, w) = (torch::ones([2048, 128]), torch::eye(128));
        let sum = scope!(<x, w> { escape!((0..50).fold(x, |x, _| x.matmul(w)).sum()) });
        assert_eq!(sum.item::<f32>(), 262_144.0);
        let arena = &torch::arenas()[0];
        assert_eq!((arena.bytes, arena.intermediate_bytes), (2 * MIB, 50 * MIB));
    });
}

#[test]
fn sizes_just_above_a_power_of_two_waste_little() {
    alone(|| {
        let mut state = torch::ones([513, 513]);
        let mut warm = 0;
        for round in 1..=100 {
            state = scope!(<state> { escape!(state.tanh().t() + state) });
            if round == 2 {
                warm = torch::memory_stats().device_allocs;
            }
        }
        let stats = torch::memory_stats();
        assert_eq!(stats.device_allocs, warm);
        assert!(stats.peak_bytes as f64 <= 1.25 * (3 * 513 * 513 * 4) as f64, "{stats:?}");
    });
}

#[test]
fn an_escaped_sum_does_not_pin_its_arena() {
    alone(|| {
        let sum = scope!({ escape!((torch::ones([4096, 4096]) * 2).t().sum()) });
        assert!(held() >= 64 * MIB);
        torch::empty_cache();
        assert!(held() + torch::memory_stats().slack_bytes < MIB);
        assert_eq!(sum.item::<f32>(), 33_554_432.0);
    });
}

#[test]
fn a_read_survives_the_reuse_of_its_memory() {
    alone(|| {
        let read = torch::arange(50_000.0).read::<f32>();
        torch::empty_cache();
        (0..100).for_each(|round| drop(torch::full([50_000], round as f32)));
        assert!(pollster::block_on(read).unwrap().into_iter().eq((0..50_000).map(|at| at as f32)));
    });
}

#[test]
fn tiny_tensors_share_buffers() {
    alone(|| {
        let tensors: Vec<_> = (0..1000).map(|at| torch::tensor(&[at, 1], [2])).collect();
        // DX12 aligns each to 512 bytes, not 256.
        let backend = torch::Device::current().unwrap().wgpu_device().adapter_info().backend;
        let slabs = if backend == torch::wgpu::Backend::Dx12 { 2 } else { 1 };
        assert_eq!(torch::memory_stats().device_allocs, slabs);
        assert_eq!((&tensors[999] + &tensors[1]).to_vec::<i32>(), [1000, 2]);
    });
}

#[test]
fn growing_by_cat_holds_a_small_multiple_of_the_final_size() {
    alone(|| {
        let row = torch::ones([1, 256]);
        let mut grown = row.clone();
        (1..2048).for_each(|_| grown = torch::cat(&[&grown, &row], 0));
        assert_eq!(grown.sum().item::<f32>(), 2048.0 * 256.0);
        assert!(torch::memory_stats().peak_bytes < 4 * 2 * MIB, "{:?}", torch::memory_stats());
    });
}
