//! Profiles: what is counted, and who is charged.

mod frames;
mod watches;

use torch::DeviceOptions;
use torch::prelude::*;
use torch::profiler::{GroupBy, profile};

use crate::support::{alone, assert_says, counted, open};

#[profiled]
fn layer<'s>(x: Temp<'s>, w: Temp<'s>) -> Temp<'s> {
    x.matmul(w).relu()
}

#[profiled(name = "network")]
#[scoped]
fn layers(x: &Tensor, count: usize) -> Tensor {
    escape!((0..count).fold(x, |hidden, _| layer(hidden, x)).t().softmax(1))
}

#[test]
fn kernels_are_timed_and_charged_to_the_spans_that_recorded_them() {
    for portable in [false, true] {
        open(DeviceOptions::default().portable(portable).fusion(true)).with(|| {
            let x = torch::eye(64);
            let (_, profile) = profile(|| [layers(&x, 3), layers(&x, 3)]);
            let averages = profile.key_averages();
            let rows = ["network", "layer", "matmul+relu", "softmax"]
                .map(|name| averages.get(name).unwrap());
            assert_eq!(
                rows.map(|row| (row.calls, row.kernels, row.missing)),
                [(2, 8, 0), (6, 6, 0), (6, 6, 0), (2, 2, 0)]
            );

            let [network, layer, matmul, softmax] = rows;
            assert!(matmul.gpu_time.is_some_and(|time| !time.is_zero()));
            assert_eq!(
                (layer.gpu_time, network.self_gpu_time, network.gpu_time),
                (matmul.gpu_time, softmax.gpu_time, profile.gpu_time())
            );
            assert_eq!(matmul.flops, 6 * (2 * 64 + 1) * 64 * 64);
            assert_eq!(profile.key_averages_by(GroupBy::Line).len(), 2);
            assert_says(&averages.table(), &["GPU total", "network", "matmul+relu", "100.0%"]);
        });
    }
}

#[test]
fn profiling_does_not_change_the_plan() {
    alone(|| {
        let x = torch::eye(8);
        let plain = counted(|| drop(layers(&x, 2)));
        let profiled = counted(|| drop(profile(|| layers(&x, 2))));
        assert_eq!(
            (profiled.dispatches, profiled.plans_built, profiled.pipelines_compiled),
            (plain.dispatches, 0, 0)
        );
    });
}

#[test]
fn a_span_over_many_dispatches_and_submits_counts_them_all() {
    #[profiled]
    fn long(x: &Tensor) {
        // The second has more dispatches than a query set has room for.
        for count in [10, 2500, 490] {
            drop(layers(x, count));
        }
    }
    alone(|| {
        let x = torch::eye(2);
        let averages = profile(|| long(&x)).1.key_averages();
        let (long, children) = (averages.get("long").unwrap(), averages.get("network").unwrap());
        assert_eq!((long.kernels, long.missing), (3003, 0));
        assert!(long.gpu_time >= children.gpu_time && long.cpu_time >= children.cpu_time);
    });
}

#[test]
fn without_timestamps_gpu_time_is_unavailable() {
    open(DeviceOptions::default().timestamps(false)).with(|| {
        let averages = profile(|| layers(&torch::eye(2), 1)).1.key_averages();
        let network = averages.get("network").unwrap();
        assert_eq!((network.calls, network.gpu_time, network.missing), (1, None, network.kernels));
        assert_says(&averages.table(), &["Total GPU time: unavailable"]);
    });
}

#[test]
fn a_profile_inside_a_scope_sees_only_its_own_work() {
    alone(|| {
        scope!({
            let _before = escape!(torch::ones([4]).exp());
            let (_during, profile) = profile(|| escape!(torch::ones([4]).tanh()));
            assert_eq!(
                profile.kernels.iter().map(|kernel| &*kernel.name).collect::<Vec<_>>(),
                ["tanh"]
            );
        });
    });
}

#[test]
fn a_label_cannot_break_the_table() {
    alone(|| {
        let ((), profile) = profile(|| {
            profile_span!("two\nlines \u{1b}[31m{}", 7);
        });
        assert_eq!(profile.spans[0].name, "two\nlines \u{1b}[31m7");
        assert_says(&profile.key_averages().table(), &["two lines  [31m7"]);
    });
}

#[test]
fn a_long_name_is_cut_and_led_by_the_op_that_costs() {
    alone(|| {
        let x = torch::ones([8, 8]);
        let (_, profile) =
            profile(|| scope!(<x> { escape!((x.exp() + 1).abs().sqrt().softmax(1)) }));
        let kernel = &profile.kernels[0];
        assert_eq!(kernel.name, "softmax+exp+add+2 more");
        assert_eq!(kernel.ops, ["exp", "add", "abs", "sqrt", "softmax"]);
        assert_eq!(profile.key_averages().get(&kernel.name).unwrap().ops, kernel.ops);
    });
}

#[test]
fn causal_attention_counts_only_the_keys_that_it_sees() {
    alone(|| {
        let (query, key) = (torch::ones([2, 6, 4]), torch::ones([2, 8, 4]));
        let options = [Attention::default(), Attention::causal(), Attention::causal_from(4)];
        let flops = options.map(|options| {
            let (_, profile) = profile(|| query.scaled_dot_product_attention(&key, &key, options));
            profile.kernels[0].flops
        });
        assert_eq!(
            flops,
            [48, 1 + 2 + 3 + 4 + 5 + 6, 5 + 6 + 7 + 8 + 8 + 8].map(|pairs| 2 * 4 * 4 * pairs)
        );
    });
}

#[test]
fn the_callers_of_a_helper_can_be_told_apart() {
    fn project(x: Temp) -> Temp {
        x.linear(x)
    }
    #[track_caller]
    fn project_for_caller(x: Temp) -> Temp {
        x.linear(x)
    }
    alone(|| {
        let x = torch::eye(8);
        let (_, profile) = profile(|| {
            scope!(<x> {
                profile_span!("model");
                let y = ["first", "second"].into_iter().fold(x, |x, name| {
                    profile_span!("{name}");
                    project(x)
                });
                let y = project_for_caller(y);
                escape!(project_for_caller(y))
            })
        });
        let rows = |kind| profile.key_averages_by(kind).sort_by(torch::profiler::Column::Name);
        let lines = rows(GroupBy::Line);
        assert_eq!(lines.iter().map(|row| row.calls).collect::<Vec<_>>(), [2, 1, 1]);
        let stacks = rows(GroupBy::Stack);
        for caller in ["first", "second"] {
            assert_eq!(
                stacks.get(&format!("model > {caller} > {}", lines[0].name)).unwrap().calls,
                1
            );
        }
    });
}
