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
