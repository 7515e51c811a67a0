//! Speaks sentences one after another, with a Piper voice.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;

use torch::{Read, Tensor};
use torch_onnx::{Job, Model, Options};

use crate::{Result, phonemes, read_json};

/// Every sentence is padded to this many ids, which the model masks. So only the length of its speech varies.
const IDS: usize = 256;
/// The longest speech that is warmed up for, in the model's frames of 256 samples.
const MAX_FRAMES: usize = 4 * IDS;

pub(crate) struct Voice {
    model: Model,
    pub(crate) sample_rate: u32,
    language: String,
    table: HashMap<char, i32>,
    /// The noise of the sound, the pace, and the noise of the durations.
    scales: Tensor,
    /// A sentence passes through each of these in turn.
    pronouncing: VecDeque<JoinHandle<io::Result<String>>>,
    pieces: VecDeque<Vec<i32>>,
    job: Option<Job>,
    sounds: VecDeque<Read<f32>>,
}

impl Voice {
    /// Its settings lie beside it, with `.json` after its name.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let config = read_json(&path.with_extension("onnx.json"))?;
        let id = |(phoneme, ids): (&String, &serde_json::Value)| {
            Some((phoneme.chars().next()?, ids[0].as_i64()? as i32))
        };
        let scales = ["noise_scale", "length_scale", "noise_w"]
            .map(|name| config["inference"][name].as_f64());
        let (Some(rate), Some(language), Some(table), [Some(noise), Some(pace), Some(jitter)]) = (
            config["audio"]["sample_rate"].as_u64(),
            config["espeak"]["voice"].as_str(),
            config["phoneme_id_map"].as_object(),
            scales,
        ) else {
            return Err(format!("{} has no settings of a Piper voice", path.display()).into());
        };
        phonemes::pronounce("Hello.", language)?;
        let (pronouncing, pieces, job, sounds) = Default::default();
        Ok(Self {
            model: Options::default().half(true).open(path)?,
            sample_rate: rate.try_into()?,
            language: language.to_owned(),
            table: table.iter().filter_map(id).collect(),
            scales: torch::tensor(&[noise, pace, jitter], [3]),
            pronouncing,
            pieces,
            job,
            sounds,
        })
    }

    /// The model reads one number back: how many frames its speech has.
    pub(crate) fn warm_up(&self) -> Result {
        let (model, inputs) = (&self.model, self.inputs(&[]));
        let rehearse = |frames| model.rehearse(inputs.clone(), [frames as f64]);
        Ok(torch::warm_up_in_parallel(1..=MAX_FRAMES, rehearse).finish().map(drop)?)
    }

    fn inputs(&self, ids: &[i32]) -> [(&'static str, Tensor); 3] {
        let mut padded = ids.to_vec();
        padded.resize(IDS, 0);
        let (padded, length) = (torch::tensor(&padded, [1, IDS]), torch::tensor(&[ids.len()], [1]));
        [("input", padded), ("input_lengths", length), ("scales", self.scales.clone())]
    }

    pub(crate) fn say(&mut self, sentence: &str) {
        let (sentence, language) = (sentence.to_owned(), self.language.clone());
        self.pronouncing
            .push_back(std::thread::spawn(move || phonemes::pronounce(&sentence, &language)));
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.job.is_some() || self.pronouncing.len() + self.pieces.len() + self.sounds.len() > 0
    }

    /// The next sound, if it has arrived.
    pub(crate) fn advance(&mut self, budget: &mut Duration) -> Result<Option<Vec<f32>>> {
        if self.pronouncing.front().is_some_and(JoinHandle::is_finished)
            && let Some(thread) = self.pronouncing.pop_front()
        {
            let phonemes = thread.join().map_err(|_| "a sentence could not be pronounced")??;
            self.pieces.extend(phonemes::pieces(&phonemes, &self.table, IDS));
        }
        if self.job.is_none()
            && let Some(ids) = self.pieces.pop_front()
        {
            self.job = Some(self.model.job(self.inputs(&ids))?);
        }
        if let Some(job) = &mut self.job
            && let Some(outputs) = job.advance_within(budget)?
        {
            self.sounds.push_back(outputs[0].read());
            self.job = None;
        }
        let sound = self.sounds.front_mut().and_then(Read::try_take).transpose()?;
        Ok(sound.inspect(|_| drop(self.sounds.pop_front())))
    }
}
