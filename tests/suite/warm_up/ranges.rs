//! After a ranged warm-up, no size in the range compiles anything.

use std::sync::Mutex;

use torch::prelude::*;
use torch::{Device, LateCompilePolicy, warm_up, warm_up_in_parallel};

use super::frames;
use crate::support::{alone, assert_says, counted, held};

const SIGHT: usize = 24;

struct Policy([nn::Linear; 3]);

impl Policy {
    fn new() -> Self {
        Self([(SIGHT, 64), (64, 64), (64, 5)].map(|(from, to)| nn::Linear::new(from, to)))
    }

    #[scoped(try)]
    fn choose(&self, seen: &Tensor) -> torch::Result<Tensor> {
        let [first, second, head] = &self.0;
        let logits = head.forward(second.forward(first.forward(seen).relu()).relu());
        Ok(escape!(logits.softmax(1).multinomial(1, true)))
    }

    fn rehearse(&self, agents: usize) -> torch::Result<Tensor> {
        self.choose(&torch::zeros([agents, SIGHT]))
    }

    fn play(&self, agents: usize) {
        let seen = torch::tensor(&vec![0.5f32; agents * SIGHT], [agents, SIGHT]);
        assert_eq!(self.choose(&seen).unwrap().shape(), [agents, 1]);
    }
}

fn forbid_late_compiles() {
    Device::current().unwrap().set_late_compile_policy(LateCompilePolicy::Forbid);
}

#[test]
fn the_ends_of_a_range_are_not_enough_and_the_range_is() {
    alone(|| {
        let policy = Policy::new();
        warm_up([1, 130], |agents| policy.rehearse(agents)).finish().unwrap();
        let before = held();
        let progress = warm_up(1..=130, |agents| policy.rehearse(agents)).finish().unwrap();
        assert!(progress.kernels > 0 && progress.sizes_done == 130 && held() == before);
        assert_eq!(
            counted(|| (1..=130).for_each(|agents| policy.play(agents))).pipelines_compiled,
            0
        );
    });
}

#[test]
#[ignore = "it takes ten minutes without a GPU"]
fn a_policy_compiles_nothing_from_1_to_20_000_agents() {
    alone(|| {
        let policy = Policy::new();
        let progress = warm_up_in_parallel(1..=20_000, |agents| policy.rehearse(agents)).finish();
        println!("{:?}", progress.unwrap());
        forbid_late_compiles();
        (1..=20_000).for_each(|agents| policy.play(agents));
    });
}

#[test]
fn a_kernel_that_one_combination_alone_needs_is_found() {
    #[scoped]
    fn work(x: &Tensor) -> Tensor {
        escape!(if x.shape() == [7, 24] { x.sin().sum_dim(0, false) } else { x.sum_dim(1, false) })
    }
    alone(|| {
        let (sizes, seen) = ((1..=9, (8..=40).step_by(8)), Mutex::new(Vec::new()));
        let rehearse = |(rows, cols)| {
            seen.lock().unwrap().push((rows, cols));
            work(&torch::zeros([rows, cols]))
        };
        warm_up_in_parallel(sizes, rehearse).finish().unwrap();
        let mut seen = seen.into_inner().unwrap();
        seen.sort();
        let all = (1..=9).flat_map(|rows| [8, 16, 24, 32, 40].map(|cols| (rows, cols)));
        assert_eq!(seen, Vec::from_iter(all));

        forbid_late_compiles();
        for (rows, cols) in seen {
            let sums = work(&torch::tensor(&vec![1.0f32; rows * cols], [rows, cols]));
            let expected = if (rows, cols) == (7, 24) { 7.0 * 1f32.sin() } else { cols as f32 };
            assert!((sums.to_vec::<f32>()[0] - expected).abs() < 1e-2);
        }
    });
}

#[test]
fn a_training_step_is_warmed_up_a_size_a_frame_and_learns_nothing() {
    alone(|| {
        let weight = Param::new(torch::tensor(&[1.0f32; 8], [4, 2]));
        let mut optimizer = optim::Sgd::new(&weight, 0.25);
        let mut step = |x: &Tensor| {
            scope!(<x> {
                x.matmul(lift!(weight)).sum().backward();
                optimizer.step();
                optimizer.zero_grad();
            });
        };
        let all = frames(&mut warm_up(1..6, |batch| step(&torch::zeros([batch, 4]))));
        assert_eq!(Vec::from_iter(all[..5].iter().map(|it| it.sizes_done)), [1, 2, 3, 4, 5]);
        forbid_late_compiles();
        (1..6).for_each(|batch| step(&torch::tensor(&vec![1.0f32; 4 * batch], [batch, 4])));
        assert_eq!(weight.tensor().to_vec::<f32>(), [1.0 - 0.25 * 15.0; 8]);
    });
}

#[test]
fn it_starts_again_when_tuning_has_chosen_anew() {
    alone(|| {
        let (device, x) = (Device::current().unwrap(), torch::ones([4]));
        let mut warming = warm_up(1..=4, |length| torch::zeros([length]).exp());
        let mut advance = || warming.advance(Default::default()).unwrap().sizes_done;
        assert_eq!([advance(), advance()], [1, 2]);
        device.tune(|| x.sum()).unwrap();
        assert_eq!(advance(), 1);
    });
}

#[test]
fn an_error_names_its_size_and_ends_the_warm_up() {
    #[scoped(try, budget = 4096)]
    fn work(x: &Tensor) -> torch::Result<Tensor> {
        Ok(escape!(x.exp()))
    }
    alone(|| {
        let mut warming = warm_up([8, 2000, 16], |length| work(&torch::zeros([length])));
        let error = warming.finish().unwrap_err().to_string();
        assert_says(&error, &["at the size 2000", "over budget"]);
        assert_eq!(warming.advance(Default::default()).unwrap_err().to_string(), error);

        let refusal = |outcome: torch::Result<_>| outcome.unwrap_err().to_string();
        assert_says(&refusal(warm_up((1..9, 5..5), |_| ()).finish()), &["is empty"]);
        assert_says(&refusal(warm_up((1..usize::MAX, 1..9), |_| ()).finish()), &["step_by"]);
    });
}

#[test]
fn a_write_is_covered_in_place_and_while_its_old_contents_are_shared() {
    alone(|| {
        let mut state = torch::tensor(&[1.0f32; 8], [8]);
        let fade = |state: &mut Tensor, x: &Tensor| scope!(<x> { state.assign(x.sum() * &*state) });
        warm_up(1..4, |length| fade(&mut state, &torch::zeros([length]))).finish().unwrap();
        forbid_late_compiles();
        let x = torch::tensor(&[1.0f32; 2], [2]);
        let copies = [false, true].map(|is_shared| {
            let _clone = is_shared.then(|| state.clone());
            counted(|| fade(&mut state, &x)).writes_not_in_place
        });
        assert_eq!((copies, state.to_vec::<f32>()), ([0, 1], vec![4.0; 8]));
    });
}

#[test]
fn a_budget_that_only_a_write_in_place_is_within_does_not_end_a_warm_up() {
    alone(|| {
        let mut state = torch::ones([4096]);
        let mut fade = || scope!(budget = 1024, { state.assign(lift!(state) * 0.5) });
        warm_up([1], |_| fade()).finish().unwrap();
        forbid_late_compiles();
        fade();
    });
}

#[test]
fn a_job_is_covered_if_the_function_starts_one() {
    alone(|| {
        let net = nn::Linear::new(4, 2);
        let mut adam = optim::Adam::new(&net, 0.1);
        let mut start = |x: &Tensor| {
            torch::job(|| {
                scope!(<x> { net.forward(x).sum().backward() });
                adam.step();
                adam.zero_grad();
            })
        };
        warm_up(1..4, |batch| start(&torch::zeros([batch, 4]))).finish().unwrap();
        forbid_late_compiles();
        for batch in 1..4 {
            let mut job = start(&torch::tensor(&vec![1.0f32; 4 * batch], [batch, 4])).unwrap();
            while job.advance(std::time::Duration::from_secs(1)).unwrap().is_none() {}
        }
    });
}
