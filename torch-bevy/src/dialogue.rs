//! Characters that talk, as components and events.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bevy::prelude::*;
use torch_llm::{Conversation, Dialogue, Error, Finish, Reply, Saved, ToolCall};

/// Answers each [`Say`] to a [`Speaker`] with [`Said`] and then [`Replied`], once there is a [`TorchDialogue`].
///
/// ```no_run
/// use std::time::Duration;
///
/// use bevy::prelude::*;
/// use torch_bevy::torch_llm::{Dialogue, Limits, Model};
/// use torch_bevy::{DialoguePlugin, Said, Say, Speaker, TorchDialogue, TorchPlugin};
///
/// fn load(mut commands: Commands) -> Result {
///     let dialogue = Dialogue::new(&Model::open("village.gguf")?, Limits::default().seats(8))?;
///     commands.insert_resource(TorchDialogue::new(dialogue, Duration::from_millis(2)));
///     let smith = commands
///         .spawn(Speaker::new("You are a blacksmith."))
///         .observe(|said: On<Said>| print!("{}", said.text))
///         .id();
///     commands.trigger(Say::new(smith, "Got any swords?"));
///     Ok(())
/// }
///
/// App::new()
///     .add_plugins((DefaultPlugins, TorchPlugin, DialoguePlugin))
///     .add_systems(Startup, load)
///     .run();
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct DialoguePlugin;

impl Plugin for DialoguePlugin {
    fn build(&self, app: &mut App) {
        let talk = (listen, speak).chain().run_if(resource_exists::<TorchDialogue>);
        app.add_observer(hear).add_systems(PostUpdate, talk);
    }
}

/// The dialogue that every [`Speaker`] talks through.
///
/// Insert another to change the model, or after a lost device. The speakers keep their messages, and a reply that
/// was under way ends where it is.
#[derive(Resource, Debug, Deref)]
pub struct TorchDialogue {
    #[deref]
    dialogue: Dialogue,
    /// The GPU time that it gets in each frame.
    pub budget: Duration,
    /// Tells it from the one that it replaces.
    number: u64,
}

impl TorchDialogue {
    /// It is advanced by `budget` in each frame's `PostUpdate`.
    pub fn new(dialogue: Dialogue, budget: Duration) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self { dialogue, budget, number: MADE.fetch_add(1, Relaxed) }
    }
}

/// A character's conversation. It can be spawned, and spoken to, while the model is still loading.
#[derive(Component, Debug)]
pub struct Speaker {
    state: State,
    /// What it has yet to answer.
    heard: Option<(String, Reply)>,
    /// Whether the end of its latest reply has yet to be reported.
    is_replying: bool,
    /// The number of the dialogue that it last tried to join.
    dialogue: Option<u64>,
}

#[derive(Debug)]
enum State {
    New { system: String },
    Saved(Saved),
    Joined(Conversation),
}

impl Speaker {
    /// A character with this system prompt.
    pub fn new(system: impl Into<String>) -> Self {
        Self::of(State::New { system: system.into() })
    }

    /// A character from a save game.
    pub fn restored(saved: Saved) -> Self {
        Self::of(State::Saved(saved))
    }

    fn of(state: State) -> Self {
        Self { state, heard: None, is_replying: false, dialogue: None }
    }

    /// Its conversation, from when it has [`Joined`] a dialogue.
    pub fn conversation(&self) -> Option<&Conversation> {
        if let State::Joined(conversation) = &self.state { Some(conversation) } else { None }
    }

    /// The same, to set its priority, its tools or its messages. A reply that is started here has its events too.
    pub fn conversation_mut(&mut self) -> Option<&mut Conversation> {
        if let State::Joined(conversation) = &mut self.state { Some(conversation) } else { None }
    }

    /// What [`restored`](Self::restored) takes, or `None` if it is still as `new` made it.
    pub fn save(&self) -> Option<Saved> {
        match &self.state {
            State::New { .. } => None,
            State::Saved(saved) => Some(saved.clone()),
            State::Joined(conversation) => Some(conversation.save()),
        }
    }

    /// Triggers the events for what has arrived of its reply.
    fn report(&mut self, entity: Entity, commands: &mut Commands) {
        let State::Joined(conversation) = &mut self.state else { return };
        let (text, finish) = (conversation.take_text(), conversation.finish());
        if !text.is_empty() {
            commands.trigger(Said { entity, text });
        }
        let was_replying = std::mem::replace(&mut self.is_replying, finish.is_none());
        if let Some(finish) = finish.filter(|_| was_replying) {
            let (text, tool_call) = (conversation.text(), conversation.tool_call());
            commands.trigger(Replied { entity, text, finish, tool_call });
        }
    }

    /// Ends its reply where it is, and reports that.
    fn interrupt(&mut self, entity: Entity, commands: &mut Commands) {
        self.conversation_mut().into_iter().for_each(Conversation::cancel);
        self.report(entity, commands);
    }

    fn join(&mut self, dialogue: &Dialogue) -> Result<(), Error> {
        if let State::Joined(conversation) = &self.state {
            self.state = State::Saved(conversation.save());
        }
        self.state = State::Joined(match &self.state {
            State::New { system } => dialogue.conversation(system)?,
            State::Saved(saved) => dialogue.restore(saved)?,
            State::Joined(_) => unreachable!("it has just been saved"),
        });
        Ok(())
    }
}

/// Trigger this to speak to a [`Speaker`]. It cuts short a reply that is under way, and replaces a line that the
/// speaker has not begun to answer.
#[derive(EntityEvent, Clone, Debug)]
pub struct Say {
    /// The speaker.
    pub entity: Entity,
    /// The player's words.
    pub text: String,
    /// How the reply is drawn, and what it is held to.
    pub reply: Reply,
}

impl Say {
    /// A line that gets the default reply.
    pub fn new(entity: Entity, text: impl Into<String>) -> Self {
        Self { entity, text: text.into(), reply: Reply::default() }
    }
}

/// A [`Speaker`] has its conversation, before it answers anything. This is the time to give it tools or a priority.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Joined {
    /// The speaker.
    pub entity: Entity,
}

/// More of a [`Speaker`]'s reply has arrived.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Said {
    /// The speaker.
    pub entity: Entity,
    /// The text that is new, in whole characters.
    pub text: String,
}

/// A [`Speaker`]'s reply has ended.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Replied {
    /// The speaker.
    pub entity: Entity,
    /// All of its text.
    pub text: String,
    /// Why it ended.
    pub finish: Finish,
    /// The call that it ended with.
    pub tool_call: Option<ToolCall>,
}

/// A [`Speaker`] cannot answer a [`Say`], as when the line is longer than the context, or its save cannot be restored.
/// It keeps its messages.
#[derive(EntityEvent, Clone, Debug)]
#[non_exhaustive]
pub struct Refused {
    /// The speaker.
    pub entity: Entity,
    /// Why not.
    pub error: Error,
}

fn refuse(entity: Entity, error: Error, commands: &mut Commands) {
    warn!("the speaker {entity} cannot answer: {error}");
    commands.trigger(Refused { entity, error });
}

fn hear(say: On<Say>, mut speakers: Query<&mut Speaker>) {
    match speakers.get_mut(say.entity) {
        Ok(mut speaker) => speaker.heard = Some((say.text.clone(), say.reply.clone())),
        Err(_) => warn!("{} was spoken to, and has no `Speaker`", say.entity),
    }
}

/// Gives the dialogue the speakers that are new to it, and has those that could not join try again when spoken to.
fn listen(
    dialogue: Res<TorchDialogue>,
    mut speakers: Query<(Entity, &mut Speaker)>,
    mut commands: Commands,
) {
    for (entity, mut speaker) in &mut speakers {
        let is_shut_out = speaker.conversation().is_none() && speaker.heard.is_some();
        if speaker.dialogue == Some(dialogue.number) && !is_shut_out {
            continue;
        }
        speaker.dialogue = Some(dialogue.number);
        speaker.interrupt(entity, &mut commands);
        match speaker.join(&dialogue) {
            Ok(()) => commands.trigger(Joined { entity }),
            Err(error) => {
                speaker.heard = None;
                refuse(entity, error, &mut commands);
            }
        }
    }
}

fn speak(
    mut dialogue: ResMut<TorchDialogue>,
    mut speakers: Query<(Entity, &mut Speaker)>,
    mut commands: Commands,
) {
    for (entity, mut speaker) in speakers.iter_mut().filter(|(_, it)| it.heard.is_some()) {
        let Some((text, reply)) = speaker.heard.take() else { continue };
        speaker.interrupt(entity, &mut commands);
        match speaker.conversation_mut().map(|it| it.say(&text, &reply)) {
            Some(Ok(())) => speaker.is_replying = true,
            Some(Err(error)) => refuse(entity, error, &mut commands),
            // It was spawned by an observer a moment ago, and joins in the next frame.
            None => speaker.heard = Some((text, reply)),
        }
    }
    let TorchDialogue { dialogue, budget, .. } = dialogue.bypass_change_detection();
    // The dialogue goes on after any error, and a reply that cannot ends with `Finish::Failed`.
    if dialogue.is_busy()
        && let Err(error) = dialogue.advance(*budget)
    {
        error!("dialogue: {error}");
    }
    for (entity, mut speaker) in &mut speakers {
        speaker.bypass_change_detection().report(entity, &mut commands);
    }
}
