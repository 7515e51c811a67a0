//! When work runs: pending tensors, reads in mid-scope, and other threads.

use std::sync::mpsc;
use std::thread;

use torch::Error;
use torch::prelude::*;

use crate::support::{alone, assert_says, counted};

#[test]
fn an_escape_is_pending_until_it_is_read_or_synchronised() {
    alone(|| {
        scope!({
            let first = escape!(torch::scalar(1) + 1);
            assert_eq!(torch::counters().dispatches, 0);
            assert_eq!((first.item::<i32>(), torch::counters().dispatches), (2, 1));
            let second = escape!(torch::scalar(2) + 1);
            assert_eq!(counted(torch::synchronize).dispatches, 1);
            assert_eq!(thread::spawn(move || second.item::<i32>()).join().unwrap(), 3);
        });
    });
}

#[test]
fn every_temp_keeps_its_value_after_a_read() {
    let (seen, later) = scope!({
        let noise = torch::randn([16]);
        let seen = (noise * 2).to_vec::<f32>();
        (seen, escape!(noise + noise))
    });
    assert_eq!(later.to_vec::<f32>(), seen);
}

#[test]
fn a_loop_that_reads_each_round_stays_linear() {
    alone(|| {
        let w = torch::eye(4);
        let run = counted(|| {
            scope!(<w> {
                let mut x = torch::zeros([4, 4]);
                for round in 1..=200 {
                    x = x.matmul(w) + 1;
                    assert_eq!(x.max().item::<f32>(), round as f32);
                }
            });
        });
        assert!(run.dispatches <= 4 * 200 && run.plans_built <= 4, "{run:?}");
    });
}

#[test]
fn another_thread_waits_for_the_scope_to_end() {
    let (send_tensor, tensors) = mpsc::channel::<Tensor>();
    let (send_polled, polled) = mpsc::channel();
    let reader = thread::spawn(move || {
        let tensor = tensors.recv().unwrap();
        let (mut asked, awaited) = (tensor.read::<i32>(), tensor.read::<i32>());
        send_polled.send(asked.try_take().is_none()).unwrap();
        (
            pollster::block_on(awaited).unwrap(),
            (tensor + 1).item::<i32>(),
            pollster::block_on(asked).unwrap(),
        )
    });
    scope!({
        send_tensor.send(escape!(torch::scalar(20) + 1)).unwrap();
        assert!(polled.recv().unwrap(), "the read stays pending");
    });
    assert_eq!(reader.join().unwrap(), (vec![21], 22, vec![21]));
}

#[test]
fn a_thread_that_the_scope_waits_for_gives_up_and_names_the_escape() {
    let tensor = scope!({
        let (tensor, line) = (escape!(torch::scalar(1) + 1), line!());
        let error = thread::scope(|threads| threads.spawn(|| tensor.try_item::<i32>()).join())
            .unwrap()
            .unwrap_err();
        assert!(matches!(error, Error::StillPending { .. }));
        assert_says(&error.to_string(), &[&format!("time.rs:{line}:"), "5s", "synchronize"]);
        tensor
    });
    assert_eq!(tensor.item::<i32>(), 2);
}

#[test]
fn a_read_can_be_asked_once_a_frame() {
    alone(|| {
        let mut read = torch::arange(3).read::<i32>();
        torch::synchronize();
        assert_eq!(read.try_take().unwrap().unwrap(), [0, 1, 2]);
        assert!(read.try_take().is_none());
    });
}
