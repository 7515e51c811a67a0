//! Shape contracts at run time. `macros/contracts.rs` has what must compile, and `tests/ui` what must not.

mod rules;

use torch::prelude::*;

use crate::support::{alone, assert_says, panic_of};

const WIDTH: usize = 4;

#[scoped]
fn policy(
    #[shape(agents, WIDTH)] seen: &Tensor,
    #[shape(WIDTH, hidden)] w: &Tensor,
    #[shape(.., agents, 1)] gain: &Tensor,
) -> Tensor {
    let h = seen.matmul(w).relu();
    let noisy = h + torch::randn([agents, hidden]);
    let scaled = noisy * gain;
    expect_shape!(scaled, [batch, agents, _]);
    escape!(scaled.reshape([batch, agents * hidden]))
}

fn call(seen: &[usize], w: &[usize], gain: &[usize]) -> Tensor {
    policy(&torch::ones(seen), &torch::ones(w), &torch::ones(gain))
}

#[test]
fn a_broken_contract_names_the_parameter_the_axis_both_sizes_and_the_binding() {
    alone(|| {
        assert_eq!(call(&[3, 4], &[4, 2], &[5, 3, 1]).shape(), [5, 6]);
        for (shapes, parts) in [
            (
                [&[3, 5][..], &[4, 2], &[5, 3, 1]],
                &[
                    "`seen` has the shape [3, 5], not [agents, WIDTH]: axis 1 is 5, but `WIDTH` is 4",
                ][..],
            ),
            (
                [&[3, 4], &[4, 2], &[5, 7, 1]],
                &["`gain`", "axis 1 is 7, but `agents` is 3, from axis 0 of `seen`"],
            ),
            ([&[3, 4], &[4, 2], &[3, 2]], &["`gain`", "axis 1 is 2, not 1"]),
            ([&[3, 4], &[4], &[3, 1]], &["`w`", "it needs 2 dimensions"]),
            ([&[3, 4], &[4, 2], &[1]], &["`gain`", "at least 2 dimensions"]),
            (
                [&[3, 4], &[4, 2], &[3, 1]],
                &["`scaled` has the shape [3, 2], not [batch, agents, _]"],
            ),
        ] {
            assert_says(&panic_of(|| call(shapes[0], shapes[1], shapes[2])), parts);
        }
    });
}

#[test]
fn a_name_agrees_with_itself_and_with_a_parameter() {
    #[scoped]
    fn trace(#[shape(n, n, depth)] x: &Tensor, depth: usize) -> usize {
        n + depth + x.dim()
    }
    alone(|| {
        assert_eq!(trace(&torch::ones([2, 2, 5]), 5), 10);
        assert_says(
            &panic_of(|| trace(&torch::ones([2, 3, 5]), 5)),
            &["axis 1 is 3, but `n` is 2, from axis 0 of `x`"],
        );
        assert_says(
            &panic_of(|| trace(&torch::ones([2, 2, 5]), 6)),
            &["axis 2 is 5, but `depth` is 6"],
        );

        let (layer, x) = (nn::Linear::new(3, 2), torch::ones([7, 4]));
        expect_shape!(layer.weight, [2, let inputs]);
        assert_says(
            &panic_of(|| expect_shape!(x, [_, inputs])),
            &["`x`", "axis 1 is 4, but `inputs` is 3"],
        );
    });
}

#[test]
fn arenas_show_shapes_in_the_contracts_names() {
    alone(|| {
        let _kept = call(&[3, 4], &[4, 2], &[5, 3, 1]);
        let arena = torch::arenas().into_iter().find(|arena| arena.name == "policy").unwrap();
        let shape = |name| {
            arena.slots.iter().find(|slot| slot.variable == Some(name)).unwrap().variable_shape
        };
        assert_eq!([shape("h"), shape("noisy")], [Some("[agents, hidden]"); 2]);
        assert_eq!(shape("scaled"), Some("[.., agents, hidden]"));
        assert_says(&arena.to_string(), &["h: [agents, hidden]"]);
    });
}
