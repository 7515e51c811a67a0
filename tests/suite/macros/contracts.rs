//! Functions with contracts that look wrong to a checker that guesses, and are right.

use torch::prelude::*;

fn widened(x: Temp<'_>) -> Temp<'_> {
    x.repeat([1, 2])
}

macro_rules! rebind {
    ($name:ident = $value:expr) => {
        let $name = $value;
    };
}

trait Halved {
    fn sum(&self) -> Tensor;
}

impl Halved for Param {
    fn sum(&self) -> Tensor {
        self.tensor().narrow(1, 0, 3)
    }
}

#[profiled]
#[scoped]
fn tricky(
    #[shape(rows, 3)] x: &Tensor,
    #[shape(6, columns)] w: &Tensor,
    #[shape(_, 6)] own: &Param,
) -> Vec<Tensor> {
    let mut results = vec![widened(x).matmul(w)];

    let mut grown = x;
    for _ in 0..1 {
        grown = widened(grown);
    }
    results.push(grown.matmul(w));

    results.extend([widened(x)].map(|x| x.matmul(w)));
    if let Some(x) = Some(widened(x)) {
        results.push(x.matmul(w));
    }
    match (widened(x), 0) {
        (x, 0) => results.push(x.matmul(w)),
        _ => unreachable!(),
    }
    for x in [widened(x), widened(x)] {
        results.push(x.matmul(w));
    }
    {
        let rows = 6;
        results.push(torch::ones([x.size(0), rows]).matmul(w));
    }
    // Two names may be one size, and a name may be any number.
    results.push(torch::ones([2, rows]).matmul(torch::ones([columns, 2])) + x.narrow(1, 0, 1));
    results.push(widened(lift!(own.sum())).matmul(w));

    #[cfg(any())]
    let w = w.t().matmul(w);
    #[cfg(any())]
    results.push(x.matmul(w));
    if x.dim() == 3 {
        results.push(x.transpose(1, 2));
    }
    rebind!(x = widened(x));
    results.push(x.matmul(w));
    escape!(results)
}

#[scoped(try)]
fn fallible(
    #[shape(.., width)] x: &mut Tensor,
    #[shape(width)] mut bias: Tensor,
) -> torch::Result<usize> {
    bias = bias.unsqueeze(0).repeat([2, 1]);
    x.assign(bias);
    expect_shape!(bias, [count, width]);
    Ok(count * width)
}

#[test]
fn what_could_be_right_compiles() {
    let results =
        tricky(&torch::ones([2, 3]), &torch::ones([6, 2]), &Param::new(torch::ones([2, 6])));
    assert_eq!(results.len(), 11);
    assert!(results.iter().all(|result| result.shape() == [2, 2]));
    assert_eq!(fallible(&mut torch::zeros([2, 5]), torch::ones([5])).unwrap(), 10);
}

const HAS_ALPHA: bool = false;

/// Each `select` would panic, and none runs.
#[scoped]
fn brightness(#[shape(n, 3)] x: &Tensor, wants_alpha: bool) -> Tensor {
    expect_shape!(x, [_, channels]);
    let mut total = x.sum_dim(1, false);
    if channels == 4 {
        total *= x.select(1, 3);
    }
    if HAS_ALPHA {
        total *= x.select(1, 3);
    }
    for _ in 3..channels {
        total *= x.select(1, 3);
    }
    let total = wants_alpha.then(|| x.select(1, 3)).into_iter().fold(total, |a, b| a * b);
    if !wants_alpha {
        return escape!(total);
    }
    escape!(x.select(1, 3))
}

#[test]
fn a_conflict_in_code_that_is_skipped_compiles() {
    assert_eq!(brightness(&torch::ones([2, 3]), false).to_vec::<f32>(), [3.0, 3.0]);
}

macro_rules! note {
    ($name:ident = $value:expr) => {
        let _ = (stringify!($name), $value);
    };
}

struct Config {
    hidden: usize,
}

#[scoped]
fn sizes(#[shape(n, 3)] x: &Tensor, config: &Config, declared: usize) -> Vec<usize> {
    log::debug!("{}", config.hidden);
    expect_shape!(x, [_, hidden]);
    // These two macros look alike, and only the second declares its name.
    note!(noted = 7);
    rebind!(bound = declared);
    expect_shape!(x, [bound, noted]);
    #[cfg(any())]
    let absent = 9;
    expect_shape!(x, [_, absent]);
    match config.hidden {
        0 => expect_shape!(x.matmul(x.t()), [side, side]),
        _ => expect_shape!(x, [side, side]),
    }
    let inner = scope!({
        expect_shape!(x.t(), [across, n]);
        across
    });
    vec![hidden, bound, noted, absent, inner]
}

#[test]
fn a_new_name_binds_wherever_it_stands_and_one_that_a_macro_declared_is_checked() {
    let x = torch::ones([2, 3]);
    assert_eq!(sizes(&x, &Config { hidden: 0 }, 2), [3, 2, 3, 3, 3]);
    for (hidden, declared, says) in [(0, 5, "but `bound` is 5"), (1, 2, "but `side` is 2")] {
        let call = std::panic::AssertUnwindSafe(|| sizes(&x, &Config { hidden }, declared));
        let message = std::panic::catch_unwind(call).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains(says), "{message}");
    }
}
