//! Models that read back, in a game's frames: host values, budgets, `record` and warm-up.

use std::time::Duration;

use torch::{LateCompilePolicy, Tensor, escape};

use super::*;
use crate::{Error, Feed, Job, Outputs};

/// As a voice does, it computes a length, reads that, and then works on so many rows: `y[i] = softmax(i · relu(x · w + b))`.
fn stretching() -> Model {
    let mut graph = layer();
    graph.node.extend(nodes(
        "n = ReduceSum lengths; steps = Range zero n one; column = Unsqueeze steps axis",
    ));
    graph.node.extend(nodes("scaled = Mul column y; stretched = Softmax scaled"));
    graph.initializer.extend([
        floats("zero", &[], [0.0]),
        floats("one", &[], [1.0]),
        ints("axis", &[1], &[1]),
    ]);
    graph.input.push(port("lengths", 1));
    graph.output = vec![port("stretched", 1), port("y", 1)];
    load(graph)
}

fn inputs(length: f32) -> [(&'static str, Tensor); 2] {
    [("x", noisy(3, &[1, 128])), ("lengths", torch::tensor(&[1.0, length - 1.0], [2]))]
}

fn assert_stretched(outputs: &Outputs, length: u32) {
    let y = layer_of(&noisy(3, &[1, 128]).to_vec());
    let row = |at: u32| {
        let powers: Vec<_> = y.iter().map(|it| (it * f64::from(at)).exp()).collect();
        powers.iter().map(|it| it / powers.iter().sum::<f64>()).collect::<Vec<_>>()
    };
    assert_near(&outputs["stretched"], &(0..length).flat_map(row).collect::<Vec<_>>(), 1e-4);
}

/// Does `work` in an encoder, which is then submitted or dropped.
fn frame<R>(is_submitted: bool, work: impl FnOnce() -> R) -> R {
    let device = Device::current().unwrap();
    let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
    let before = torch::counters().submits;
    let result = device.record(&mut encoder, work);
    assert_eq!(torch::counters().submits, before);
    device.wgpu_queue().submit(is_submitted.then(|| encoder.finish()));
    device.wgpu_device().poll(torch::wgpu::PollType::wait_indefinitely()).unwrap();
    result
}

fn finish(mut job: Job) -> Outputs {
    (0..4).find_map(|_| frame(true, || job.advance(Duration::MAX).unwrap())).unwrap()
}

#[test]
fn a_job_keeps_its_budget_across_a_read_and_survives_any_dropped_frame() {
    alone(|| {
        let model = stretching();
        let mut job = model.job(inputs(3.0)).unwrap();
        let mut nothing = Duration::ZERO;
        assert_eq!(dispatches(|| assert!(job.advance_within(&mut nothing).unwrap().is_none())), 0);
        let (mut outputs, mut frames) = (None, 0);
        while outputs.is_none() {
            assert!(
                dispatches(|| outputs = frame(true, || job.advance(Duration::ZERO).unwrap())) <= 2
            );
            frames += 1;
        }
        assert_stretched(&outputs.unwrap(), 3);
        assert!(frames >= 3 && job.advance(Duration::MAX).unwrap().is_none());

        for dropped in 0..frames - 1 {
            let mut job = model.job(inputs(3.0)).unwrap();
            let advance = |at| frame(at != dropped, || job.advance(Duration::ZERO).unwrap());
            assert_stretched(&(0..3 * frames).find_map(advance).unwrap(), 3);
        }
    });
}

#[test]
fn a_cancelled_job_leaves_nothing_and_one_in_another_job_is_refused() {
    alone(|| {
        let (model, inputs) = (stretching(), inputs(3.0));
        finish(model.job(inputs.clone()).unwrap());
        torch::assert_no_leaks(|| {
            let mut job = model.job(inputs.clone()).unwrap();
            assert!(frame(true, || job.advance(Duration::MAX).unwrap()).is_none());
        });
        let inner = || model.job(inputs.clone()).unwrap().advance(Duration::MAX);
        assert!(matches!(torch::dry_run(inner).result, Err(Error::MustRead { .. })));
        drop(torch::job(|| assert!(matches!(inner(), Err(Error::MustRead { .. })))).unwrap());
    });
}

#[test]
fn a_started_run_reads_inside_the_engines_encoder() {
    alone(|| {
        let (model, inputs) = (stretching(), inputs(2.0));
        let mut run = frame(true, || model.start(inputs));
        assert_stretched(&frame(true, || run.try_take()).unwrap().unwrap(), 2);
    });
}

#[test]
fn after_a_rehearsal_of_each_length_nothing_is_compiled() {
    alone(|| {
        let (model, device) = (stretching(), Device::current().unwrap());
        let zeros = || [("x", torch::zeros([1, 128])), ("lengths", torch::zeros([2]))];
        torch::warm_up(1..=4, |length| model.rehearse(zeros(), [length as f64])).finish().unwrap();
        device.set_late_compile_policy(LateCompilePolicy::Forbid);
        for length in 1..=4 {
            assert_stretched(&finish(model.job(inputs(length as f32)).unwrap()), length);
            assert_stretched(&model.run(inputs(length as f32)).unwrap(), length);
        }

        let rehearsed =
            |answers: &[f64]| torch::dry_run(|| model.rehearse(zeros(), answers.to_vec())).result;
        assert_eq!(rehearsed(&[7.0]).unwrap()["stretched"].shape(), [7, 64]);
        assert_fails(rehearsed(&[]), &["\"steps\" (Range)", "float32[1]", "too few"]);
        assert_fails(rehearsed(&[7.0, 1.0]), &["more answers"]);
        assert_fails(model.rehearse(inputs(1.0), [1.0]), &["warm-up"]);
    });
}

#[test]
fn a_host_value_chooses_a_branch_with_no_read() {
    alone(|| {
        let branch = |text| graph("-> inner", nodes(text), []);
        let choose = node("y = If is_fast")
            .graph("then_branch", branch("inner = Neg x"))
            .graph("else_branch", branch("inner = Div x gain"));
        let mut graph = graph("x gain -> y", [node("is_fast = Equal rate fast"), choose], []);
        graph.input.push(shaped("rate", 5, &[1]));
        graph.initializer.push(proto::Tensor {
            data_type: 5,
            int32_data: vec![16_000],
            ..ints("fast", &[], &[])
        });
        let (model, x) = (load(graph), torch::tensor(&[1.0f32, 2.0], [2]));
        let run = |rate: Feed, gain: Feed| {
            model.run([("x", (&x).into()), ("rate", rate), ("gain", gain)])
        };
        for (rate, gain, expected) in [
            (16_000, 2.0, [-1.0, -2.0]),
            (8_000, 2.0, [0.5, 1.0]),
            (8_000, 0.0, [f32::INFINITY; 2]),
            (8_000, -0.0, [f32::NEG_INFINITY; 2]),
        ] {
            let outputs = frame(true, || run(rate.into(), gain.into()).unwrap());
            assert_eq!(outputs["y"].to_vec::<f32>(), expected);
        }
        let y = torch::scope!(<x> {
            let inputs = [("x", Feed::from(x)), ("rate", 1.into()), ("gain", Feed::host(&[4.0, 8.0], [2]))];
            escape!(model.run(inputs).unwrap()["y"])
        });
        assert_eq!(y.to_vec::<f32>(), [0.25; 2]);

        assert_fails(run(48_000.into(), 1.0.into()), &["\"rate\" is int16", "48000"]);
        assert_fails(run(true.into(), 1.0.into()), &["\"rate\" must be int16[1]"]);
        assert_fails(
            run(1.into(), Feed::host(&[1.0], [2])),
            &["\"gain\" has the shape [2], and 1"],
        );
        assert_fails(run(1.into(), Feed::host(&[1.0; 5000], [5000])), &["limit of 4096"]);
    });
}
