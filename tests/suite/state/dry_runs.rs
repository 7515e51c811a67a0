//! A dry run needs what the real one does, fails where that would, and changes nothing.

use std::time::Duration;

use torch::prelude::*;
use torch::{ColorSpace, Device, Error, ImageLayout, TextureOptions, wgpu};

use crate::embedding::Host;
use crate::support::{alone, counted};

#[test]
fn it_takes_no_random_numbers_and_gives_none_back() {
    alone(|| {
        let device = Device::current().unwrap();
        let draw = || device.with(|| torch::rand([4]).to_vec::<f32>());
        torch::manual_seed(1);
        let expected = [draw(), draw()];

        torch::manual_seed(1);
        let meanwhile = torch::dry_run(|| {
            torch::manual_seed(2);
            drop(torch::rand([4]));
            std::thread::scope(|threads| threads.spawn(draw).join().unwrap())
        });
        assert_eq!([meanwhile.result, draw()], expected);
    });
}

#[test]
fn its_peak_is_the_real_one_and_budgets_hold() {
    alone(|| {
        let (device, x) = (Device::current().unwrap(), torch::ones([256, 256]));
        let frame = || {
            let kept = try_scope!(<x> { escape!(x.matmul(x).softmax(1).matmul(x)) })?;
            let bias = Tensor::from_le_bytes::<f32>(&vec![0; 1 << 17], [128, 256])?;
            drop(try_scope!(<kept> { escape!(kept.exp()) })?);
            try_scope!(<kept, bias> { escape!(bias.matmul(kept.matmul(kept)).sum()) })
        };
        let plan = torch::dry_run(frame);
        assert_eq!(plan.result.as_ref().unwrap().numel(), 1);
        torch::reset_peak_memory_stats();
        frame().unwrap();
        assert_eq!(plan.peak_active_bytes(), torch::memory_stats().peak_active_bytes);

        for (budget, fits) in [(plan.peak_bytes(), true), (plan.peak_active_bytes() - 256, false)] {
            device.set_budget(Some(budget));
            for outcome in [torch::dry_run(frame).result, frame()] {
                assert!(if fits {
                    outcome.is_ok()
                } else {
                    matches!(outcome, Err(Error::OverBudget { .. }))
                });
            }
        }
        device.set_budget(None);
        let own = torch::dry_run(|| try_scope!(budget = 1000, <x> { escape!(x.exp()) }));
        assert!(matches!(own.result, Err(Error::OverBudget { allowed: 1000, .. })));
    });
}

#[test]
fn it_goes_on_past_the_engines_buffers_and_textures_and_writes_none() {
    let host = Host::plain();
    host.share().with(|| {
        let usage = wgpu::TextureUsages::COPY_SRC | wgpu::TextureUsages::COPY_DST;
        let texture = host.texture(wgpu::TextureFormat::R32Float, [64, 1], usage);
        let buffer =
            host.buffer(&[1.0; 64], wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST);
        let (raw, real) =
            (TextureOptions::new(ImageLayout::Hwc, ColorSpace::Raw), torch::full([1, 64, 1], 2.0));
        let frame = || {
            for source in [&real, &real.exp()] {
                source.copy_to_texture(&texture, raw)?;
                source.copy_to_buffer(&buffer, 0)?;
                assert_eq!(source.export()?.size(), 256);
            }
            Ok::<_, Error>(real.softmax(1))
        };
        let plan = torch::dry_run(frame);
        assert!(plan.result.is_ok());
        assert_eq!(host.download(buffer.slice(..)), [1.0; 64]);
        assert_eq!(Tensor::from_texture(&texture, raw).unwrap().to_vec::<f32>(), [0.0; 64]);
        plan.compile().unwrap();
        assert_eq!(counted(|| drop(frame().unwrap())).pipelines_compiled, 0);
    });
}

#[test]
fn gradients_pass_between_its_scopes_and_stay_inside() {
    alone(|| {
        let (net, x) = (nn::Linear::new(4, 3), torch::ones([5, 4]));
        let mut adam = optim::Adam::new(&net, 0.1);
        let mut round = || {
            (0..2).for_each(|_| scope!(<x> { net.forward(x).square().sum().backward() }));
            adam.step();
        };
        let before = net.weight.tensor().to_vec::<f32>();
        torch::dry_run(&mut round).compile().unwrap();
        assert_eq!(
            (net.weight.tensor().to_vec::<f32>(), net.weight.grad().is_some()),
            (before, false)
        );
        assert_eq!(counted(round).pipelines_compiled, 0);
    });
}

#[test]
fn it_rehearses_a_replay_and_leaves_a_job_alone() {
    alone(|| {
        let total = Param::buffer(torch::zeros([2]));
        let mut add =
            torch::capture(&[], |_| (total.assign(total.tensor() + 1), [total.tensor().sum()]).1)
                .unwrap();
        let mut job = torch::job(|| torch::ones([2]).exp()).unwrap();
        let counts = counted(|| {
            let plan = torch::dry_run(|| {
                (job.advance(Duration::MAX).unwrap(), &add.replay(&[]).unwrap()[0] * 2)
            });
            assert!(
                plan.result.0.is_none()
                    && matches!(plan.result.1.try_item::<f32>(), Err(Error::DryRun))
            );
        });
        assert_eq!((counts.dispatches, add.replay(&[]).unwrap()[0].item::<f32>()), (0, 2.0));
    });
}
