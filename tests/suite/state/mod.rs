//! Work that fails, is cancelled or is dropped leaves every earlier tensor whole: its writes have all
//! happened, or none has.

mod dry_runs;
mod encoders;
mod model;

use torch::Error;
use torch::prelude::*;

use crate::embedding::Host;
use crate::support::alone;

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
