//! What the planner makes of a scope, counted in dispatches, plans and pipelines.

use torch::Residence;
use torch::prelude::*;

use crate::support::{alone, counted};

/// The dispatches of one scope, whose escapes are kept until it has run.
fn dispatches<T>(scope: impl FnOnce() -> T) -> u64 {
    counted(|| drop(scope())).dispatches
}

#[test]
fn what_should_be_one_kernel_is() {
    alone(|| {
        let (x, w, b) = (torch::randn([24, 32]), torch::randn([32, 32]), torch::randn([32]));
        assert_eq!(
            dispatches(
                || scope!(<x, b> { escape!(((x * b + x).tanh() * 0.5 + b).relu() * x - 1.0) })
            ),
            1
        );
        assert_eq!(
            dispatches(|| scope!(<x, w, b> { escape!((x.matmul(w.t()) + b).gelu() + x) })),
            1
        );
        assert_eq!(dispatches(|| scope!(<x> { escape!((x * 2.0).softmax(-1) + 1.0) })), 1);
        assert_eq!(dispatches(|| scope!(<x> { escape!(x.softmax(0)) })), 1);
        assert_eq!(dispatches(|| scope!(<x, b> { escape!(x.layer_norm(b, b, 1e-5)) })), 1);
        assert_eq!(dispatches(|| scope!(<x> { escape!(x.argmax(1, false)) })), 1);
        assert_eq!(
            dispatches(|| scope!(<x> { escape!(x.t().narrow(0, 1, 5).exp().sum().sqrt()) })),
            1
        );
        assert_eq!(
            dispatches(
                || scope!(<x> { let y = x.exp(); escape!((y, y + 1, y.sum_dim(1, false))) })
            ),
            1
        );
    });
}

#[test]
fn what_nothing_needs_does_not_run() {
    alone(|| {
        let x = torch::randn([8, 8]);
        assert_eq!(
            dispatches(
                || scope!(<x> { let _dead = x.matmul(x); drop(escape!(x.exp())); escape!(x.reshape([64])) })
            ),
            0
        );
    });
}

#[test]
fn a_scope_is_one_submit_and_replays_without_building() {
    alone(|| {
        let x = torch::randn([8, 8]);
        let frame = |dt: f32, row: usize| scope!(<x> { escape!(x.matmul(x).softmax(1).narrow(0, row, 1) * dt + torch::rand([8])) });
        assert_eq!(counted(|| drop(frame(0.1, 1))).plans_built, 1);
        let allocs = torch::memory_stats().device_allocs;
        let warm = counted(|| (0..8).for_each(|row| drop(frame(row as f32, row))));
        assert_eq!(
            (warm.plans_built, warm.layouts_built, warm.pipelines_compiled, warm.dispatches),
            (0, 0, 0, 8 * 3)
        );
        assert_eq!(torch::memory_stats().device_allocs, allocs);
    });
    // Poisoning stages uploads, which may submit by themselves.
    torch::Device::with_options(torch::DeviceOptions::default().poison(false)).unwrap().with(
        || {
            assert_eq!(
                counted(|| drop(scope!({
                    escape!(torch::eye(8).matmul(torch::eye(8)).t().softmax(0))
                })))
                .submits,
                1
            );
        },
    );
}

#[test]
fn a_new_size_compiles_nothing_and_keeps_the_fusion() {
    alone(|| {
        let w = torch::randn([16, 12]);
        let frame = |batch: usize| scope!(<w> { escape!(torch::randn([batch, 16]).matmul(w).relu().softmax(1).sum_dim(0, false)) });
        drop(frame(17));
        let later = counted(|| (18..60).for_each(|batch| drop(frame(batch))));
        assert_eq!((later.pipelines_compiled, later.plans_built, later.layouts_built), (0, 0, 42));
    });
}

#[test]
fn fusion_stops_at_the_binding_count() {
    crate::support::open(torch::DeviceOptions::default().portable(true).fusion(true)).with(|| {
        let parts: Vec<_> = (0..20).map(|at| torch::full([5], at)).collect();
        let mut sum = None;
        let run = counted(|| {
            sum = Some(scope!({
                escape!(parts[1..].iter().fold(lift!(parts[0]), |sum, part| sum + part))
            }))
        });
        assert_eq!((run.dispatches, sum.unwrap().to_vec::<i32>()), (4, vec![190; 5]));
    });
}

#[scoped]
fn two_layers(x: &Tensor, w: &Tensor) -> Tensor {
    let product = x.matmul(w);
    let hidden = product.relu();
    escape!(hidden.matmul(w))
}

#[test]
fn the_arena_descriptor_names_variables_and_lines() {
    alone(|| {
        let (x, w) = (torch::ones([32, 16]), torch::ones([16, 16]));
        let _ = scope!({ escape!(lift!(two_layers(&x, &w)).t().exp()) });
        let arenas = torch::arenas();
        let [inner, outer] = &arenas[..] else { panic!("{arenas}") };
        assert_eq!(
            (inner.name, inner.joined, outer.name, outer.joined, outer.slots.len()),
            ("two_layers", true, "scope!", false, 4)
        );

        let _ = two_layers(&x, &w);
        let arena = &torch::arenas()[0];
        let slots: Vec<_> = arena
            .slots
            .iter()
            .map(|slot| (slot.variable, slot.op, slot.location.line() - arena.line, slot.bytes))
            .collect();
        assert_eq!(
            slots,
            [
                (Some("product"), "matmul", 2, 2048),
                (Some("hidden"), "relu", 3, 2048),
                (None, "matmul", 4, 2048)
            ]
        );
        assert_eq!(
            (&arena.slots[0].residence, &arena.slots[2].residence),
            (&Residence::Fused, &Residence::Escaped)
        );
        assert!(
            matches!(&arena.slots[1].residence, Residence::Arena { offset: 0, live, .. } if *live == (0..=1))
        );
        assert_eq!(
            (arena.joined, arena.bytes, arena.intermediate_bytes, arena.slots[1].shape),
            (false, 2048, 4096, [32, 16].into())
        );
        crate::support::assert_says(
            &arena.to_string(),
            &[
                "two_layers (tests/suite/fusion.rs:",
                "an arena of 2.00 KB for 4.00 KB",
                "f32[32, 16]",
                "fused",
                "0..=1",
            ],
        );
    });
}

#[test]
fn equal_work_is_done_once_and_work_that_differs_in_a_number_never_is() {
    alone(|| {
        let (x, w) = (torch::ones([32, 32]), torch::eye(32));
        let twice = || scope!(<x> { escape!(x.exp().matmul(&w) + x.exp().matmul(&w)) });
        assert_eq!(counted(|| drop(twice())).dispatches, 1);
        assert!((twice().mean().item::<f32>() - 2.0 * 1f32.exp()).abs() < 1e-4);

        let scaled = |a: f32, b: f32| scope!(<x> { escape!(((x * a).matmul(&w) - (x * b).matmul(&w)).mean()) });
        assert_eq!(scaled(2.0, 2.0).item::<f32>(), 0.0);
        assert_eq!(counted(|| assert_eq!(scaled(5.0, 2.0).item::<f32>(), 3.0)).plans_built, 0);
        let noise = scope!({ escape!(torch::rand([32, 32]).sum() - torch::rand([32, 32]).sum()) });
        assert_ne!(noise.item::<f32>(), 0.0);
    });
}
