//! The ways out of a scope: tails, `return`, `?`, `break`, failures and panics.

use torch::Error;
use torch::prelude::*;

use crate::support::{alone, assert_says, counted, panic_of};

/// More than any budget below allows.
const BIG: [usize; 1] = [1 << 16];

#[derive(Debug)]
enum AppError {
    Gpu(Error),
    Parse,
}

impl From<Error> for AppError {
    fn from(error: Error) -> Self {
        Self::Gpu(error)
    }
}

#[scoped(try, budget = 4096)]
fn fallible(text: &str, early: bool) -> Result<Tensor, AppError> {
    let count = text.parse::<usize>().map_err(|_| AppError::Parse)?;
    if early {
        scope!({ return Ok(escape!(torch::ones([count]))) });
    }
    Ok(escape!(torch::ones([count]) * 2))
}

#[test]
fn a_try_function_checks_its_tail_and_its_returns() {
    assert_eq!(fallible("1", true).unwrap().item::<f32>(), 1.0);
    assert_eq!(fallible("1", false).unwrap().item::<f32>(), 2.0);
    assert!(matches!(fallible("one", false), Err(AppError::Parse)));
    for early in [false, true] {
        assert!(matches!(
            fallible("2048", early),
            Err(AppError::Gpu(Error::OverBudget { needed: 8192, allowed: 4096, .. }))
        ));
    }
}

#[test]
fn a_try_block_gives_its_error_in_place_of_returning() {
    fn first(count: usize) -> Option<Tensor> {
        let outcome: torch::Result<()> =
            try_scope!(budget = 4096, { return Some(escape!(torch::ones([count]))) });
        assert!(matches!(outcome, Err(Error::OverBudget { .. })));
        None
    }
    assert_eq!(first(1).unwrap().item::<f32>(), 1.0);
    assert!(first(2048).is_none());
}

#[test]
fn break_continue_and_question_mark_keep_their_meaning() {
    fn run(total: &mut Tensor) -> Option<()> {
        for round in 1.. {
            scope!({
                total.assign(lift!(total) + round);
                if round == 1 {
                    continue;
                }
                try_scope!({
                    if round == 3 {
                        break;
                    }
                })
                .ok()?;
                total.assign(lift!(total) * 10);
            });
        }
        scope!({
            total.assign(lift!(total) + 100);
            None::<()>?;
            total.assign(0);
        });
        Some(())
    }
    let mut total = torch::scalar(0);
    assert_eq!((run(&mut total), total.item::<i32>()), (None, 133));
}

#[test]
fn a_failed_scope_runs_nothing_and_drops_its_writes() {
    alone(|| {
        let (mut state, mut escaped) = (torch::full([4], 1), None);
        let before = torch::memory_stats().active_bytes;
        let mut outcome = Ok(());
        let run = counted(|| {
            outcome = try_scope!(budget = 4096, {
                state.assign(2);
                state.assign_at(0, 1, torch::full([1], 3));
                escaped = Some(escape!(torch::ones(BIG)));
            });
        });
        let (error, escaped) = (outcome.unwrap_err().to_string(), escaped.unwrap());
        assert_eq!((run.dispatches, torch::memory_stats().active_bytes), (0, before));
        assert_eq!(state.to_vec::<i32>(), [1; 4]);

        // Every use of the failed tensor gives the original error.
        assert_eq!(escaped.try_to_vec::<f32>().unwrap_err().to_string(), error);
        assert_eq!(pollster::block_on(escaped.read::<f32>()).unwrap_err().to_string(), error);
        assert_eq!(
            try_scope!(<escaped> { escape!(escaped.sum()) }).unwrap_err().to_string(),
            error
        );
        assert_eq!(panic_of(|| escaped.exp()), error);
        assert_eq!(panic_of(|| escaped.clone().assign_at(0, 0, 1)), error);
        assert_says(&escaped.to_string(), &[&error]);
    });
}

#[test]
fn a_plain_scope_panics_with_the_text_of_the_error() {
    let big = |x: Temp| x.exp().escape();
    let error = try_scope!(budget = 16, { big(torch::ones(BIG)) }).unwrap_err().to_string();
    assert_says(
        &panic_of(|| scope!(budget = 16, { big(torch::ones(BIG)) })),
        &[&error, "(in scope! at tests/suite/exits.rs"],
    );
}

#[test]
fn an_escape_that_outlives_a_panic_is_a_failed_tensor() {
    alone(|| {
        let (mut state, mut read, mut unread, mut line) = (torch::scalar(1), None, None, 0);
        panic_of(|| {
            scope!({
                state.assign(2);
                read = Some(escape!(torch::scalar(5) + 1));
                torch::synchronize();
                state.assign(3);
                (unread, line) = (Some(escape!(torch::scalar(7) + 1)), line!());
                panic!("the user's own");
            })
        });
        assert_eq!((state.item::<i32>(), read.take().unwrap().item::<i32>()), (2, 6));
        assert_says(
            &unread.take().unwrap().try_item::<i32>().unwrap_err().to_string(),
            &[&format!("exits.rs:{line}:"), "panicked"],
        );
        state.delete();
        assert_eq!((torch::memory_stats().active_bytes, torch::memory_stats().num_tensors), (0, 0));
    });
}

#[test]
fn a_scope_in_a_destructor_runs_during_a_panic_and_never_panics_twice() {
    struct OnDrop<'a>(&'a mut Tensor);
    impl Drop for OnDrop<'_> {
        fn drop(&mut self) {
            scope!({ self.0.assign(lift!(self.0) + 1) });
            let _failed = scope!(budget = 16, { escape!(torch::ones(BIG)) });
        }
    }
    let mut count = torch::scalar(0);
    let message = panic_of(|| {
        let _on_drop = OnDrop(&mut count);
        panic!("first");
    });
    assert_eq!((&*message, count.item::<i32>()), ("first", 1));
}

#[test]
fn an_exit_out_of_order_panics_and_a_stale_temp_is_refused() {
    use torch::__private::{Guard, Options, ScopeInfo};
    static INFO: ScopeInfo =
        ScopeInfo { name: "by hand", file: file!(), line: line!(), variables: &[] };
    // The scopes of this thread are left in disorder.
    let messages = std::thread::spawn(|| {
        let ended = Guard::enter(&INFO, Options::new());
        let stale = ended.scope().ones([1]);
        ended.finish(()).unwrap();
        let (outer, _inner) =
            (Guard::enter(&INFO, Options::new()), Guard::enter(&INFO, Options::new()));
        [panic_of(|| stale.exp().shape()), panic_of(|| drop(outer))]
    });
    let [stale, order] = messages.join().unwrap();
    assert_says(&stale, &["after its scope had ended"]);
    assert_says(&order, &["reverse of the order"]);
}
