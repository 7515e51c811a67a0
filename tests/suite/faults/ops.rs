//! Each op that can raise a fault does so where PyTorch raises an error, and only there.

use proptest::prelude::*;
use torch::distributions::{Bernoulli, Categorical, Normal};
use torch::prelude::*;
use torch::{CrossEntropy, Error, Quantization, Quantized};

use super::{assert_fault, fault_of, floats, ints};
use crate::embedding::Host;
use crate::support::{alone, assert_says, counted, on_both_paths, seeded};

type Draw = fn(Temp) -> Temp;

const OUTSIDE: &str = "out of range for a dimension of size 3";

#[test]
#[rustfmt::skip]
fn an_index_out_of_range_is_a_fault_in_every_op() {
    on_both_paths(|| {
        let (table, line) = (torch::ones([3, 32]), floats(&[1.0, 2.0, 3.0]));
        let (packed, rows) = (Quantized::new(&table, Quantization::Int8), torch::ones([2, 32]));
        for bad in [3, -1, i32::MIN] {
            let (at, value) = (ints(&[0, bad]), bad.into());
            assert_fault(at.embedding(&table), "embedding", value, OUTSIDE);
            assert_fault(at.embedding(&packed), "embedding", value, OUTSIDE);
            assert_fault(table.index_select(0, &at), "index_select", value, OUTSIDE);
            assert_fault(table.index_copy(0, &at, &rows), "index_copy", value, OUTSIDE);
            assert_fault(at.one_hot(3), "one_hot", value, OUTSIDE);
            assert_fault(line.gather(0, &at), "gather", value, OUTSIDE);
            assert_fault(line.scatter(0, &at, 0), "scatter", value, OUTSIDE);
            assert_fault(line.scatter_add(0, &at, 1), "scatter_add", value, OUTSIDE);
            assert_fault(line.scatter_add(0, ints(&[bad]), 1), "scatter_add", value, OUTSIDE);
            assert_fault(table.scatter_add(0, at.unsqueeze(1), 1), "scatter_add", value, OUTSIDE);
            let scores = torch::ones([2, 3]);
            assert_fault(scores.nll_loss(&at, Reduction::Sum), "nll_loss", value, OUTSIDE);
            assert_fault(scores.cross_entropy(&at, Reduction::Mean), "cross_entropy", value, OUTSIDE);
            assert_fault(scores.cross_entropy(&at, CrossEntropy::default().label_smoothing(0.1)), "cross_entropy", value, OUTSIDE);
        }
        assert_fault(line.gather(0, torch::tensor(&[u32::MAX], [1])), "gather", u32::MAX.into(), OUTSIDE);

        // Inside a reduction of short rows, of long ones, and of columns.
        for (count, dim) in [(3, 1), (9000, 1), (9000, 0)] {
            let mut at = torch::full([count], 1);
            at.assign_at(0, count - 2, 3);
            let sums = scope!(<table, at> { escape!(at.embedding(table).t().sum_dim(dim, false)) });
            assert_eq!(fault_of(&sums).value, 3.0);
        }

        // So many that they are sorted first.
        let mut many = torch::arange(4096);
        many.assign_at(0, 77, 4096);
        assert_fault(torch::zeros([4096]).scatter_add(0, &many, 1), "scatter_add", 4096.0, "size 4096");
    });
}

#[test]
fn zeros_and_skipping_are_there_by_name() {
    on_both_paths(|| {
        let (line, at) = (floats(&[1.0, 2.0, 3.0]), ints(&[-1, 1, 3]));
        assert_eq!(
            line.index_select_or_zero(0, ints(&[i32::MAX, i32::MIN])).to_vec::<f32>(),
            [0.0; 2]
        );
        let results = [
            (line.gather_or_zero(0, &at), vec![0.0, 2.0, 0.0]),
            (line.index_select_or_zero(0, &at), vec![0.0, 2.0, 0.0]),
            (at.embedding_or_zero(line.unsqueeze(1)), vec![0.0, 2.0, 0.0]),
            (line.gather(0, at.clamp(0, 2)), vec![1.0, 2.0, 3.0]),
            (line.scatter_or_skip(0, &at, 9), vec![1.0, 9.0, 3.0]),
            (line.scatter_add_or_skip(0, &at, 9), vec![1.0, 11.0, 3.0]),
            (line.index_copy_or_skip(0, &at, -&line), vec![1.0, -2.0, 3.0]),
            (at.one_hot_or_zero(2).to_dtype(DType::F32), vec![0.0, 0.0, 0.0, 1.0, 0.0, 0.0]),
        ];
        results.iter().for_each(|(result, expected)| assert_eq!(&result.to_vec::<f32>(), expected));

        let weight = Param::new(line.clone());
        scope!({ lift!(weight).gather_or_zero(0, &at).sum().backward() });
        assert_eq!(weight.grad().unwrap().to_vec::<f32>(), [0.0, 1.0, 0.0]);
    });
}

#[test]
fn a_gradient_has_the_fault_of_its_op() {
    alone(|| {
        let at = ints(&[0, 3]);
        let losses: [for<'s> fn(Temp<'s>, Temp<'s>) -> Temp<'s>; 4] = [
            |weight, at| at.embedding(weight).sum(),
            |weight, at| weight.t().nll_loss(at, Reduction::Sum),
            |weight, at| weight.select(0, 0).zeros_like().scatter(0, at, weight.select(0, 0)).sum(),
            |weight, at| weight.fault_where(at.eq(3), at, "it is three").sum(),
        ];
        for loss in losses {
            let weight = Param::new(torch::ones([3, 2]));
            scope!(<at> { loss(lift!(weight), at).backward() });
            assert_eq!(fault_of(&weight.grad().unwrap()).value, 3.0);
        }
    });
}

#[test]
#[rustfmt::skip]
fn dividing_an_integer_by_zero_is_a_fault() {
    on_both_paths(|| {
        let (x, by) = (ints(&[5, 7]), ints(&[2, 0]));
        assert_fault(x.floor_divide(&by), "floor_divide", 7.0, "divided by zero");
        assert_fault(x.remainder(&by), "remainder", 7.0, "divided by zero");
        assert_fault(x.fmod(&by), "fmod", 7.0, "divided by zero");
        assert_fault(ints(&[7]).remainder(0), "remainder", 7.0, "divided by zero");
        assert_eq!((&x / &by).to_vec::<f32>(), [2.5, f32::INFINITY]);
        assert_eq!(x.floor_divide(&by + 1).to_vec::<i32>(), [1, 7]);
    });
}

#[test]
fn the_bytes_of_a_white_4k_picture_do_not_add_up_to_something_else() {
    alone(|| {
        let sum = scope!({ escape!(torch::full([2160, 3840, 3], 255).sum()) });
        let fault = fault_of(&sum);
        assert!((fault.value / 6_345_216_000.0 - 1.0).abs() < 1e-4, "{fault}");
        assert_says(&fault.to_string(), &["sum", "does not fit in 32 bits"]);
        let wrapped = torch::full([4], i32::MAX).wrapping_sum_dim(0, false);
        assert_eq!(wrapped.item::<i32>(), -4);
    });
}

/// Checks a result against the same arithmetic in 128 bits.
#[track_caller]
fn assert_exact_or_fault(result: &Tensor, exact: &[i128]) {
    let fits = |&it: &i128| match result.dtype() {
        DType::U32 => u32::try_from(it).is_ok(),
        _ => i32::try_from(it).is_ok(),
    };
    match result.try_to_vec::<i64>() {
        Ok(values) => assert_eq!(values.into_iter().map(i128::from).collect::<Vec<_>>(), exact),
        Err(Error::Fault(fault)) => assert!(!exact.iter().all(fits), "{fault} for {exact:?}"),
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn integers_are_exact_or_a_fault() {
    let edges = [0, 1, 2, 46_340, 46_341, 65_536, 1 << 30, i32::MAX - 1, i32::MAX];
    let number = (proptest::sample::select(edges.to_vec()), 0..3)
        .prop_map(|(it, sign)| [it, -it, !it][sign as usize]);
    alone(|| {
        proptest!(seeded(120), |(bits in proptest::collection::vec(number.clone(), 3), is_signed: bool)| {
            let x = ints(&bits).to_dtype(if is_signed { DType::I32 } else { DType::U32 });
            let wide = |&it: &i32| if is_signed { i128::from(it) } else { it.cast_unsigned().into() };
            let [a, b, c] = [0, 1, 2].map(|at| wide(&bits[at]));
            let [first, second] = [0, 1].map(|at| x.select(0, at));
            assert_exact_or_fault(&x.sum(), &[a + b + c]);
            assert_exact_or_fault(&x.prod(), &[a * b * c]);
            assert_exact_or_fault(&x.cumsum(0), &[a, a + b, a + b + c]);
            assert_exact_or_fault(&first.checked_add(&second), &[a + b]);
            assert_exact_or_fault(&first.checked_sub(&second), &[a - b]);
            assert_exact_or_fault(&first.checked_mul(&second), &[a * b]);
        });
    });
}

#[test]
#[rustfmt::skip]
fn weights_that_are_no_distribution_are_a_fault() {
    on_both_paths(|| {
        for (samples, replacement) in [(1, true), (2, true), (2, false)] {
            for bad in [-1.0, f32::NAN, f32::INFINITY] {
                let weights = floats(&[1.0, bad, 1.0]);
                assert_fault(weights.multinomial(samples, replacement), "multinomial", bad.into(), "negative or not finite");
            }
            let weights = torch::tensor(&[1.0f32, 1.0, 0.0, 0.0], [2, 2]);
            assert_fault(weights.multinomial(samples, replacement), "multinomial", 0.0, "add up to");
        }
        let odd = floats(&[0.5, 1.5]);
        assert_fault(odd.binary_cross_entropy(1, Reduction::Sum), "binary_cross_entropy", 1.5, "from 0 to 1");

        let draws: [(f32, Draw); 9] = [
            (f32::NAN, |x| Categorical::from_logits(x).sample()),
            (f32::NAN, |x| Categorical::from_logits(x).mode()),
            (f32::INFINITY, |x| Categorical::from_logits(x).sample()),
            (-1.0, |x| Categorical::from_probs(x).sample()),
            (-1.0, |x| Normal::new(x, x).sample()),
            (f32::NAN, |x| Normal::new(x, 1).sample().gt(0)),
            (1.5, |x| Bernoulli::from_probs(x).sample()),
            (f32::NAN, |x| Bernoulli::from_probs(x).sample()),
            (f32::NAN, |x| Bernoulli::from_logits(x).sample()),
        ];
        for (bad, draw) in draws {
            let [good, wrong] = [0.5, bad].map(|it| floats(&[0.5, it]));
            let [good, wrong] = scope!(<good, wrong> { escape!([draw(good), draw(wrong)]) });
            let fault = fault_of(&wrong);
            assert_eq!((fault.value.to_string(), fault.location.file()), (bad.to_string(), file!()));
            good.to_dtype(DType::F32).to_vec::<f32>();
        }
    });
}

#[test]
fn a_check_joins_the_kernel_that_it_is_in() {
    alone(|| {
        let (table, at) = (torch::ones([3, 8]), ints(&[0, 2]));
        let works: [for<'s> fn(Temp<'s>, Temp<'s>) -> Temp<'s>; 6] = [
            |table, at| at.embedding(table).relu(),
            |_, at| at.one_hot(3) * 2,
            |_, at| at.floor_divide(at + 1),
            |_, at| at.sum(),
            |_, at| at.cumsum(0),
            |table, at| at.embedding(table).sum_dim(0, false),
        ];
        for (number, work) in works.into_iter().enumerate() {
            let run = || drop(scope!(<table, at> { escape!(work(table, at)) }));
            assert_eq!(counted(run).dispatches, 1, "{number}");
        }
    });
}

#[test]
fn what_lies_past_a_tensors_end_raises_nothing() {
    on_both_paths(|| {
        for len in [1, 2, 3, 5, 257, 65_537] {
            // Its padding has zeros, or whatever was in that memory.
            drop(torch::zeros([len + 3]));
            let x = torch::tensor(&vec![2; len], [len]);
            let sum = x.floor_divide(&x).cumsum(0).checked_mul(&x).max();
            assert_eq!(sum.item::<usize>(), 2 * len);
        }
    });
}

#[test]
fn a_kernel_with_no_binding_to_spare_still_raises_its_fault() {
    let required_limits = torch::wgpu::Limits::downlevel_defaults();
    let host = Host::new(&torch::wgpu::DeviceDescriptor { required_limits, ..Default::default() });
    host.share().with(|| {
        let (line, at) = (floats(&[1.0, 2.0, 3.0]), ints(&[0, 3]));
        assert_fault(line.scatter(0, &at, floats(&[4.0, 5.0])), "scatter", 3.0, OUTSIDE);
        assert_fault(ints(&[7, 8]).remainder(&at), "remainder", 7.0, "divided by zero");
        assert_eq!(ints(&[7, 8]).remainder(&at + 1).to_vec::<i32>(), [0, 0]);
    });
}
