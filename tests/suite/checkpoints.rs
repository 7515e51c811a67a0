//! Checkpoints and `.npy` files, against files that Python's libraries wrote.

use std::path::PathBuf;

use torch::checkpoint::Checkpoint;
use torch::prelude::*;
use torch::{npy, safetensors};

use crate::fixtures::values;
use crate::support::{Rng, alone, assert_says};

fn fixture(name: &str) -> PathBuf {
    // Relative, since tests run in the package's directory.
    PathBuf::from("tests/fixtures/files").join(name)
}

#[derive(Module)]
struct Tied {
    embed: nn::Embedding,
    norm: nn::BatchNorm,
    head: nn::Linear,
}

fn tied() -> Tied {
    let (embed, mut head) = (nn::Embedding::new(3, 2), nn::Linear::new(2, 3).no_bias());
    head.weight = embed.weight.clone();
    Tied { embed, norm: nn::BatchNorm::new(2), head }
}

fn contents(model: &impl Module) -> Vec<Vec<f64>> {
    model.state_dict().iter().map(|(_, param)| values(&param.tensor())).collect()
}

#[test]
fn sharded_tied_bf16_weights_with_an_i64_buffer() {
    for path in ["sharded", "sharded/model.safetensors.index.json"] {
        let model = tied();
        Checkpoint::new(&model).load(fixture(path)).unwrap();
        let (table, pair) = (vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0], vec![0.0, 1.0]);
        assert_eq!(
            contents(&model),
            [table.clone(), pair.clone(), pair.clone(), pair.clone(), pair, vec![7.0], table]
        );
    }
}

#[test]
fn a_checkpoint_of_version_1_opens_whole() {
    alone(|| {
        let model = nn::Linear::new(1, 1);
        let adam = optim::Adam::new(&model, 0.5);
        let notes =
            Checkpoint::new(&model).optimizer(&adam).load(fixture("version1.safetensors")).unwrap();
        assert_eq!((&*notes["step"], torch::get_rng_state()), ("1", 42));
        // One step from 1 with gradients of 1.
        crate::support::assert_close(
            "state",
            &[contents(&model), contents(&adam)].concat().concat(),
            &[0.5, 0.5, 0.1, 0.1, 0.001, 0.001, 1.0, 1.0],
            1e-6,
        );
        // The model alone passes over the optimiser's part.
        Checkpoint::new(&model).load(fixture("version1.safetensors")).unwrap();
    });
}

#[test]
fn a_mismatched_file_gets_one_error_and_changes_nothing() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let (wrong, int, good) = (torch::ones([2, 3]), torch::full([2], 1), torch::ones([2]));
    let named = [
        ("embed.weight", &wrong),
        ("norm.weight", &good),
        ("norm.bias", &int),
        ("norm.running_var", &good),
        ("spare \"one\"", &good),
    ];
    safetensors::save(&path, named).unwrap();
    let model = tied();
    let before = contents(&model);
    let error = Checkpoint::new(&model).load(&path).unwrap_err().to_string();
    let expected = [
        r#""embed.weight" is [2, 3] in the file and [3, 2] in the model"#,
        r#""norm.bias" is i32 in the file and f32 in the model"#,
        r#""norm.running_mean" is missing"#,
        r#""norm.num_batches_tracked" is missing"#,
        r#""spare \"one\"" is not in the model; `ignore_extra` allows that"#,
    ];
    assert_eq!(error.lines().skip(1).map(str::trim).collect::<Vec<_>>(), expected);
    assert!(
        !Checkpoint::new(&model)
            .ignore_extra()
            .load(&path)
            .unwrap_err()
            .to_string()
            .contains("spare")
    );
    assert_eq!(contents(&model), before);
}

#[test]
fn a_damaged_or_newer_checkpoint_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let (path, model) = (directory.path().join("model.safetensors"), tied());
    Checkpoint::new(&tied()).save(&path).unwrap();
    let (bytes, before) = (std::fs::read(&path).unwrap(), contents(&model));
    let at = bytes.windows(12).position(|window| window == br#"version":"1""#).unwrap() + 10;
    let newer = [&bytes[..at], b"2", &bytes[at + 1..]].concat();
    for (damaged, cause) in [
        (&bytes[..bytes.len() - 4], "truncated"),
        (&[&bytes[..], &[0; 4]].concat(), "length"),
        (&newer, "version 2"),
    ] {
        std::fs::write(&path, damaged).unwrap();
        assert_says(&Checkpoint::new(&model).load(&path).unwrap_err().to_string(), &[cause]);
        assert_eq!(contents(&model), before);
    }
    let index = directory.path().join("index.json");
    for (shard, cause) in
        [("../model.safetensors", "beside the index"), ("absent.safetensors", "absent.safetensors")]
    {
        std::fs::write(&index, format!(r#"{{"weight_map": {{"embed.weight": "{shard}"}}}}"#))
            .unwrap();
        assert_says(&Checkpoint::new(&model).load(&index).unwrap_err().to_string(), &[cause]);
    }
}

#[test]
fn a_save_that_fails_leaves_the_old_file_and_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("weights.safetensors");
    std::fs::write(&path, "old").unwrap();
    let (good, mut failed) = (torch::ones([2]), None);
    try_scope!(budget = 0, { failed = Some(escape!(torch::ones([2]))) }).unwrap_err();
    assert!(safetensors::save(&path, [("a", &good), ("b", &failed.unwrap())]).is_err());
    assert_says(
        &safetensors::save(&path, [("a", &good), ("a", &good)]).unwrap_err().to_string(),
        &["two tensors"],
    );
    assert_eq!(
        (std::fs::read(&path).unwrap(), std::fs::read_dir(directory.path()).unwrap().count()),
        (b"old".to_vec(), 1)
    );
}

#[test]
fn every_dtype_and_odd_shape_makes_the_round_trip() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    for dtype in [DType::F32, DType::F16, DType::I32, DType::U32, DType::Bool] {
        for shape in [&[][..], &[0, 2], &[3], &[1, 3, 1]] {
            let tensor =
                torch::arange(shape.iter().product::<usize>()).reshape(shape).to_dtype(dtype);
            npy::save(&path, &tensor).unwrap();
            let from_npy = npy::load(&path).unwrap();
            safetensors::save(&path, [("</script>\"\n", &tensor)]).unwrap();
            for loaded in
                [from_npy, safetensors::load(&path).unwrap().remove("</script>\"\n").unwrap()]
            {
                assert_eq!(
                    (loaded.dtype(), loaded.shape(), values(&loaded)),
                    (dtype, tensor.shape(), values(&tensor))
                );
            }
        }
    }
}

#[test]
fn arrays_as_numpy_writes_them() {
    for name in ["fortran.npy", "big_endian.npy", "version3.npy"] {
        let tensor = npy::load(fixture(name)).unwrap();
        assert_eq!(
            (tensor.shape(), values(&tensor)),
            ([2, 3, 4].into(), (0..24).map(f64::from).collect()),
            "{name}"
        );
    }
    assert_eq!(npy::load(fixture("scalar.npy")).unwrap().item::<torch::f16>().to_f32(), 2.5);
    assert_eq!(npy::load(fixture("empty.npy")).unwrap().shape(), [0, 3]);
    assert_eq!(npy::load(fixture("bools.npy")).unwrap().to_vec::<bool>(), [true, false, true]);
    assert_says(
        &npy::load(fixture("complex.npy")).unwrap_err().to_string(),
        &["complex.npy", "<c8"],
    );
}

#[test]
fn a_damaged_array_is_an_error_or_an_array_but_never_a_panic() {
    let (path, good) = (
        tempfile::NamedTempFile::new().unwrap().into_temp_path(),
        std::fs::read(fixture("big_endian.npy")).unwrap(),
    );
    let load = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        npy::load(&path)
    };
    (0..good.len()).for_each(|len| assert!(load(&good[..len]).is_err()));
    let huge = String::from_utf8_lossy(&good[10..])
        .replace("(2, 3, 4), }                 ", "(99999999999, 99999999999), }");
    assert_says(
        &load(&[&good[..10], huge.as_bytes()].concat()).unwrap_err().to_string(),
        &["99999999999", "truncated"],
    );
    let mut rng = Rng::new(8);
    for _ in 0..500 {
        let mut bytes = good.clone();
        bytes[rng.below(80)] = *rng.pick(b"\0\xff0123456789(),'<|: Tf");
        assert!(load(&bytes).map_or(true, |tensor| tensor.numel() == 24));
    }
}

#[test]
fn keys_are_renamed_as_they_load_and_a_scaler_resumes() {
    alone(|| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("run.safetensors");
        let (wrapped, model) = (vec![nn::Linear::new(2, 3)], nn::Linear::new(2, 3));
        Checkpoint::new(&wrapped)
            .scaler(&optim::GradScaler::new().init_scale(8.0))
            .save(&path)
            .unwrap();
        let unwrapped = || Checkpoint::new(&model).rename(|name| name.replace("0.", ""));

        let twice = unwrapped().rename(|name| name.replace("bias", "weight")).load(&path);
        assert_says(
            &twice.unwrap_err().to_string(),
            &["\"0.weight\" is renamed to the same as \"0.bias\"", "\"bias\" is missing"],
        );
        unwrapped().load(&path).unwrap();
        assert_eq!(contents(&model), contents(&wrapped));
        let scaler = optim::GradScaler::new();
        unwrapped().scaler(&scaler).load(&path).unwrap();
        assert_eq!(scaler.get_scale().item::<f32>(), 8.0);
    });
}

fn layers_in_halves() -> nn::Sequential {
    let model = nn::Sequential::new().then(nn::Linear::new(1, 1)).then(nn::BatchNorm::new(1));
    model.half();
    model
}

/// The file has no `F32` weights beside its halves, and its running statistics are halves too.
#[test]
fn a_checkpoint_of_version_1_in_halves_opens_whole() {
    alone(|| {
        let model = layers_in_halves();
        let mut sgd = optim::Sgd::new(&model, 0.25).momentum(0.5);
        let step = |sgd: &mut optim::Sgd| {
            model.parameters().iter().for_each(|it| it.set_grad(Some(it.tensor().ones_like())));
            sgd.step();
        };
        // Everything was 2, and then took one step.
        let file = fixture("version1_halves.safetensors");
        Checkpoint::new(&model).optimizer(&sgd).load(file).unwrap();
        assert_eq!(contents(&model).concat(), [1.75, 1.75, 1.75, 1.75, 2.0, 2.0, 2.0]);
        step(&mut sgd);
        assert_eq!(contents(&model).concat()[..4], [1.375; 4]);
    });
}
