//! Tuning, its file, and the variants that only tuning picks.

use std::path::Path;

use torch::prelude::*;
use torch::{Device, DeviceOptions};

use super::attention::Case;
use super::matrix_units::convolved;
use super::products::stored;
use crate::reference::Dense;
use crate::support::{
    Rng, alone, assert_says, assert_within, counted, has_matrix_units, open, panic_of,
    with_matrix_units,
};

/// Two matrices and their product.
fn matrices(m: usize, k: usize, n: usize) -> [Dense; 3] {
    let mut rng = Rng::new(3);
    let (a, b) = (Dense::random(&[m, k], &mut rng), Dense::random(&[k, n], &mut rng));
    let expected = a.matmul(&b);
    [a, b, expected]
}

fn product(m: usize, k: usize, n: usize, dtype: DType) -> impl Fn() {
    let [a, b, expected] = matrices(m, k, n);
    move || {
        let [a, b] = [&a, &b].map(|dense| dense.upload().to_dtype(dtype));
        expected.assert_matches("a product", &a.matmul(&b), 1e-3);
    }
}

/// A file for the default device, with these choices.
pub(crate) fn write(path: &Path, choices: &str) {
    Device::current().unwrap().save_tuning(path).unwrap();
    let saved = std::fs::read_to_string(path).unwrap();
    let adapter = saved.lines().nth(1).unwrap();
    std::fs::write(path, format!("torch-scope tuning 1\n{adapter}\n{choices}\nend\n")).unwrap();
}

/// Runs `check` with each variant, and fails if one was passed over.
fn check_variants(work: &str, variants: &[&str], check: impl Fn()) {
    open(DeviceOptions::default().fusion(true).portable(false)).with(|| {
        check();
        check_choices(variants.iter().map(|variant| format!("{work} {variant}")), check);
    });
}

/// Runs `check` with each of these texts of a tuning file. Each must need a kernel that the default device lacks.
fn check_choices(choices: impl IntoIterator<Item = String>, check: impl Fn()) {
    let file = tempfile::NamedTempFile::new().unwrap();
    for choice in choices {
        write(file.path(), &choice);
        let loaded = Device::current().unwrap().load_tuning(file.path()).unwrap();
        assert_eq!(loaded, choice.lines().count());
        assert!(counted(&check).pipelines_compiled > 0, "{choice} was not used");
    }
}

#[test]
fn every_tile() {
    let tiles = [
        "128x256x16-threads8x32x1-parts1",
        "128x128x16-threads8x16x1-parts1",
        "64x128x16-threads8x16x1-parts2",
        "64x64x32-threads8x8x2-parts1",
        "64x64x32-threads8x16x2-parts1",
        "64x64x16-threads8x16x1-parts1",
        "32x64x32-threads8x8x2-parts3",
        "32x32x64-threads8x8x4-parts1",
        "16x32x64-threads4x8x8-parts1",
        "16x32x128-threads4x8x8-parts1",
    ];
    check_variants("matmul-f32-1x131x140x76-KL-ops1", &tiles, product(131, 76, 140, DType::F32));
}

/// Its stage has an order of its own for each matrix that lies along `k`.
#[test]
fn the_dense_tile_in_every_order() {
    let [a, b, expected] = matrices(76, 140, 132);
    for (order, turn_a, turn_b) in [("KK", false, true), ("LK", true, true), ("LL", true, false)] {
        let work = format!("matmul-f32-1x76x132x140-{order}-ops1");
        check_variants(&work, &["64x64x32-threads8x8x2-parts2"], || {
            let one = torch::scalar(1.0);
            let product = scope!(<one> {
                escape!(stored(one.scope(), &a, turn_a).matmul(stored(one.scope(), &b, turn_b)))
            });
            expected.assert_matches(order, &product, 1e-3);
        });
    }
}

#[test]
fn every_form_of_attention() {
    let case = Case { queries: 70, size: 16, position: Some(0), ..Case::PLAIN };
    let forms = [
        "held2by1-bands1x4-keys4",
        "held2by1-bands2x2-keys4",
        "queries32-keys64",
        "queries16-keys32",
        "queries16-keys16",
        "queries8-keys16",
    ];
    // The forms that hold their bands take unrolled code.
    let holds = open(DeviceOptions::default().portable(false))
        .fast_paths()
        .contains(&torch::FastPath::UnrolledLoops);
    check_variants("attention-f32-4x70x16", &forms[if holds { 0 } else { 2 }..], case.checker());
}

#[test]
fn every_method_and_patch_of_a_convolution() {
    let work = "conv-f32-1x9x9x12-12x9x3x3-stride1x1";
    let direct = ["channels6-rows2", "channels6-rows1"]
        .map(|patch| format!("method-{work} direct\n{work}-ops2 {patch}"));
    let small = [[6, 4, 1], [4, 4, 4], [2, 4, 8], [6, 1, 8], [1, 1, 1]].map(
        |[channels, pixels, slices]| {
            let patch = format!("channels{channels}-pixels{pixels}-slices{slices}");
            format!("method-{work} small\nsmall-{work}-ops2 {patch}")
        },
    );
    let all = direct.into_iter().chain(small).chain([format!("method-{work} product")]);
    open(DeviceOptions::default().fusion(true).portable(false))
        .with(|| check_choices(all, super::conv::checker([1, 9, 9, 12], [12, 9, 3, 3], [1, 1, 1])));
}

#[test]
fn a_staged_convolution_with_every_kind_of_tiling() {
    for (image, weight, options, tilings) in [
        (
            [2, 19, 9, 24],
            [37, 19, 3, 3],
            [2, 1, 1],
            &[[16, 1, 4, 1, 1], [16, 1, 1, 1, 4], [8, 1, 2, 1, 2]][..],
        ),
        ([1, 9, 1, 301], [20, 9, 1, 7], [1, 0, 3], &[[16, 1, 2, 2, 1], [8, 1, 2, 1, 4]]),
        ([2, 10, 11, 13], [18, 5, 4, 2], [3, 2, 1], &[[8, 1, 2, 1, 2]]),
        ([1, 3, 12, 40], [3, 3, 9, 9], [1, 4, 1], &[[3, 2, 1, 2, 2]]),
    ] {
        let [sizes, window] = [image, weight].map(|it| it.map(|size| size.to_string()).join("x"));
        let work = format!("conv-f32-{sizes}-{window}-stride{0}x{0}", options[0]);
        let choices = tilings.iter().map(|[channels, quads, down, across, slices]| {
            let tiling =
                format!("channels{channels}-quads{quads}-units{down}x{across}-slices{slices}");
            format!("method-{work} staged\nstaged-{work} {tiling}")
        });
        open(DeviceOptions::default().fusion(true).portable(false))
            .with(|| check_choices(choices, super::conv::checker(image, weight, options)));
    }
}

#[test]
fn winograd_with_every_patch() {
    let patches = ["outputs32", "outputs64", "outputs24", "outputs16"];
    for (width, padding, patches) in [(12, 1, &patches[..]), (11, 2, &patches[..1])] {
        let work = format!("conv-f32-2x19x7x{width}-37x19x3x3-stride1x1");
        let choices =
            patches.iter().map(|it| format!("method-{work} winograd\nwinograd-{work}-ops2 {it}"));
        let check = super::conv::checker([2, 19, 7, width], [37, 19, 3, 3], [1, padding, 1]);
        open(DeviceOptions::default().fusion(true).portable(false))
            .with(|| check_choices(choices, check));
    }
}

#[test]
fn every_tiling_of_a_convolution_on_matrix_units() {
    let mut rng = Rng::new(8);
    for width in [12, 11] {
        let [x, weight] =
            [[1, 130, 5, width], [24, 130, 3, 1]].map(|it| Dense::random(&it, &mut rng));
        let expected = convolved(&x, &weight, [[1; 2], [1, 0], [1, 0], [1; 2]]);
        let choices = ["2x2-fragments1x2", "2x1-fragments1x2-slices2", "2x4-fragments1x4"]
            .map(|it| format!("conv-f16-1x130x5x{width}-24x130x3x1-stride1x1-ops1 subgroups{it}"));
        let Some((device, _)) = with_matrix_units() else { return };
        device.with(|| {
            let [x, weight] = [&x, &weight].map(|it| it.upload().to_dtype(DType::F16));
            check_choices(choices.clone(), || {
                let actual = x.conv2d(&weight, Conv::default().padding([1, 0]));
                assert_within("a tiling", &actual.to_vec(), &expected.data, 2e-3);
            });
        });
    }
}

/// The image has its channels last, so pixels are fetched in octets. The last round has a slice with no chunk.
#[test]
fn slices_of_a_convolution_on_matrix_units_with_its_channels_last() {
    let mut rng = Rng::new(9);
    let [x, weight] = [[1, 144, 5, 12], [64, 144, 2, 1]].map(|it| Dense::random(&it, &mut rng));
    let expected = convolved(&x, &weight, [[1; 2], [1, 0], [1, 0], [1; 2]]);
    let choices = ["2x1-fragments2x4-slices2", "2x1-fragments2x4-slices4"]
        .map(|it| format!("conv-f16-1x144x5x12-64x144x2x1-stride1x1 subgroups{it}"));
    let Some((device, _)) = with_matrix_units() else { return };
    device.with(|| {
        let [x, weight] = [&x.transpose(1, 3), &weight].map(|it| it.upload().to_dtype(DType::F16));
        check_choices(choices, || {
            let actual = scope!(<x> { escape!(x.transpose(1, 3).conv2d(&weight, Conv::default().padding([1, 0]))) });
            assert_within("a tiling", &actual.to_vec(), &expected.data, 2e-3);
        });
    });
}

#[test]
fn attention_on_matrix_units_with_and_without_slices_of_the_keys() {
    let case =
        Case { heads: [1, 1], queries: 70, keys: 100, size: 32, dtype: DType::F16, ..Case::PLAIN };
    for case in [Case { position: Some(30), ..case }, Case { mask: Some(DType::Bool), ..case }] {
        let choices = ["resident4-keys32", "resident4x2-keys64", "resident4by2-keys32"];
        let check = case.checker();
        let Some((device, _)) = with_matrix_units() else { return };
        device.with(|| {
            check_choices(choices.map(|it| format!("attention-f16-2x70x32 {it}")), &check)
        });
    }
}

/// The window spans whole stages of keys, which kernels test for it only at its edges.
#[test]
fn every_kind_of_attention_within_a_window() {
    let case = Case { heads: [1, 1], queries: 70, keys: 300, size: 32, ..Case::PLAIN };
    let case = Case { position: Some(220), window: Some(170), dtype: DType::F16, ..case };
    let choices = ["resident4x2-keys64", "resident4by2-keys32", "subgroups2-keys32"];
    let Some((device, _)) = with_matrix_units() else { return };
    let holds = device.fast_paths().contains(&torch::FastPath::UnrolledLoops);
    let choices = choices.into_iter().chain(holds.then_some("held2by1-bands2x2-keys4"));
    device.with(|| {
        check_choices(choices.map(|it| format!("attention-f16-2x70x32 {it}")), case.checker())
    });
}

#[test]
fn attention_on_matrix_units_with_its_keys_in_parts() {
    let case =
        Case { heads: [1, 1], queries: 20, keys: 1030, size: 16, dtype: DType::F16, ..Case::PLAIN };
    for position in [None, Some(40)] {
        let Some((device, _)) = with_matrix_units() else { return };
        let choice = "attention-f16-2x20x16 resident4by2-keys32-parts4".to_owned();
        device.with(|| {
            check_choices([choice], Case { position, ..case }.checker());
            let [query, key] =
                [20, 1030].map(|rows| torch::ones([2, 1, rows, 16]).to_dtype(DType::F16));
            let attend = || query.scaled_dot_product_attention(&key, &key, Attention::default());
            let plan = torch::dry_run(attend).describe();
            assert_says(&plan, &["resident4by2-keys32 in 8 workgroups, then attention"]);
        });
    }
}

#[test]
fn every_variant_on_trial_is_right_and_the_choice_is_kept() {
    let (folder, check) = (tempfile::tempdir().unwrap(), product(2, 384, 200, DType::F32));
    let path = folder.path().join("game.tuning");
    let mut calls = 0;
    alone(|| {
        let device = Device::current().unwrap();
        assert!(counted(|| device.tune(&check).unwrap()).pipelines_compiled > 2);
        assert_eq!(counted(&check).pipelines_compiled, 0);
        device.save_tuning(&path).unwrap();
    });
    // If other work has kept the cores from being counted, that would be tried again, with kernels of its own.
    let saved = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, saved.replace("\nend\n", "\ncores 132\nend\n")).unwrap();
    alone(|| {
        let device = Device::current().unwrap();
        assert_eq!(device.load_tuning(&path).unwrap(), 1);
        let work = counted(|| device.tune(|| (check(), calls += 1)).unwrap());
        assert_eq!((calls, work.pipelines_compiled), (1, 1));
    });
}

#[test]
fn every_tile_for_matrix_units_in_every_order() {
    let tiles = [
        "128x256x32-subgroups2x4",
        "128x128x32-subgroups2x2",
        "128x128x64-subgroups2x4",
        "128x96x64-subgroups4x2",
        "96x96x32-subgroups2x2",
        "64x128x64-subgroups2x4",
        "48x96x128-subgroups3x2",
        "64x64x128-subgroups4x2",
        "64x64x64-subgroups2x2",
        "48x64x128-subgroups3x2",
        "32x128x32-subgroups1x4",
        "32x32x128-subgroups2x2",
        "32x32x32-subgroups2x2",
        "32x32x64-subgroups2x2",
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    if !alone(|| has_matrix_units("every tile")) {
        return;
    }
    // Whole stages of octets, a partial stage of them, and quads.
    for [m, k, n] in [[520, 512, 264], [264, 1000, 264], [260, 1004, 268]] {
        let [a, b, expected] = matrices(m, k, n);
        alone(|| {
            let device = Device::current().unwrap();
            let [a, b] = [&a, &b].map(|dense| dense.upload().to_dtype(DType::F16));
            let (a_turned, b_turned) = (a.t(), b.t());
            for tile in tiles {
                let choice = |order| format!("matmul-f16-1x{m}x{n}x{k}-{order}-ops1 {tile}-parts1");
                write(file.path(), &["KK", "LL"].map(choice).join("\n"));
                device.load_tuning(file.path()).unwrap();
                let products = || {
                    scope!(<a, b, a_turned, b_turned> {
                        escape!([a.linear(b_turned), a_turned.t().matmul(b)])
                    })
                };
                let plan = torch::dry_run(products).describe();
                assert_eq!(plan.matches(&format!("matmul {tile} ")).count(), 2, "{tile} in {plan}");
                products().iter().for_each(|product| expected.assert_matches(tile, product, 1e-3));
            }
        });
    }
}

/// Only a real GPU has matrix units, or compiles this many tiles in good time.
#[test]
fn every_tile_on_trial_is_right_on_a_real_gpu() {
    alone(|| {
        let device = Device::current().unwrap();
        let products = [
            product(516, 520, 524, DType::F16),
            product(515, 513, 517, DType::F16),
            product(520, 640, 536, DType::F16),
            product(516, 520, 524, DType::F32),
        ];
        let attention =
            Case { queries: 70, position: Some(0), dtype: DType::F16, ..Case::PLAIN }.checker();
        has_matrix_units("the tiles on trial");
        match device.is_software() {
            true => products[0](),
            false => {
                device.tune(|| (products.iter().for_each(|check| check()), attention())).unwrap()
            }
        }
    });
}

#[test]
fn a_selection_is_timed_both_ways_and_can_be_chosen() {
    let check = Case { queries: 12, keys: 20, size: 8, ..Case::PLAIN }.checker();
    let file = tempfile::NamedTempFile::new().unwrap();
    alone(|| {
        let (device, mut counts) = (Device::current().unwrap(), std::collections::BTreeSet::new());
        device.tune(|| counts.insert(counted(&check).dispatches)).unwrap();
        assert!(counts.len() > 1, "only {counts:?} dispatches were tried");
        device.save_tuning(file.path()).unwrap();
        let saved = std::fs::read_to_string(file.path()).unwrap();
        assert_says(&saved, &["attend-f32-4x12x20x8 "]);

        let [flash, scores] = ["flash", "scores"].map(|variant| {
            write(file.path(), &format!("attend-f32-4x12x20x8 {variant}"));
            device.load_tuning(file.path()).unwrap();
            counted(&check).dispatches
        });
        assert!(flash < scores);
    });
}

#[test]
fn the_counted_cores_decide_how_work_is_split() {
    let file = tempfile::NamedTempFile::new().unwrap();
    alone(|| {
        let x = torch::ones([64, 1 << 15]);
        let sums = || assert_eq!(x.sum_dim(1, false).to_vec::<f32>(), [32768.0; 64]);
        // A count that makes no sense leaves the guess for this kind of adapter.
        let guessed = counted(sums).dispatches;
        let dispatches = ["132", "8", "0", "many"].map(|cores| {
            write(file.path(), &format!("cores {cores}"));
            assert_eq!(Device::current().unwrap().load_tuning(file.path()).unwrap(), 0);
            counted(sums).dispatches
        });
        assert_eq!(dispatches, [2, 1, guessed, guessed]);
    });
}

#[test]
fn a_panic_ends_the_trials() {
    alone(|| {
        let (device, check) = (Device::current().unwrap(), product(2, 384, 200, DType::F32));
        check();
        panic_of(|| device.tune(|| panic!("in the frame")));
        let ((), profile) = torch::profiler::profile(&check);
        assert!(profile.kernels[0].gpu.is_some());
    });
}

#[test]
fn files_that_are_not_ours_change_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    alone(|| {
        let device = Device::current().unwrap();
        let load = |text: &str| {
            std::fs::write(file.path(), text).map(|()| device.load_tuning(file.path())).unwrap()
        };
        assert_eq!(load("torch-scope tuning 1\nadapter another\na b\nend\n").unwrap(), 0);
        for (text, reason) in [
            ("", "not a tuning file"),
            ("torch-scope tuning 2\n", "version 2"),
            ("torch-scope tuning 1\na b\n", "adapter"),
            ("torch-scope tuning 1\nadapter x\na b c\nend\n", "line 3"),
            ("torch-scope tuning 1\nadapter x\na b\n", "cut short"),
            (&" ".repeat(17 << 20), "16 MiB"),
        ] {
            assert_says(&load(text).unwrap_err().to_string(), &[reason]);
        }
        assert!(device.save_tuning(file.path().join("under a file")).is_err());

        // As a Windows editor saves it, with a variant that this release does not have.
        write(file.path(), "matmul-f32-1x2x200x384-KL-ops1 no-such-variant");
        let text = std::fs::read_to_string(file.path()).unwrap();
        assert_eq!(load(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(), 1);
        product(2, 384, 200, DType::F32)();
    });
}

#[test]
fn a_file_of_version_1_still_chooses() {
    let file = tempfile::NamedTempFile::new().unwrap();
    alone(|| {
        let (device, mut calls) = (Device::current().unwrap(), 0);
        let lines: Vec<_> = include_str!("../../fixtures/files/version1.tuning").lines().collect();
        // All but the adapter's line is as it was saved.
        device.save_tuning(file.path()).unwrap();
        let own = std::fs::read_to_string(file.path()).unwrap();
        std::fs::write(
            file.path(),
            lines.join("\n").replace(lines[1], own.lines().nth(1).unwrap()),
        )
        .unwrap();
        assert_eq!(device.load_tuning(file.path()).unwrap(), 1);
        let check = product(2, 384, 200, DType::F32);
        device.tune(|| (check(), calls += 1)).unwrap();
        assert_eq!(calls, 1, "the work was timed again");
    });
}
