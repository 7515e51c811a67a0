//! Small matrices of every size and of awkward kinds, against what defines each result in `f64`.

use proptest::prelude::*;
use torch::prelude::*;
use torch::{DeviceOptions, Error, FastPath};

use crate::reference::Dense;
use crate::support::{
    Rng, alone, assert_says, assert_within, counted, on_both_paths, open, panic_of, seeded,
};

/// More than one workgroup takes, and no multiple of that.
const BATCH: usize = 70;

type Matrix = Vec<Vec<f64>>;

fn matrix(rows: usize, cols: usize, mut element: impl FnMut(usize, usize) -> f64) -> Matrix {
    (0..rows).map(|row| (0..cols).map(|col| element(row, col)).collect()).collect()
}

fn diagonal(values: &[f64]) -> Matrix {
    matrix(values.len(), values.len(), |row, col| if row == col { values[row] } else { 0.0 })
}

fn identity(side: usize) -> Matrix {
    diagonal(&vec![1.0; side])
}

fn transposed(a: &Matrix) -> Matrix {
    matrix(a[0].len(), a.len(), |row, col| a[col][row])
}

fn product(a: &Matrix, b: &Matrix) -> Matrix {
    matrix(a.len(), b[0].len(), |row, col| (0..b.len()).map(|k| a[row][k] * b[k][col]).sum())
}

fn largest(a: &Matrix) -> f64 {
    a.iter().flatten().fold(0.0, |most, it| it.abs().max(most))
}

/// The determinant of `a` without one row and one column, with its sign.
fn cofactor(a: &Matrix, row: usize, col: usize) -> f64 {
    let skipping = |at: usize, left_out: usize| at + usize::from(at >= left_out);
    let minor = matrix(a.len() - 1, a.len() - 1, |i, j| a[skipping(i, row)][skipping(j, col)]);
    determinant(&minor) * if (row + col).is_multiple_of(2) { 1.0 } else { -1.0 }
}

/// Leibniz's sum, built up over the sets of columns that the first rows have taken.
fn determinant(a: &Matrix) -> f64 {
    let mut sums = vec![0.0; 1 << a.len()];
    sums[0] = 1.0;
    for taken in 0..sums.len() - 1 {
        for col in (0..a.len()).filter(|col| taken >> col & 1 == 0) {
            let sign = if (taken >> col).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
            sums[taken | 1 << col] += sign * sums[taken] * a[taken.count_ones() as usize][col];
        }
    }
    sums[sums.len() - 1]
}

fn upload(all: &[Matrix]) -> Tensor {
    torch::tensor(&all.concat().concat(), [all.len(), all[0].len(), all[0][0].len()])
}

fn download(all: &Tensor) -> Vec<Matrix> {
    let rows: Matrix = all.to_vec::<f64>().chunks(all.size(-1)).map(<[f64]>::to_vec).collect();
    rows.chunks(all.size(-2)).map(<[Vec<f64>]>::to_vec).collect()
}

/// Each element is within a few roundings of `scale`.
#[track_caller]
fn assert_near(what: &str, actual: &Matrix, expected: &Matrix, scale: f64) {
    let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= 4e-6 * scale;
    assert!(
        actual.iter().flatten().zip(expected.iter().flatten()).all(is_near),
        "{what}: {actual:?} is not {expected:?}"
    );
}

/// A matrix of a random kind: full, sparse, of low rank, with repeated values, or with columns of very different sizes.
fn awkward(rows: usize, cols: usize, rng: &mut Rng) -> Matrix {
    let (kind, full) = (rng.below(7), matrix(rows, cols, |_, _| rng.unit()));
    let shift = rng.below(cols);
    matrix(rows, cols, |row, col| match kind {
        0 => (full[row][col] * 1.5).trunc(),
        1 => full[row][0] * full[0][col],
        2 => full[row][col.min(1)],
        3 => f64::from(row == (col + shift) % cols),
        4 => f64::from(row == col) + full[row][col] / 8192.0,
        5 => full[row][col] * 2f64.powi(-20 * ((col + shift) % cols) as i32),
        _ => full[row][col],
    })
}

fn eliminates(side: usize, seed: u64) {
    let rng = &mut Rng::new(seed);
    let all: Vec<_> = (0..BATCH).map(|_| matrix(side, side, |_, _| rng.unit())).collect();
    let rights: Vec<_> = (0..BATCH).map(|_| matrix(side, 11, |_, _| rng.unit())).collect();
    let tensor = upload(&all);
    let determinants = tensor.det().to_vec::<f64>();
    let [inverses, solutions] =
        [tensor.inv(), tensor.solve(upload(&rights))].map(|it| download(&it));
    for (at, a) in all.iter().enumerate() {
        assert_within("det", &determinants[at..=at], &[determinant(a)], 1e-5);
        let (inverse, solution) = (&inverses[at], &solutions[at]);
        assert_near("inv", &product(a, inverse), &identity(side), largest(inverse));
        assert_near("solve", &product(a, solution), &rights[at], largest(solution));
    }

    let plus_identity = |a: Matrix| matrix(side, side, |i, j| a[i][j] + f64::from(i == j) / 64.0);
    let definite: Vec<_> = all.iter().map(|a| plus_identity(product(a, &transposed(a)))).collect();
    for (a, factor) in definite.iter().zip(download(&upload(&definite).tril(0).cholesky())) {
        assert_near("cholesky", &product(&factor, &transposed(&factor)), a, largest(a));
        let is_lower = |(at, row): (usize, &Vec<f64>)| {
            row[at] > 0.0 && row[at + 1..].iter().all(|&it| it == 0.0)
        };
        assert!(factor.iter().enumerate().all(is_lower), "{factor:?}");
    }
}

fn decomposes([rows, cols]: [usize; 2], scale: f64, seed: u64) {
    let (rng, side) = (&mut Rng::new(seed), rows.min(cols));
    let scaled = |a: Matrix| matrix(rows, cols, |i, j| a[i][j] * scale);
    let all: Vec<_> = (0..BATCH).map(|_| scaled(awkward(rows, cols, rng))).collect();
    let assert_orthonormal = |what, vectors: &Matrix| {
        assert_near(what, &product(&transposed(vectors), vectors), &identity(side), 1.0)
    };

    let (u, values, vt) = upload(&all).svd();
    let (u, values, vt) = (download(&u), values.to_vec::<f64>(), download(&vt));
    for (at, values) in values.chunks(side).enumerate() {
        let again = product(&product(&u[at], &diagonal(values)), &vt[at]);
        assert_near("svd", &again, &all[at], largest(&all[at]));
        assert_orthonormal("U", &u[at]);
        assert_orthonormal("V", &transposed(&vt[at]));
        assert!(values.is_sorted_by(|a, b| a >= b) && values[side - 1] >= 0.0, "{values:?}");
    }
    if rows != cols {
        return;
    }
    let (values, vectors) = upload(&all).eigh();
    let (values, vectors) = (values.to_vec::<f64>(), download(&vectors));
    for (at, values) in values.chunks(side).enumerate() {
        let symmetric = matrix(side, side, |i, j| all[at][i.max(j)][i.min(j)]);
        let again = product(&product(&vectors[at], &diagonal(values)), &transposed(&vectors[at]));
        assert_near("eigh", &again, &symmetric, largest(&symmetric));
        assert_orthonormal("the eigenvectors", &vectors[at]);
        assert!(values.is_sorted(), "{values:?}");
    }
}

#[test]
fn every_size_is_eliminated() {
    (1..=8).for_each(|side| eliminates(side, side as u64));
}

#[test]
fn loops_may_stay_rolled() {
    open(DeviceOptions::default().portable(true).without(FastPath::UnrolledLoops)).with(|| {
        [3, 8].into_iter().for_each(|side| eliminates(side, 9));
        decomposes([3, 3], 1.0, 9);
    });
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn awkward_matrices_of_any_scale_are_decomposed(
        rows in 1..=3usize,
        cols in 1..=3usize,
        exponent in prop::sample::select(vec![0, 0, -50, 100, 125]),
        seed: u64,
    ) {
        decomposes([rows, cols], 2f64.powi(exponent), seed);
    }
}

#[test]
fn a_small_singular_value_keeps_its_digits() {
    let turn = vec![vec![0.6, -0.8], vec![0.8, 0.6]];
    let (_, values, _) = upload(&[product(&turn, &diagonal(&[1e-9, 1.0]))]).svd();
    assert_within("S", &(values * torch::tensor(&[1.0, 1e9], [2])).to_vec(), &[1.0; 2], 1e-5);
}

/// The second has two equal rows, the third a column of zeros, and the others are positive definite.
fn partly_singular() -> Tensor {
    let fine = vec![vec![4.0, 2.0, 0.0], vec![2.0, 2.0, 0.0], vec![0.0, 0.0, 1.0]];
    let repeated = vec![vec![3.0, 7.0, 0.1], vec![0.7, -1.0, 5.0], vec![3.0, 7.0, 0.1]];
    upload(&[fine.clone(), repeated, diagonal(&[0.0, 1.0, 2.0]), fine])
}

#[test]
fn the_ex_forms_say_which_matrices_failed() {
    on_both_paths(|| {
        let all = partly_singular();
        let inverse = vec![0.5, -0.5, 0.0, -0.5, 1.0, 0.0, 0.0, 0.0, 1.0];
        let factor = vec![2.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0];
        for ((values, info), fine, steps) in [
            (all.inv_ex(), inverse, [0, 3, 1, 0]),
            (all.solve_ex(torch::ones([3])), vec![0.0, 0.5, 1.0], [0, 3, 1, 0]),
            (all.cholesky_ex(), factor, [0, 2, 1, 0]),
        ] {
            assert_eq!((info.dtype(), info.to_vec::<i32>()), (DType::I32, steps.to_vec()));
            let expected = [&fine[..], &vec![f64::NAN; 2 * fine.len()], &fine].concat();
            assert_within("the results", &values.to_vec(), &expected, 1e-6);
        }
        assert_eq!(all.det().to_vec::<f32>(), [4.0, 0.0, 0.0, 4.0]);
    });
}

#[test]
fn the_plain_forms_raise_a_fault() {
    alone(|| {
        let all = partly_singular().narrow(0, 0, 2);
        for (result, op, says) in [
            (all.inv().sum(), "inv", "its first zero pivot is number: 3"),
            (all.solve(torch::ones([3])), "solve", "its first zero pivot is number: 3"),
            (all.cholesky(), "cholesky", "the leading minor of order: 2"),
        ] {
            let Err(Error::Fault(fault)) = result.try_to_vec::<f32>() else { panic!("{op}") };
            assert_eq!((fault.op, fault.location.file()), (op, file!()));
            assert_says(&fault.to_string(), &[says]);
        }
        let matrices = Param::new(all);
        scope!(<matrices> { matrices.solve(torch::ones([3])).sum().backward() });
        assert!(matches!(matrices.grad().unwrap().try_to_vec::<f32>(), Err(Error::Fault(_))));
    });
}

#[test]
fn what_is_not_finite_stays_in_its_own_matrix() {
    for bad in [f64::NAN, f64::INFINITY] {
        let all = upload(&[vec![vec![1.0, 0.0], vec![bad, 2.0]], diagonal(&[1.0, 2.0])]);
        let ((values, vectors), (u, singular, vt)) = (all.eigh(), all.svd());
        for result in [values, vectors, u, singular, vt, all.cholesky_ex().0] {
            assert!(result.i(0).isnan().all().item::<bool>(), "{result}");
            assert!(result.i(1).isfinite().all().item::<bool>(), "{result}");
        }
    }
    let all = upload(&[vec![vec![1.0, 3.0], vec![f64::NAN, 2.0]], diagonal(&[1.0, 2.0])]);
    assert_within("det", &all.det().to_vec(), &[f64::NAN, 2.0], 0.0);
    assert_eq!(all.inv().isnan().any_dim([1, 2], false).to_vec::<bool>(), [true, false]);
}

/// A simulation needs this to push a flattened element open again.
#[test]
fn a_determinants_gradient_is_the_cofactors_at_any_rank() {
    for side in [1, 2, 3, 5] {
        let rng = &mut Rng::new(3);
        let all: Vec<_> = (0..BATCH).map(|_| awkward(side, side, rng)).collect();
        let matrices = Param::new(upload(&all));
        scope!(<matrices> { matrices.det().sum().backward() });
        for (a, grad) in all.iter().zip(download(&matrices.grad().unwrap())) {
            assert_near("cofactors", &grad, &matrix(side, side, |i, j| cofactor(a, i, j)), 1.0);
        }
    }
}

#[test]
fn values_have_a_gradient_where_they_are_equal() {
    let matrices = Param::new(torch::eye(3));
    scope!(<matrices> { (matrices.eigh().0.sum() + matrices.svd().1.square().sum()).backward() });
    assert_within(
        "the gradient",
        &matrices.grad().unwrap().to_vec(),
        &diagonal(&[3.0; 3]).concat(),
        1e-6,
    );
}

#[test]
fn each_is_one_kernel_with_the_work_after_it() {
    alone(|| {
        let (all, vectors) = (torch::eye(3).expand([500, 3, 3]), torch::ones([500, 3]));
        let ops: [for<'s> fn(Temp<'s>, Temp<'s>) -> Temp<'s>; 6] = [
            |a, _| a.det(),
            |a, _| a.transpose(1, 2).inv(),
            |a, b| a.solve(b),
            |a, _| a.cholesky(),
            |a, b| a.select(1, 0).cross(b, -1),
            |a, b| a.select(1, 0).vecdot(b, -1),
        ];
        for (at, op) in ops.into_iter().enumerate() {
            let run = || drop(scope!(<all, vectors> { escape!(op(all, vectors).relu()) }));
            assert_eq!(counted(run).dispatches, 1, "op {at}");
        }
        // The second kernel gives each result a tensor of its own.
        assert_eq!(counted(|| drop(all.svd())).dispatches, 2);
        assert_eq!(counted(|| drop(all.eigh())).dispatches, 2);
    });
}

#[test]
fn a_batch_is_cut_to_fit() {
    alone(|| {
        let all = Dense::random(&[4096, 4, 4], &mut Rng::new(5)).upload() + torch::eye(4) * 5;
        let whole = scope!(<all> { escape!(all.inv().inv().det()) });
        let cut = scope!(fit = 100_000, <all> { escape!(all.inv().inv().det()) });
        assert_eq!(cut.to_vec::<f32>(), whole.to_vec::<f32>());
    });
}

#[test]
fn nothing_is_a_size_too() {
    let none = torch::zeros([2, 0, 0]);
    assert_eq!(none.det().to_vec::<f32>(), [1.0; 2]);
    assert_eq!(none.inv_ex().1.to_vec::<i32>(), [0; 2]);
    assert_eq!(none.eigh().1.shape(), [2, 0, 0]);
    assert_eq!(torch::zeros([0, 2, 3]).svd().2.shape(), [0, 2, 3]);
    assert_eq!(torch::eye(2).solve(torch::zeros([2, 0])).shape(), [2, 0]);
}

#[test]
fn misuse_names_its_cause() {
    let (wide, vector) = (torch::ones([2, 3]), torch::ones([3]));
    let says = |message: String, part: &str| assert_says(&message, &[part]);
    says(
        panic_of(|| torch::eye(9).inv()),
        "inv: it takes matrices of up to 8×8, not the shape [9, 9]",
    );
    says(panic_of(|| torch::ones([4, 2]).svd()), "svd: it takes matrices of up to 3×3");
    says(panic_of(|| wide.det()), "det: it takes square matrices, not the shape [2, 3]");
    says(panic_of(|| vector.cholesky()), "cholesky: it takes matrices, not the shape [3]");
    says(panic_of(|| torch::full([2, 2], 1).eigh()), "eigh: it takes floats, not i32");
    says(panic_of(|| torch::eye(2).solve(&vector)), "a right side of the shape [3] does not fit");
    says(panic_of(|| wide.dot(&wide)), "for batches, use `vecdot`");
    says(panic_of(|| wide.cross(&wide, 0)), "dimension 0 must have size 3");
    says(panic_of(|| wide.cross(torch::ones([2, 1]), 1)), "dimension 1 must have size 3");
}

#[test]
fn a_gradient_does_not_decompose_again() {
    alone(|| {
        let matrices = Param::new(torch::randn([100, 3, 3]));
        let plan = torch::dry_run(|| {
            scope!(<matrices> {
                let ((u, singular, vt), (values, vectors)) = (matrices.svd(), matrices.eigh());
                ((u * vt * vectors).sum() + (singular * values).sum()).backward();
            })
        });
        assert_eq!(plan.describe().matches("= Linalg").count(), 2, "{}", plan.describe());
    });
}
