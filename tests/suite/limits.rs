//! Sizes at and past the device's limits, and sizes of zero.

pub(crate) mod least;

use torch::prelude::*;
use torch::{DeviceOptions, Error};

use crate::support::{MIB, alone, assert_says, on_both_paths, open, panic_of};

/// WebGPU's defaults: 128 MiB a binding and 256 MiB a buffer.
fn with_default_limits(test: impl FnOnce()) {
    open(DeviceOptions::default().portable(true)).with(test);
}

#[test]
fn more_workgroups_than_one_axis_allows() {
    with_default_limits(|| {
        let column = torch::ones([16_777_217, 1]);
        let pairs = torch::zeros([70_000, 2]);
        for ones in [
            &column + 1,
            scope!(<column> { escape!(column.expand([-1, 2]).select(1, 1).narrow(0, 1, 16_777_215) + 1) }),
        ] {
            assert_eq!((ones.min().item::<f32>(), ones.max().item::<f32>()), (2.0, 2.0));
        }
        assert!(pairs.softmax(1).to_vec::<f32>().iter().all(|&p| p == 0.5));
        let wide = scope!({
            escape!(torch::arange(20_000_000).reshape([-1, 1]).expand([-1, 2]).min_dim(1, false))
        });
        assert_eq!(wide.narrow(0, -2, 2).to_vec::<i32>(), [19_999_998, 19_999_999]);
    });
}

#[test]
fn a_tensor_of_exactly_the_binding_limit() {
    with_default_limits(|| {
        let x = torch::full([32 * MIB as usize], 1);
        assert_eq!(torch::memory_stats().active_bytes, 128 * MIB);
        assert_eq!(x.sum().item::<i32>(), 1 << 25);
    });
}

#[test]
fn a_matrix_past_the_binding_limit_is_gathered_from_and_multiplied() {
    with_default_limits(|| {
        let table = scope!({ escape!(torch::arange(50_257.0).unsqueeze(1) + torch::zeros([768])) });
        let rows = torch::tensor(&[0, 43_690, 43_691, 50_256], [4]).embedding(&table);
        assert_eq!(rows.mean_dim(1, false).to_vec::<f32>(), [0.0, 43_690.0, 43_691.0, 50_256.0]);
        let last_column = torch::arange(768).eq(767).to_dtype(DType::F32);
        assert!(
            last_column
                .linear(&table)
                .to_vec::<f32>()
                .into_iter()
                .eq((0..50_257).map(|row| row as f32))
        );
    });
}

#[test]
fn a_tensor_past_the_buffer_limit_is_an_error_with_both_numbers() {
    with_default_limits(|| {
        let escaped = try_scope!({ escape!(torch::ones([65 << 20])) });
        // A scan needs all of its row, so this cannot be cut.
        let intermediate = try_scope!({ escape!(torch::ones([65 << 20]).cumsum(0).flip(0).sum()) });
        for outcome in [escaped, intermediate] {
            assert_says(&outcome.unwrap_err().to_string(), &["272629760", "268435456"]);
        }
        let absurd = try_scope!({ escape!(torch::ones([usize::MAX, 2]).sum()) });
        assert!(matches!(absurd, Err(Error::TooLarge { .. })));
        let absurd = try_scope!({
            let x = torch::ones([1 << 40, 1 << 40, 1 << 40]);
            escape!(x.matmul(x).flatten(0, 1).softmax(0).t().argmax(1, false))
        });
        assert!(matches!(absurd, Err(Error::TooLarge { .. })));
        assert_eq!(torch::ones([2]).sum().item::<f32>(), 2.0);
        assert_eq!(torch::memory_stats().active_bytes, 0);
    });
}

#[test]
fn an_op_that_needs_too_many_bindings_says_so() {
    open(DeviceOptions::default().portable(true).binding_limit(256)).with(|| {
        let outcome = try_scope!({ escape!(torch::ones([64 * 9])) });
        assert!(matches!(outcome, Err(Error::TooManyBindings { needed: 9, limit: 8, .. })));

        let (rows, columns) = (torch::ones([64, 2]), torch::ones([2, 9]));
        let outcome = try_scope!(<rows, columns> {
            let product = rows.matmul(columns);
            escape!(product)
        });
        let place = format!("2.25 KB  `product`, matmul at {}:{}", file!(), line!() - 3);
        let parts = ["the tensors of `matmul`", "of up to 256 B", "in parts", &place, "512 B"];
        crate::support::assert_says(&outcome.unwrap_err().to_string(), &parts);
    });
}

#[test]
fn empty_tensors() {
    alone(|| {
        let empty = torch::zeros([2, 0]);
        assert_eq!(
            (empty.to_vec::<f32>(), empty.exp().shape(), empty.softmax(1).shape()),
            (vec![], [2, 0].into(), [2, 0].into())
        );
        assert_eq!(
            (empty.sum().item::<f32>(), empty.sum_dim(1, false).to_vec::<f32>()),
            (0.0, vec![0.0; 2])
        );
        assert!(empty.mean().item::<f32>().is_nan());
        assert_eq!(empty.matmul(torch::zeros([0, 3])).to_vec::<f32>(), [0.0; 6]);
        assert_eq!(empty.t().matmul(torch::ones([2, 3])).shape(), [0, 3]);
        assert_eq!(torch::tensor::<f32>(&[], [0, 3]).max_dim(1, false).shape(), [0]);
        assert_says(&panic_of(|| empty.max()), &["max", "[2, 0]", "no elements"]);
    });
}

#[test]
fn argmax_takes_the_first_of_equals() {
    on_both_paths(|| {
        assert_eq!(torch::ones([100_000]).argmax(0, false).item::<i32>(), 0);
        assert_eq!(torch::arange(100_000).clamp(0, 70_001).argmax(0, false).item::<i32>(), 70_001);
    });
}
