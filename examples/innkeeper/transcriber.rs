//! Writes speech down, with Whisper's encoder and its merged decoder.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Duration;

use tokenizers::Tokenizer;
use torch::audio::{MelScale, melscale_fbanks};
use torch::prelude::*;
use torch::{Job, Read, Stft};
use torch_onnx::{Cache, Feed, Model, Options};

use crate::listener::SAMPLE_RATE;
use crate::{Result, read_json};

pub(crate) const FILES: [&str; 5] = [
    "onnx/encoder_model.onnx",
    "onnx/decoder_model_merged.onnx",
    "tokenizer.json",
    "config.json",
    "generation_config.json",
];

/// Whisper always hears 30 seconds, in frames of `N_FFT` samples that are `HOP` apart.
const SAMPLES: usize = 30 * SAMPLE_RATE;
const N_FFT: usize = 400;
const HOP: usize = 160;
/// Enough for the longest utterance, spoken quickly.
const MAX_TOKENS: usize = 96;
/// Each step takes the last one's token on the GPU, so this many can be dispatched before the first is read.
const MAX_AHEAD: usize = 6;

pub(crate) struct Transcriber {
    encoder: Model,
    decoder: Model,
    tokenizer: Tokenizer,
    window: Tensor,
    filters: Tensor,
    prompt: Tensor,
    end: u32,
    /// It is added to the logits, and rules out the tokens that are no speech.
    bias: Tensor,
}

pub(crate) struct Transcription {
    /// The encoder's, and after that a step's.
    job: Option<Job<Result<Tensor>>>,
    encoded: Option<Tensor>,
    cache: Cache,
    /// What the next step takes.
    latest: Tensor,
    unread: VecDeque<Read<i32>>,
    tokens: Vec<u32>,
}

impl Transcriber {
    /// Opens one of the English models, in the folder that has its [`FILES`].
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let [encoder, decoder, tokenizer, config, generation] = FILES.map(|file| folder.join(file));
        let (sizes, rules) = (read_json(&config)?, read_json(&generation)?);
        let number = |json: &serde_json::Value| json.as_u64().map(|it| it as usize);
        let list = |name: &str| rules[name].as_array().into_iter().flatten();
        let forced = list("forced_decoder_ids").map(|pair| number(&pair[1]));
        let prompt: Option<Vec<_>> =
            [number(&rules["decoder_start_token_id"])].into_iter().chain(forced).collect();
        let numbers =
            [&sizes["num_mel_bins"], &sizes["vocab_size"], &rules["eos_token_id"]].map(number);
        let (Some(prompt), [Some(mels), Some(vocabulary), Some(end)]) = (prompt, numbers) else {
            return Err(
                format!("{} is not one of Whisper's English models", folder.display()).into()
            );
        };
        let suppressed: Vec<_> = list("suppress_tokens").filter_map(number).collect();
        let bias = |token| if token > end || suppressed.contains(&token) { f32::MIN } else { 0.0 };

        // Attention is fused only if its weights are no output.
        let outputs = Options::default().inspect(&decoder)?.outputs.into_iter().map(|it| it.name);
        Ok(Self {
            encoder: Options::default().half(true).open(encoder)?,
            decoder: Options::default()
                .outputs(outputs.filter(|it| !it.contains("attentions")))
                .open(decoder)?,
            tokenizer: Tokenizer::from_file(&tokenizer)
                .map_err(|error| torch::Error::file(tokenizer, error))?,
            window: torch::hann_window(N_FFT, true),
            filters: melscale_fbanks(
                N_FFT / 2 + 1,
                0.0..8000.0,
                mels,
                SAMPLE_RATE,
                MelScale::Slaney,
                true,
            ),
            prompt: torch::tensor(&prompt, [1, prompt.len()]),
            end: end as u32,
            bias: torch::tensor(&Vec::from_iter((0..vocabulary).map(bias)), [vocabulary]),
        })
    }

    /// Plans the longest transcription, which has the steps of every other.
    pub(crate) fn warm_up(&self) -> Result {
        let rehearse = |tokens| -> Result {
            let mut transcription = self.start(std::iter::empty())?;
            for _ in 0..=tokens {
                self.dispatch(&mut transcription, &mut Duration::from_secs(1))?;
            }
            Ok(())
        };
        Ok(torch::warm_up([MAX_TOKENS], rehearse).finish().map(drop)?)
    }

    pub(crate) fn start(&self, samples: impl Iterator<Item = f32>) -> Result<Transcription> {
        let samples: Vec<_> = samples.chain(std::iter::repeat(0.0)).take(SAMPLES).collect();
        let samples = torch::tensor(&samples, [SAMPLES]);
        Ok(Transcription {
            job: Some(torch::job(|| self.encode(&samples))?),
            encoded: None,
            cache: Cache::new(&self.decoder, 1, self.prompt.numel() + MAX_TOKENS)?,
            latest: self.prompt.clone(),
            unread: VecDeque::new(),
            tokens: Vec::new(),
        })
    }

    fn encode(&self, samples: &Tensor) -> Result<Tensor> {
        let features = scope!(<samples> {
            let spectrum = samples.stft(&self.window, Stft::new(N_FFT).hop_length(HOP));
            let power = spectrum.narrow(1, 0, SAMPLES / HOP).square().sum_dim(-1, false);
            let levels = lift!(&self.filters).t().matmul(power).clamp_min(1e-10).log10();
            escape!((levels.maximum(levels.max() - 8).unsqueeze(0) + 4) / 4)
        });
        Ok(self.encoder.run([("input_features", features)])?[0].clone())
    }

    /// The likeliest token after `latest`. The choice of a branch is a host value, so the decoder reads nothing back.
    fn step(&self, cache: &mut Cache, encoded: &Tensor, latest: &Tensor) -> Result<Tensor> {
        let outputs = cache.run([
            ("input_ids", Feed::from(latest)),
            ("encoder_hidden_states", encoded.into()),
            ("use_cache_branch", (!cache.is_empty()).into()),
        ])?;
        Ok(scope!({
            escape!((lift!(&outputs["logits"]).select(1, -1) + &self.bias).argmax(1, true))
        }))
    }

    /// Goes on with the encoder or the next step, and tells whether that has ended.
    fn dispatch(&self, transcription: &mut Transcription, budget: &mut Duration) -> Result<bool> {
        let Transcription { job, encoded, cache, latest, unread, .. } = transcription;
        if let (None, Some(encoded)) = (&job, &encoded) {
            *job = Some(torch::job(|| self.step(cache, encoded, latest))?);
        }
        let Some(result) = job.as_mut().map_or(Ok(None), |job| job.advance_within(budget))? else {
            return Ok(false);
        };
        *job = None;
        if encoded.is_none() {
            *encoded = Some(result?);
        } else {
            *latest = result?;
            unread.push_back(latest.read());
        }
        Ok(true)
    }

    /// The text, from the call in which its last token arrives.
    pub(crate) fn advance(
        &self,
        transcription: &mut Transcription,
        budget: &mut Duration,
    ) -> Result<Option<String>> {
        let Transcription { unread, tokens, .. } = transcription;
        while let Some(token) = unread.front_mut().and_then(Read::try_take) {
            tokens.push(token?[0] as u32);
            unread.pop_front();
        }
        let end = tokens.iter().position(|&token| token == self.end);
        if let Some(end) = end.or((tokens.len() == MAX_TOKENS).then_some(MAX_TOKENS)) {
            let text =
                self.tokenizer.decode(&tokens[..end], true).map_err(|error| error.to_string())?;
            return Ok(Some(text.trim().to_owned()));
        }
        let most = MAX_AHEAD.min(MAX_TOKENS - tokens.len());
        while transcription.unread.len() < most
            && !budget.is_zero()
            && self.dispatch(transcription, budget)?
        {}
        Ok(None)
    }
}
