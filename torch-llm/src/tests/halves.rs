//! Models whose activations pass what a half can hold, and models that are damaged.

use std::time::Duration;

use super::*;
use crate::arithmetic::InF32;
use crate::{Error, Finish};

/// A model in halves with some weights changed, and the same in `F32`.
fn changed(family: &str, change: impl Fn(&str, Tensor) -> Tensor) -> [Model; 2] {
    let directory = directory(family);
    let all =
        weights(family).into_iter().map(|(name, weight)| (name.clone(), change(&name, weight)));
    write_weights(directory.path(), &all.collect::<Vec<_>>());
    [Precision::F16, Precision::F32]
        .map(|it| Options::default().precision(it).open(directory.path()).unwrap())
}

#[test]
fn a_step_that_would_overflow_is_done_in_f32() {
    alone(|| {
        for (family, parts, factor, needed) in [
            ("llama", &[][..], 1.0, InF32::Sum),
            ("llama", &["0.mlp.gate_proj", "0.mlp.up_proj"], 256.0, InF32::Gated),
            ("llama", &["1.mlp.down_proj"], 65536.0, InF32::Gated),
            ("llama", &["1.self_attn.v_proj"], 65536.0, InF32::Everything),
            ("llama", &["lm_head"], 65536.0, InF32::Everything),
            ("qwen3", &["0.self_attn.k_proj"], 65536.0, InF32::Everything),
        ] {
            let is_scaled = |name: &str| parts.iter().any(|part| name.contains(part));
            let [halves, exact] =
                changed(family, |name, it| if is_scaled(name) { it * factor } else { it });
            let prompt: Vec<u32> = fixture("/prompts/2");
            let behind = behind(&exact, &prompt, &greedy(&halves, &prompt, 8));
            assert!(behind < 0.01, "a token is {behind} behind, with {parts:?}");
            assert_eq!(*halves.0.in_f32(), needed, "{parts:?}");
        }
    });
}

#[test]
fn scores_that_are_not_finite_fail_one_reply_and_leave_its_seat_usable() {
    alone(|| {
        let is_damaged = torch::arange(280).unsqueeze(1).eq(139);
        let [model, _] = changed("llama", |name, weight| match name.contains("embed_tokens") {
            true => weight.masked_fill(&is_damaged, f32::NAN),
            false => weight,
        });
        let (good, bad): (Vec<u32>, _) =
            (fixture("/prompts/1"), [&[9; 7][..], &[139; 30]].concat());
        let mut dialogue = Dialogue::new(&model, limits(2)).unwrap();
        let (mut failing, other) =
            (completing(&dialogue, &bad, &exactly(4)), completing(&dialogue, &good, &exactly(20)));
        let mut errors = Vec::new();
        while dialogue.is_busy() {
            errors.extend(dialogue.advance(Duration::MAX).err());
            torch::synchronize();
        }
        assert!(matches!(errors[..], [Error::NotFinite { .. }]), "{errors:?}");
        assert_eq!((failing.finish(), failing.tokens()), (Some(Finish::Failed), vec![]));
        failing.complete(&good, &exactly(20)).unwrap();
        run(&mut dialogue);
        for said in [failing.tokens(), other.tokens()] {
            assert!(said.len() == 20 && behind(&model, &good, &said) < 0.01);
        }
    });
}
