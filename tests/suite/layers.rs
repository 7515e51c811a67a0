//! Layers, optimisers and printing against PyTorch's, from `scripts/fixtures/layers.py`.

use serde_json::Value;
use torch::prelude::*;

use crate::fixtures::{assert_matches, lines, tensor, values};
use crate::formula::by_formula;
use crate::support::{alone, assert_close, assert_says, counted, panic_of};

fn fixture(name: &str) -> Value {
    lines(include_str!("../fixtures/layers.jsonl"))
        .into_iter()
        .find(|fixture| fixture["name"] == name)
        .unwrap()
}

fn initialise(model: &impl Module) {
    for (name, param) in model.named_parameters() {
        param.assign(by_formula(&name, param.shape()));
    }
}

fn assert_named(what: &str, actual: Vec<(String, Tensor)>, expected: &Value) {
    assert_eq!(actual.len(), expected.as_object().unwrap().len(), "{what}");
    actual.iter().for_each(|(name, tensor)| {
        assert_matches(&format!("{what}: {name}"), tensor, &expected[name], 1e-4)
    });
}

fn state(model: &impl Module) -> Vec<(String, Tensor)> {
    model.state_dict().into_iter().map(|(name, param)| (name, param.tensor())).collect()
}

fn check<M: Module>(
    name: &str,
    mut layer: M,
    forward: impl for<'s> Fn(&mut M, Temp<'s>) -> Temp<'s>,
) {
    let fixture = fixture(name);
    initialise(&layer);
    let output = scope!({
        let output = forward(&mut layer, lift!(tensor(&fixture["input"])));
        output.square().sum().backward();
        escape!(output)
    });
    assert_matches(name, &output, &fixture["output"], 1e-4);
    assert_named(
        name,
        layer
            .named_parameters()
            .into_iter()
            .map(|(name, param)| (name, param.grad().unwrap()))
            .collect(),
        &fixture["grads"],
    );
    assert_named(name, state(&layer), &fixture["state"]);
}

fn call<'s>(layer: &mut impl Forward, x: Temp<'s>) -> Temp<'s> {
    layer.forward(x)
}

fn mlp() -> nn::Sequential {
    nn::Sequential::new()
        .then(nn::Linear::new(4, 5))
        .then_fn(|x| x.tanh())
        .then(nn::Linear::new(5, 2).no_bias())
}

#[test]
fn linear_layers_and_convolutions() {
    check("Sequential", mlp(), call);
    check("Embedding", nn::Embedding::new(5, 3), call);
    check("Conv1d", nn::Conv1d::new(2, 3, [2], Conv::default()), call);
    check(
        "Conv2d",
        nn::Conv2d::new(4, 2, [3, 2], Conv::default().stride(2).padding(1).groups(2)),
        call,
    );
    check(
        "ConvTranspose2d",
        nn::ConvTranspose2d::new(2, 3, [2, 2], Conv::default().stride(2)),
        call,
    );
}

#[test]
fn norms() {
    check("LayerNorm", nn::LayerNorm::new([4]), call);
    check("RmsNorm", nn::RmsNorm::new([4]), call);
    check("GroupNorm", nn::GroupNorm::new(2, 4), call);
    check("BatchNorm", nn::BatchNorm::new(3), |layer, x| {
        let trained = layer.forward(x) + layer.forward(x * 2);
        layer.eval();
        trained + layer.forward(x)
    });
}

/// The slope of `loss` along each coordinate, by central differences.
fn slopes(at: &[f64], loss: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let moved = |index: usize, by: f64| {
        let mut point = at.to_vec();
        point[index] += by;
        loss(&point)
    };
    (0..at.len()).map(|index| (moved(index, 1e-6) - moved(index, -1e-6)) / 2e-6).collect()
}

#[test]
fn batch_norm_has_the_gradients_of_its_formula() {
    const CHANNELS: usize = 3;
    for shape in [&[5, CHANNELS][..], &[2, CHANNELS, 2, 4]] {
        let channel = |index: usize| index / shape[2..].iter().product::<usize>() % CHANNELS;
        let layer = nn::BatchNorm::new(CHANNELS);
        initialise(&layer);
        let [weight, bias] = [&layer.weight, &layer.bias].map(|it| values(&it.tensor()));
        let loss = |x: &[f64], mean: &[f64], variance: &[f64]| -> f64 {
            let output = |index| {
                let c = channel(index);
                (x[index] - mean[c]) / (variance[c] + layer.eps).sqrt() * weight[c] + bias[c]
            };
            (0..x.len()).map(|index| output(index).sin()).sum()
        };
        let averages = |len: usize, term: &dyn Fn(usize) -> f64| -> Vec<f64> {
            let total = |c| (0..len).filter(|&index| channel(index) == c).map(term).sum::<f64>();
            (0..CHANNELS).map(|c| total(c) / (len / CHANNELS) as f64).collect()
        };
        let check = |what, param: &Param, loss: &dyn Fn(&[f64]) -> f64| {
            let expected = slopes(&values(&param.tensor()), loss);
            assert_close(what, &values(&param.grad().unwrap()), &expected, 1e-3);
        };

        let x = Param::new(by_formula("x", shape));
        scope!(<x> { layer.forward(x).sin().sum().backward() });
        check("the input, in training", &x, &|x| {
            let mean = averages(x.len(), &|index| x[index]);
            loss(x, &mean, &averages(x.len(), &|index| (x[index] - mean[channel(index)]).powi(2)))
        });

        let given = [[0.5f32, -1.0, 0.1], [0.3, 2.0, 1.1]];
        let [mean, variance] = given.map(|it| Param::new(Tensor::from_slice(&it, [CHANNELS])));
        scope!(<x> {
            x.batch_norm(&mean, &variance, &layer.weight, &layer.bias, layer.eps).sin().sum().backward()
        });
        let [xs, means, variances] = [&x, &mean, &variance].map(|it| values(&it.tensor()));
        check("the mean", &mean, &|mean| loss(&xs, mean, &variances));
        check("the variance", &variance, &|variance| loss(&xs, &means, variance));
    }
}

#[test]
fn training_keeps_one_value_of_the_full_size_for_each_batch_norm() {
    alone(|| {
        let x = Param::new(torch::zeros([16, 8, 32, 32]));
        let arena = |depth: usize| {
            let model =
                (0..depth).fold(nn::Sequential::new(), |it, _| it.then(nn::BatchNorm::new(8)));
            torch::dry_run(|| scope!(<x> { model.forward(x).square().sum().backward() }))
                .arena_bytes()
        };
        let each = (arena(12) - arena(2)) as f64 / (10 * 4 * x.tensor().numel()) as f64;
        assert!(each < 1.1, "{each}");
    });
}

#[test]
fn attention_and_recurrence() {
    check("self_attention", nn::MultiheadAttention::new(4, 2), |layer, x| {
        layer.self_attention(x, Attention::causal())
    });
    check("attend", nn::MultiheadAttention::new(4, 2), |layer, x| {
        layer.attend(x.i((.., ..1)), x, x * 2, Attention::default())
    });
    check("GruCell", nn::GruCell::new(3, 3), |cell, x| cell.forward(x, cell.forward(x, x)));
    check("LstmCell", nn::LstmCell::new(3, 3), |cell, x| {
        let (hidden, memory) = cell.forward(x, cell.forward(x, (x, x)));
        hidden + memory
    });
}

#[test]
fn volumes_and_sequences() {
    check(
        "Conv3d",
        nn::Conv3d::new(2, 3, [2, 1, 2], torch::Conv3::default().padding([1, 0, 0])),
        call,
    );
    let deep = nn::Rnn::default().num_layers(2);
    fn padded<'s>(lstm: &mut nn::Lstm, x: Temp<'s>) -> Temp<'s> {
        let (outputs, (hidden, cell)) =
            lstm.forward_padded(x, x.scope().tensor(&[2, 3], [2]), None);
        torch::cat(&[outputs, hidden, cell].map(|it| it.flatten(0, -1)), 0)
    }
    let mut lstm = nn::Lstm::new(2, 3, deep.batch_first(true).bidirectional(true));
    check("Lstm", lstm.clone(), padded);
    let x = tensor(&fixture("Lstm")["input"]);
    let fused = torch::no_grad(|| scope!(<x> { escape!(padded(&mut lstm, x)) }));
    assert_matches("with no gradient", &fused, &fixture("Lstm")["output"], 1e-4);
    check("Gru", nn::Gru::new(3, 3, deep.bias(false)), |gru, x| {
        let (outputs, state) = gru.forward(x, Some(x.i(..2)));
        torch::cat(&[outputs, state], 0)
    });
}

#[test]
fn parameter_groups() {
    let (is_bias, is_last) = (|name: &str| name.ends_with("bias"), |name: &str| name == "2.weight");
    let (plain, slow) = (
        optim::ParamGroup::default().weight_decay(0.0),
        optim::ParamGroup::default().lr_scale(0.3),
    );
    let sgd = |model: &nn::Sequential| {
        optim::Sgd::new(model, 0.1)
            .param_group(is_bias, plain)
            .param_group(is_last, slow)
            .weight_decay(0.5)
    };
    check_optimizer("sgd_groups", sgd, |_| ());
    let adamw = |model: &nn::Sequential| {
        optim::Adam::adamw(model, 0.1)
            .weight_decay(0.5)
            .param_group(is_bias, plain)
            .param_group(is_last, slow)
    };
    check_optimizer("adamw_groups", adamw, |_| ());
    let message =
        panic_of(|| optim::Sgd::new(&mlp(), 0.1).param_group(|name| name == "0.bais", plain));
    assert_says(&message, &["none of", "0.bias"]);
}

fn check_optimizer<O: Optimizer>(
    name: &str,
    make: impl Fn(&nn::Sequential) -> O,
    clip: impl Fn(&nn::Sequential),
) {
    let (fixture, model) = (fixture(name), mlp());
    initialise(&model);
    let (x, mut optimizer) = (tensor(&fixture["input"]), make(&model));
    for step in 0..5 {
        model.parameters()[1].set_requires_grad(step != 0 && step != 2);
        let mut update = || {
            clip(&model);
            optimizer.step();
            optimizer.zero_grad();
        };
        // The update works both inside the scope of the backward pass and after it.
        scope!(<x> {
            (model.forward(x) - 1).square().mean().backward();
            (step < 3).then(&mut update);
        });
        (step >= 3).then(update);
        optimizer.set_lr(optimizer.lr() * 0.9);
    }
    assert_named(name, state(&model), &fixture["state"]);
}

#[test]
fn optimisers_and_clipping() {
    check_optimizer("sgd", |model| optim::Sgd::new(model, 0.1), |_| ());
    check_optimizer(
        "momentum",
        |model| optim::Sgd::new(model, 0.1).momentum(0.9).weight_decay(0.1),
        |model| drop(optim::clip_grad_norm(model, 0.5)),
    );
    check_optimizer(
        "nesterov",
        |model| optim::Sgd::new(model, 0.1).momentum(0.9).nesterov(true),
        |model| optim::clip_grad_value(model, 0.05),
    );
    check_optimizer(
        "adam",
        |model| optim::Adam::new(model, 0.1).betas(0.8, 0.99).eps(1e-6).weight_decay(0.1),
        |_| (),
    );
    check_optimizer("adamw", |model| optim::Adam::adamw(model, 0.1), |_| ());
}

#[test]
fn a_training_step_is_one_plan_and_memory_after_step_200_is_that_after_step_2() {
    alone(|| {
        let (model, x) = (mlp(), torch::randn([8, 4]));
        let mut adam = optim::Adam::new(&model, 0.05);
        let mut step = || {
            adam.set_lr(adam.lr() * 0.99);
            scope!(<x> {
                let loss = model.forward(x).mse_loss(x.narrow(1, 0, 2).tanh(), Reduction::Mean);
                loss.backward();
                optim::clip_grad_norm(&model, 1.0);
                adam.step();
                adam.zero_grad();
                escape!(loss.detach())
            })
            .item::<f32>()
        };
        let mut first = 0.0;
        assert_eq!(counted(|| first = step()).plans_built, 1);
        step();
        let mut expected = torch::memory_stats();
        let mut last = 0.0;
        let later = counted(|| (3..=200).for_each(|_| last = step()));
        // Each step asks for its loss and its arena, and the parameters are updated in place.
        expected.total_allocs += 2 * 198;
        assert_eq!(
            (torch::memory_stats(), later.plans_built, later.layouts_built),
            (expected, 0, 0)
        );
        assert!(last < first / 20.0, "{first} fell only to {last}");
    });
}

#[test]
fn a_failed_step_leaves_the_model_and_the_optimiser_as_they_were() {
    let (model, x) = (mlp(), torch::randn([8, 4]));
    let mut adam = optim::Adam::new(&model, 0.1);
    let snapshot = |adam: &optim::Adam| {
        [state(&model), state(adam)]
            .concat()
            .iter()
            .map(|(_, tensor)| crate::fixtures::values(tensor))
            .collect::<Vec<_>>()
    };
    let before = snapshot(&adam);
    let outcome = try_scope!(budget = 256, <x> {
        model.forward(x).sum().backward();
        adam.step();
    });
    assert!(outcome.is_err() && model.parameters().iter().all(|param| param.grad().is_none()));
    assert_eq!(snapshot(&adam), before);
}

#[derive(Module)]
struct Tower<H> {
    stem: nn::Sequential,
    heads: Vec<Head<H>>,
    #[module(name = "tied")]
    again: Param,
    #[module(skip)]
    _cache: Tensor,
    width: usize,
}

#[derive(Module)]
enum Head<H> {
    Absent,
    Wrapped(H),
    Pair { first: H, second: Option<Box<H>> },
}

#[test]
fn a_derived_module_has_names_modes_and_layer_names() {
    alone(|| {
        let (stem, linear) = (
            nn::Sequential::new().named("drop", nn::Dropout::new(1.0)).then(nn::BatchNorm::new(2)),
            || nn::Linear::new(2, 2).no_bias(),
        );
        let heads = vec![
            Head::Absent,
            Head::Wrapped(linear()),
            Head::Pair { first: linear(), second: Some(Box::new(linear())) },
        ];
        let mut tower = Tower {
            again: stem.parameters()[0].clone(),
            stem,
            heads,
            _cache: torch::ones([1]),
            width: 2,
        };
        let names: Vec<_> = tower.named_parameters().into_iter().map(|(name, _)| name).collect();
        assert_eq!(
            names,
            [
                "stem.1.weight",
                "stem.1.bias",
                "heads.1.weight",
                "heads.2.first.weight",
                "heads.2.second.weight"
            ]
        );
        assert_eq!((tower.state_dict().len(), &*tower.state_dict()[8].0), (9, "tied"));

        let run = |tower: &Tower<nn::Linear>| {
            scope!({
                tower.stem.forward(torch::ones([3, tower.width])).sum().item::<f32>().round()
            })
        };
        assert_eq!(run(&tower), 0.0);
        tower.eval();
        tower.name_layers();
        let (sum, profile) = torch::profiler::profile(|| run(&tower));
        assert_eq!((sum, &*profile.spans[0].name), (6.0, "stem.1"));
    });
}

#[test]
fn initial_values_have_pytorchs_bounds() {
    let conv = nn::Conv2d::new(50, 40, [2, 2], Conv::default().groups(2));
    let bounds = [
        (nn::Linear::new(100, 50).weight, 0.1),
        (conv.weight, 0.1),
        (nn::MultiheadAttention::new(24, 2).in_proj_weight, 0.25),
    ];
    for (param, bound) in bounds {
        let (low, high) = (param.tensor().min().item::<f32>(), param.tensor().max().item::<f32>());
        assert!(
            [-low, high].iter().all(|edge| (0.97 * bound..=1.000_01 * bound).contains(edge)),
            "{low} to {high}"
        );
    }
}

#[test]
fn tensors_print_as_in_pytorch() {
    for case in fixture("printed")["cases"].as_array().unwrap() {
        let tensor = tensor(&case["tensor"]);
        let tensor = if case["half"] == true { tensor.to_dtype(DType::F16) } else { tensor };
        assert_eq!(tensor.to_string(), case["text"].as_str().unwrap());
    }
    assert_eq!(scope!({ format!("{:.2}", torch::scalar(2.0).sqrt()) }), "tensor(1.41)");
}

#[test]
fn a_state_dict_is_copied_whole_or_not_at_all() {
    let values = |module: &dyn Module| -> Vec<Vec<f32>> {
        module.state_dict().iter().map(|(_, param)| param.tensor().to_vec()).collect()
    };
    let [online, target] = [(); 2].map(|()| [nn::Linear::new(2, 2), nn::Linear::new(2, 2)]);
    let first = values(&online);
    target.load_state_dict(&online.state_dict());
    online[0].weight.assign(0.0);
    assert_eq!(values(&target), first);

    target.load_state_dict(&[target[1].clone(), target[0].clone()].state_dict());
    let swapped = [&first[2..], &first[..2]].concat();
    assert_eq!(values(&target), swapped);

    let other = [nn::Linear::new(2, 2).no_bias(), nn::Linear::new(3, 2), nn::Linear::new(1, 1)];
    let message = crate::support::panic_of(|| target.load_state_dict(&other.state_dict()));
    let problems =
        ["0.bias\" is missing", "1.weight\" is [2, 3], and [2, 2]", "2.bias\" is not in"];
    crate::support::assert_says(&message, &problems);
    assert_eq!(values(&target), swapped);
}
