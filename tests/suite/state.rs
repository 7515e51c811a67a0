//! A parameter, its gradient and its optimiser through every way in which work can end, against a plain
//! model of what the manual promises.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use proptest::prelude::*;
use torch::checkpoint::Checkpoint;
use torch::prelude::*;
use torch::{Device, Error};

use crate::embedding::Host;
use crate::support::{alone, assert_within, seeded};

const RATE: f64 = 0.25;
const MOMENTUM: f64 = 0.5;

#[derive(Clone, Copy, Debug)]
enum Work {
    /// The loss is half the squared distance from this number.
    Backward(i8),
    Clip,
    Step,
    ZeroGrad,
    Assign(i8),
    AssignFirst(i8),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Runs,
    DryRun,
    OverBudget,
    OutOfMemory,
    Panics,
    JobFinishes,
    JobIsCancelled,
    EncoderIsSubmitted,
    EncoderIsDropped,
}

#[derive(Clone, Debug)]
enum Event {
    Scope(Vec<Work>, Fate),
    Save,
    Load,
}

/// `None` for a tensor that has no value.
type Pair = Option<[f64; 2]>;

#[derive(Clone, Copy, Debug)]
struct Model {
    weight: Pair,
    velocity: Pair,
    grad: Option<Pair>,
}

impl Model {
    /// With `lost`, whatever it writes has no value. It tells whether it read anything that had none.
    fn apply(&mut self, work: Work, lost: bool) -> bool {
        let mut is_tainted = false;
        let mut mix = |a: Pair, b: Pair, f: &dyn Fn(f64, f64) -> f64| {
            is_tainted |= a.and(b).is_none();
            a.zip(b).map(|(a, b)| [f(a[0], b[0]), f(a[1], b[1])]).filter(|_| !lost)
        };
        let zeros = Some([0.0; 2]);
        match (work, self.grad) {
            (Work::Backward(target), grad) => {
                let add = |sum, weight| sum + weight - f64::from(target);
                self.grad = Some(mix(grad.unwrap_or(zeros), self.weight, &add));
            }
            (Work::Clip, Some(grad)) => {
                self.grad = Some(mix(grad, zeros, &|it, _| it.clamp(-1.0, 1.0)))
            }
            (Work::Step, Some(grad)) => {
                self.velocity =
                    mix(self.velocity, grad, &|velocity, grad| MOMENTUM * velocity + grad);
                let velocity = if lost { zeros } else { self.velocity };
                self.weight =
                    mix(self.weight, velocity, &|weight, velocity| weight - RATE * velocity);
            }
            (Work::Clip | Work::Step, None) => {}
            (Work::ZeroGrad, _) => self.grad = None,
            (Work::Assign(value), _) => self.weight = mix(zeros, zeros, &|_, _| value.into()),
            (Work::AssignFirst(value), _) => {
                self.weight = mix(self.weight, zeros, &|old, _| old)
                    .map(|[_, second]| [value.into(), second]);
            }
        }
        is_tainted
    }
}

struct Real {
    weight: Param,
    optimizer: optim::Sgd,
}

impl Real {
    /// It gives a new tensor, so that every scope needs memory.
    fn record(&mut self, works: &[Work]) -> Tensor {
        for &work in works {
            match work {
                Work::Backward(target) => {
                    scope!({
                        ((lift!(self.weight) - i32::from(target)).square().sum() * 0.5).backward()
                    })
                }
                Work::Clip => optim::clip_grad_value(&self.weight, 1.0),
                Work::Step => self.optimizer.step(),
                Work::ZeroGrad => self.optimizer.zero_grad(),
                Work::Assign(value) => self.weight.assign(i32::from(value)),
                Work::AssignFirst(value) => self.weight.assign_at(0, 0, i32::from(value)),
            }
        }
        Tensor::ones([64])
    }

    /// Whether the work was taken on, and whether it was then done.
    fn run(&mut self, works: &[Work], fate: Fate, host: &Host, device: &Device) -> (bool, bool) {
        let mut attempt = || try_scope!({ self.record(works) });
        let outcome = match fate {
            Fate::Runs => attempt().is_ok(),
            Fate::DryRun => {
                drop(torch::dry_run(attempt));
                false
            }
            Fate::OverBudget => try_scope!(budget = 0, { self.record(works) }).is_ok(),
            Fate::OutOfMemory => {
                device.fail_allocations_after(Some(0));
                let outcome = attempt();
                device.fail_allocations_after(None);
                outcome.is_ok()
            }
            Fate::Panics => {
                let fail = || {
                    scope!({
                        self.record(works);
                        resume_unwind(Box::new(()))
                    })
                };
                catch_unwind::<_, ()>(AssertUnwindSafe(fail)).is_ok()
            }
            Fate::JobFinishes | Fate::JobIsCancelled => {
                let Ok(mut job) = torch::job(|| self.record(works)) else { return (false, false) };
                let mut slices = std::iter::repeat_with(|| job.advance(Duration::ZERO));
                let mut finish = || slices.find_map(Result::transpose).unwrap().is_ok();
                return (true, fate == Fate::JobFinishes && finish());
            }
            Fate::EncoderIsSubmitted | Fate::EncoderIsDropped => {
                let mut encoder = host.encoder();
                let is_recorded = device.record(&mut encoder, attempt).is_ok();
                if fate == Fate::EncoderIsDropped {
                    return (is_recorded, false);
                }
                host.submit(encoder);
                is_recorded
            }
        };
        (outcome, outcome)
    }

    fn assert_is(&self, model: &Model) {
        let velocity = self.optimizer.state_dict()[0].1.tensor();
        assert_eq!(self.weight.grad().is_some(), model.grad.is_some(), "whether it has a gradient");
        let grad =
            self.weight.grad().zip(model.grad).map(|(real, model)| ("gradient", real, model));
        let state = [
            ("weight", self.weight.tensor(), model.weight),
            ("velocity", velocity, model.velocity),
        ];
        for (what, real, model) in state.into_iter().chain(grad) {
            match (real.try_to_vec(), model) {
                (Ok(real), Some(model)) => assert_within(what, &real, &model, 1e-4),
                (Err(Error::Cancelled { .. } | Error::Discarded { .. }), None) => {}
                (real, model) => panic!("the {what} is {real:?}, not {model:?}"),
            }
        }
    }
}

fn follow(events: &[Event], host: &Host, device: &Device) {
    let weight = Param::new(torch::tensor(&[1.0f32, -2.0], [2]));
    let mut real = Real { optimizer: optim::Sgd::new(&weight, RATE).momentum(MOMENTUM), weight };
    let mut model = Model { weight: Some([1.0, -2.0]), velocity: Some([0.0; 2]), grad: None };
    let (folder, mut saved) = (tempfile::tempdir().unwrap(), None);
    let path = folder.path().join("state.safetensors");
    for event in [Event::Save].iter().chain(events) {
        let checkpoint = Checkpoint::new(&real.weight).optimizer(&real.optimizer);
        match event {
            Event::Save => {
                let is_whole = model.weight.and(model.velocity).is_some();
                assert_eq!(checkpoint.save(&path).is_ok(), is_whole);
                saved = Some(model).filter(|_| is_whole).or(saved);
            }
            Event::Load => {
                checkpoint.load(&path).unwrap();
                model = Model { grad: model.grad, ..saved.unwrap() };
            }
            Event::Scope(works, fate) => {
                let (is_taken, is_done) = real.run(works, *fate, host, device);
                let mut trial = model;
                let reads_a_loss =
                    works.iter().fold(false, |any, &work| trial.apply(work, false) | any);
                let may_run =
                    matches!(fate, Fate::Runs | Fate::JobFinishes | Fate::EncoderIsSubmitted);
                assert!(is_done == may_run || (reads_a_loss && !is_done), "{fate:?}");
                if is_taken {
                    works.iter().for_each(|&work| _ = model.apply(work, !is_done));
                }
            }
        }
        real.assert_is(&model);
    }
}

fn event() -> impl Strategy<Value = Event> {
    use Fate::*;
    let work = prop_oneof![
        3 => (-3i8..4).prop_map(Work::Backward),
        1 => Just(Work::Clip),
        2 => Just(Work::Step),
        2 => Just(Work::ZeroGrad),
        1 => (-3i8..4).prop_map(Work::Assign),
        1 => (-3i8..4).prop_map(Work::AssignFirst),
    ];
    #[rustfmt::skip]
    let fate = proptest::sample::select(&[
        Runs, Runs, Runs, DryRun, OverBudget, OutOfMemory, Panics, JobFinishes, JobIsCancelled, EncoderIsSubmitted,
        EncoderIsDropped,
    ][..]);
    let scope = (proptest::collection::vec(work, 1..5), fate);
    prop_oneof![
        8 => scope.prop_map(|(works, fate)| Event::Scope(works, fate)),
        1 => Just(Event::Save),
        2 => Just(Event::Load),
    ]
}

#[test]
fn nothing_is_lost_and_nothing_wrong_is_ok() {
    let host = Host::plain();
    let device = host.share();
    proptest!(seeded(100), |(events in proptest::collection::vec(event(), 1..16))| {
        device.with(|| torch::assert_no_leaks(|| follow(&events, &host, &device)));
    });
}

#[test]
fn what_a_later_encoder_computes_from_a_dropped_one_has_no_value() {
    let host = Host::plain();
    let device = host.share();
    device.with(|| {
        let [mut first, mut second, mut third] = [(); 3].map(|()| host.encoder());
        let source = device.record(&mut first, || torch::ones([4]) + 1);
        let (derived, read) = device.record(&mut second, || (&source * 2, source.read::<f32>()));
        let (further, apart) = device.record(&mut third, || (derived.sum(), torch::ones([1])));
        drop(first);
        host.submit(second);
        host.submit(third);
        for outcome in [derived.try_to_vec(), further.try_to_vec(), pollster::block_on(read)] {
            assert!(matches!(outcome, Err(Error::Discarded { .. })), "{outcome:?}");
        }
        assert_eq!(apart.item::<f32>(), 1.0);
    });
}

#[test]
fn every_kind_of_failed_value_can_be_overwritten_whole() {
    alone(|| {
        let failures: [fn() -> Tensor; 3] = [
            || {
                let mut kept = None;
                drop(torch::job(|| kept = Some(torch::ones([1, 2]))));
                kept.unwrap()
            },
            || {
                let mut kept = None;
                drop(torch::dry_run(|| kept = Some(torch::ones([1, 2]))));
                kept.unwrap()
            },
            || {
                let mut kept = None;
                try_scope!(budget = 0, { kept = Some(Tensor::ones([1, 2])) }).unwrap_err();
                kept.unwrap()
            },
        ];
        let routes: [fn(Tensor, &Tensor) -> Tensor; 4] = [
            |mut failed, new| (failed.assign(new), failed).1,
            |mut failed, new| (failed.assign_at(0, 0, new.squeeze(0)), failed).1,
            |failed, new| {
                let param = Param::new(failed);
                param.load_state_dict(&Param::new(new.clone()).state_dict());
                param.tensor()
            },
            |failed, new| {
                let param = Param::buffer(failed);
                let mut write =
                    torch::capture(&[("new", new)], |new| (param.assign(&new[0] * 1), []).1)
                        .unwrap();
                write.replay(&[new]).unwrap();
                param.tensor()
            },
        ];
        let new = torch::tensor(&[3.0f32, 4.0], [1, 2]);
        for fail in failures {
            assert!(fail().try_to_vec::<f32>().is_err());
            routes
                .iter()
                .for_each(|route| assert_eq!(route(fail(), &new).to_vec::<f32>(), [3.0, 4.0]));
        }
    });
}

#[test]
fn gradients_from_several_threads_add_up() {
    let params = [1.0, 2.0].map(|value| Param::new(torch::full([3], value)));
    std::thread::scope(|threads| {
        for thread in 0..4 {
            let (first, second) = (&params[thread % 2], &params[1 - thread % 2]);
            threads.spawn(move || {
                for round in 0..50 {
                    let budget = if round % 5 == 0 { 0 } else { u64::MAX };
                    let outcome = try_scope!(budget = budget, {
                        (lift!(first) * second).sum().backward();
                        std::thread::yield_now();
                        Tensor::ones([1])
                    });
                    assert_eq!(outcome.is_ok(), budget > 0);
                }
            });
        }
    });
    assert_eq!(params.map(|it| it.grad().unwrap().to_vec::<f32>()), [[320.0; 3], [160.0; 3]]);
}
