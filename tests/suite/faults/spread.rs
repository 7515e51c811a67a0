//! A fault reaches all that is computed from it, by every route, and nothing else.

use std::sync::Mutex;
use std::time::Duration;

use proptest::prelude::*;
use torch::prelude::*;
use torch::{Device, Error};

use super::{fault_of, floats, ints};
use crate::embedding::Host;
use crate::support::{alone, assert_says, counted, seeded};

#[derive(Clone, Copy, Debug)]
enum Step {
    /// One register becomes a row of another, or of none.
    Pick(usize, usize, bool),
    Add(usize, usize, usize),
    Overwrite(usize, usize),
    Patch(usize, usize),
    Reset(usize),
}

#[derive(Clone, Copy, Debug)]
enum Route {
    Ops,
    Scope,
    Job,
    Encoder,
    DroppedEncoder,
    Replay,
}

const REGISTERS: usize = 4;

/// Each register's value, or `None` if it has a fault.
type Model = [Option<f32>; REGISTERS];

fn apply(model: &mut Model, step: Step) {
    match step {
        Step::Pick(to, from, is_right) => model[to] = model[from].filter(|_| is_right),
        Step::Add(to, a, b) => model[to] = model[a].zip(model[b]).map(|(a, b)| a + b),
        Step::Overwrite(to, from) => model[to] = model[from].map(|it| it + 1.0),
        Step::Patch(to, from) => model[to] = model[to].and(model[from]),
        Step::Reset(to) => model[to] = Some(1.0),
    }
}

/// A register has two elements, of which the model follows the first.
fn run(registers: &[Param], steps: &[Step]) {
    let get = |at: usize| registers[at].tensor();
    for &step in steps {
        match step {
            Step::Pick(to, from, is_right) => {
                registers[to].assign(get(from).gather(0, ints(&[0, if is_right { 1 } else { 2 }])));
            }
            Step::Add(to, a, b) => registers[to].assign(get(a) + get(b)),
            Step::Overwrite(to, from) => registers[to].assign(get(from) + 1),
            Step::Patch(to, from) => registers[to].assign_at(0, 0, get(from).select(0, 0)),
            Step::Reset(to) => registers[to].assign(1),
        }
    }
}

fn send(registers: &[Param], steps: &[Step], route: Route, host: &Host, device: &Device) {
    match route {
        Route::Ops => run(registers, steps),
        Route::Scope => scope!({ run(registers, steps) }),
        Route::Job => {
            let mut job = torch::job(|| run(registers, steps)).unwrap();
            while job.advance(Duration::ZERO).unwrap().is_none() {}
        }
        Route::Encoder | Route::DroppedEncoder => {
            let mut encoder = host.encoder();
            device.record(&mut encoder, || run(registers, steps));
            if matches!(route, Route::Encoder) {
                host.submit(encoder);
            }
        }
        Route::Replay => {
            let mut capture = torch::capture(&[], |_| (run(registers, steps), []).1).unwrap();
            capture.replay(&[]).unwrap();
        }
    }
}

#[test]
fn a_fault_spoils_what_is_computed_from_it_and_nothing_else() {
    let at = || 0..REGISTERS;
    let step = prop_oneof![
        (at(), at(), any::<bool>()).prop_map(|(to, from, is_right)| Step::Pick(to, from, is_right)),
        (at(), at(), at()).prop_map(|(to, a, b)| Step::Add(to, a, b)),
        (at(), at()).prop_map(|(to, from)| Step::Overwrite(to, from)),
        (at(), at()).prop_map(|(to, from)| Step::Patch(to, from)),
        at().prop_map(Step::Reset),
    ];
    use Route::*;
    let route = proptest::sample::select(&[Ops, Scope, Job, Encoder, DroppedEncoder, Replay][..]);
    let batch = (proptest::collection::vec(step, 1..5), route, proptest::option::of(at()));
    let host = Host::plain();
    let device = host.share();
    proptest!(seeded(60), |(batches in proptest::collection::vec(batch, 1..7))| device.with(|| {
        let registers = [(); REGISTERS].map(|()| Param::buffer(torch::ones([2])));
        let mut model: Model = [Some(1.0); REGISTERS];
        let check = |model: &Model, at: usize| match (registers[at].tensor().try_to_vec::<f32>(), model[at]) {
            (Ok(real), Some(expected)) => assert_eq!(real[0], expected),
            (Err(Error::Fault(fault)), None) => assert_eq!(fault.value, 2.0),
            (real, expected) => panic!("register {at} is {real:?}, not {expected:?}"),
        };
        for (steps, route, read) in &batches {
            send(&registers, steps, *route, &host, &device);
            if !matches!(route, DroppedEncoder) {
                steps.iter().for_each(|&step| apply(&mut model, step));
            }
            read.iter().for_each(|&at| check(&model, at));
        }
        (0..REGISTERS).for_each(|at| check(&model, at));
    }));
}

#[test]
fn a_fault_that_is_never_read_is_taken_once() {
    let host = Host::plain();
    let device = host.share();
    device.with(|| {
        let (table, name) = (floats(&[1.0, 2.0]), "node 7".into());
        let mut encoder = host.encoder();
        let drawn = device.record(&mut encoder, || {
            torch::labelled(&name, || table.gather(0, ints(&[5]))).export().unwrap()
        });
        host.submit(encoder);
        let frames = std::iter::repeat_with(|| (host.wait(), device.take_faults()).1);
        let faults = frames.take(5).flatten().collect::<Vec<_>>();
        assert_eq!(faults.len(), 1);
        assert_says(&faults[0].to_string(), &["`node 7`", "gather", file!(), "index 5"]);
        drop(drawn);

        let [read, unread] = [6, 7].map(|at| table.gather(0, ints(&[at])));
        device.synchronize();
        assert_eq!(fault_of(&read).value, 6.0);
        assert_eq!(device.take_faults().iter().map(|it| it.value).collect::<Vec<_>>(), [7.0]);
        assert_eq!(fault_of(&unread).value, 7.0);
        assert!(device.take_faults().is_empty());
    });
}

#[test]
fn each_replay_and_each_thread_has_its_own_faults() {
    alone(|| {
        let (table, device) = (floats(&[1.0, 2.0]), torch::Device::current().unwrap());
        std::thread::scope(|threads| {
            for thread in 0..3 {
                let (table, device) = (&table, &device);
                threads.spawn(move || {
                    device.with(|| {
                        let pick = |inputs: &[Tensor]| [table.gather(0, &inputs[0])];
                        let mut capture = torch::capture(&[("at", &ints(&[0]))], pick).unwrap();
                        for round in 0..30 {
                            let at = if (round + thread) % 4 == 0 { 10 + thread } else { 1 };
                            let result = &capture.replay(&[&ints(&[at])]).unwrap()[0];
                            match result.try_item::<f32>() {
                                Err(Error::Fault(fault)) => assert_eq!(fault.value, f64::from(at)),
                                other => assert_eq!((other.unwrap(), at), (2.0, 1)),
                            }
                        }
                    });
                });
            }
        });
    });
}

#[test]
fn checks_that_pass_cost_a_warm_loop_no_buffer_and_no_submit() {
    alone(|| {
        let (mut state, at) = (floats(&[1.0, 2.0]), ints(&[1, 0]));
        let mut turn = || scope!({ state.assign(lift!(state).gather(0, &at)) });
        (0..3).for_each(|_| turn());
        // More than the table of faults has entries for.
        let buffers = torch::memory_stats().device_allocs;
        let counts = counted(|| (0..5000).for_each(|_| turn()));
        assert_eq!((counts.submits, torch::memory_stats().device_allocs), (5000, buffers));
        assert_eq!(state.to_vec::<f32>(), [2.0, 1.0]);
    });
}

#[test]
fn a_scope_may_have_more_checks_than_the_table_has_entries() {
    alone(|| {
        let x = ints(&[1]);
        let [right, wrong] = scope!(<x> {
            let right = (0..2500).fold(x, |x, _| x.fault_where(false, 0, "never"));
            let wrong = (0..2500).fold(x, |x, at| x.fault_where(at == 2400, at, "once"));
            escape!([right, wrong])
        });
        assert_eq!((right.item::<i32>(), fault_of(&wrong).value), (1, 2400.0));
    });
}

#[test]
fn a_fault_in_every_frame_is_logged_once_and_keeps_no_more_than_a_bound() {
    static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let hook = |record: &log::Record| {
        if record.level() == log::Level::Error && record.target() == "torch" {
            LOGGED.lock().unwrap().push(record.args().to_string());
        }
    };
    crate::adapter::with_logger(hook, || {
        let (table, at) = (floats(&[1.0]), ints(&[4]));
        (0..300).for_each(|_| drop(table.gather(0, &at)));
        torch::synchronize();
        let logged = LOGGED.lock().unwrap().clone();
        assert_eq!((logged.len(), table.device().take_faults().len()), (1, 256));
        assert_says(&logged[0], &["gather", file!(), "index 4"]);
    });
}
