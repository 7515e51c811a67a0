//! The engine's side: it gives the character what the microphone has and a share of each frame, and times that.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use torch::{Device, Tensor};

use crate::Result;
use crate::character::{Character, Event};
use crate::listener::SAMPLE_RATE;
use crate::timed::{Engine, FRAME, percentile};

pub(crate) const FRAMES_A_SECOND: usize = 60;

pub(crate) struct Game {
    engine: Engine,
    pub(crate) device: Device,
    budget: Duration,
    /// So many products of `scenery` stand for a frame's rendering.
    scene: usize,
    scenery: Tensor,
    /// Each frame's number, and the milliseconds that the character took in it on the GPU and on the host.
    times: Vec<(usize, [f64; 2])>,
}

impl Game {
    pub(crate) fn open(budget: Duration, scene: usize) -> Result<Self> {
        let (engine, device) = Engine::open()?;
        let scenery = torch::randn([if scene > 0 { 2048 } else { 1 }; 2]);
        Ok(Self { engine, device, budget, scene, scenery, times: Vec::new() })
    }

    /// Plays `recording` to the character, and then silence until it is done. `notice` gets each event with its frame.
    pub(crate) fn play(
        &mut self,
        character: &mut Character,
        recording: &[f32],
        mut notice: impl FnMut(usize, Event),
    ) -> Result {
        let (mut frame, played) = (0, |frame: usize| frame * SAMPLE_RATE / FRAMES_A_SECOND);
        // The listener is always somewhat behind, so a recording gets a quarter of a second more.
        while played(frame) < recording.len() + SAMPLE_RATE / 4 || character.is_busy() {
            let (start, samples) = (Instant::now(), played(frame)..played(frame + 1));
            (0..self.scene).for_each(|_| drop(self.scenery.matmul(&self.scenery)));
            character.hear(samples.map(|at| recording.get(at).copied().unwrap_or(0.0)));
            let ((events, host), gpu) = self.engine.frame(|encoder| {
                let start = Instant::now();
                let events = self.device.record(encoder, || character.advance(self.budget));
                Ok::<_, Infallible>((events, start.elapsed()))
            })?;
            frame += 1;
            events?.into_iter().for_each(|event| notice(frame, event));
            self.times.push((frame, [gpu, host.as_secs_f64() * 1e3]));
            std::thread::sleep(FRAME.saturating_sub(start.elapsed()));
        }
        Ok(())
    }

    pub(crate) fn start_measuring(&mut self) {
        self.times.clear();
        self.device.clear_late_compiles();
    }

    pub(crate) fn report(&mut self) {
        println!("\nIn {} frames, under a budget of {:?}:", self.times.len(), self.budget);
        for (at, name) in ["GPU", "Host"].into_iter().enumerate() {
            self.times.sort_by(|a, b| a.1[at].total_cmp(&b.1[at]));
            let times: Vec<_> = self.times.iter().map(|(_, both)| both[at]).collect();
            let [median, p99] = [0.5, 0.99].map(|share| percentile(&times, share));
            let slowest = self
                .times
                .iter()
                .rev()
                .take(4)
                .map(|(frame, both)| format!("{:.2} in frame {frame}", both[at]));
            println!(
                "{name} time: median {median:.3} ms, p99 {p99:.3} ms; at most {}",
                Vec::from_iter(slowest).join(", ")
            );
        }
        let late = self.device.late_compiles();
        println!("Kernels compiled after loading: {}", late.len());
        late.iter().take(8).for_each(|it| println!("  {} at {}", it.kernel, it.location));
    }
}
