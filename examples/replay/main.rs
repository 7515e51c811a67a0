//! The host's time for a scope, for a replay of its capture, and for as many dispatches in plain wgpu.

mod layers;

use std::time::Instant;

use torch::Device;

use crate::layers::{Raw, SHAPE, forward, weights};

const ROUNDS: usize = 300;
/// Few enough that no call waits for the GPU.
const CALLS: u32 = 8;

fn main() -> torch::Result<()> {
    let device = Device::current()?;
    println!(
        "{}: microseconds on the host\ndispatches   scope  replay    wgpu  replay/wgpu",
        device.name()
    );
    for layers in [4, 40, 400] {
        let (x, weights, raw) =
            (torch::ones(SHAPE), weights(layers), Raw::new(device.clone(), layers as u64));
        let mut capture = torch::capture(&[("x", &x)], |inputs| [forward(&inputs[0], &weights)])?;
        let before = torch::counters().dispatches;
        assert_eq!(capture.replay(&[&x])?[0].to_vec::<f32>(), x.to_vec::<f32>());
        assert_eq!(torch::counters().dispatches - before, layers as u64);

        let mut ways: [(&mut dyn FnMut(), Vec<f64>); 3] = [
            (&mut || drop(forward(&x, &weights)), Vec::new()),
            (&mut || assert!(capture.replay(&[&x]).is_ok()), Vec::new()),
            (&mut || raw.submit(0..layers), Vec::new()),
        ];
        // Taking turns keeps a drifting clock out of their ratio.
        for _ in 0..ROUNDS {
            for (call, times) in &mut ways {
                let start = Instant::now();
                (0..CALLS).for_each(|_| call());
                times.push((start.elapsed() / CALLS).as_secs_f64() * 1e6);
                device
                    .wgpu_device()
                    .poll(torch::wgpu::PollType::wait_indefinitely())
                    .expect("the GPU works");
            }
        }
        let [scope, replay, wgpu] = ways.map(|(_, mut times)| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        });
        println!("{layers:>10} {scope:>7.1} {replay:>7.1} {wgpu:>7.1} {:>12.2}", replay / wgpu);
    }
    Ok(())
}
