//! Random streams of the user's own, wherever work can go.

use std::time::Duration;

use torch::prelude::*;
use torch::{Device, Error, Generator, wgpu};

use crate::support::{alone, assert_says, panic_of};

/// Every kind of random op.
#[scoped]
fn draw() -> Tensor {
    let ones = torch::ones([6]);
    let integers = [torch::randint(0..1000, [2]), torch::randperm(4), ones.multinomial(2, true)];
    let floats = [torch::rand([2]), torch::randn([2]), ones.dropout(0.5, true)];
    escape!(torch::cat(&[torch::cat(&integers, 0), torch::cat(&floats, 0)], 0))
}

fn numbers(of: &Tensor) -> Vec<f32> {
    of.to_vec()
}

/// What the first `N` calls of `draw` give from a seed.
fn sequence<const N: usize>(seed: u64) -> [Vec<f32>; N] {
    Generator::new(seed).with(|| [(); N].map(|()| numbers(&draw())))
}

#[test]
fn other_draws_do_not_disturb_it() {
    alone(|| {
        torch::manual_seed(1);
        let expected = [(); 3].map(|()| numbers(&draw()));
        assert_ne!(expected[0], expected[1]);

        let (simulation, sparks) = (Generator::new(1), Generator::new(2));
        for expected in &expected {
            drop(draw());
            let device_state = torch::get_rng_state();
            let drawn = simulation.clone().with(|| (sparks.with(draw), draw()).1);
            assert_eq!((&numbers(&drawn), torch::get_rng_state()), (expected, device_state));
        }
    });
}

#[test]
fn it_is_chosen_for_a_part_of_a_scope_and_for_one_thread() {
    alone(|| {
        let generator = Generator::new(3);
        let [own, other] = scope!({
            let own = generator.with(|| {
                let device = Device::current().unwrap();
                std::thread::spawn(move || drop(device.with(draw))).join().unwrap();
                torch::rand([4])
            });
            escape!([own, torch::rand([4])])
        });
        let fresh = Generator::new(3);
        assert_eq!(numbers(&own), numbers(&fresh.with(|| torch::rand([4]))));
        assert_ne!(numbers(&own), numbers(&other));

        panic_of(|| generator.with(|| panic!("a bug")));
        drop(draw());
        assert_eq!(generator.get_state(), fresh.get_state());
    });
}

#[test]
fn a_saved_state_goes_on_where_it_was() {
    alone(|| {
        let (generator, [_, second]) = (Generator::new(4), sequence(4));
        drop(generator.with(draw));
        let loaded = Generator::new(0);
        loaded.set_state(&generator.get_state()).unwrap();
        assert_eq!(numbers(&loaded.with(draw)), second);
    });
}

/// The numbers are those of `random::a_seed_keeps_its_floats`.
#[test]
fn a_state_of_version_1_keeps_its_numbers() {
    let (saved, generator) = (b"TSRG\x01\0\0\0\x05\0\0\0\0\0\0\0", Generator::new(0));
    generator.set_state(saved).unwrap();
    assert_eq!(generator.get_state(), saved);
    assert_eq!(numbers(&generator.with(|| torch::rand([2]))), [0.92381334, 0.7657148]);
}

#[test]
fn other_bytes_are_refused() {
    let generator = Generator::new(5);
    let saved = generator.get_state();
    for (bytes, says) in [
        (&b""[..], "not from `get_state`"),
        (&[7; 16], "not from `get_state`"),
        (&saved[..6], "it has 6 bytes"),
        (&saved[..15], "it has 15 bytes"),
        (&[&saved[..], &[0]].concat(), "it has 17 bytes"),
        (b"TSRG\x02\0\0\0", "it has version 2"),
    ] {
        let error = generator.set_state(bytes).unwrap_err();
        assert!(matches!(error, Error::GeneratorState { .. }));
        assert_says(&error.to_string(), &[says]);
    }
    assert_eq!(generator.get_state(), saved);
}

#[test]
fn jobs_and_encoders_draw_in_the_order_of_the_calls() {
    alone(|| {
        let (generator, device) = (Generator::new(6), Device::current().unwrap());
        let mut job = torch::job(|| generator.with(draw)).unwrap();
        let direct = generator.with(draw);
        let descriptor = wgpu::CommandEncoderDescriptor::default();
        let mut encoder = device.wgpu_device().create_command_encoder(&descriptor);
        let recorded = device.record(&mut encoder, || generator.with(draw));
        device.wgpu_queue().submit([encoder.finish()]);
        let of_job = std::iter::repeat_with(|| job.advance(Duration::from_secs(1)).unwrap());
        let of_job = of_job.flatten().next().unwrap();
        assert_eq!([of_job, direct, recorded].map(|it| numbers(&it)), sequence(6));
    });
}

#[test]
fn a_dry_run_leaves_it_alone() {
    alone(|| {
        let generator = Generator::new(7);
        let mut captured = torch::capture(&[], |_| [generator.with(draw)]).unwrap();
        let plan = torch::dry_run(|| {
            generator.manual_seed(8);
            captured.replay(&[]).unwrap();
            (generator.with(draw), Generator::new(7))
        });
        assert_eq!(generator.get_state(), Generator::new(7).get_state());
        assert_eq!(generator.get_state(), plan.result.1.get_state());
    });
}

#[test]
fn a_replay_draws_what_the_plain_call_would() {
    alone(|| {
        let [own, around, reseeded] = [1, 2, 3].map(Generator::new);
        let step = |_: &[Tensor]| {
            let before = reseeded.with(draw);
            reseeded.manual_seed(9);
            let made = Generator::new(10).with(draw);
            [own.with(draw), draw(), own.with(draw), before, reseeded.with(draw), made]
        };
        let mut captured = torch::capture(&[], step).unwrap();
        assert_eq!(reseeded.get_state(), Generator::new(3).get_state());

        let three_calls = |call: &mut dyn FnMut() -> Vec<Vec<f32>>| {
            [&own, &around, &reseeded]
                .into_iter()
                .zip(1..)
                .for_each(|(it, seed)| it.manual_seed(seed));
            torch::manual_seed(4);
            [call(), around.with(&mut *call), own.with(call)]
        };
        assert_eq!(
            three_calls(&mut || captured.replay(&[]).unwrap().iter().map(numbers).collect()),
            three_calls(&mut || step(&[]).iter().map(numbers).collect())
        );
    });
}

#[test]
fn a_capture_keeps_the_generator_around_it_unless_its_replay_has_one() {
    alone(|| {
        let mut captured = Generator::new(11).with(|| torch::capture(&[], |_| [draw()])).unwrap();
        let mut replay = || numbers(&captured.replay(&[]).unwrap()[0]);
        let (first, other, second) = (replay(), Generator::new(12).with(&mut replay), replay());
        assert_eq!(([first, second], [other]), (sequence(11), sequence(12)));
    });
}
