//! From scores to tokens, on the GPU. Each seat has its own settings, which are data, so they compile nothing.

use torch::Kernel;
use torch::prelude::*;

/// As in the shader: the most cases and biases of a draw, and the masks that a seat has room for.
pub(crate) const CASES: usize = 64;
pub(crate) const BIASES: usize = 64;
pub(crate) const MASKS: usize = 16;
/// What the host reads of each seat: its token, and the likeliest tokens if `top_k` is from 2 to 64.
pub(crate) const DRAWN: usize = 1 + 64;
/// The tokens that share a peak, and those that a workgroup scores.
const CHUNK: usize = 32;
const SPAN: usize = 1024;

/// The length of a mask, which has a bit for each token.
pub(crate) fn mask_words(vocabulary: usize) -> usize {
    vocabulary.next_multiple_of(SPAN) / CHUNK
}

/// A hash of the two tokens before the last, if there are two, and the last. In JSON, three tokens reach from a
/// string's opening quote back to its key.
pub(crate) type Context = (Option<u32>, u32);

/// That at the end of some tokens, as the shader finds it.
pub(crate) fn context(tokens: &[u32]) -> Context {
    let (last, before) = tokens.split_last().expect("a prompt has a token");
    let hash = |&[a, b]: &[u32; 2]| a.wrapping_mul(0x9e37_79b1).wrapping_add(b) & 0x7fff_ffff;
    (before.last_chunk().map(hash), *last)
}

/// The tokens that may be drawn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Allowed {
    All,
    Only(u32),
    /// Those of the mask in this slot of the seat's.
    Mask(usize),
}

impl Allowed {
    fn word(self) -> u32 {
        match self {
            Self::All => u32::MAX,
            Self::Only(token) => (1 << 31) + token,
            Self::Mask(slot) => slot as u32,
        }
    }
}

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
    /// What is added to some tokens' scores.
    pub(crate) biases: Vec<(u32, f32)>,
    pub(crate) allowed: Allowed,
    /// What is allowed instead in the seat's context, or failing that, in one with its last token and no hash.
    pub(crate) cases: Vec<(Context, Allowed)>,
}

impl Draw {
    pub(crate) const GREEDY: Self = Self::plain(0.0, 1, 1.0, 0.0);

    /// A draw among all tokens, with no penalty.
    pub(crate) const fn plain(temperature: f32, top_k: usize, top_p: f32, min_p: f32) -> Self {
        Self {
            temperature,
            top_k,
            top_p,
            min_p,
            penalty: 1.0,
            window: 0,
            uniform: 0.0,
            biases: Vec::new(),
            allowed: Allowed::All,
            cases: Vec::new(),
        }
    }
}

/// One seat's part in a step of decoding.
pub(crate) struct Step {
    /// `None` for the token that the seat's last step drew, which the host may not have yet.
    pub(crate) token: Option<u32>,
    pub(crate) position: usize,
    pub(crate) adapter: Option<usize>,
    pub(crate) draw: Draw,
}

impl Step {
    /// The word that has its adapter, or -1.
    pub(crate) const ADAPTER: usize = 9;
    const SETTINGS: usize = Self::ADAPTER + 4;
    pub(crate) const WORDS: usize = Self::SETTINGS + 3 * CASES + 2 * BIASES;

    /// A seat's row, which starts with its token and its position. -1 is no token, and an idle seat's position.
    pub(crate) fn words(step: Option<&Self>) -> impl Iterator<Item = u32> {
        static IDLE: Draw = Draw::GREEDY;
        let draw = step.map_or(&IDLE, |it| &it.draw);
        let Draw { temperature, top_k, top_p, min_p, penalty, window, uniform, .. } = *draw;
        let settings: [_; Self::SETTINGS] = [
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
            step.and_then(|it| it.adapter).map_or(u32::MAX, |it| it as u32),
            draw.allowed.word(),
            draw.cases.len() as u32,
            draw.biases.len() as u32,
        ];
        let cases = (draw.cases.iter()).flat_map(|((before, last), allowed)| {
            [before.unwrap_or(u32::MAX), *last, allowed.word()]
        });
        let biases = draw.biases.iter().flat_map(|(token, amount)| [*token, amount.to_bits()]);
        let padding = || std::iter::repeat(0);
        let cases = cases.chain(padding()).take(3 * CASES);
        settings.into_iter().chain(cases).chain(biases.chain(padding()).take(2 * BIASES))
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

    /// `drawn` with a new token for each seat that is not idle, and [`DRAWN`] words for each seat, whose token is -1
    /// where a score is not finite. `history` has each seat's tokens up to its position, in a row as long as the
    /// context, and after all those each seat's [`MASKS`]. `steps` has each seat's [`Step::words`].
    #[profiled]
    pub(crate) fn sample<'s>(
        &self,
        logits: Temp<'s>,
        history: Temp<'s>,
        steps: Temp<'s>,
        drawn: Temp<'s>,
    ) -> [Temp<'s>; 2] {
        expect_shape!(logits, [let seats, let vocabulary]);
        expect_shape!(history, [let words]);
        expect_shape!(steps, [seats, Step::WORDS]);
        let spans = vocabulary.div_ceil(SPAN);
        let chunks = mask_words(vocabulary);
        let context = words / seats - MASKS * chunks;
        let call = |kernel: &Kernel| {
            let call = kernel.on(logits.scope()).input("steps", steps).uniform("chunks", chunks);
            call.uniform("vocabulary", vocabulary)
                .uniform("context", context)
                .uniform("first_peak", seats * spans * SPAN)
                .uniform("first_mask", seats * context)
        };
        let [keys] = call(&self.score)
            .input("logits", logits)
            .input("history", history)
            .output_uninit("keys", [seats * (spans * SPAN + chunks)])
            .run_workgroups([spans, seats]);
        call(&self.draw)
            .input("keys", keys)
            .update("drawn", drawn)
            .output_uninit("copy", [seats, DRAWN])
            .run_workgroups([seats])
    }
}
