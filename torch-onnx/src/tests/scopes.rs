//! A model is a scope like any other.

use std::time::Duration;

use torch::prelude::*;
use torch::profiler::{GroupBy, profile};

use super::*;
use crate::Error;

/// The positive elements of `x`, doubled. Their count has to be read.
fn positives() -> Model {
    let nodes = ["mask = Greater x zero", "kept = Compress x mask", "y = Add kept kept"].map(node);
    load(graph("x -> y", nodes, [floats("zero", &[], [0.0])]))
}

#[test]
fn it_fuses_with_its_callers_ops_and_a_warm_call_builds_nothing() {
    alone(|| {
        let (model, x) = (load(layer()), noisy(3, &[20, 128]));
        let expected: Vec<_> = layer_of(&x.to_vec()).iter().map(|y| y * 2.0).collect();
        let with_temps = || scope!(<x> { escape!(model.run([("x", x)]).unwrap()["y"] * 2) });
        let with_tensors = || scope!({ escape!(lift!(model.run([("x", &x)]).unwrap()["y"]) * 2) });
        for call in [&with_temps as &dyn Fn() -> Tensor, &with_tensors] {
            assert_near(&call(), &expected, 1e-4);
            let (before, held) = (torch::counters(), torch::memory_stats());
            drop(call());
            let after = torch::counters();
            assert_eq!(
                (after.dispatches - before.dispatches, after.submits - before.submits),
                (1, 1)
            );
            assert_eq!(
                (after.pipelines_compiled, after.plans_built),
                (before.pipelines_compiled, before.plans_built)
            );
            assert_eq!(torch::memory_stats().pooled_bytes, held.pooled_bytes);
        }
    });
}

#[test]
fn it_runs_in_a_capture_a_job_a_dry_run_and_the_engines_encoder() {
    alone(|| {
        let (model, x, device) = (load(layer()), noisy(3, &[20, 128]), Device::current().unwrap());
        let expected = layer_of(&x.to_vec());
        let run = |x: &Tensor| model.run([("x", x)]).unwrap()[0].clone();

        let mut capture =
            torch::capture(&[("x", &torch::zeros([20, 128]))], |x| [run(&x[0])]).unwrap();
        assert_near(&capture.replay(&[&x]).unwrap()[0], &expected, 1e-4);
        let mut job = torch::job(|| run(&x)).unwrap();
        let y = std::iter::repeat_with(|| job.advance(Duration::from_secs(1)).unwrap())
            .flatten()
            .next();
        assert_near(&y.unwrap(), &expected, 1e-4);
        assert_eq!(torch::dry_run(|| run(&x)).escaped_bytes(), 4 * 20 * 64);
        let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
        let y = device.record(&mut encoder, || run(&x));
        device.wgpu_queue().submit([encoder.finish()]);
        assert_near(&y, &expected, 1e-4);
    });
}

#[test]
fn a_node_that_reads_back_is_named_where_nothing_can_be_read() {
    alone(|| {
        let (model, x, device) = (positives(), torch::ones([4]), Device::current().unwrap());
        let is_refused = || {
            assert!(
                matches!(model.run([("x", &x)]), Err(Error::MustRead { node, .. }) if node == "kept")
            )
        };
        torch::capture(&[], |_| (is_refused(), []).1).unwrap();
        drop(torch::job(is_refused).unwrap());
        drop(torch::dry_run(is_refused));
        device.record(
            &mut device.wgpu_device().create_command_encoder(&Default::default()),
            is_refused,
        );
    });
}

#[test]
fn a_run_that_reads_back_can_block_be_polled_or_be_awaited() {
    alone(|| {
        let (model, x) = (positives(), torch::tensor(&[1.0f32, -2.0, 3.0, 0.0], [4]));
        let mut run = model.start([("x", &x)]);
        let polled = std::iter::repeat_with(|| run.try_take()).flatten().next().unwrap();
        assert!(run.try_take().is_none());
        let in_a_scope = scope!(<x> { escape!(model.run([("x", x)]).unwrap()) });
        for outputs in [
            model.run([("x", &x)]),
            polled,
            pollster::block_on(model.start([("x", &x)])),
            Ok(in_a_scope),
        ] {
            assert_eq!(outputs.unwrap()["y"].to_vec::<f32>(), [2.0, 6.0]);
        }
        torch::assert_no_leaks(|| {
            assert_eq!(model.run([("x", -x.abs())]).unwrap()["y"].shape(), [0])
        });
    });
}

#[test]
fn a_loop_runs_until_its_data_says_to_stop() {
    alone(|| {
        let steps =
            ["next = Add state state", "more = Less next limit", "seen = Neg next"].map(node);
        let repeat = node("y all = Loop - yes x")
            .graph("body", graph("round go state -> more next seen", steps, []));
        let model =
            load(graph("x -> y all", [repeat], [floats("limit", &[], [20.0]), truth("yes")]));
        let outputs = model.run([("x", torch::scalar(3.0))]).unwrap();
        assert_eq!(
            (outputs["y"].item::<f32>(), outputs["all"].to_vec::<f32>()),
            (24.0, vec![-6.0, -12.0, -24.0])
        );
    });
}

#[test]
fn profiles_arenas_and_errors_name_nodes() {
    alone(|| {
        let (model, x) = (load(layer()), noisy(3, &[20, 128]));
        let (_, profile) = profile(|| model.run([("x", &x)]).unwrap());
        assert_eq!(profile.key_averages_by(GroupBy::Label)[0].name, "product");
        let arena = torch::arenas()
            .into_iter()
            .find(|it| it.label.as_deref() == Some("test.onnx"))
            .unwrap();
        let labels: Vec<_> = arena.slots.iter().filter_map(|slot| slot.label.as_deref()).collect();
        assert_eq!(labels, ["product", "sum", "y"]);

        let outcome = try_scope!(budget = 64, <x> { escape!(model.run([("x", x)]).unwrap()) });
        assert_fails(outcome.map_err(Error::from), &["over budget", "`y`"]);
        assert_fails(
            model.run([("x", torch::ones([2, 5]))]),
            &["\"product\" (MatMul)", "[2, 5] and [128, 64]"],
        );
    });
}

#[test]
fn a_wrong_input_says_what_was_expected() {
    alone(|| {
        let mut layer = layer();
        let dim = [(None, Some("batch".into())), (Some(128), None)]
            .map(|(dim_value, dim_param)| proto::Dimension { dim_value, dim_param });
        layer.input[0].ty.as_mut().unwrap().tensor_type.as_mut().unwrap().shape =
            Some(proto::Shape { dim: dim.into() });
        let (model, x) = (load(layer), torch::ones([2, 128]));
        assert_fails(
            model.run([("x", torch::ones([2, 5]))]),
            &["\"x\" must be float32[batch, 128], not f32[2, 5]"],
        );
        assert_fails(model.run([("x", torch::full([2, 128], 1))]), &["must be float32", "not i32"]);
        assert_fails(model.run([("obs", &x)]), &["\"obs\" is not among", "[\"x\"]"]);
        assert_fails(model.run([("x", &x), ("x", &x)]), &["twice"]);
        assert_fails(model.run([("x", &x); 0]), &["\"x\" is missing", "float32[batch, 128]"]);
        let elsewhere = Device::new().unwrap().with(|| torch::ones([2, 128]));
        assert_fails(model.run([("x", elsewhere)]), &["\"x\" is on"]);
    });
}
