//! Training against PyTorch, whose losses `scripts/fixtures/train.py` gives, and against itself.

#[path = "../../tests/suite/formula.rs"]
mod formula;

use self::formula::by_formula;
use super::*;

const SMALL: Config = Config { context: 8, width: 16, layers: 2, dropout: 0.0 };

fn text() -> Text {
    Text::new(&"the quick brown fox jumps over the lazy dog, and then naps. ".repeat(3))
}

#[test]
fn the_first_losses_match_pytorch_and_memory_stays_flat() {
    let expected = torch::npy::load(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/fixtures/train_losses.npy"
    ))
    .unwrap()
    .to_vec::<f32>();
    torch::Device::with_options(torch::DeviceOptions::default().poison(true)).unwrap().with(|| {
        let text = text();
        let model = Model::new(text.alphabet.len(), SMALL);
        for (name, param) in model.named_parameters() {
            param.assign(by_formula(&name, param.shape()));
        }
        let mut optimizer = optim::Adam::adamw(&model, LEARNING_RATE);
        let mut after_each = Vec::new();
        assert_eq!(expected.len(), 20);
        for (step, expected) in (1..).zip(expected) {
            let loss = model
                .train_step(&mut optimizer, &text.windows(step, BATCH, SMALL.context + 1), BATCH)
                .unwrap()
                .item::<f32>();
            assert!(
                (loss - expected).abs() < 1e-3,
                "the loss of step {step} is {loss}, not {expected}"
            );
            let (memory, counters) = (torch::memory_stats(), torch::counters());
            after_each.push((
                memory.active_bytes,
                memory.pooled_bytes,
                memory.device_allocs,
                counters.plans_built,
                counters.pipelines_compiled,
            ));
        }
        assert!(after_each[1..].iter().all(|counts| *counts == after_each[1]), "{after_each:?}");
    });
}

#[test]
fn a_resumed_run_equals_an_unbroken_one() {
    let (directory, config) =
        (tempfile::tempdir().unwrap(), Config { layers: 1, dropout: 0.2, ..SMALL });
    let [unbroken, resumed] = ["unbroken", "resumed"].map(|name| directory.path().join(name));
    torch::Device::new().unwrap().with(|| {
        for (steps, path) in [(6, &unbroken), (3, &resumed), (6, &resumed)] {
            train(&text(), config, steps, path).unwrap();
        }
        assert!(std::fs::read(&unbroken).unwrap() == std::fs::read(&resumed).unwrap());
        let error = train(
            &Text::new(&String::from_iter(text().alphabet).to_uppercase()),
            config,
            7,
            &resumed,
        )
        .err()
        .unwrap();
        assert!(error.to_string().contains("other characters"), "{error}");
    });
}

#[test]
fn text_is_read_as_it_was_written_or_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        let text = Text::read(file.path()).map_err(|error| error.to_string())?;
        Ok::<String, String>(text.ids.iter().map(|&id| text.alphabet[id as usize]).collect())
    };
    let wide = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for bytes in ["мир\n".as_bytes(), "\u{feff}мир\r\n".as_bytes(), &wide("\u{feff}мир\r\n")]
    {
        assert_eq!(read(bytes).unwrap(), "мир\n");
    }
    // Windows-1251, Shift JIS, UTF-8 that was cut inside a character, and UTF-16 with no mark.
    for bytes in [b"\xec\xe8\xf0", &b"\x90\xa2\x8a\x45"[..], &"мир".as_bytes()[..5], &wide("peace")]
    {
        assert!(read(bytes).unwrap_err().contains("not text in UTF-8"), "{bytes:?}");
    }
}
