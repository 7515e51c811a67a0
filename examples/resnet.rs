//! Classifies an image file with ResNet-18, trained on ImageNet: `resnet [--model DIR] IMAGE`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use image::{DynamicImage, ImageDecoder, RgbImage};
use torch::checkpoint::Checkpoint;
use torch::prelude::*;

const REPOSITORY: &str = "timm/resnet18.a1_in1k";
/// The classes' names are in another ImageNet model's configuration.
const LABELS_REPOSITORY: &str = "microsoft/resnet-50";
const SIZE: u32 = 224;
/// The share of the shorter side that the model was evaluated on.
const CROP: f64 = 0.95;
const USAGE: &str = "Usage: resnet [--model DIR] IMAGE\n\nIMAGE is a JPEG, PNG or WebP file. DIR has model.safetensors (default: fetch timm/resnet18.a1_in1k).";

fn convolution(inputs: usize, outputs: usize, kernel: usize, stride: usize) -> nn::Conv2d {
    nn::Conv2d::new(
        inputs,
        outputs,
        [kernel; 2],
        Conv::default().stride(stride).padding(kernel / 2),
    )
    .no_bias()
}

#[derive(Module)]
struct Block {
    conv1: nn::Conv2d,
    bn1: nn::BatchNorm,
    conv2: nn::Conv2d,
    bn2: nn::BatchNorm,
    downsample: Option<nn::Sequential>,
}

impl Block {
    fn new(inputs: usize, outputs: usize) -> Self {
        let stride = outputs / inputs;
        Self {
            conv1: convolution(inputs, outputs, 3, stride),
            bn1: nn::BatchNorm::new(outputs),
            conv2: convolution(outputs, outputs, 3, 1),
            bn2: nn::BatchNorm::new(outputs),
            downsample: (stride > 1).then(|| {
                nn::Sequential::new()
                    .then(convolution(inputs, outputs, 1, stride))
                    .then(nn::BatchNorm::new(outputs))
            }),
        }
    }
}

impl Forward for Block {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        let shortcut = self.downsample.as_ref().map_or(x, |downsample| downsample.forward(x));
        let hidden = self.bn1.forward(self.conv1.forward(x)).relu();
        (self.bn2.forward(self.conv2.forward(hidden)) + shortcut).relu()
    }
}

fn resnet18(weights: &Path) -> torch::Result<nn::Sequential> {
    let mut model = nn::Sequential::new()
        .named("conv1", convolution(3, 64, 7, 2))
        .named("bn1", nn::BatchNorm::new(64))
        .named(
            "maxpool",
            nn::Func::new(|x| x.relu().max_pool2d(Window::new(3).stride(2).padding(1))),
        );
    for (at, (inputs, outputs)) in (1..).zip([(64, 64), (64, 128), (128, 256), (256, 512)]) {
        model = model.named(
            format!("layer{at}"),
            nn::Sequential::new()
                .then(Block::new(inputs, outputs))
                .then(Block::new(outputs, outputs)),
        );
    }
    model = model
        .named("pool", nn::Func::new(|x| x.mean_dim([2, 3], false)))
        .named("fc", nn::Linear::new(512, 1000));
    Checkpoint::new(&model).load(weights)?;
    model.eval();
    Ok(model)
}

#[scoped]
fn logits(model: &nn::Sequential, image: &RgbImage) -> Tensor {
    let pixels =
        torch::tensor(image.as_raw(), [1, image.height() as usize, image.width() as usize, 3])
            / 255;
    let normal = (pixels - torch::tensor(&[0.485, 0.456, 0.406], [3]))
        / torch::tensor(&[0.229, 0.224, 0.225], [3]);
    escape!(model.forward(normal.permute([0, 3, 1, 2])).squeeze(0).detach())
}

/// The image upright, with its centre at the model's size.
fn read_image(path: &Path) -> image::ImageResult<RgbImage> {
    let mut decoder = image::ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let side = (f64::from(image.width().min(image.height())) * CROP).ceil() as u32;
    let centre =
        image.crop_imm((image.width() - side) / 2, (image.height() - side) / 2, side, side);
    Ok(centre.resize_exact(SIZE, SIZE, image::imageops::FilterType::CatmullRom).to_rgb8())
}

fn labels() -> Result<serde_json::Value, Box<dyn Error>> {
    let config =
        std::fs::read(torch_hub::fetch(LABELS_REPOSITORY, &["config.json"])?.join("config.json"))?;
    Ok(serde_json::from_slice::<serde_json::Value>(&config)?["id2label"].take())
}

fn run() -> Result<(), Box<dyn Error>> {
    use lexopt::prelude::*;
    let (mut path, mut directory, mut parser) = (None, None, lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Long("model") => directory = Some(PathBuf::from(parser.value()?)),
            Value(file) if path.is_none() => path = Some(PathBuf::from(file)),
            other => return Err(format!("{}\n\n{USAGE}", other.unexpected()).into()),
        }
    }
    let path = path.ok_or(USAGE)?;
    let image = read_image(&path).map_err(|error| torch::Error::file(path, error))?;
    let model = resnet18(
        &directory.map_or_else(|| torch_hub::fetch(REPOSITORY, &["model.safetensors"]), Ok)?,
    )?;
    let labels = labels()
        .inspect_err(|error| eprintln!("The classes are shown by number: {error}"))
        .unwrap_or_default();

    let (probabilities, classes) = logits(&model, &image).softmax(0).topk(5, 0, true);
    for (probability, class) in
        probabilities.try_to_vec::<f32>()?.into_iter().zip(classes.try_to_vec::<i32>()?)
    {
        println!(
            "{:5.1}%  {class:>3}  {}",
            100.0 * probability,
            labels[class.to_string()].as_str().unwrap_or_default()
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

#[test]
#[ignore = "fetches the 47 MB model; .ci/run runs it"]
fn logits_match_pytorch() {
    // `scripts/fixtures/resnet.py` draws the same picture.
    let image = RgbImage::from_fn(SIZE, SIZE, |x, y| {
        image::Rgb([x * y / 64, (x / 16 + y / 16) % 2 * 200, x + 3 * y].map(|level| level as u8))
    });
    let model = resnet18(&torch_hub::fetch(REPOSITORY, &["model.safetensors"]).unwrap()).unwrap();
    let expected = torch::npy::load(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/fixtures/resnet_logits.npy"
    ))
    .unwrap();
    let error = (logits(&model, &image) - expected).abs().max().item::<f32>();
    assert!(error < 1e-3, "the logits are off by {error}");
}
