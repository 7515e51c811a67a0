//! Each format's bits, decoded here by the rules of the WebGPU specification.

use super::*;

/// How a channel of so many bits is read.
#[derive(Clone, Copy)]
enum Field {
    Unorm,
    Snorm,
    Uint,
    Sint,
    /// With five bits of exponent, and a sign only if it has 16 bits.
    Small,
    Float,
}

impl Field {
    /// Random bits that are a finite number with one spelling, and that number.
    fn draw(self, bits: u32, rng: &mut Rng) -> (u64, f64) {
        let code = ((rng.below(1 << 16) as u64) << 16 | rng.below(1 << 16) as u64) >> (32 - bits);
        let (most, signed) =
            ((1u64 << bits) - 1, (code << (64 - bits)).cast_signed() >> (64 - bits));
        match self {
            Self::Unorm => (code, code as f64 / most as f64),
            Self::Snorm if code == most / 2 + 1 => (0, 0.0),
            Self::Snorm => (code, signed as f64 / (most / 2) as f64),
            Self::Uint => (code, code as f64),
            Self::Sint => (code, signed as f64),
            Self::Small => {
                let (places, exponent) = (bits.min(15) - 5, 1 + rng.below(30) as u64);
                let fraction = code % (1 << places);
                let number = (1.0 + fraction as f64 / f64::from(1 << places))
                    * 2f64.powi(exponent as i32 - 15);
                let is_negative = bits == 16 && signed < 0;
                (
                    u64::from(is_negative) << 15 | exponent << places | fraction,
                    if is_negative { -number } else { number },
                )
            }
            Self::Float => {
                let number = (100.0 * rng.unit()) as f32;
                (number.to_bits().into(), number.into())
            }
        }
    }
}

/// The bits of each channel of a format, from the lowest, and their kind. wgpu's name for it says so.
fn fields(format: Format) -> (Vec<u32>, Field) {
    let (name, channels) = (format!("{format:?}"), usize::from(format.components()));
    let bits = match format {
        Format::Rgb10a2Unorm | Format::Rgb10a2Uint => vec![10, 10, 10, 2],
        Format::Rg11b10Ufloat => vec![11, 11, 10],
        _ => vec![8 * format.block_copy_size(None).unwrap() / channels as u32; channels],
    };
    let kinds = [
        ("Unorm", Field::Unorm),
        ("Snorm", Field::Snorm),
        ("Uint", Field::Uint),
        ("Sint", Field::Sint),
        ("32Float", Field::Float),
    ];
    (bits, kinds.iter().find(|it| name.ends_with(it.0)).map_or(Field::Small, |it| it.1))
}

fn exact(tensor: &Tensor) -> Vec<f64> {
    match tensor.dtype() {
        DType::U32 => tensor.to_vec::<u32>().into_iter().map(f64::from).collect(),
        DType::I32 => tensor.to_vec::<i32>().into_iter().map(f64::from).collect(),
        _ => numbers(tensor),
    }
}

#[test]
fn every_format_of_colours_is_read_and_written_bit_for_bit() {
    use Format::*;
    let formats = [
        [
            R8Unorm, R8Snorm, R8Uint, R8Sint, Rg8Unorm, Rg8Snorm, Rg8Uint, Rg8Sint, Rgba8Unorm,
            Rgba8Snorm,
        ],
        [
            Rgba8Uint, Rgba8Sint, R16Unorm, R16Snorm, R16Uint, R16Sint, R16Float, Rg16Unorm,
            Rg16Snorm, Rg16Uint,
        ],
        [
            Rg16Sint,
            Rg16Float,
            Rgba16Unorm,
            Rgba16Snorm,
            Rgba16Uint,
            Rgba16Sint,
            Rgba16Float,
            R32Uint,
            R32Sint,
            R32Float,
        ],
        [
            Rg32Uint,
            Rg32Sint,
            Rg32Float,
            Rgba32Uint,
            Rgba32Sint,
            Rgba32Float,
            Rgb10a2Unorm,
            Rgb10a2Uint,
            Rg11b10Ufloat,
            Depth16Unorm,
        ],
    ];
    let wanted =
        wgpu::Features::TEXTURE_FORMAT_16BIT_NORM | wgpu::Features::RG11B10UFLOAT_RENDERABLE;
    let required_features = wanted & super::super::adapter().features();
    let host = Host::new(&wgpu::DeviceDescriptor { required_features, ..Default::default() });
    host.share().with(|| {
        for format in formats
            .concat()
            .into_iter()
            .filter(|it| required_features.contains(it.required_features()))
        {
            let ((bits, field), mut rng) = (fields(format), Rng::new(3));
            let (mut bytes, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..13 * 9 {
                let (mut texel, mut used) = (0u128, 0);
                for &bits in &bits {
                    let (code, number) = field.draw(bits, &mut rng);
                    (texel, used) = (texel | u128::from(code) << used, used + bits);
                    expected.push(number);
                }
                bytes.extend(&texel.to_le_bytes()[..used as usize / 8]);
            }
            let source = host.filled(&describe(format, [13, 9], ROUTES[1][0]), &bytes);
            let image = Tensor::from_texture(&source, RAW).unwrap();
            let is_close = |(a, b): (f64, &f64)| {
                (a - b).abs()
                    <= if matches!(field, Field::Unorm | Field::Snorm) { 2e-7 } else { 0.0 }
            };
            assert_eq!(image.shape(), [9, 13, bits.len()]);
            assert!(exact(&image).into_iter().zip(&expected).all(is_close), "{format:?}");

            let allowed = format.guaranteed_format_features(required_features).allowed_usages;
            let routes = [Usages::STORAGE_BINDING, Usages::RENDER_ATTACHMENT].into_iter();
            for usage in routes.filter(|&it| allowed.contains(it) && format.has_color_aspect()) {
                let target = host.texture(format, [13, 9], usage | Usages::COPY_SRC);
                image.copy_to_texture(&target, RAW).unwrap();
                assert!(host.texels(&target) == bytes, "{format:?} as {usage:?}");
            }
        }
    });
}

#[test]
fn a_shared_exponent_is_read() {
    let host = Host::plain();
    // Three fractions of 9 bits, times 2 to the power of the exponent less 24.
    let texel: u32 = 3 | 256 << 9 | 511 << 18 | 23 << 27;
    let texture =
        host.filled(&describe(Format::Rgb9e5Ufloat, [1, 1], ROUTES[1][0]), &texel.to_le_bytes());
    assert_eq!(
        host.share().with(|| numbers(&Tensor::from_texture(&texture, RAW).unwrap())),
        [1.5, 128.0, 255.5]
    );
}

#[test]
fn depth_and_stencils_are_read_and_never_written() {
    on_each_host(|host| {
        for format in [
            Format::Depth32Float,
            Format::Depth24Plus,
            Format::Depth24PlusStencil8,
            Format::Stencil8,
        ] {
            let texture =
                host.texture(format, [5, 3], Usages::RENDER_ATTACHMENT | Usages::TEXTURE_BINDING);
            let (view, mut encoder) = (texture.create_view(&Default::default()), host.encoder());
            let store = wgpu::StoreOp::Store;
            encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
                depth_stencil_attachment: Some(wgpu::RenderPassDepthStencilAttachment {
                    view: &view,
                    depth_ops: format
                        .has_depth_aspect()
                        .then_some(wgpu::Operations { load: wgpu::LoadOp::Clear(0.25), store }),
                    stencil_ops: format
                        .has_stencil_aspect()
                        .then_some(wgpu::Operations { load: wgpu::LoadOp::Clear(7), store }),
                }),
                ..Default::default()
            });
            host.submit(encoder);
            let image = Tensor::from_texture(&texture, RAW).unwrap();
            // 24 bits do not hold a quarter exactly.
            let steps =
                exact(&image).into_iter().map(|it| (it * 16_777_215.0).round() / 16_777_216.0);
            let expected = if format.has_depth_aspect() { vec![0.25; 15] } else { vec![7.0; 15] };
            assert_eq!(
                if format.has_depth_aspect() { steps.collect() } else { exact(&image) },
                expected
            );
            assert_says(
                &image.copy_to_texture(&texture, RAW).unwrap_err().to_string(),
                &["only be read"],
            );
        }
    });
}

#[test]
fn integers_are_clamped_to_their_format() {
    on_each_host(|host| {
        for usage in [Usages::STORAGE_BINDING, Usages::RENDER_ATTACHMENT] {
            for (format, expected) in
                [(Format::Rgba8Uint, [0, 255, 5, 1]), (Format::Rgba8Sint, [128, 127, 5, 1])]
            {
                let target = host.texture(format, [1, 1], usage | Usages::COPY_SRC);
                torch::tensor(&[-300, 300, 5], [1, 1, 3]).copy_to_texture(&target, RAW).unwrap();
                assert_eq!(host.texels(&target), expected);
            }
        }
    });
}
