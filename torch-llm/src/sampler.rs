//! From scores to tokens, on the GPU. Each seat has its own settings, which are data, so they compile nothing.

use torch::Kernel;
use torch::prelude::*;

/// The most tokens that a draw can be held to.
pub(crate) const CHOICES: usize = 64;
/// As in the shader: the tokens that share a peak, and those that a workgroup scores.
const CHUNK: usize = 32;
const SPAN: usize = 1024;

/// How one seat draws its next token.
#[derive(Clone, Debug)]
pub(crate) struct Draw {
    pub(crate) temperature: f32,
    /// 0 for all tokens.
    pub(crate) top_k: usize,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    pub(crate) penalty: f32,
    /// How many of the latest tokens the penalty is for.
    pub(crate) window: usize,
    /// From 0 up to 1.
    pub(crate) uniform: f32,
    /// Unless this is empty, the only tokens that it may draw.
    pub(crate) allowed: Vec<u32>,
}

impl Draw {
    pub(crate) const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 1,
        top_p: 1.0,
        min_p: 0.0,
        penalty: 1.0,
        window: 0,
        uniform: 0.0,
        allowed: Vec::new(),
    };
}

/// One seat's part in a step of decoding.
pub(crate) struct Step {
    /// `None` for the token that the seat's last step drew, which the host may not have yet.
    pub(crate) token: Option<u32>,
    pub(crate) position: usize,
    pub(crate) draw: Draw,
}

impl Step {
    pub(crate) const WORDS: usize = 10 + CHOICES;

    /// A seat's row, which starts with its token and its position. -1 is no token, and an idle seat's position.
    pub(crate) fn words(step: Option<&Self>) -> impl Iterator<Item = u32> {
        static IDLE: Draw = Draw::GREEDY;
        let draw = step.map_or(&IDLE, |it| &it.draw);
        let Draw { temperature, top_k, top_p, min_p, penalty, window, uniform, .. } = *draw;
        let settings: [_; Self::WORDS - CHOICES] = [
            step.map_or(0, |it| it.token.unwrap_or(u32::MAX)),
            step.map_or(u32::MAX, |it| it.position as u32),
            temperature.max(1e-6).to_bits(),
            match u32::try_from(top_k) {
                _ if temperature == 0.0 => 1,
                Ok(top_k @ 1..) => top_k,
                _ => u32::MAX,
            },
            top_p.to_bits(),
            min_p.to_bits(),
            penalty.to_bits(),
            u32::try_from(window).unwrap_or(u32::MAX),
            uniform.to_bits(),
            draw.allowed.len() as u32,
        ];
        let allowed = draw.allowed.iter().copied().chain(std::iter::repeat(0));
        settings.into_iter().chain(allowed.take(CHOICES))
    }
}

/// The two kernels of `sampler.wgsl`.
pub(crate) struct Sampler {
    score: Kernel,
    draw: Kernel,
}

impl Sampler {
    pub(crate) fn new() -> torch::Result<Self> {
        let kernel = |name| Kernel::with_entry_point(name, include_str!("sampler.wgsl"), name);
        Ok(Self { score: kernel("score")?, draw: kernel("draw")? })
    }

    /// `drawn` with a new token for each seat that is not idle, and those new tokens apart, with -1 where a score is
    /// not finite. `history` has the tokens up to each seat's position, and `steps` its [`Step::words`].
    #[profiled]
    pub(crate) fn sample<'s>(
        &self,
        logits: Temp<'s>,
        history: Temp<'s>,
        steps: Temp<'s>,
        drawn: Temp<'s>,
    ) -> [Temp<'s>; 2] {
        expect_shape!(logits, [let seats, let vocabulary]);
        expect_shape!(history, [seats, let context]);
        expect_shape!(steps, [seats, Step::WORDS]);
        let spans = vocabulary.div_ceil(SPAN);
        let chunks = spans * SPAN / CHUNK;
        let call = |kernel: &Kernel| {
            let call = kernel.on(logits.scope()).input("steps", steps).uniform("chunks", chunks);
            call.uniform("vocabulary", vocabulary)
                .uniform("context", context)
                .uniform("first_peak", seats * spans * SPAN)
        };
        let [keys] = call(&self.score)
            .input("logits", logits)
            .input("history", history)
            .output_uninit("keys", [seats * (spans * SPAN + chunks)])
            .run_workgroups([spans, seats]);
        call(&self.draw)
            .input("keys", keys)
            .update("drawn", drawn)
            .output_uninit("copy", [seats])
            .run_workgroups([seats])
    }
}
