//! `assign` and `assign_at`: in place when nothing can tell, and a copy when something could.

use torch::prelude::*;

use crate::support::{alone, counted};

/// The requests that `work` makes of the pool.
fn allocations(work: impl FnOnce()) -> u64 {
    let before = torch::memory_stats().total_allocs;
    work();
    torch::memory_stats().total_allocs - before
}

#[test]
fn writing_rows_allocates_and_builds_nothing() {
    alone(|| {
        let mut rows = torch::zeros([64, 4]);
        let mut write =
            |row: usize| scope!({ rows.assign_at(0, row, torch::full([1, 4], row) + 1.0) });
        write(0);
        let run = counted(|| assert_eq!(allocations(|| (1..64).for_each(&mut write)), 0));
        assert_eq!((run.dispatches, run.plans_built, run.layouts_built), (63, 0, 0));
        assert!(rows.to_vec::<f32>().into_iter().eq((0..256).map(|at| (at / 4 + 1) as f32)));
    });
}

#[test]
fn tensors_that_update_each_other_stay_in_place() {
    alone(|| {
        let (mut position, mut velocity) = (torch::full([8], 1.0), torch::full([8], 2.0));
        let mut step = || {
            scope!({
                let (p, v) = (lift!(position), lift!(velocity));
                position.assign(p + v);
                velocity.assign(v - p);
            });
        };
        step();
        let run = counted(|| assert!(allocations(&mut step) <= 1, "at most an arena"));
        assert!(run.dispatches <= 3);
        assert_eq!(
            (position.to_vec::<f32>(), velocity.to_vec::<f32>()),
            (vec![4.0; 8], vec![-2.0; 8])
        );
    });
}

#[test]
fn whatever_shares_the_data_keeps_the_old_value() {
    let mut tensor = torch::arange(4);
    let (clone, read, view) = (tensor.clone(), tensor.read::<i32>(), tensor.reshape([2, 2]));
    let (earlier, both) = scope!({
        let earlier = lift!(tensor);
        tensor.assign_at(0, 1, torch::full([2], 9));
        assert_eq!(tensor.to_vec::<i32>(), [0, 9, 9, 3]);
        escape!((earlier, earlier + &tensor))
    });
    for old in
        [clone.to_vec::<i32>(), pollster::block_on(read).unwrap(), view.to_vec(), earlier.to_vec()]
    {
        assert_eq!(old, [0, 1, 2, 3]);
    }
    assert_eq!(both.to_vec::<i32>(), [0, 10, 11, 6]);
}

#[test]
fn a_tensor_may_be_written_from_a_view_of_itself() {
    let (mut square, mut line) = (torch::arange(4096).reshape([64, 64]), torch::arange(5000));
    scope!({
        square.assign(lift!(square).t());
        line.assign_at(0, 1, lift!(line).narrow(0, 0, 4999));
    });
    assert!(square.to_vec::<i32>().into_iter().eq((0..4096).map(|at| at % 64 * 64 + at / 64)));
    assert!(line.to_vec::<i32>().into_iter().eq((0..5000).map(|at: i32| (at - 1).max(0))));
}

#[test]
fn two_tensors_swap() {
    let (mut a, mut b) = (torch::full([3], 1), torch::full([3], 2));
    scope!({
        let (old_a, old_b) = (lift!(a), lift!(b));
        a.assign(old_b);
        b.assign(old_a);
    });
    assert_eq!((a.to_vec::<i32>(), b.to_vec::<i32>()), (vec![2; 3], vec![1; 3]));
}

#[test]
fn the_arena_says_why_a_write_was_not_in_place() {
    alone(|| {
        let mut x = torch::ones([4]);
        let mut bump = |is_shared: bool| {
            let _clone = is_shared.then(|| x.clone());
            let before = torch::counters().writes_not_in_place;
            scope!({ x.assign(lift!(x) + 1) });
            let reasons = torch::arenas()[0].slots.iter().find_map(|slot| slot.not_in_place);
            (torch::counters().writes_not_in_place - before, reasons)
        };
        assert_eq!(bump(false), (0, None));
        assert_eq!(bump(true), (1, Some(torch::NotInPlace::Shared)));
        assert!(
            torch::arenas().to_string().contains("was not in place: something else still holds")
        );
    });
}
