//! Joins the four models, and shares a frame's budget among them.

use std::ops::Range;
use std::time::Duration;

use torch_llm::{Conversation, Dialogue, Limits, Model, Reply};

use crate::Result;
use crate::listener::Listener;
use crate::script::{self, Script};
use crate::transcriber::{Transcriber, Transcription};
use crate::voice::Voice;

const SETTING: &str = r#"You keep an inn by the harbour. A room costs five silver coins, and a mug of ale one. Answer your guest in one or two short sentences, as JSON with what you say and what you do. For example: {"say": "Here is your ale, friend.", "action": "pour_ale"}"#;

pub(crate) enum Event {
    /// The guest's speech ended at the sample `end`.
    Heard {
        text: String,
        end: usize,
    },
    Sentence(String),
    Action(String),
    /// The samples of a sentence, or of a part of a long one.
    Sound(Vec<f32>),
}

pub(crate) struct Character {
    listener: Listener,
    transcriber: Transcriber,
    /// With the samples that it is of.
    transcription: Option<(Range<usize>, Transcription)>,
    dialogue: Dialogue,
    conversation: Conversation,
    reply: Reply,
    /// The reply that is on its way.
    script: Option<Script>,
    voice: Voice,
}

impl Character {
    pub(crate) fn new(
        listener: Listener,
        transcriber: Transcriber,
        model: &Model,
        voice: Voice,
    ) -> Result<Self> {
        let dialogue = Dialogue::new(model, Limits::default().context(1024).prompt_chunk(64))?;
        let reply = Reply::default().json_schema(script::schema()).start_with(script::START);
        let reply = reply.max_tokens(script::MAX_TOKENS);
        dialogue.prepare(&reply, &[])?;
        let conversation = dialogue.conversation(SETTING)?;
        let (transcription, script) = (None, None);
        Ok(Self {
            listener,
            transcriber,
            transcription,
            dialogue,
            conversation,
            reply,
            script,
            voice,
        })
    }

    /// Has it go through a turn with nobody there.
    pub(crate) fn rehearse(&mut self) {
        self.listener.imagine_an_utterance();
    }

    /// Starts a new conversation, and computes its setting ahead.
    pub(crate) fn meet_a_guest(&mut self) -> Result {
        self.conversation = self.dialogue.conversation(SETTING)?;
        Ok(self.conversation.prefill()?)
    }

    pub(crate) fn hear(&mut self, samples: impl Iterator<Item = f32>) {
        self.listener.hear(samples);
    }

    pub(crate) fn samples_heard(&self) -> usize {
        self.listener.samples_heard()
    }

    /// That of its voice.
    pub(crate) fn sample_rate(&self) -> u32 {
        self.voice.sample_rate
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.listener.is_busy()
            || self.script.is_some()
            || self.dialogue.is_busy()
            || self.voice.is_busy()
    }

    /// Does about `budget` of GPU work, and never waits. Listening comes first, since the microphone does not stop, and
    /// then whatever is nearest to making a sound.
    pub(crate) fn advance(&mut self, mut budget: Duration) -> Result<Vec<Event>> {
        let (budget, mut events) = (&mut budget, Vec::new());
        self.listener.advance(budget)?;
        events.extend(self.voice.advance(budget)?.map(Event::Sound));
        self.transcribe(budget, &mut events)?;
        self.dialogue.advance_within(budget)?;
        self.follow_the_reply(&mut events);
        Ok(events)
    }

    /// Whisper starts at each pause, so the words are there by the time that the pause has proved to be the end.
    fn transcribe(&mut self, budget: &mut Duration, events: &mut Vec<Event>) -> Result {
        let Some((samples, is_over)) = self.listener.utterance() else {
            self.transcription = None;
            return Ok(());
        };
        let transcription = match &mut self.transcription {
            Some((own, transcription)) if *own == samples => transcription,
            other => {
                let started = self.transcriber.start(self.listener.sound_of(&samples))?;
                &mut other.insert((samples.clone(), started)).1
            }
        };
        let text = self.transcriber.advance(transcription, budget)?;
        if let Some(text) = text.filter(|_| is_over && self.script.is_none()) {
            self.listener.forget_the_utterance();
            self.transcription = None;
            self.conversation
                .say(if samples.is_empty() { "Good evening." } else { &text }, &self.reply)?;
            self.script = Some(Script::default());
            events.push(Event::Heard { text, end: samples.end });
        }
        Ok(())
    }

    fn follow_the_reply(&mut self, events: &mut Vec<Event>) {
        let Some(script) = &mut self.script else { return };
        let (is_over, json) = (self.conversation.finish().is_some(), self.conversation.text());
        for sentence in script.new_sentences(&json, is_over) {
            self.voice.say(&sentence);
            events.push(Event::Sentence(sentence));
        }
        if is_over {
            events.extend(script::action(&json).map(Event::Action));
            self.script = None;
        }
    }
}
