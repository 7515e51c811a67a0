//! The files that stand for a microphone and a speaker.

use std::path::Path;

use hound::{SampleFormat, WavReader, WavSpec, WavWriter};

use crate::Result;

/// The first channel of a file, at `sample_rate`.
pub(crate) fn read(path: &Path, sample_rate: usize) -> Result<Vec<f32>> {
    let (samples, own_rate) = decode(path).map_err(|error| torch::Error::file(path, error))?;
    if !(4_000..=192_000).contains(&own_rate) || own_rate % 25 != 0 {
        return Err(
            torch::Error::file(path, format!("{own_rate} Hz is no usual sample rate")).into()
        );
    }
    let samples = torch::tensor(&samples, [samples.len()]);
    Ok(torch::audio::resample(&samples, own_rate as usize, sample_rate).try_to_vec()?)
}

fn decode(path: &Path) -> hound::Result<(Vec<f32>, u32)> {
    let mut reader = WavReader::open(path)?;
    let WavSpec { channels, sample_rate, bits_per_sample, sample_format } = reader.spec();
    let scale = 2_f32.powi(1 - i32::from(bits_per_sample));
    let all: hound::Result<Vec<f32>> = match sample_format {
        SampleFormat::Float => reader.samples().collect(),
        SampleFormat::Int => reader.samples::<i32>().map(|it| Ok(it? as f32 * scale)).collect(),
    };
    Ok((all?.into_iter().step_by(channels.into()).collect(), sample_rate))
}

pub(crate) fn write(path: &Path, samples: &[f32], sample_rate: u32) -> Result {
    let spec =
        WavSpec { channels: 1, sample_rate, bits_per_sample: 16, sample_format: SampleFormat::Int };
    let written = WavWriter::create(path, spec).and_then(|mut writer| {
        samples.iter().try_for_each(|it| writer.write_sample((it * f32::from(i16::MAX)) as i16))?;
        writer.finalize()
    });
    Ok(written.map_err(|error| torch::Error::file(path, error))?)
}
