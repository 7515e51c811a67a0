//! Each encoding against its definition in `f64`. Gradients are checked against differences of that definition.

use std::f64::consts::PI;

use torch::prelude::*;

use crate::fixtures::values;
use crate::support::{MIB, Rng, alone, assert_close, assert_says, assert_within, open, panic_of};

/// From a point and a table to the point's features.
type Definition<'a> = &'a dyn Fn(&[f64], &[f64]) -> Vec<f64>;

/// Linear interpolation, one axis after the other, between what `at_vertex` gives.
fn interpolated(scaled: &[f64], vertex: &[u64], at_vertex: &dyn Fn(&[u64]) -> f64) -> f64 {
    let Some(&x) = scaled.get(vertex.len()) else { return at_vertex(vertex) };
    let [below, above] = [x.floor(), x.ceil()]
        .map(|side| interpolated(scaled, &[vertex, &[side as u64]].concat(), at_vertex));
    below + x.fract() * (above - below)
}

/// Equations 2 to 4 of the Instant-NGP paper, for levels of these resolutions.
fn hash_grid(resolutions: &[u64], most: u64, width: u64, point: &[f64], table: &[f64]) -> Vec<f64> {
    let (mut features, mut first) = (Vec::new(), 0);
    for &n in resolutions {
        let vertices = (n + 1).pow(point.len() as u32);
        let row = |vertex: &[u64]| match vertices <= most {
            true => (0..).zip(vertex).map(|(axis, at)| at * (n + 1).pow(axis)).sum(),
            false => {
                let terms = vertex.iter().zip([1, 2_654_435_761, 805_459_861]);
                terms.fold(0, |hash, (at, prime)| hash ^ (at * prime)) % most
            }
        };
        let scaled: Vec<_> = point.iter().map(|x| x.clamp(0.0, 1.0) * n as f64).collect();
        features.extend((0..width).map(|feature| {
            interpolated(&scaled, &[], &|at| table[((first + row(at)) * width + feature) as usize])
        }));
        first += vertices.min(most);
    }
    assert_eq!(table.len() as u64, first * width);
    features
}

/// From Rodrigues' formula and the angles of the direction.
fn harmonics(bands: i32, direction: &[f64]) -> Vec<f64> {
    let factorial = |n: i32| (1..=n).map(f64::from).product::<f64>();
    let azimuth = direction[1].atan2(direction[0]);
    let (sine, cosine) = direction[0].hypot(direction[1]).atan2(direction[2]).sin_cos();
    let harmonic = |l: i32, m: i32| {
        let order = m.abs();
        let term = |k: i32| {
            let power = 2 * k - l - order;
            let binomial = factorial(l) / factorial(k) / factorial(l - k) * (-1f64).powi(l - k);
            binomial * factorial(2 * k) / factorial(power) * cosine.powi(power)
        };
        let derivative: f64 = (0..=l).filter(|k| 2 * k >= l + order).map(term).sum();
        let legendre = (-sine).powi(order) * derivative / 2f64.powi(l) / factorial(l);
        let square =
            f64::from(2 * l + 1) / (4.0 * PI) * factorial(l - order) / factorial(l + order);
        let angle = f64::from(order) * azimuth;
        let around = [2f64.sqrt() * angle.sin(), 1.0, 2f64.sqrt() * angle.cos()];
        square.sqrt() * legendre * around[(m.signum() + 1) as usize]
    };
    (0..bands).flat_map(|l| (-l..=l).map(move |m| harmonic(l, m))).collect()
}

fn differences(at: &[f64], step: f64, f: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let moved = |position: usize, by: f64| {
        let mut at = at.to_vec();
        at[position] += by;
        f(&at)
    };
    (0..at.len()).map(|it| (moved(it, step) - moved(it, -step)) / (2.0 * step)).collect()
}

fn random_table(layer: &impl Forward, rng: &mut Rng) -> Vec<f64> {
    let Some(weight) = layer.parameters().pop() else { return Vec::new() };
    let table: Vec<_> = (0..weight.shape().numel()).map(|_| rng.unit()).collect();
    weight.assign(torch::tensor(&table, weight.shape()));
    table
}

/// Checks the features, the slopes of a field that is made of them, and the gradients of a loss on that field and its slopes.
fn check(what: &str, layer: &impl Forward, dims: usize, definition: Definition) {
    const POINTS: usize = 5;
    let mut rng = Rng::new(dims as u64);
    let table = random_table(layer, &mut rng);
    // An odd number of 4,096ths is never on the edge of a cell, where slopes jump.
    let points: Vec<_> =
        (0..POINTS * dims).map(|_| rng.unit() * 0.5 + 0.5 + 1.0 / 4096.0).collect();
    let features: Vec<_> = points.chunks(dims).flat_map(|it| definition(it, &table)).collect();
    let mix: Vec<_> = (0..features.len() / POINTS).map(|_| rng.unit() * 0.25).collect();

    let field = |point: &[f64], table: &[f64]| {
        definition(point, table).iter().zip(&mix).map(|(a, b)| a * b).sum::<f64>().sin()
    };
    let slopes = |point: &[f64], table: &[f64]| differences(point, 1e-6, |it| field(it, table));
    let loss = |points: &[f64], table: &[f64]| {
        let eikonal =
            |it: &[f64]| slopes(it, table).iter().map(|s| s * s).sum::<f64>().sqrt() - 1.0;
        points.chunks(dims).map(|it| eikonal(it).powi(2) + field(it, table)).sum()
    };

    let learnt = Param::new(torch::tensor(&points, [POINTS, dims]));
    let (actual_features, actual_slopes) = scope!({
        let x = lift!(learnt).with_grad();
        let features = layer.forward(x);
        let field = (features * torch::tensor(&mix, [mix.len()])).sum_dim(1, false).sin().sum();
        let [slopes] = torch::autograd::grad(field, [x]);
        ((slopes.norm_dim(2.0, 1, false) - 1).square().sum() + field).backward();
        escape!((features.detach(), slopes.detach()))
    });
    assert_within(what, &values(&actual_features), &features, 1e-5);
    let expected: Vec<_> = points.chunks(dims).flat_map(|it| slopes(it, &table)).collect();
    assert_within(&format!("slopes of {what}"), &values(&actual_slopes), &expected, 1e-4);
    let of_points = differences(&points, 1e-5, |it| loss(it, &table));
    assert_close(&format!("points of {what}"), &values(&learnt.grad().unwrap()), &of_points, 1e-3);
    if let Some(weight) = layer.parameters().pop() {
        let of_table = differences(&table, 1e-4, |it| loss(&points, it));
        assert_close(
            &format!("table of {what}"),
            &values(&weight.grad().unwrap()),
            &of_table,
            1e-3,
        );
    }
}

fn encoded(layer: &impl Forward, points: &Tensor) -> Tensor {
    scope!(<points> { escape!(layer.forward(points).detach()) })
}

#[test]
fn hash_grids_follow_the_paper_to_the_second_order() {
    // In each, the first level is dense and the last is hashed.
    for (dims, features) in [(2, 2), (3, 1)] {
        let options = nn::HashGridOptions::default().levels(3).log2_rows(5).resolutions(2, 11);
        let grid = nn::HashGrid::with_options(dims, options.features(features));
        let definition =
            |x: &[f64], table: &[f64]| hash_grid(&[2, 4, 11], 32, features as u64, x, table);
        check(&format!("a hash grid in {dims}D"), &grid, dims, &definition);
    }
}

#[test]
fn a_fine_grid_is_right_at_its_edges_and_past_them_in_any_batch() {
    let options = nn::HashGridOptions::default().levels(8).log2_rows(13);
    let (grid, mut rng) = (nn::HashGrid::with_options(3, options), Rng::new(1));
    let table = random_table(&grid, &mut rng);
    let mut points = vec![0.0, 0.0, 0.0, 1.0, 1.0, 1.0, -3.0, 0.5, 7.0];
    points.extend((0..3 * 297).map(|_| rng.unit() * 0.75 + 0.5));
    let resolutions = [16, 32, 64, 128, 256, 512, 1024, 2048];
    let expected: Vec<_> =
        points.chunks(3).flat_map(|x| hash_grid(&resolutions, 1 << 13, 2, x, &table)).collect();
    let actual = encoded(&grid, &torch::tensor(&points, [3, 100, 3]));
    assert_eq!(actual.shape(), [3, 100, 16]);
    assert_within("features", &values(&actual), &expected, 1e-6);
    assert_eq!(encoded(&grid, &torch::zeros([0, 3])).shape(), [0, 16]);
}

#[test]
fn a_grid_of_halves_finds_its_cells_in_floats_and_learns() {
    let options = nn::HashGridOptions::default().levels(2).log2_rows(6).resolutions(4, 4096);
    let grid = nn::HashGrid::with_options(2, options);
    let table = random_table(&grid, &mut Rng::new(1));
    grid.half();
    // As a half, the second coordinate would be in another of the finest cells.
    let point = [0.3125, 0.75 + 5.0 / 16384.0];
    let features = scope!({
        let features = grid.forward(torch::tensor(&point, [1, 2]));
        features.sum().backward();
        escape!(features.detach())
    });
    assert_eq!(features.dtype(), DType::F16);
    assert_within(
        "features",
        &values(&features),
        &hash_grid(&[4, 4096], 64, 2, &point, &table),
        5e-4,
    );
    let expected =
        differences(&table, 0.5, |it| hash_grid(&[4, 4096], 64, 2, &point, it).iter().sum());
    assert_within("gradient", &values(&grid.weight.grad().unwrap()), &expected, 5e-4);
}

#[test]
fn latent_grids_interpolate_their_vertices_to_the_second_order() {
    for vertices in [&[5, 3][..], &[2, 4, 3]] {
        let definition = |point: &[f64], table: &[f64]| {
            let scaled: Vec<_> =
                point.iter().zip(vertices).map(|(x, &n)| x * (n - 1) as f64).collect();
            let row = |at: &[u64]| {
                let depth = at.get(2).map_or(0, |&z| z as usize);
                (depth * vertices[1] + at[1] as usize) * vertices[0] + at[0] as usize
            };
            (0..3).map(|it| interpolated(&scaled, &[], &|at| table[row(at) * 3 + it])).collect()
        };
        check("a latent grid", &nn::LatentGrid::new(vertices, 3), vertices.len(), &definition);
    }
    assert_eq!(nn::LatentGrid::new([5, 3], 8).weight.shape(), [3, 5, 8]);
}

#[test]
fn frequencies_are_those_of_nerf_up_to_the_highest_octave() {
    let definition = |octaves: i32, point: &[f64]| -> Vec<f64> {
        let angles = point.iter().flat_map(|p| (0..octaves).map(move |it| 2f64.powi(it) * PI * p));
        angles.flat_map(|angle| [angle.sin(), angle.cos()]).collect()
    };
    check("frequencies", &nn::Frequencies::new(3), 2, &|point, _| definition(3, point));
    let point = [0.123_456_7f32, -7.654_321].map(f64::from);
    let actual = encoded(&nn::Frequencies::new(24), &torch::tensor(&point, [2]));
    assert_within("24 octaves", &values(&actual), &definition(24, &point), 1e-6);
}

#[test]
fn spherical_harmonics_follow_their_definition() {
    let of_any_length = nn::Sequential::new()
        .then_fn(|x| (x - 0.5).normalize(-1, 1e-12))
        .then(nn::SphericalHarmonics::new(3));
    let centred = |x: &[f64], _: &[f64]| harmonics(3, &[x[0] - 0.5, x[1] - 0.5, x[2] - 0.5]);
    check("harmonics", &of_any_length, 3, &centred);
    let directions = [0.0, 0.0, 1.0, 0.0, -1.0, 0.0, 0.36, -0.48, 0.8, -0.6, 0.64, -0.48];
    for bands in [1, 8] {
        let layer = nn::SphericalHarmonics::new(bands as usize);
        let expected: Vec<_> = directions.chunks(3).flat_map(|it| harmonics(bands, it)).collect();
        let actual = encoded(&layer, &torch::tensor(&directions, [4, 3]));
        assert_within("harmonics", &values(&actual), &expected, 1e-5);
    }
}

#[test]
fn a_step_at_the_sizes_of_instant_ngp_has_an_arena_under_200_mib() {
    alone(|| {
        let net = nn::Sequential::new()
            .then(nn::HashGrid::new(3))
            .then(nn::Linear::new(32, 64))
            .then_fn(|x| x.relu())
            .then(nn::Linear::new(64, 64))
            .then_fn(|x| x.relu())
            .then(nn::Linear::new(64, 3));
        let sparse = optim::ParamGroup::default().sparse(true);
        let mut adam = optim::Adam::new(&net, 1e-2).param_group(|name| name == "0.weight", sparse);
        let points = torch::rand([1 << 18, 3]);
        let plan = torch::dry_run(|| {
            scope!(<points> {
                net.forward(points).mse_loss(points, Reduction::Mean).backward();
                adam.step();
                adam.zero_grad();
            });
        });
        assert!(plan.arena_bytes() < 200 * MIB, "{plan:?}\n{}", plan.describe());
    });
}

#[test]
fn neither_a_sum_of_grids_nor_an_eikonal_loss_stores_any_corners() {
    let test = || {
        let planes = [0; 3].map(|_| nn::LatentGrid::new([64; 2], 32));
        let (grid, points) = (nn::HashGrid::new(3), torch::rand([1 << 16, 3]));
        let mut sgd = optim::Sgd::new(&planes, 0.1);
        // The features take 8 MiB, and a value for each corner would take 32.
        let summed = torch::dry_run(|| {
            scope!(<points> {
                let [a, b, c] = [0, 1, 2].map(|at| planes[at].forward(points.roll(at, 1).narrow(1, 0, 2)));
                (a + b + c).square().sum().backward();
                sgd.step();
                sgd.zero_grad();
            })
        });
        assert!(summed.arena_bytes() < 32 * MIB, "{summed:?}\n{}", summed.describe());
        grid.weight.set_requires_grad(false);
        let eikonal = torch::dry_run(|| {
            scope!(<points> {
                let points = points.with_grad();
                let [slopes] = torch::autograd::grad(grid.forward(points).sin().sum(), [points]);
                escape!(torch::autograd::grad(slopes.square().sum(), [points])[0].detach())
            })
        });
        let (plan, size) = (eikonal.describe(), format!("[{}]", (1 << 16) * 16 * 8 * 2));
        let corners: Vec<_> = plan.lines().filter(|line| line.contains(&size)).collect();
        assert!(!corners.is_empty() && corners.iter().all(|it| !it.contains("->")), "{plan}");
    };
    alone(test);
    open(torch::DeviceOptions::default().portable(true).fusion(true)).with(test);
}

#[test]
fn corners_that_no_buffer_could_hold_take_no_memory_under_default_limits() {
    open(torch::DeviceOptions::default().portable(true).fusion(true)).with(|| {
        let (grid, points) = (nn::HashGrid::new(3), torch::rand([1 << 20, 3]));
        let plan = torch::dry_run(|| {
            scope!(<points> {
                let features = grid.forward(points);
                features.sum().backward();
                escape!(features.detach())
            })
        });
        assert!(plan.arena_bytes() < 32 * MIB, "{plan:?}\n{}", plan.describe());
        torch::shader_fn("net", &[("x", &points)], |x| [grid.forward(x[0])]).unwrap();
    });
}

#[test]
fn a_batch_that_is_cut_into_parts_has_the_same_features_and_gradient() {
    open(torch::DeviceOptions::default().portable(true).fusion(true)).with(|| {
        // The corners of all but the last point fill a binding of 128 MiB.
        let (grid, count) = (nn::LatentGrid::new([2], 1 << 12), (1 << 12) + 1);
        grid.weight.assign(torch::tensor(&[3.0f32, 5.0], [2, 1]));
        let features = scope!({
            let features = grid.forward(torch::linspace(0, 1, count).unsqueeze(1)).select(1, 7);
            (features * torch::arange(count).ge(count - 2)).sum().backward();
            escape!(features.detach())
        });
        let step = 1.0 / (count - 1) as f64;
        let expected: Vec<_> = (0..count).map(|at| 3.0 + 2.0 * at as f64 * step).collect();
        assert_within("features", &values(&features), &expected, 1e-6);
        let gradient = values(&grid.weight.grad().unwrap().select(1, 7));
        assert_within("gradient", &gradient, &[step, 2.0 - step], 1e-6);
    });
}

#[test]
fn wrong_sizes_are_named() {
    let options = nn::HashGridOptions::default().levels(2).log2_rows(4);
    let grid = nn::HashGrid::with_options(2, options);
    let message = panic_of(|| encoded(&grid, &torch::zeros([4, 3])));
    assert_says(&message, &["HashGrid", "[.., 2]", "[4, 3]"]);
    assert_says(&panic_of(|| nn::HashGrid::new(4)), &["dimensions", "not 4"]);
    let falling = options.resolutions(64, 8);
    assert_says(&panic_of(|| nn::HashGrid::with_options(2, falling)), &["from 64 to 8"]);
    assert_says(&panic_of(|| nn::LatentGrid::new([8, 1], 4)), &["LatentGrid", "[8, 1]"]);
    assert_says(&panic_of(|| nn::Frequencies::new(0)), &["octaves", "not 0"]);
    assert_says(&panic_of(|| nn::SphericalHarmonics::new(9)), &["bands", "not 9"]);
}
