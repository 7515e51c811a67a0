//! A parameter, its optimiser, a schedule, a mode and a loss scaler, called and replayed, through every way
//! in which work can end. A plain model says what they must hold after each.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use proptest::prelude::*;
use torch::checkpoint::Checkpoint;
use torch::prelude::*;
use torch::{Capture, Device, Error};

use crate::embedding::Host;
use crate::support::seeded;

const MOMENTUM: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
enum Work {
    /// The loss is half the squared distance from this number. In training mode the weight is dropped out.
    Backward(i8),
    Clip,
    Step,
    ZeroGrad,
    Assign(i8),
    AssignFirst(i8),
    /// A whole step through the scaler, whose gradient may overflow.
    Scaled(i8, bool),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    Queue,
    DryRun,
    OverBudget,
    Panic,
    /// On the queue, with each allocation failing in turn.
    Starved,
    /// The same in an encoder, which is submitted whether or not the work failed.
    StarvedEncoder,
    /// The same in a job, which is cancelled at the failure.
    StarvedJob,
    /// A job that is cancelled after this many slices, unless it has finished.
    Job(u8),
    /// The same with a slice in each frame. A bit says of each frame whether it is dropped.
    Frames(u8, u8),
    Encoder,
    DroppedEncoder,
}

#[derive(Clone, Debug)]
enum Event {
    Call(Vec<Work>, Route),
    Capture(Vec<Work>),
    Replay(Route),
    SetRate(u8),
    Train(bool),
    Save,
    Load,
}

type Pair = [f64; 2];

#[derive(Clone, Copy, Debug)]
struct Model {
    weight: Pair,
    velocity: Pair,
    grad: Option<Pair>,
    /// The scale, and the good steps since it changed.
    scaler: Pair,
    rate: f64,
    is_training: bool,
}

impl Model {
    fn apply(&mut self, work: Work) {
        let each = |f: &dyn Fn(usize) -> f64| [f(0), f(1)];
        match (work, self.grad) {
            (Work::Backward(target), grad) => {
                let slope = |at: usize| {
                    if self.is_training { 0.0 } else { self.weight[at] - f64::from(target) }
                };
                self.grad = Some(each(&|at| grad.unwrap_or_default()[at] + slope(at)));
            }
            (Work::Clip, Some(grad)) => self.grad = Some(grad.map(|it| it.clamp(-1.0, 1.0))),
            (Work::Step, Some(grad)) => {
                self.velocity = each(&|at| MOMENTUM * self.velocity[at] + grad[at]);
                self.weight = each(&|at| self.weight[at] - self.rate * self.velocity[at]);
            }
            (Work::Clip | Work::Step, None) => {}
            (Work::ZeroGrad, _) => self.grad = None,
            (Work::Assign(value), _) => self.weight = [value.into(); 2],
            (Work::AssignFirst(value), _) => self.weight[0] = value.into(),
            (Work::Scaled(_, true), _) => {
                (self.grad, self.scaler) = (None, [self.scaler[0] / 2.0, 0.0])
            }
            (Work::Scaled(target, false), _) => {
                self.grad = Some(self.weight.map(|it| it - f64::from(target)));
                [Work::Step, Work::ZeroGrad].into_iter().for_each(|work| self.apply(work));
                let [scale, streak] = self.scaler;
                self.scaler = if streak == 1.0 { [2.0 * scale, 0.0] } else { [scale, 1.0] };
            }
        }
    }

    fn after(mut self, works: &[Work]) -> Self {
        works.iter().for_each(|&work| self.apply(work));
        self
    }

    fn numbers(&self) -> Vec<f64> {
        [self.weight, self.velocity, self.scaler].into_iter().chain(self.grad).flatten().collect()
    }
}

struct Trainer {
    weight: Param,
    dropout: nn::Dropout,
    optimizer: optim::Sgd,
    scaler: optim::GradScaler,
}

impl Trainer {
    fn work(&mut self, work: Work) {
        match work {
            Work::Backward(target) => scope!({
                let distance = self.dropout.forward(lift!(self.weight)) - i32::from(target);
                (distance.square().sum() * 0.5).backward();
            }),
            Work::Clip => optim::clip_grad_value(&self.weight, 1.0),
            Work::Step => self.optimizer.step(),
            Work::ZeroGrad => self.optimizer.zero_grad(),
            Work::Assign(value) => self.weight.assign(i32::from(value)),
            Work::AssignFirst(value) => self.weight.assign_at(0, 0, i32::from(value)),
            Work::Scaled(target, overflows) => scope!({
                self.optimizer.zero_grad();
                let loss = (lift!(self.weight) - i32::from(target)).square().sum();
                self.scaler.scale(loss * if overflows { f32::INFINITY } else { 0.5 }).backward();
                self.scaler.step(&mut self.optimizer);
                self.scaler.update();
                self.optimizer.zero_grad();
            }),
        }
    }

    /// Each work is a run of its own if they are to be `apart`. The new tensor makes the last one need memory.
    fn call(&mut self, works: &[Work], apart: bool) -> torch::Result<Tensor> {
        try_scope!({
            for &work in works {
                if apart { try_scope!({ self.work(work) })? } else { self.work(work) }
            }
            Tensor::ones([64])
        })
    }

    fn numbers(&self) -> Vec<f64> {
        let scaler = self.scaler.state_dict();
        let state =
            [&self.optimizer.state_dict()[0], &scaler[0], &scaler[1]].map(|(_, it)| it.tensor());
        let all = [self.weight.tensor()].into_iter().chain(state).chain(self.weight.grad());
        all.flat_map(|it| it.to_dtype(DType::F32).to_vec::<f64>()).collect()
    }

    fn is(&self, model: &Model) -> bool {
        let (real, model) = (self.numbers(), model.numbers());
        real.len() == model.len()
            && real.iter().zip(model).all(|(a, b)| (a - b).abs() <= 1e-4 * (1.0 + b.abs()))
    }
}

/// What has to have become of some work.
#[derive(Debug, PartialEq)]
enum Done {
    Yes,
    No,
    /// It was a job that was stopped on its way.
    Either,
}

struct Frame<'a> {
    host: &'a Host,
    device: &'a Device,
}

impl Frame<'_> {
    fn run<R>(&self, is_dropped: bool, f: impl FnOnce() -> R) -> R {
        let mut encoder = self.host.encoder();
        let result = self.device.record(&mut encoder, f);
        if !is_dropped {
            self.host.submit(encoder);
        }
        result
    }

    /// `work` is told whether it is in a job. With `starved`, that allocation and all later ones fail.
    fn send(
        &self,
        route: Route,
        starved: u64,
        work: &mut dyn FnMut(bool) -> torch::Result<()>,
    ) -> torch::Result<Done> {
        let job = |work: &mut dyn FnMut(bool) -> torch::Result<()>,
                   slices: u8,
                   dropped: Option<u8>| {
            let mut taken = Ok(());
            let mut job = torch::job(|| taken = work(true))?;
            taken?;
            for at in 0..slices {
                let is_dropped = dropped.is_some_and(|bits| bits >> (at % 8) & 1 != 0);
                let mut advance = || job.advance(Duration::ZERO);
                match if dropped.is_some() { self.run(is_dropped, advance) } else { advance() } {
                    Ok(None) => {}
                    Ok(Some(())) if !is_dropped => return Ok(Done::Yes),
                    Ok(Some(())) => return Ok(Done::Either),
                    Err(error) if at == 0 => return Err(error),
                    Err(Error::OutOfMemory { .. }) => return Ok(Done::Either),
                    Err(error) => panic!("{error}"),
                }
            }
            Ok(if slices == 0 { Done::No } else { Done::Either })
        };
        if matches!(route, Route::Starved | Route::StarvedEncoder | Route::StarvedJob) {
            torch::empty_cache();
            self.device.fail_allocations_after(Some(starved));
        }
        let outcome = match route {
            Route::Queue | Route::Starved => work(false).map(|()| Done::Yes),
            Route::DryRun => torch::dry_run(|| work(false)).result.map(|()| Done::No),
            Route::OverBudget => {
                try_scope!(budget = 0, { work(false) }).and_then(|it| it).map(|()| Done::Yes)
            }
            Route::Panic => unreachable!("only a call can panic"),
            Route::Encoder | Route::StarvedEncoder => {
                self.run(false, || work(false)).map(|()| Done::Yes)
            }
            Route::DroppedEncoder => self.run(true, || work(false)).map(|()| Done::No),
            Route::StarvedJob => job(work, u8::MAX, None),
            Route::Job(slices) => job(work, slices, None),
            Route::Frames(slices, dropped) => job(work, slices, Some(dropped)),
        };
        self.device.fail_allocations_after(None);
        outcome
    }
}

fn follow(events: &[Event], frame: &Frame) {
    let weight = Param::new(torch::tensor(&[1.0f32, -2.0], [2]));
    let optimizer = optim::Sgd::new(&weight, 0.25).momentum(MOMENTUM);
    let scaler = optim::GradScaler::new().init_scale(4.0).growth_interval(2);
    let mut real = Trainer { weight, dropout: nn::Dropout::new(1.0), optimizer, scaler };
    real.dropout.eval();
    let mut model = Model {
        weight: [1.0, -2.0],
        velocity: [0.0; 2],
        grad: None,
        scaler: [4.0, 0.0],
        rate: 0.25,
        is_training: false,
    };
    let (folder, mut saved) = (tempfile::tempdir().unwrap(), model);
    let path = folder.path().join("state.safetensors");
    let mut captured: Option<(Capture, &[Work], Model)> = None;
    for event in [Event::Save].iter().chain(events) {
        let checkpoint = Checkpoint::new(&real.weight).optimizer(&real.optimizer);
        match event {
            Event::Save => saved = checkpoint.save(&path).map(|()| model).unwrap(),
            Event::Load => {
                checkpoint.load(&path).unwrap();
                (model.weight, model.velocity) = (saved.weight, saved.velocity);
            }
            &Event::SetRate(step) => {
                model.rate = 0.5 / f64::from(step + 1);
                real.optimizer.set_lr(model.rate);
            }
            &Event::Train(is_training) => {
                model.is_training = is_training;
                if is_training { real.dropout.train() } else { real.dropout.eval() }
            }
            Event::Capture(works) => {
                let capture = torch::capture(&[], |_| [real.call(works, true).unwrap()]).unwrap();
                captured = Some((capture, works, model));
            }
            Event::Call(works, Route::Panic | Route::OverBudget) => {
                let mut call = || works.iter().for_each(|&work| real.work(work));
                assert!(
                    try_scope!(budget = 0, {
                        call();
                        Tensor::ones([64])
                    })
                    .is_err()
                );
                let fail = || {
                    scope!({
                        call();
                        resume_unwind(Box::new(()))
                    })
                };
                assert!(catch_unwind::<_, ()>(AssertUnwindSafe(fail)).is_err());
            }
            Event::Replay(route) if captured.is_none() || *route == Route::Panic => {}
            Event::Call(_, route) | Event::Replay(route) => {
                let (mut capture, works, then) = match (event, &mut captured) {
                    (Event::Call(works, _), _) => (None, &works[..], model),
                    (_, Some((capture, works, then))) => (Some(capture), *works, *then),
                    _ => unreachable!("there is a capture"),
                };
                for starved in 0.. {
                    let outcome = frame.send(*route, starved, &mut |in_a_job| match &mut capture {
                        Some(capture) => capture.replay(&[]).map(drop),
                        None => real.call(works, in_a_job).map(drop),
                    });
                    let has_mode = works.iter().any(|work| matches!(work, Work::Backward(_)));
                    let is_stale = has_mode && then.is_training != model.is_training;
                    let after = model.after(works);
                    match outcome {
                        Err(Error::OutOfMemory { .. }) if real.is(&model) => continue,
                        Err(Error::OverBudget { .. }) => assert_eq!(*route, Route::OverBudget),
                        Err(Error::Capture { .. }) => {
                            assert!(is_stale || then.grad.is_some() != model.grad.is_some())
                        }
                        Err(error) => panic!("{error}, with {:?} for {model:?}", real.numbers()),
                        Ok(_) if is_stale => panic!("a replay has the old mode"),
                        Ok(Done::Yes) => model = after,
                        Ok(Done::Either) if real.is(&after) => model = after,
                        Ok(Done::Either | Done::No) => {}
                    }
                    break;
                }
            }
        }
        assert!(real.is(&model), "after {event:?} it has {:?}, not {model:?}", real.numbers());
    }
}

fn event() -> impl Strategy<Value = Event> {
    use Route::*;
    let work = prop_oneof![
        3 => (-3i8..4).prop_map(Work::Backward),
        1 => Just(Work::Clip),
        3 => Just(Work::Step),
        2 => Just(Work::ZeroGrad),
        1 => (-3i8..4).prop_map(Work::Assign),
        1 => (-3i8..4).prop_map(Work::AssignFirst),
        2 => (-3i8..4, any::<bool>()).prop_map(|(target, overflows)| Work::Scaled(target, overflows)),
    ];
    let works = proptest::collection::vec(work, 1..5);
    let plain = [
        Queue,
        Queue,
        DryRun,
        OverBudget,
        Panic,
        Starved,
        StarvedEncoder,
        StarvedJob,
        Encoder,
        DroppedEncoder,
        DroppedEncoder,
    ];
    let route = prop_oneof![
        5 => proptest::sample::select(plain.to_vec()),
        1 => (0u8..8).prop_map(Job),
        2 => (1u8..12, any::<u8>()).prop_map(|(slices, dropped)| Frames(slices, dropped)),
    ];
    prop_oneof![
        6 => (works.clone(), route.clone()).prop_map(|(works, route)| Event::Call(works, route)),
        3 => works.prop_map(Event::Capture),
        6 => route.prop_map(Event::Replay),
        2 => (0u8..4).prop_map(Event::SetRate),
        1 => any::<bool>().prop_map(Event::Train),
        1 => Just(Event::Save),
        1 => Just(Event::Load),
    ]
}

#[test]
fn nothing_is_lost_and_nothing_wrong_is_ok() {
    let host = Host::plain();
    let frame = Frame { host: &host, device: &host.share() };
    proptest!(seeded(100), |(events in proptest::collection::vec(event(), 1..16))| {
        frame.device.with(|| torch::assert_no_leaks(|| follow(&events, &frame)));
    });
}
