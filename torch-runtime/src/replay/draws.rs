//! What a capture's function does to random streams, which each replay does again in the same order.

use crate::device::{Device, Stream};

#[derive(Default)]
pub(crate) struct Draws {
    events: Vec<Event>,
    /// The stream that was chosen around the capture itself.
    around_capture: Option<Stream>,
    /// A key for each draw, as the latest replay took them.
    keys: Vec<u64>,
}

enum Event {
    /// A random op takes a key, from the stream that the function itself had chosen, if it had.
    Draw(Option<Stream>),
    SetState(Stream, u64),
}

impl Draws {
    /// For a capture that this thread starts now.
    pub(super) fn new() -> Self {
        Self { around_capture: Stream::chosen(), ..Self::default() }
    }

    /// Notes a draw from this thread's stream. It gives what the op records for the low and the high word of its key.
    pub(crate) fn draw(&mut self) -> [u32; 2] {
        let low = 2 * self.keys.len() as u32;
        self.events.push(Event::Draw(Stream::chosen()));
        self.keys.push(0);
        [low, low + 1]
    }

    pub(crate) fn set_state(&mut self, stream: Stream, state: u64) {
        self.events.push(Event::SetState(stream, state));
    }

    /// Takes new keys for a replay on this thread.
    pub(super) fn advance(&mut self, device: &Device) {
        let around_replay = Stream::chosen();
        let otherwise = around_replay.as_ref().or(self.around_capture.as_ref());
        let otherwise = otherwise.unwrap_or(device.random_stream());
        let mut keys = self.keys.iter_mut();
        for event in &self.events {
            match event {
                Event::Draw(own) => {
                    let key = keys.next().expect("each draw has a key");
                    *key = own.as_ref().unwrap_or(otherwise).next_key();
                }
                Event::SetState(stream, state) => stream.set_state(*state),
            }
        }
    }

    /// What stands in this replay for a word that [`Self::draw`] gave.
    pub(super) fn word(&self, recorded: u32) -> u32 {
        (self.keys[recorded as usize / 2] >> (32 * (recorded % 2))) as u32
    }
}
