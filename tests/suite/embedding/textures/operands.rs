//! Kernels read and write textures where they lie.

use std::time::Duration;

use torch::GridPadding;

use super::*;

const PIXELS: TextureOptions = TextureOptions::new(Chw, Linear);
const TARGETS: [Usages; 2] = [Usages::STORAGE_BINDING, Usages::RENDER_ATTACHMENT];

/// A texture of random halves that can also be used as `target`, and its image.
fn scene(host: &Host, seed: u64, size: [u32; 2], target: Usages) -> (wgpu::Texture, Tensor) {
    let (bytes, numbers) = picture(&mut Rng::new(seed), Format::Rgba16Float, size);
    let usage = target | ROUTES[1][0] | Usages::COPY_SRC;
    let numbers = Vec::from_iter(numbers.iter().map(|&it| it as f32));
    let image = torch::tensor(&numbers, [size[1] as usize, size[0] as usize, 4]).permute([2, 0, 1]);
    (host.filled(&describe(Format::Rgba16Float, size, usage), &bytes), image)
}

fn blank(host: &Host, size: [u32; 2], target: Usages) -> wgpu::Texture {
    host.texture(Format::Rgba32Float, size, target | Usages::TEXTURE_BINDING)
}

#[track_caller]
fn assert_shows(texture: &wgpu::Texture, expected: &Tensor, tolerance: f64) {
    let image = Tensor::from_texture(texture, PIXELS).unwrap().narrow(0, 0, expected.size(0));
    assert_close(
        "the texture",
        &numbers(&image),
        &numbers(&expected.to_dtype(DType::F32)),
        tolerance,
    );
}

fn recorded<R>(host: &Host, work: impl FnOnce() -> R) -> R {
    let mut encoder = host.encoder();
    let result = Device::current().unwrap().record(&mut encoder, work);
    host.submit(encoder);
    result
}

type Filter = for<'s> fn(Temp<'s>) -> Temp<'s>;

#[test]
fn elementwise_work_between_textures_is_one_kernel_and_takes_no_memory() {
    let filters: [Filter; 6] = [
        |x| x * 0.5,
        |x| (x.narrow(0, 0, 3) * x.narrow(0, 3, 1)).tanh().flip(2),
        |x| x.narrow(0, 0, 3).lerp(x.narrow(0, 0, 3).mean_dim(0, true), 0.25),
        |x| torch::cat(&[x.narrow(0, 2, 1).exp(), x.narrow(0, 0, 2) + 1.0], 0) * 2.0,
        |x| x.square().sum_dim(0, true).sqrt(),
        |x| (x + 1.0).unsqueeze(0).pixel_shuffle(2).squeeze(0).sin(),
    ];
    on_each_host(|host| {
        for (at, (filter, usage)) in
            filters.iter().flat_map(|it| TARGETS.map(|usage| (it, usage))).enumerate()
        {
            let (source, image) = scene(host, 1, [45, 18], usage);
            let expected = scope!(<image> { escape!(filter(image)) });
            let target = blank(host, [2, 1].map(|axis| expected.size(axis) as u32), usage);
            let work = || {
                scope!({
                    filter(lift!(Tensor::from_texture(&source, PIXELS)?))
                        .copy_to_texture(&target, PIXELS)
                })
            };
            let (outcome, plan) = torch::dry_run(work).split();
            assert_eq!(
                (outcome.unwrap(), plan.arena_bytes() + plan.escaped_bytes()),
                ((), 0),
                "{}",
                plan.describe()
            );
            assert_eq!(counted(|| work().unwrap()).dispatches, 1, "filter {}", at / 2);
            assert_shows(&target, &expected, 1e-6);
        }
    });
}

#[test]
fn every_kind_of_kernel_reads_a_texture_as_it_does_a_tensor() {
    fn weight<'s>(like: Temp<'s>, shape: &[usize]) -> Temp<'s> {
        let count: usize = shape.iter().product();
        (torch::arange(count).to_dtype(DType::F32).sin() * 0.2)
            .to_dtype(like.dtype())
            .reshape(shape)
            + like.narrow(0, 0, 1).max() * 0.0
    }
    let filters: [Filter; 10] = [
        |x| x.unsqueeze(0).conv2d(weight(x, &[16, 4, 3, 3]), Conv::default().padding(1)),
        |x| x.permute([1, 2, 0]).linear(weight(x, &[32, 4])),
        |x| x.permute([1, 2, 0]).reshape([-1, 64]).linear(weight(x, &[32, 64])),
        |x| x.unsqueeze(0).max_pool2d(Window::new(2)).upsample_bilinear2d([9, 70], false),
        |x| x.unsqueeze(0).upsample_bilinear2d([50, 70], false),
        |x| {
            x.unsqueeze(0).grid_sample(
                x.narrow(0, 0, 2).permute([1, 2, 0]).unsqueeze(0) * 0.3,
                GridPadding::Zeros,
                false,
            )
        },
        |x| x.softmax(2) + x.cumsum(1) * 0.1 + x.mean(),
        |x| x.permute([1, 2, 0]).flatten(0, 2).sort(0, false).0,
        |x| x.permute([1, 2, 0]) * 2.0,
        |x| {
            let rows = x.permute([1, 2, 0]).reshape([1, 32, 8, 16]);
            rows.scaled_dot_product_attention(rows, rows, Attention::default())
        },
    ];
    for host in [Host::plain(), Host::raised()] {
        host.share().with(|| {
            let (source, image) = scene(&host, 2, [32, 32], Usages::empty());
            for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-3)] {
                for (at, filter) in filters.iter().enumerate() {
                    let image = image.to_dtype(dtype);
                    let expected = scope!(<image> { escape!(filter(image).to_dtype(DType::F32)) });
                    let actual = scope!({
                        let image =
                            lift!(Tensor::from_texture(&source, PIXELS.dtype(dtype)).unwrap());
                        assert_eq!(image.dtype(), dtype);
                        escape!(filter(image).to_dtype(DType::F32))
                    });
                    assert_close(
                        &format!("filter {at} of {dtype}"),
                        &numbers(&actual),
                        &numbers(&expected),
                        tolerance,
                    );
                }
            }
        });
    }
}

#[test]
fn a_history_of_halves_is_sampled_where_it_lies() {
    let host = Host::plain();
    host.share().with(|| {
        let ((history, _), grid) = (scene(&host, 2, [32, 32], Usages::empty()), torch::zeros([1, 4, 4, 2]));
        let plan = torch::dry_run(|| {
            scope!(<grid> {
                let colors = lift!(Tensor::from_texture(&history, PIXELS.dtype(DType::F16)).unwrap()).narrow(0, 0, 3);
                escape!(colors.unsqueeze(0).grid_sample(grid, GridPadding::Border, false))
            })
        });
        assert!(plan.arena_bytes() < 3 * 32 * 32 * 2, "{}", plan.describe());
    });
}

#[test]
fn a_region_is_read_and_written_alone_and_moves_with_no_new_kernel() {
    on_each_host(|host| {
        let (source, image) = scene(host, 3, [40, 30], Usages::empty());
        let copied = host
            .filled(&describe(Format::Rgba16Float, [40, 30], ROUTES[0][0]), &host.texels(&source));
        for usage in [TARGETS[0], TARGETS[1], Usages::empty()] {
            for (round, [left, top]) in [[3, 5], [7, 1], [0, 0], [29, 23]].into_iter().enumerate() {
                let (target, mut expected) = scene(host, 4, [50, 41], usage);
                let source = if usage.is_empty() { &copied } else { &source };
                let run = counted(|| {
                    scope!({
                        let part = lift!(
                            Tensor::from_texture(
                                source,
                                PIXELS.region([left, top], [11, 7]).flip(true)
                            )
                            .unwrap()
                        );
                        (-part)
                            .copy_to_texture(&target, PIXELS.region([top, left], [11, 7]))
                            .unwrap();
                    })
                });
                assert!(round == 0 || run.pipelines_compiled == 0, "{run:?}");
                let [left, top] = [left, top].map(|it| it as usize);
                let mut rows = expected.narrow(1, left, 7);
                rows.assign_at(2, top, -image.narrow(1, top, 7).narrow(2, left, 11).flip(1));
                expected.assign_at(1, left, rows);
                assert_shows(&target, &expected, 0.0);
            }
        }
    });
}

#[test]
fn a_texture_that_a_scope_overwrites_keeps_its_old_image_there() {
    on_each_host(|host| {
        for usage in [TARGETS[0], TARGETS[1], Usages::empty()] {
            for is_recorded in [false, true] {
                let ((history, old), screen) =
                    (scene(host, 5, [9, 6], usage), blank(host, [9, 6], TARGETS[0]));
                let work = || {
                    scope!({
                        let before = lift!(Tensor::from_texture(&history, PIXELS)?);
                        let turned = before.flip(1).flip(2);
                        (turned * 4.0).copy_to_texture(&history, PIXELS)?;
                        (turned * 2.0).copy_to_texture(&history, PIXELS)?;
                        let after = lift!(Tensor::from_texture(&history, PIXELS)?);
                        (after + before).copy_to_texture(&screen, PIXELS)
                    })
                };
                if is_recorded { recorded(host, work) } else { work() }.unwrap();
                let new = old.flip(1).flip(2) * 2.0;
                assert_shows(&history, &new, 0.0);
                assert_shows(&screen, &(new + old), 0.0);
            }
        }
    });
}

#[test]
fn outside_an_encoder_a_write_is_done_at_once_and_a_panic_undoes_one_inside() {
    let host = Host::plain();
    host.share().with(|| {
        let target = host.texture(Format::Rgba8Unorm, [1, 1], TARGETS[1] | Usages::COPY_SRC);
        scope!({
            lift!(torch::ones([4, 1, 1])).copy_to_texture(&target, PIXELS).unwrap();
            assert_eq!(host.texels(&target), [255; 4]);
        });
        let fail = || {
            scope!({
                lift!(torch::zeros([4, 1, 1])).copy_to_texture(&target, PIXELS).unwrap();
                panic!("the frame has failed");
            })
        };
        recorded(&host, || scope!({ panic_of(fail) }));
        assert_eq!(host.texels(&target), [255; 4]);
    });
}

#[test]
fn an_image_from_an_encoder_cannot_be_read_before_that_is_submitted() {
    let host = Host::plain();
    host.share().with(|| {
        let ((source, _), mut encoder) = (scene(&host, 1, [4, 4], Usages::empty()), host.encoder());
        let early = try_scope!({
            let read = || lift!(Tensor::from_texture(&source, PIXELS).unwrap());
            escape!(Device::current().unwrap().record(&mut encoder, read).sum())
        });
        assert!(matches!(early, Err(Error::NotSubmitted { .. })), "{early:?}");
    });
}

#[test]
fn a_capture_reads_and_writes_its_textures_on_each_replay() {
    on_each_host(|host| {
        for usage in TARGETS {
            let ((source, _), target) = (scene(host, 6, [9, 6], usage), blank(host, [9, 6], usage));
            let mut frame = torch::capture(&[("gain", &torch::ones([1]))], |inputs| {
                let image = Tensor::from_texture(&source, PIXELS).unwrap() * &inputs[0];
                image.copy_to_texture(&target, PIXELS).unwrap();
                [image.sum()]
            })
            .unwrap();
            assert_shows(&target, &torch::zeros([4, 6, 9]), 0.0);
            for seed in [7, 8] {
                let (_, image) = scene(host, seed, [9, 6], usage);
                image.copy_to_texture(&source, PIXELS).unwrap();
                let gain = torch::full([1], seed as f32);
                recorded(host, || frame.replay(&[&gain]).map(|_| ())).unwrap();
                assert_shows(&target, &(image * gain), 0.0);
            }
            let (gain, mut refusal) = (torch::ones([1]), None);
            drop(torch::job(|| refusal = frame.replay(&[&gain]).err()));
            assert_says(&refusal.unwrap().to_string(), &["replayed in a job"]);
        }
    });
}

#[test]
fn a_job_reads_the_image_of_its_first_frame_and_writes_in_slices() {
    let host = Host::plain();
    host.share().with(|| {
        for (usage, is_lifted_outside) in TARGETS.into_iter().zip([false, true]) {
            let ((source, image), target) =
                (scene(&host, 9, [300, 200], usage), blank(&host, [300, 200], usage));
            let read = || Tensor::from_texture(&source, PIXELS).unwrap();
            let mut job = scope!({
                let outside = lift!(read());
                torch::job(|| match is_lifted_outside {
                    true => {
                        scope!(<outside> { outside.cumsum(2).copy_to_texture(&target, PIXELS) })
                    }
                    false => read().cumsum(2).copy_to_texture(&target, PIXELS),
                })
            })
            .unwrap();
            torch::zeros([4, 200, 300]).copy_to_texture(&source, PIXELS).unwrap();
            assert_shows(&target, &torch::zeros([4, 200, 300]), 0.0);
            while job.advance(Duration::from_micros(100)).unwrap().is_none() {}
            assert_shows(&target, &image.cumsum(2), 1e-6);
        }
    });
}

#[test]
fn a_network_between_textures_fits_and_writes_two_from_one_pass() {
    let host = Host::raised();
    host.share().with(|| {
        let net = [[4, 16], [16, 12]].map(|[inputs, outputs]| {
            nn::Conv2d::new(inputs, outputs, [3, 3], Conv::default().padding(1))
        });
        let (source, image) = scene(&host, 10, [96, 64], Usages::empty());
        fn doubled<'s>(net: &[nn::Conv2d; 2], x: Temp<'s>) -> Temp<'s> {
            net[1].forward(net[0].forward(x.unsqueeze(0)).relu()).pixel_shuffle(2).squeeze(0).tanh()
        }
        let expected = scope!(<image> { escape!(doubled(&net, image)) });
        let targets = TARGETS.map(|usage| blank(&host, [192, 128], usage));
        let limit = 128 << 10;
        let frame = || {
            try_scope!(fit = limit, {
                let out = doubled(&net, lift!(Tensor::from_texture(&source, PIXELS).unwrap()));
                out.copy_to_texture(&targets[0], PIXELS).unwrap();
                (out * 2.0).copy_to_texture(&targets[1], PIXELS.flip(true)).unwrap();
            })
        };
        recorded(&host, frame).unwrap();
        let arenas = torch::arenas();
        assert!(
            arenas
                .iter()
                .any(|it| it.fit.as_ref().is_some_and(|it| it.whole_bytes > Some(4 * limit))),
            "{arenas}"
        );
        assert_shows(&targets[0], &expected, 1e-5);
        assert_shows(&targets[1], &(expected.flip(1) * 2.0), 1e-5);
    });
}

#[test]
fn a_profile_times_the_kernel_that_writes_a_texture() {
    for features in [wgpu::Features::empty(), wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES] {
        let required_features =
            (features | wgpu::Features::TIMESTAMP_QUERY) & super::super::adapter().features();
        let host = Host::new(&wgpu::DeviceDescriptor { required_features, ..Default::default() });
        host.share().with(|| {
            for usage in TARGETS {
                let (target, image) = (blank(&host, [64, 64], usage), torch::ones([3, 64, 64]));
                let (_, profile) =
                    torch::profiler::profile(|| image.copy_to_texture(&target, PIXELS).unwrap());
                let [kernel] = &profile.kernels[..] else { panic!("{:?}", profile.kernels) };
                assert!(
                    kernel.name.contains("copy_to_texture") && kernel.gpu.is_some(),
                    "{kernel:?}"
                );
            }
        });
    }
}

const BLEND: &str = "
    @group(0) @binding(0) var image: texture_2d<f32>;
    @group(0) @binding(1) var smoothly: sampler;
    @group(0) @binding(2) var halved: texture_storage_2d<rgba32float, write>;
    @group(0) @binding(3) var<storage, read_write> red: array<f32>;
    @group(0) @binding(4) var<uniform> gain: f32;
    @compute @workgroup_size(4, 4)
    fn main(@builtin(global_invocation_id) id: vec3u) {
        let size = textureDimensions(halved);
        if any(id.xy >= size) { return; }
        let color = gain * textureSampleLevel(image, smoothly, (vec2f(id.xy) + 0.5) / vec2f(size), 0.0);
        textureStore(halved, id.xy, color);
        red[id.y * size.x + id.x] = color.r;
    }";

#[test]
fn a_users_kernel_samples_one_texture_and_writes_another() {
    let host = Host::plain();
    host.share().with(|| {
        let kernel = torch::Kernel::new("blend", BLEND).unwrap();
        let filter = wgpu::FilterMode::Linear;
        let sampler = host.device.create_sampler(&wgpu::SamplerDescriptor {
            min_filter: filter,
            mag_filter: filter,
            ..Default::default()
        });
        let blend = |from: &wgpu::Texture, to: &wgpu::Texture| {
            try_scope!({
                let call = kernel
                    .on(lift!(torch::zeros([1])).scope())
                    .texture("image", from)
                    .sampler("smoothly", &sampler);
                let [red] = call
                    .texture("halved", to)
                    .output("red", [4, 8])
                    .uniform("gain", 3.0)
                    .run([8, 4]);
                // Neither result depends on what becomes of the source.
                lift!(torch::zeros([4, 8, 16])).copy_to_texture(from, PIXELS).ok();
                escape!(
                    red + lift!(Tensor::from_texture(to, PIXELS.region([0, 0], [8, 4])).unwrap())
                        .select(0, 1)
                )
            })
        };
        for is_recorded in [false, true] {
            let ((source, image), target) =
                (scene(&host, 11, [16, 8], TARGETS[0]), blank(&host, [8, 4], TARGETS[0]));
            let sum = if is_recorded {
                recorded(&host, || blend(&source, &target))
            } else {
                blend(&source, &target)
            };
            let expected = image.unsqueeze(0).avg_pool2d(Window::new(2)).squeeze(0) * 3.0;
            assert_shows(&target, &expected, 2e-3);
            assert_close(
                "red",
                &numbers(&sum.unwrap()),
                &numbers(&expected.narrow(0, 0, 2).sum_dim(0, false)),
                2e-3,
            );
        }

        let (source, target) =
            (scene(&host, 11, [16, 8], TARGETS[0]).0, blank(&host, [8, 4], TARGETS[0]));
        let cube = Descriptor {
            size: wgpu::Extent3d { depth_or_array_layers: 6, ..source.size() },
            ..describe(source.format(), [1; 2], source.usage())
        };
        for (from, to, cause) in [
            (&target, &target, "filterable: true"),
            (&source, &source, "the format Rgba32Float"),
            (&source, &blank(&host, [8, 4], TARGETS[1]), "the usage STORAGE_BINDING"),
            (&host.device.create_texture(&cube), &target, "a D2 texture"),
        ] {
            assert_says(&blend(from, to).unwrap_err().to_string(), &["blend", cause]);
        }
    });
}
