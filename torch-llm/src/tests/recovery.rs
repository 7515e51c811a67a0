//! Dropped frames, failed allocations and cancelled replies. Every reply must be that of an undisturbed run.

use std::time::Duration;

use torch::wgpu::CommandEncoder;

use super::*;
use crate::{Error, Finish};

/// One that ends a piece of work in each frame, and one that cuts it into many.
const BUDGETS: [Duration; 2] = [Duration::MAX, Duration::from_micros(100)];
/// A run that takes more has stopped making progress.
const MAX_FRAMES: usize = 5000;

fn record<R>(work: impl FnOnce() -> R) -> (CommandEncoder, R) {
    let device = Device::current().unwrap();
    let mut encoder = device.wgpu_device().create_command_encoder(&Default::default());
    let result = device.record(&mut encoder, work);
    (encoder, result)
}

fn submit(encoder: CommandEncoder) {
    Device::current().unwrap().wgpu_queue().submit([encoder.finish()]);
    torch::synchronize();
}

#[derive(Clone, Copy, Debug)]
enum Frame {
    Submitted,
    Dropped,
    /// Dropped only after the next one has been recorded, which is submitted.
    DroppedLate,
    /// Allocations fail after this many.
    Starved(u64),
    /// The same, in a call of `wait`.
    StarvedWaiting(u64),
}

/// Says whether it was told of a failed allocation. That of a read can come a frame late.
fn play(dialogue: &mut Dialogue, frame: Frame, budget: Duration) -> bool {
    let device = Device::current().unwrap();
    if let Frame::Starved(allowed) | Frame::StarvedWaiting(allowed) = frame {
        device.fail_allocations_after(Some(allowed));
    }
    let mut outcomes = Vec::new();
    let mut advance = || record(|| outcomes.push(dialogue.advance(budget))).0;
    match frame {
        Frame::Submitted | Frame::Starved(_) => submit(advance()),
        Frame::Dropped => drop(advance()),
        Frame::DroppedLate => {
            let (first, second) = (advance(), advance());
            drop(first);
            submit(second);
        }
        Frame::StarvedWaiting(_) => outcomes.push(dialogue.wait()),
    }
    device.fail_allocations_after(None);
    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    let is_memory = |error| matches!(error, &Error::Torch(torch::Error::OutOfMemory { .. }));
    assert!(errors.iter().all(is_memory), "{frame:?} gives {errors:?}");
    !errors.is_empty()
}

/// The prompts share a start, so that it is copied between seats. `variant` makes one that no cache has.
fn request(who: usize, variant: u32) -> (Vec<u32>, Reply) {
    let shared = (0..20).map(|at| 30 + at + variant);
    let sampled = Reply::default().seed(who as u64).repetition_penalty(1.3, 16).ignore_end_tokens();
    let reply = match who % 3 {
        0 => exactly(4),
        1 if variant == 1 => sampled.temperature(9.0).regex("[a-m]{2}[0-9]{2}[n-z]"),
        1 => sampled.max_tokens(5),
        _ => sampled.temperature(9.0).choices(["yes sir", "no, never", "yes"]),
    };
    (shared.chain(100..100 + 3 * who as u32).collect(), reply)
}

type Heard = (Vec<u32>, String, Option<Finish>);

fn heard(conversation: &Conversation) -> Heard {
    (conversation.tokens(), conversation.text(), conversation.finish())
}

fn undisturbed(dialogue: &mut Dialogue, (prompt, reply): (Vec<u32>, Reply)) -> Heard {
    let conversation = completing(dialogue, &prompt, &reply);
    run(dialogue);
    heard(&conversation)
}

#[test]
fn one_mishap_at_each_point_changes_no_reply() {
    alone(|| {
        let model = model("llama");
        let [mut dialogue, mut calm] =
            [2, 1].map(|seats| Dialogue::new(&model, limits(seats)).unwrap());
        let expected =
            [0, 1].map(|variant| [0, 1].map(|who| undisturbed(&mut calm, request(who, variant))));
        let mut runs = 0;
        // Gives the number of frames, and whether an allocation failed.
        let mut with = |at: usize, mishap: Frame| {
            runs += 1;
            let all = [0, 1]
                .map(|who| request(who, runs % 2))
                .map(|it| completing(&dialogue, &it.0, &it.1));
            let mut has_failed = false;
            let frames = (0..MAX_FRAMES).find(|&frame| {
                has_failed |= play(
                    &mut dialogue,
                    if frame == at { mishap } else { Frame::Submitted },
                    BUDGETS[0],
                );
                !dialogue.is_busy()
            });
            assert_eq!(
                all.each_ref().map(heard),
                expected[runs as usize % 2],
                "{mishap:?} at {at}"
            );
            (frames.unwrap(), has_failed)
        };
        let mut failures = 0;
        for at in 0..with(0, Frame::Submitted).0 {
            assert!(!with(at, Frame::Dropped).1 && !with(at, Frame::DroppedLate).1);
            failures += (0..).take_while(|&allowed| with(at, Frame::Starved(allowed)).1).count();
        }
        assert!(failures >= 10, "only {failures} allocations failed");
    });
}

#[test]
fn random_mishaps_change_no_reply_and_leave_nothing_behind() {
    alone(|| {
        let model = model("qwen3");
        let mut calm = Dialogue::new(&model, limits(1)).unwrap();
        let expected: Vec<_> =
            (0..12).map(|at| undisturbed(&mut calm, request(at % 6, at as u32 / 6))).collect();
        drop(calm);
        let weights = torch::memory_stats().active_bytes;
        for seed in 1..=4_u64 {
            let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mut below = |count: usize| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 33) as usize % count
            };
            let mut dialogue = Dialogue::new(&model, limits(3)).unwrap();
            // A frame that was recorded on top of one that is then dropped may have had to copy a cache.
            let late = if seed % 2 == 0 { Frame::DroppedLate } else { Frame::Dropped };
            let before = torch::counters();
            // Each seat's conversation, the request that it is answering, and the text that it has streamed.
            let mut seats: [Option<(Conversation, usize, String)>; 3] = Default::default();
            let (mut finished, mut frames) = (0, 0..MAX_FRAMES);
            while finished < 10 {
                assert!(frames.next().is_some(), "seed {seed} is stuck");
                let (seat, wanted) = (&mut seats[below(3)], below(12));
                let (prompt, reply) = request(wanted % 6, wanted as u32 / 6);
                match (seat.as_mut(), below(60)) {
                    (None, _) => {
                        *seat =
                            Some((completing(&dialogue, &prompt, &reply), wanted, String::new()))
                    }
                    (Some(_), 0) => *seat = None,
                    (Some((conversation, ..)), 1) => conversation.cancel(),
                    (Some((conversation, own, streamed)), 2) => {
                        conversation.complete(&prompt, &reply).unwrap();
                        (*own, *streamed) = (wanted, String::new());
                    }
                    _ => {}
                }
                let allowed = below(6) as u64;
                let mishaps =
                    [Frame::Dropped, late, Frame::Starved(allowed), Frame::StarvedWaiting(allowed)];
                let frame = mishaps.get(below(20)).copied().unwrap_or(Frame::Submitted);
                play(&mut dialogue, frame, BUDGETS[usize::from(below(4) < seed as usize - 1)]);

                for seat in &mut seats {
                    let Some((conversation, own, streamed)) = seat else { continue };
                    *streamed += &conversation.take_text();
                    let (now, whole) = (heard(conversation), &expected[*own]);
                    assert!(
                        whole.0.starts_with(&now.0) && *streamed == now.1,
                        "seed {seed}: {now:?} for {whole:?}"
                    );
                    if now.2.is_some_and(|finish| finish != Finish::Cancelled) {
                        assert_eq!(&now, whole, "seed {seed}");
                        finished += 1;
                    }
                    seat.take_if(|_| now.2.is_some());
                }
            }
            let extra = |it: torch::Counters| (it.pipelines_compiled, it.writes_not_in_place);
            assert!(seed % 2 == 0 || extra(torch::counters()) == extra(before), "seed {seed}");
            drop((seats, dialogue));
            assert_eq!(torch::memory_stats().active_bytes, weights, "seed {seed}");
        }
    });
}

#[test]
fn a_model_and_a_dialogue_that_start_in_dropped_frames_are_whole() {
    alone(|| {
        let (directory, options) =
            (directory("llama"), Options::default().precision(Precision::F32));
        let mut loading = options.start(directory.path()).unwrap();
        for frame in 0.. {
            let (encoder, is_done) = record(|| loading.advance(10_000).unwrap());
            if frame % 7 != 2 && !is_done {
                submit(encoder);
            }
            if is_done {
                break;
            }
        }
        let model = loading.finish().unwrap();
        let (_, dialogue) = record(|| Dialogue::new(&model, limits(1)));
        let (mut dialogue, expected) =
            (dialogue.unwrap(), fixture::<Vec<u32>>("/families/llama/replies/1"));
        assert_eq!(undisturbed(&mut dialogue, (fixture("/prompts/1"), exactly(32))).0, expected);

        let (_, model) = record(|| options.open(directory.path()));
        assert_fails(Dialogue::new(&model.unwrap(), limits(1)), &["dropped", "load it again"]);
    });
}
