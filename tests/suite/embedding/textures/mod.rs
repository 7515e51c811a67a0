//! Textures to tensors and back, against the bytes that wgpu alone writes and reads.

mod formats;
mod operands;

use torch::ColorSpace::{Linear, Raw, Srgb};
use torch::ImageLayout::{Chw, Hwc};
use torch::prelude::*;
use torch::wgpu::{self, TextureFormat as Format, TextureUsages as Usages};
use torch::{Device, Error, TextureOptions, f16};

use super::Host;
use crate::support::{Rng, assert_close, assert_says, counted, panic_of};

const FORMATS: [Format; 6] = [
    Format::Rgba8Unorm,
    Format::Rgba8UnormSrgb,
    Format::Bgra8Unorm,
    Format::Bgra8UnormSrgb,
    Format::Rgba16Float,
    Format::R32Float,
];
const RAW: TextureOptions = TextureOptions::new(Hwc, Raw);
/// The usages of a texture that we read and of one that we write, by copies and by passes. The
/// other usage of each is for the test.
const ROUTES: [[Usages; 2]; 2] = [
    [Usages::COPY_SRC.union(Usages::COPY_DST), Usages::COPY_DST.union(Usages::COPY_SRC)],
    [
        Usages::TEXTURE_BINDING.union(Usages::COPY_DST),
        Usages::RENDER_ATTACHMENT.union(Usages::COPY_SRC),
    ],
];

fn describe(format: Format, [width, height]: [u32; 2], usage: Usages) -> Descriptor {
    wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage,
        view_formats: &[],
        #[cfg(feature = "wgpu-31")]
        texture_binding_view_dimension: None,
    }
}

type Descriptor = wgpu::TextureDescriptor<'static>;

impl Host {
    pub(crate) fn texture(&self, format: Format, size: [u32; 2], usage: Usages) -> wgpu::Texture {
        self.device.create_texture(&describe(format, size, usage))
    }

    fn filled(&self, descriptor: &Descriptor, bytes: &[u8]) -> wgpu::Texture {
        let (device, order) = (&self.device, wgpu::util::TextureDataOrder::LayerMajor);
        wgpu::util::DeviceExt::create_texture_with_data(
            device,
            &self.queue,
            descriptor,
            order,
            bytes,
        )
    }

    /// The bytes of mip level 0 of layer 0.
    fn texels(&self, texture: &wgpu::Texture) -> Vec<u8> {
        let row = texture.width() * texture.format().block_copy_size(None).unwrap();
        let pitch = row.next_multiple_of(256);
        let usage = wgpu::BufferUsages::COPY_DST | wgpu::BufferUsages::COPY_SRC;
        let buffer = self.buffer(&vec![0.0; (pitch * texture.height() / 4) as usize], usage);
        let layout =
            wgpu::TexelCopyBufferLayout { bytes_per_row: Some(pitch), ..Default::default() };
        let mut encoder = self.encoder();
        let target = wgpu::TexelCopyBufferInfo { buffer: &buffer, layout };
        let size = wgpu::Extent3d { depth_or_array_layers: 1, ..texture.size() };
        encoder.copy_texture_to_buffer(texture.as_image_copy(), target, size);
        self.submit(encoder);
        let words = self.download(buffer.slice(..));
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        bytes.chunks(pitch as usize).flat_map(|padded| &padded[..row as usize]).copied().collect()
    }
}

fn on_each_host(test: impl Fn(&Host)) {
    let required_limits = wgpu::Limits::downlevel_defaults();
    let downlevel = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    // Every host that is open at one time stays so, and some drivers allow only a few dozen.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    for open in [&(|| Host::new(&downlevel)) as &dyn Fn() -> Host, &Host::plain, &Host::raised] {
        let host = open();
        host.share().with(|| test(&host));
    }
}

/// Random texels, and their numbers as `[height, width, channels]` with red first.
fn picture(rng: &mut Rng, format: Format, [width, height]: [u32; 2]) -> (Vec<u8>, Vec<f64>) {
    let (mut bytes, mut numbers) = (Vec::new(), Vec::new());
    for _ in 0..width * height {
        match format.remove_srgb_suffix() {
            Format::R32Float => {
                let number = 3.0 * rng.unit();
                bytes.extend((number as f32).to_le_bytes());
                numbers.push(number);
            }
            Format::Rgba16Float => {
                let texel = [(); 4].map(|()| 4.0 * rng.unit());
                bytes.extend(texel.iter().flat_map(|&number| f16::from_f64(number).to_le_bytes()));
                numbers.extend(texel);
            }
            order => {
                let [r, g, b, a] = [(); 4].map(|()| rng.below(256) as u8);
                bytes.extend(if order == Format::Bgra8Unorm { [b, g, r, a] } else { [r, g, b, a] });
                numbers.extend([r, g, b, a].map(|byte| f64::from(byte) / 255.0));
            }
        }
    }
    (bytes, numbers)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.to_vec::<f32>().into_iter().map(f64::from).collect()
}

#[test]
fn every_format_goes_to_a_tensor_and_back_byte_for_byte() {
    on_each_host(|host| {
        for format in FORMATS {
            let (bytes, expected) = picture(&mut Rng::new(1), format, [37, 19]);
            for [from, to] in ROUTES {
                let source = host.filled(&describe(format, [37, 19], from), &bytes);
                let (image, target) = (
                    Tensor::from_texture(&source, RAW).unwrap(),
                    host.texture(format, [37, 19], to),
                );
                assert_eq!(image.shape(), [19, 37, format.components().into()]);
                assert_close(&format!("{format:?}, {from:?}"), &numbers(&image), &expected, 1e-7);
                image.copy_to_texture(&target, RAW).unwrap();
                assert!(host.texels(&target) == bytes, "{format:?}, {to:?}");
            }
        }
    });
}

#[test]
fn srgb_is_decoded_on_request_and_halves_keep_their_range() {
    let host = Host::plain();
    host.share().with(|| {
        for [from, to] in ROUTES {
            let read = |format, options| {
                let texture = host.filled(&describe(format, [1, 1], from), &[128, 0, 255, 128]);
                numbers(&Tensor::from_texture(&texture, options).unwrap())
            };
            let (srgb, linear) = (Format::Rgba8UnormSrgb, TextureOptions::new(Chw, Linear));
            assert_close("decoded", &read(srgb, linear), &[0.2159, 0.0, 1.0, 0.5020], 5e-5);
            assert_close("raw", &read(srgb, RAW), &[0.5020, 0.0, 1.0, 0.5020], 5e-5);
            assert_eq!(read(Format::Rgba8Unorm, linear.srgb_texels(true)), read(srgb, linear));
            assert_eq!(read(srgb, linear.srgb_texels(false)), read(srgb, RAW));

            let bright = host.texture(Format::Rgba16Float, [1, 1], from | to);
            torch::full([3, 1, 1], 4.5).copy_to_texture(&bright, linear).unwrap();
            assert_eq!(host.texels(&bright), [0x80, 0x44, 0x80, 0x44, 0x80, 0x44, 0, 0x3c]);
            assert_eq!(
                numbers(&Tensor::from_texture(&bright, linear).unwrap()),
                [4.5, 4.5, 4.5, 1.0]
            );
        }
    });
}

#[test]
fn any_layout_flip_and_colour_space_matches_the_cpu() {
    let decode = |c: f64| if c <= 0.04045 { c / 12.92 } else { ((c + 0.055) / 1.055).powf(2.4) };
    let encode =
        |c: f64| if c <= 0.0031308 { c * 12.92 } else { 1.055 * c.powf(1.0 / 2.4) - 0.055 };
    let host = Host::raised();
    host.share().with(|| {
        for seed in 0..36 {
            let mut rng = Rng::new(seed as u64);
            let (format, color) = (FORMATS[seed % 6], [Raw, Linear, Srgb][seed / 6 % 3]);
            let (layout, flip) = (*rng.pick(&[Chw, Hwc]), rng.below(2) == 0);
            let size = [*rng.pick(&[1, 5, 64, 65]), *rng.pick(&[1, 2, 7])];
            let (options, [from, to]) =
                (TextureOptions::new(layout, color).flip(flip), ROUTES[seed / 18]);
            let what = format!("{format:?} of {size:?} with {options:?}");

            let (bytes, stored) = picture(&mut rng, format, size);
            let ([width, height], channels) =
                (size.map(|n| n as usize), usize::from(format.components()));
            let expected = (0..stored.len()).map(|at| {
                let (c, y, x) = match layout {
                    Chw => (at / (height * width), at / width % height, at % width),
                    _ => (at % channels, at / (width * channels), at / channels % width),
                };
                let y = if flip { height - 1 - y } else { y };
                let number = stored[(y * width + x) * channels + c];
                match (c, color, format != format.remove_srgb_suffix()) {
                    (0..3, Linear, true) => decode(number),
                    (0..3, Srgb, false) => encode(number),
                    _ => number,
                }
            });
            let source = host.filled(&describe(format, size, from), &bytes);
            let image = Tensor::from_texture(&source, options).unwrap();
            assert_close(&what, &numbers(&image), &expected.collect::<Vec<_>>(), 1e-5);

            let target = host.texture(format, size, to);
            image.copy_to_texture(&target, options).unwrap();
            if format == Format::R32Float {
                let back = Tensor::from_texture(&target, RAW).unwrap();
                assert_close(&what, &numbers(&back), &stored, 1e-5);
            } else {
                assert!(host.texels(&target) == bytes, "{what}");
            }
        }
    });
}

#[test]
fn bytes_are_clamped_and_missing_channels_filled_in() {
    let host = Host::plain();
    host.share().with(|| {
        let target = host.texture(Format::Bgra8Unorm, [2, 1], ROUTES[0][1]);
        let written = |values: &[f32], shape: &[usize], dtype| {
            torch::tensor(values, shape).to_dtype(dtype).copy_to_texture(&target, RAW).unwrap();
            host.texels(&target)
        };
        let wild = [f32::NAN, -3.0, 7.0, 0.2, f32::INFINITY, 0.499, 0.501, f32::NEG_INFINITY];
        assert_eq!(written(&wild, &[1, 2, 4], DType::F32), [255, 0, 0, 51, 128, 127, 255, 0]);
        let rgb = [1.0, 0.2, 0.0, 0.0, 0.0, 0.4];
        assert_eq!(written(&rgb, &[1, 1, 2, 3], DType::F16), [0, 51, 255, 255, 102, 0, 0, 255]);
        assert_eq!(
            written(&[0.2, 0.4], &[1, 2, 1], DType::F32),
            [51, 51, 51, 255, 102, 102, 102, 255]
        );
    });
}

#[test]
fn a_mip_level_of_a_layer_is_read_and_written_alone() {
    let host = Host::plain();
    host.share().with(|| {
        for usage in [ROUTES[0][0], ROUTES[1][0], Usages::COPY_DST | ROUTES[1][1]] {
            let mut descriptor = describe(Format::R32Float, [5, 2], usage);
            (descriptor.mip_level_count, descriptor.size.depth_or_array_layers) = (2, 2);
            let bytes: Vec<u8> = (0..24u8).flat_map(|at| f32::from(at).to_le_bytes()).collect();
            let filled = host.filled(&descriptor, &bytes);
            let drawn = Descriptor { usage: ROUTES[1][1], ..descriptor };
            let small = RAW.mip_level(1).layer(1);
            let read = |texture, options| numbers(&Tensor::from_texture(texture, options).unwrap());
            assert_eq!(read(&filled, small), [22.0, 23.0]);
            for texture in [&filled, &host.device.create_texture(&drawn)] {
                let others = [RAW.mip_level(1), RAW.layer(1)];
                let read = |options| numbers(&Tensor::from_texture(texture, options).unwrap());
                let before = others.map(read);
                torch::full([1, 2, 1], -1.0).copy_to_texture(texture, small).unwrap();
                assert_eq!((read(small), others.map(read)), (vec![-1.0; 2], before));
            }
        }
    });
}

#[test]
fn a_frame_goes_from_one_render_target_to_another_in_the_hosts_submit() {
    on_each_host(|host| {
        for [from, to] in ROUTES {
            let scene =
                host.texture(Format::Rgba8Unorm, [37, 19], from | Usages::RENDER_ATTACHMENT);
            let screen = host.texture(Format::Bgra8Unorm, [37, 19], to);
            let view = scene.create_view(&Default::default());
            let clear = |encoder: &mut wgpu::CommandEncoder, red: u8| {
                let color = wgpu::Color { r: f64::from(red) / 255.0, g: 0.0, b: 1.0, a: 1.0 };
                let ops =
                    wgpu::Operations { load: wgpu::LoadOp::Clear(color), ..Default::default() };
                let (view, depth_slice, resolve_target) = (&view, None, None);
                let target =
                    wgpu::RenderPassColorAttachment { view, depth_slice, resolve_target, ops };
                encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
                    color_attachments: &[Some(target)],
                    ..Default::default()
                });
            };
            let (device, mut warm) = (Device::current().unwrap(), None);
            for red in 10..15 {
                let mut encoder = host.encoder();
                clear(&mut encoder, red);
                let invert = || {
                    scope!({
                        let image = lift!(Tensor::from_texture(&scene, RAW)?);
                        (1.0 - image.narrow(2, 0, 3)).copy_to_texture(&screen, RAW)
                    })
                };
                let run = counted(|| device.record(&mut encoder, invert).unwrap());
                clear(&mut encoder, 0);
                host.submit(encoder);
                assert_eq!(host.texels(&screen), [0, 255, 255 - red, 255].repeat(37 * 19));

                let stats = torch::memory_stats();
                assert_eq!((run.submits, stats.active_bytes), (0, 0));
                assert!(run.dispatches <= 4, "{run:?}");
                if red > 10 {
                    let allocations = *warm.get_or_insert(stats.device_allocs);
                    assert_eq!((run.pipelines_compiled, stats.device_allocs), (0, allocations));
                }
            }
        }
    });
}

#[test]
fn a_texture_that_does_not_suit_is_refused_with_the_reason() {
    let host = Host::plain();
    host.share().with(|| {
        let good = describe(Format::Rgba8Unorm, [3, 17], ROUTES[0][0]);
        let passes = Usages::TEXTURE_BINDING | Usages::RENDER_ATTACHMENT;
        let cases = [
            (
                Descriptor { format: Format::Rgba32Float, ..good },
                RAW,
                "Rgba32Float, so it needs the usage",
            ),
            (Descriptor { dimension: wgpu::TextureDimension::D3, ..good }, RAW, "is D3"),
            (Descriptor { sample_count: 4, usage: passes, ..good }, RAW, "resolve target"),
            (good.clone(), RAW.region([1, 0], [3, 17]), "not within its [3, 17]"),
            (good.clone(), RAW.region([0, u32::MAX], [3, 17]), "not within"),
            (good.clone(), RAW.mip_level(40), "no level 40"),
            (good.clone(), RAW.layer(1), "no layer 1"),
        ];
        let image = torch::ones([17, 3, 4]);
        let refusal = |error: Error| {
            assert!(matches!(error, Error::Texture { .. }), "{error}");
            error.to_string()
        };
        torch::assert_no_leaks(|| {
            for (descriptor, options, cause) in cases {
                let texture = host.device.create_texture(&descriptor);
                assert_says(
                    &refusal(Tensor::from_texture(&texture, options).unwrap_err()),
                    &[cause],
                );
                assert_says(
                    &refusal(image.copy_to_texture(&texture, options).unwrap_err()),
                    &[cause],
                );
            }
        });

        let stored = host.texture(good.format, [3, 17], Usages::STORAGE_BINDING);
        assert_says(
            &refusal(Tensor::from_texture(&stored, RAW).unwrap_err()),
            &["COPY_SRC or TEXTURE_BINDING"],
        );
        let sampled = host.texture(good.format, [3, 17], Usages::TEXTURE_BINDING);
        assert_says(
            &refusal(image.copy_to_texture(&sampled, RAW).unwrap_err()),
            &["COPY_DST or STORAGE_BINDING"],
        );

        let texture = host.device.create_texture(&good);
        for shape in [[3, 17, 4], [17, 3, 2], [0, 3, 4]] {
            let message = refusal(torch::ones(shape).copy_to_texture(&texture, RAW).unwrap_err());
            assert_says(&message, &["17 high and 3 wide", &format!("{shape:?}"), "Hwc"]);
        }
        let misused = |image: Tensor| panic_of(|| image.copy_to_texture(&texture, RAW));
        assert_says(&misused(torch::ones([17, 3])), &["copy_to_texture", "[17, 3]"]);
        assert_says(&misused(image.to_dtype(DType::I32)), &["floats, not i32"]);
        image.copy_to_texture(&texture, RAW).unwrap();
        assert_eq!(host.texels(&texture), [255; 17 * 3 * 4]);
    });
}
