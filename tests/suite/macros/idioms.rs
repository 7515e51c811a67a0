//! Lines that work only because a scope rewrites them, and their neighbours that it must leave as they are.

use std::fmt::Debug;
use std::rc::Rc;

use torch::cat;
use torch::prelude::*;

struct Filter {
    history: Tensor,
    token: Param,
}

impl Filter {
    #[scoped]
    fn extend(&self, x: &Tensor) -> [Tensor; 3] {
        let doubled = |times: i32| torch::stack(&[&self.history, twice(x * times)], 0);
        escape!([
            cat(&[x, &self.history, &self.token], 0),
            doubled(5),
            torch::einsum("i,i->", &[x + 1, &self.history]),
        ])
    }
}

fn twice(x: Temp) -> Temp {
    x * 2
}

#[test]
fn temps_tensors_and_params_are_joined_in_one_list() {
    let [x, history, token] = [1.0f32, 2.0, 3.0].map(|value| torch::full([1], value));
    let filter = Filter { history, token: Param::new(token) };
    let joined = filter.extend(&x).map(|it| it.to_vec::<f32>());
    assert_eq!(joined, [vec![1.0, 2.0, 3.0], vec![2.0, 10.0], vec![4.0]]);

    scope!(<x> { (cat(&[x, &filter.token], 0) * 7).sum().backward() });
    assert_eq!(filter.token.grad().unwrap().to_vec::<f32>(), [7.0]);
}

#[test]
fn a_list_of_tensors_alone_still_gives_a_tensor() {
    fn stack(numbers: &[&i32]) -> usize {
        numbers.len()
    }
    let (first, boxed, number) = (&torch::ones([1]), Box::new(torch::zeros([1])), &1);
    let (joined, count): (Tensor, _) =
        scope!({ (torch::cat(&[first, &boxed], 0), stack(&[number, &2])) });
    assert_eq!((joined.to_vec::<f32>(), count), (vec![1.0, 0.0], 2));
}

#[test]
fn a_closure_takes_and_gives_temps() {
    let x = torch::tensor(&[-1.0f32, 2.0], [2]);
    let results = scope!(<x> {
        let relu = |a: Temp| a.relu();
        let residual = |a: Temp<'_>, gain: f32| {
            let scaled = a * gain;
            scaled + x
        };
        let declared = |a: Temp| -> Temp { twice(a) };
        escape!([relu(x), residual(relu(x), 3.0), declared(x)])
    });
    assert_eq!(results.map(|it| it.to_vec::<f32>()), [[0.0, 2.0], [-1.0, 8.0], [-2.0, 4.0]]);
}

#[test]
fn a_closure_that_gives_no_temp_serves_any_inner_scope() {
    let totals = scope!({
        let (total, count) = (|a: Temp| a.sum().item::<i32>(), |a: Temp| 2 * a.size(0));
        [2, 3]
            .map(|length| scope!({ (total(torch::arange(length)), count(torch::arange(length))) }))
    });
    assert_eq!(totals, [(1, 4), (3, 6)]);
}

#[test]
fn other_assignments_keep_their_inference_and_coercions() {
    struct Stats {
        frames: u8,
        shown: Rc<dyn Debug>,
        sizes: Vec<usize>,
    }
    let (x, mut stats) = (torch::ones([3]), Stats { frames: 1, shown: Rc::new(()), sizes: vec![] });
    let y = scope!(<x> {
        let (mut y, half);
        half = x * 0.5;
        y = half.relu();
        y = y * 4 + x;
        stats.frames = 2 * stats.frames + 1;
        stats.sizes = x.shape().iter().copied().collect();
        for x in [Rc::new(4), Rc::new(5)] {
            stats.shown = x.clone();
        }
        escape!(y)
    });
    assert_eq!((y.to_vec::<f32>(), stats.frames, stats.sizes), (vec![3.0; 3], 3, vec![3]));
    assert_eq!(format!("{:?}", stats.shown), "5");
}

#[test]
fn a_network_clears_its_gradients_and_an_optimiser_still_clears_those_that_it_steps() {
    let net = nn::Linear::new(2, 1);
    let mut optimizer = optim::Sgd::new(&net, 0.1);
    let has_gradients =
        || net.parameters().iter().map(|it| it.grad().is_some()).collect::<Vec<_>>();
    let mut by_the_optimiser = || optimizer.zero_grad();
    let clears: [&mut dyn FnMut(); 3] =
        [&mut || net.zero_grad(), &mut || net.parameters().zero_grad(), &mut by_the_optimiser];
    for clear in clears {
        scope!({ net.forward(torch::ones([1, 2])).sum().backward() });
        assert_eq!(has_gradients(), [true; 2]);
        clear();
        assert_eq!(has_gradients(), [false; 2]);
    }
}
