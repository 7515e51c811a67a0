//! Finds speech in what the microphone gives, with Silero's voice activity detector.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use torch::{Job, Read, Tensor};
use torch_onnx::{Feed, Model, Outputs};

use crate::Result;

pub(crate) const SAMPLE_RATE: usize = 16_000;
/// Silero judges this many samples at a time, and also sees the end of those before.
pub(crate) const WINDOW: usize = 512;
const CONTEXT: usize = 64;
const STATE: [usize; 3] = [2, 1, 128];

/// Speech begins above the first probability, and stops below the second.
const THRESHOLDS: [f32; 2] = [0.5, 0.35];
/// The silences that make a pause, and the end of an utterance.
const PAUSE: usize = 4 * WINDOW;
const END: usize = 10 * WINDOW;
/// What is kept from before speech is noticed.
const LEAD: usize = 6 * WINDOW;
const LONGEST: usize = 20 * SAMPLE_RATE;

/// Cuts a stream into utterances, from the probability of speech in each window.
#[derive(Default)]
pub(crate) struct Turns {
    /// How many samples have been judged.
    judged: usize,
    current: Option<Range<usize>>,
    ended: VecDeque<Range<usize>>,
}

impl Turns {
    pub(crate) fn judge(&mut self, probability: f32) {
        let start = self.judged.saturating_sub(LEAD);
        self.judged += WINDOW;
        if probability > THRESHOLDS[usize::from(self.current.is_some())] {
            self.current.get_or_insert(start..0).end = self.judged;
        }
        self.ended
            .extend(self.current.take_if(|it| self.judged - it.end >= END || it.len() >= LONGEST));
    }

    /// The oldest utterance that has ended or paused, and whether it has ended.
    pub(crate) fn utterance(&self) -> Option<(Range<usize>, bool)> {
        let paused = self.current.clone().filter(|it| self.judged - it.end >= PAUSE);
        self.ended.front().map(|it| (it.clone(), true)).or(paused.map(|it| (it, false)))
    }

    /// The first sample that an utterance may yet need.
    fn first_needed(&self) -> usize {
        self.ended
            .front()
            .or(self.current.as_ref())
            .map_or(self.judged.saturating_sub(LEAD), |it| it.start)
    }
}

pub(crate) struct Listener {
    model: Model,
    state: Tensor,
    /// What has been heard, but for the first `forgotten` samples.
    samples: VecDeque<f32>,
    forgotten: usize,
    /// How many samples have gone to the model.
    sent: usize,
    job: Option<Job<torch_onnx::Result<Outputs>>>,
    probabilities: VecDeque<Read<f32>>,
    turns: Turns,
}

impl Listener {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (samples, forgotten, sent, job, probabilities, turns) = Default::default();
        let (model, state) = (Model::open(path)?, torch::zeros(STATE));
        Ok(Self { model, state, samples, forgotten, sent, job, probabilities, turns })
    }

    pub(crate) fn warm_up(&self) -> Result {
        Ok(torch::dry_run(|| self.judge(&[0.0; CONTEXT + WINDOW])).compile()?)
    }

    /// The rate is a host value, so the model's branch on it reads nothing back.
    fn judge(&self, samples: &[f32]) -> torch::Result<Job<torch_onnx::Result<Outputs>>> {
        let samples = Feed::from(torch::tensor(samples, [1, CONTEXT + WINDOW]));
        let (state, rate) = ((&self.state).into(), (SAMPLE_RATE as i64).into());
        torch::job(|| self.model.run([("input", samples), ("state", state), ("sr", rate)]))
    }

    pub(crate) fn hear(&mut self, samples: impl Iterator<Item = f32>) {
        let unneeded = self.turns.first_needed().saturating_sub(self.forgotten);
        self.samples.drain(..unneeded);
        self.forgotten += unneeded;
        self.samples.extend(samples);
    }

    pub(crate) fn samples_heard(&self) -> usize {
        self.forgotten + self.samples.len()
    }

    /// An utterance with the pause after it, since Silero takes a last consonant such as "t" for silence.
    pub(crate) fn sound_of(&self, utterance: &Range<usize>) -> impl Iterator<Item = f32> + use<'_> {
        self.samples(utterance.start..self.samples_heard().min(utterance.end + PAUSE))
    }

    fn samples(&self, range: Range<usize>) -> impl Iterator<Item = f32> {
        self.samples.range(range.start - self.forgotten..range.end - self.forgotten).copied()
    }

    pub(crate) fn advance(&mut self, budget: &mut Duration) -> Result {
        while let Some(probability) = self.probabilities.front_mut().and_then(Read::try_take) {
            self.turns.judge(probability?[0]);
            self.probabilities.pop_front();
        }
        loop {
            if self.job.is_none() && self.sent + WINDOW <= self.samples_heard() {
                let mut samples = vec![0.0; CONTEXT.saturating_sub(self.sent)];
                samples.extend(self.samples(self.sent.saturating_sub(CONTEXT)..self.sent + WINDOW));
                (self.job, self.sent) = (Some(self.judge(&samples)?), self.sent + WINDOW);
            }
            let Some(job) = &mut self.job else { return Ok(()) };
            let Some(outputs) = job.advance_within(budget)?.transpose()? else { return Ok(()) };
            self.probabilities.push_back(outputs["output"].read());
            (self.state, self.job) = (outputs["stateN"].clone(), None);
        }
    }

    /// As [`Turns::utterance`].
    pub(crate) fn utterance(&self) -> Option<(Range<usize>, bool)> {
        self.turns.utterance()
    }

    pub(crate) fn forget_the_utterance(&mut self) {
        self.turns.ended.pop_front();
    }

    /// Adds one with no samples.
    pub(crate) fn imagine_an_utterance(&mut self) {
        self.turns.ended.push_back(self.forgotten..self.forgotten);
    }

    /// Whether it has speech that is not dealt with, or has fallen behind the microphone.
    pub(crate) fn is_busy(&self) -> bool {
        let is_behind = self.samples_heard() - self.turns.judged > 4 * WINDOW;
        is_behind || self.turns.current.is_some() || !self.turns.ended.is_empty()
    }
}
