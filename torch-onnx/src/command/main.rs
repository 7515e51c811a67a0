//! The `torch-onnx` program.

mod check;
mod profile;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use lexopt::prelude::*;
use torch::Quantization;
use torch_onnx::{Options, Outputs, Port};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
Usage:
  torch-onnx inspect MODEL                          inputs, outputs, ops, and what is unsupported or read back
  torch-onnx run MODEL [--out DIR] NAME=FILE.npy…   writes each output as NAME.npy
  torch-onnx profile MODEL [--json] [--out DIR] [AXIS=SIZE…]
                                                    time by node, the arena, and profile.html
  torch-onnx check [--rtol R] [--atol A] DIR…       runs folders in the layout of ONNX's tests

Options of each:
  --half                 compute float32 in halves
  --weights int8|int4    quantise the weights of products
  --fit BYTES            take at most this much GPU memory for a run, besides weights and inputs
  --round-activations    round the activations of dynamically quantised products, as a CPU does
  --output NAME          give this value in place of the declared outputs; may be repeated";

#[derive(Default)]
struct Arguments {
    options: Options,
    json: bool,
    out: PathBuf,
    tolerance: check::Tolerance,
    /// The command, and what follows it that is no option.
    words: Vec<OsString>,
}

fn main() -> ExitCode {
    match parse().and_then(|arguments| arguments.map_or(Ok(true), |it| dispatch(&it))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// `None` if it has printed all that was asked for.
fn parse() -> Result<Option<Arguments>> {
    let (mut arguments, mut outputs, mut parser) =
        (Arguments::default(), Vec::new(), lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("json") => arguments.json = true,
            Long("out") => arguments.out = parser.value()?.into(),
            Long("rtol") => arguments.tolerance.relative = parser.value()?.parse()?,
            Long("atol") => arguments.tolerance.absolute = parser.value()?.parse()?,
            Long("half") => arguments.options = arguments.options.half(true),
            Long("fit") => arguments.options = arguments.options.fit(parser.value()?.parse()?),
            Long("round-activations") => {
                arguments.options = arguments.options.round_activations(true)
            }
            Long("output") => outputs.push(parser.value()?.string()?),
            Long("weights") => {
                arguments.options =
                    arguments.options.quantize(match &*parser.value()?.string()? {
                        "int8" => Quantization::Int8,
                        "int4" => Quantization::Int4,
                        other => {
                            return Err(
                                format!("--weights takes int8 or int4, not {other:?}").into()
                            );
                        }
                    });
            }
            Value(word) => arguments.words.push(word),
            Long("help") | Short('h') => {
                println!("{USAGE}");
                return Ok(None);
            }
            _ => return Err(format!("{}\n\n{USAGE}", argument.unexpected()).into()),
        }
    }
    if !outputs.is_empty() {
        arguments.options = arguments.options.outputs(outputs);
    }
    Ok(Some(arguments))
}

/// Tells whether all went well.
fn dispatch(arguments: &Arguments) -> Result<bool> {
    let [command, model, rest @ ..] = &arguments.words[..] else {
        return Err(format!("it needs a command and a path\n\n{USAGE}").into());
    };
    match command.to_str() {
        Some("inspect") if rest.is_empty() => println!("{}", arguments.options.inspect(model)?),
        Some("run") => run(arguments, &arguments.options.open(model)?, &pairs(rest)?)?,
        Some("profile") => {
            profile::profile(arguments, &arguments.options.open(model)?, &pairs(rest)?)?
        }
        Some("check") => return Ok(check::check_all(arguments, &arguments.words[1..])),
        _ => return Err(format!("{:?} is no command\n\n{USAGE}", arguments.words).into()),
    }
    Ok(true)
}

fn pairs(words: &[OsString]) -> Result<Vec<(&str, &str)>> {
    words
        .iter()
        .map(|word| {
            Ok(word
                .to_str()
                .and_then(|it| it.split_once('='))
                .ok_or(format!("{word:?} is not NAME=VALUE"))?)
        })
        .collect()
}

/// The tensors of one output that can be read. A sequence's items are called `NAME.0`, `NAME.1` and so on.
fn named_tensors<'a, T>(port: &Port, outputs: &'a Outputs<T>) -> Vec<(String, &'a T)> {
    let name = &port.name;
    match outputs.sequence(name) {
        _ if port.is_unmade => Vec::new(),
        Some(items) => (0..).zip(items).map(|(at, item)| (format!("{name}.{at}"), item)).collect(),
        None => vec![(name.clone(), &outputs[name.as_str()])],
    }
}

fn run(arguments: &Arguments, model: &torch_onnx::Model, files: &[(&str, &str)]) -> Result<()> {
    let inputs = files.iter().map(|&(name, path)| Ok((name, torch::npy::load(path)?)));
    let outputs = model.run(inputs.collect::<Result<Vec<_>>>()?)?;
    std::fs::create_dir_all(&arguments.out)?;
    let mut written = Vec::new();
    model.outputs().iter().filter(|port| port.is_unmade).for_each(|port| println!("{port}"));
    for (name, tensor) in model.outputs().iter().flat_map(|port| named_tensors(port, &outputs)) {
        // A name from the file must not choose the folder, or be taken for another's.
        let mut stem = name.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "_");
        while written.contains(&stem.to_lowercase()) {
            stem.push('_');
        }
        let path = arguments.out.join(format!("{stem}.npy"));
        torch::npy::save(&path, tensor)?;
        println!("{}: {}{}", path.display(), tensor.dtype(), tensor.shape());
        written.push(stem.to_lowercase());
    }
    Ok(())
}
