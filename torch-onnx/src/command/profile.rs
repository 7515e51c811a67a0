//! Times a model on made-up inputs.

use std::time::{Duration, Instant};

use torch::profiler::GroupBy;
use torch::{DType, Tensor, f16};
use torch_onnx::{Axis, Model, Outputs, Port};

use crate::{Arguments, Result};

const WARM_UP: Duration = Duration::from_millis(500);
/// It times up to this many calls, and stops sooner if they take this long.
const CALLS: usize = 200;
const PATIENCE: Duration = Duration::from_secs(3);

/// An input's contents on the host.
struct Made {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Made {
    /// Floats are spread from 0 to 1, and all else is 1. An axis that `sizes` does not name is 1.
    fn new(port: &Port, sizes: &[(&str, &str)]) -> Result<Self> {
        let size = |axis: &Axis| match axis {
            Axis::Fixed(size) => Ok(*size),
            Axis::Named(name) => {
                sizes.iter().find(|(axis, _)| axis == name).map_or(Ok(1), |(_, size)| {
                    size.parse()
                        .map_err(|_| format!("the size {size:?} of {name:?} is no whole number"))
                })
            }
            _ => Ok(1),
        };
        let axes =
            port.axes.as_ref().ok_or(format!("the file does not give the shape of {port}"))?;
        let shape: Vec<usize> = axes.iter().map(size).collect::<std::result::Result<_, _>>()?;
        let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        if count > 1 << 28 || shape.len() > torch::MAX_RANK {
            return Err(format!(
                "the shape {shape:?} of {port} is past the limit of 8 dimensions and 2²⁸ elements"
            )
            .into());
        }
        let (dtype, floats) = (
            port.element.map_or(DType::F32, |it| it.dtype()),
            (0..count).map(|at| (at * 61 % 97) as f32 / 97.0),
        );
        let bytes = match dtype {
            DType::F32 => floats.flat_map(f32::to_le_bytes).collect(),
            DType::F16 => floats.flat_map(|float| f16::from_f32(float).to_le_bytes()).collect(),
            DType::Bool => vec![1; count],
            _ => 1_i32.to_le_bytes().repeat(count),
        };
        Ok(Self { dtype, shape, bytes })
    }

    fn upload(&self) -> torch::Result<Tensor> {
        let upload = match self.dtype {
            DType::F32 => Tensor::from_le_bytes::<f32>,
            DType::F16 => Tensor::from_le_bytes::<f16>,
            DType::Bool => Tensor::from_le_bytes::<bool>,
            _ => Tensor::from_le_bytes::<i32>,
        };
        upload(&self.bytes, &self.shape)
    }
}

fn read(output: &Tensor) -> torch::Result<()> {
    match output.dtype().is_floating_point() {
        true => output.try_to_vec::<f32>().map(drop),
        false => output.try_to_vec::<i64>().map(drop),
    }
}

/// All but those that no node makes.
fn made_outputs<'a, T>(model: &'a Model, outputs: &'a Outputs<T>) -> impl Iterator<Item = &'a T> {
    let is_made = |name: &str| !model.outputs().iter().any(|it| it.is_unmade && it.name == name);
    outputs.iter().filter(move |(name, _)| is_made(name)).map(|(_, output)| output)
}

/// The median time of a warm call, in microseconds.
fn micros(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    call()?;
    let (mut times, start) = (Vec::new(), Instant::now());
    while times.is_empty() || (times.len() < CALLS && start.elapsed() < PATIENCE) {
        let began = Instant::now();
        call()?;
        times.extend((start.elapsed() > WARM_UP).then(|| began.elapsed()));
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e6)
}

pub(crate) fn profile(arguments: &Arguments, model: &Model, sizes: &[(&str, &str)]) -> Result<()> {
    let axes = || model.inputs().iter().flat_map(|port| port.axes.iter().flatten());
    if let Some((name, _)) = sizes
        .iter()
        .find(|(name, _)| !axes().any(|axis| matches!(axis, Axis::Named(own) if own == name)))
    {
        let inputs: Vec<_> = model.inputs().iter().map(Port::to_string).collect();
        return Err(format!("no input has an axis {name:?}; they are {}", inputs.join(", ")).into());
    }
    let made: Vec<_> =
        model.inputs().iter().map(|port| Made::new(port, sizes)).collect::<Result<_>>()?;
    let upload = || made.iter().map(Made::upload).collect::<torch::Result<Vec<_>>>();
    let names = || model.inputs().iter().map(|port| port.name.as_str());
    let call = || {
        let outputs = model.run(names().zip(upload()?))?;
        Ok(made_outputs(model, &outputs).try_for_each(read)?)
    };
    let recorded = micros(call)?;

    // A model that reads back cannot be captured.
    let (examples, mut is_whole) = (upload()?, true);
    let capture = torch::capture(&names().zip(&examples).collect::<Vec<_>>(), |inputs| {
        let outputs = model.run(names().zip(inputs)).inspect_err(|_| is_whole = false);
        outputs.iter().flat_map(|all| made_outputs(model, all)).cloned().collect::<Vec<_>>()
    });
    let mut capture = is_whole.then_some(capture).transpose()?;
    let replayed = capture.as_mut().map(|capture| {
        micros(|| {
            Ok(capture.replay(&upload()?.iter().collect::<Vec<_>>())?.iter().try_for_each(read)?)
        })
    });
    let replayed = replayed.transpose()?;
    if arguments.json {
        println!(
            r#"{{"micros": {:.1}, "uncaptured_micros": {recorded:.1}}}"#,
            replayed.unwrap_or(recorded)
        );
        return Ok(());
    }

    let (outcome, profile) = torch::profiler::profile(call);
    outcome?;
    println!("{}\n\n{}\n", profile.key_averages_by(GroupBy::Label), torch::arenas());
    let capture =
        replayed.map(|micros| format!(", or {micros:.0} µs as a capture")).unwrap_or_default();
    println!(
        "Upload, run and read take {recorded:.0} µs{capture}, on {}",
        torch::Device::current()?.name()
    );
    std::fs::create_dir_all(&arguments.out)?;
    let page = arguments.out.join("profile.html");
    profile.export_html(&page)?;
    println!("The page is {}", page.display());
    Ok(())
}
