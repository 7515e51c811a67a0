//! The public contract's own examples.

use std::collections::{BTreeMap, HashMap};

use torch::prelude::*;
use torch::{Device, Error, f16};

use crate::support::{alone, assert_close, counted};

#[scoped]
#[profiled]
fn gram_sum(n: usize) -> Tensor {
    let x = torch::randn([n, n]);
    let y = x.matmul(x.t());
    escape!(y.sum())
}

#[scoped]
fn step(x: &Tensor, w: &Tensor, gain: f32) -> Tensor {
    escape!(block(x.matmul(w)) * gain)
}

fn block(x: Temp) -> Temp {
    x.relu() + x
}

#[test]
fn gram_sum_leaves_only_its_sum() {
    alone(|| {
        torch::manual_seed(4);
        let x = Tensor::randn([24, 24]).to_vec::<f64>();
        // The elements of x·xᵀ add up to the squared length of the sum of x's rows.
        let expected: f64 =
            (0..24).map(|col| x.iter().skip(col).step_by(24).sum::<f64>().powi(2)).sum();
        torch::manual_seed(4);
        let sum = gram_sum(24);
        assert_close("sum", &[sum.item()], &[expected], 1e-4);
        let stats = torch::memory_stats();
        assert_eq!((sum.shape().len(), stats.num_tensors, stats.num_bytes), (0, 1, 4));
    });
}

#[test]
fn a_scoped_function_calls_a_plain_helper() {
    let (x, w) = (torch::tensor(&[1.0f32, -2.0], [1, 2]), torch::eye(2));
    assert_eq!(step(&x, &w, 3.0).to_vec::<f32>(), [6.0, -6.0]);
}

#[test]
fn a_block_escapes_a_tuple() {
    let a = torch::tensor(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]);
    let (b, total) = scope!(<a> {
        let b = a.square() - 1.0;
        escape!((b, b.sum()))
    });
    assert_eq!(b.to_vec::<f32>(), [0.0, 3.0, 8.0, 15.0]);
    assert_eq!(total.item::<f32>(), 26.0);
}

#[test]
fn exactly_the_escapes_survive() {
    alone(|| {
        let before = torch::memory_stats().num_tensors;
        let kept;
        let result = scope!({
            let a = torch::scalar(16.0);
            kept = escape!(a.square());
            escape!(a.square() - 1)
        });
        assert_eq!((kept.item::<f32>(), result.item::<f32>()), (256.0, 255.0));
        assert_eq!(torch::memory_stats().num_tensors, before + 2);
    });
}

#[test]
fn every_form_of_the_block() {
    let (a, b, device) = (torch::scalar(2.0), torch::scalar(3.0), Device::current().unwrap());
    let results = [
        scope!(<a, b> { escape!(a * b) }),
        scope!({ escape!(lift!(a) * &b) }),
        scope! { let a = lift!(a); escape!(a * &b) },
        scope!(budget = 1 << 10, <a, b> { escape!(a * b) }),
        scope!(device = device, crate = ::torch, <mut a> { a *= 3; escape!(a) }),
        try_scope!(<a> { escape!(a * 3.0) }).unwrap(),
    ];
    assert_eq!(results.map(|result| result.item::<f32>()), [6.0; 6]);
}

#[test]
fn escapes_go_through_containers() {
    let (array, list, option, sorted, hashed) = scope!({
        let x = torch::scalar(1);
        escape!((
            [x, x + 1],
            vec![(x + 2, "label")],
            Some(x + 3),
            BTreeMap::from([("a", x + 4)]),
            HashMap::from([(7, x + 5)])
        ))
    });
    let all = [&array[0], &array[1], &list[0].0, &option.unwrap(), &sorted["a"], &hashed[&7]];
    assert_eq!(all.map(Tensor::item::<i32>), [1, 2, 3, 4, 5, 6]);
}

#[test]
#[allow(clippy::op_ref)]
fn operands_of_every_kind_on_either_side() {
    let t = torch::scalar(8.0);
    let in_scope = scope!({
        let x = torch::scalar(2.0);
        let temps: [Temp; 11] = [
            x - x,
            x - &x,
            &x - x,
            x - &t,
            x - t.clone(),
            &t - x,
            t.clone() - x,
            x - 1,
            x - 0.5f64,
            (2.0 * x).relu(),
            3 - x,
        ];
        escape!(temps)
    });
    assert_eq!(
        in_scope.map(|t| t.item::<f32>()),
        [0.0, 0.0, 0.0, -6.0, -6.0, 6.0, 6.0, 1.0, 1.5, 4.0, 1.0]
    );
    let owned: [Tensor; 5] = [&t / &t, (&t * 2.0).relu(), 2.0 / &t, 1 - t.clone(), -&t];
    assert_eq!(owned.map(|t| t.item::<f32>()), [1.0, 16.0, 0.25, -7.0, -8.0]);
}

#[test]
fn creators_are_owned_outside_and_temps_inside() {
    let outside: [Tensor; 9] = [
        torch::zeros([2]),
        torch::ones([2]),
        torch::full([2], 7.0),
        torch::arange((0.5, 1.5, 0.5)),
        torch::eye(2),
        torch::scalar(3.0),
        torch::tensor(&[4.0, 5.0], [2]),
        torch::randn([2]).mul(0),
        torch::rand([2]).mul(0),
    ];
    let inside = scope!({
        let _owned: Tensor = Tensor::randn([2]);
        let temps: [Temp; 9] = [
            torch::zeros([2]),
            ::torch::ones([2]),
            torch::full([2], 7.0),
            torch::arange((0.5, 1.5, 0.5)),
            torch::eye(2),
            torch::scalar(3.0),
            torch::tensor(&[4.0, 5.0], [2]),
            torch::randn([2]).mul(0),
            torch::rand([2]).mul(0),
        ];
        escape!(temps)
    });
    for tensors in [outside, inside] {
        let all: Vec<f32> = tensors.iter().flat_map(Tensor::to_vec::<f32>).collect();
        assert_eq!(
            all,
            [
                0.0, 0.0, 1.0, 1.0, 7.0, 7.0, 0.5, 1.0, 1.0, 0.0, 0.0, 1.0, 3.0, 4.0, 5.0, 0.0,
                0.0, 0.0, 0.0
            ]
        );
    }
}

#[test]
fn wide_and_narrow_types_convert_on_the_way_in() {
    assert_eq!(torch::tensor(&[torch::bf16::from_f32(1.5); 2], [2]).to_vec::<f32>(), [1.5; 2]);
    assert_eq!(torch::tensor(&[-5i64, 1 << 30], [2]).to_vec::<i32>(), [-5, 1 << 30]);
    assert_eq!(torch::tensor(&[0.25f64, 2.0], [2]).dtype(), DType::F32);
    assert_eq!(torch::tensor(&[255u8, 0], [2]).to_vec::<i32>(), [255, 0]);
    assert_eq!(torch::tensor(&[true, false], [2]).to_vec::<bool>(), [true, false]);
    assert_eq!(torch::tensor(&[f16::ONE; 3], [3]).to_vec::<f16>(), [f16::ONE; 3]);
    let overflow = try_scope!({ escape!(torch::tensor(&[1i64 << 40], [1])) });
    assert!(matches!(overflow, Err(Error::OutOfRange { value: 0x100_0000_0000, .. })));
}

#[test]
fn tensors_and_reads_cross_threads() {
    fn shareable<T: Clone + Send + Sync + 'static>(value: T) -> T {
        value
    }
    let tensor = shareable(torch::arange(3));
    let read = tensor.read::<i32>();
    assert_eq!(
        std::thread::spawn(move || pollster::block_on(read).unwrap()).join().unwrap(),
        [0, 1, 2]
    );
}

#[test]
fn debug_never_reads() {
    alone(|| {
        scope!({
            let x = torch::ones([2, 3]).exp();
            let pending = escape!(x);
            let mut text = String::new();
            assert_eq!(counted(|| text = format!("{x:?} {pending:?}")).submits, 0);
            assert_eq!(
                text,
                "Temp { shape: [2, 3], dtype: F32 } Tensor { shape: [2, 3], dtype: F32, pending: true }"
            );
        });
    });
}
