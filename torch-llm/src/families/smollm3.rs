//! SmolLM3: a Llama in which every fourth layer does not turn its queries and keys.

use serde_json::json;

use super::{Family, InDirectory, InGguf, llama};
use crate::source::{Config, Mixer, Parts, Settings};

const INTERVAL: usize = 4;

pub(super) const FAMILY: Family = Family {
    block: llama::BLOCK,
    directory: InDirectory {
        model_type: "smollm3",
        defaults: || {
            json!({
                "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
                "tie_word_embeddings": true,
            })
        },
        read,
        ..llama::DIRECTORY
    },
    gguf: InGguf {
        architecture: Some("smollm3"),
        read: |_, config| {
            leave_unturned(config, |layer| (layer + 1).is_multiple_of(INTERVAL));
            Ok(())
        },
        parts: Parts::USUAL,
        ..llama::GGUF
    },
};

fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    let interval = own.take("no_rope_layer_interval")?.unwrap_or(INTERVAL);
    // Despite its name, this has a 1 for each layer that turns.
    let turning = own.for_each_layer::<u8>("no_rope_layers", config.layers)?;
    let is_unturned = |layer: usize| {
        turning.as_ref().map_or((layer + 1).is_multiple_of(interval), |all| all[layer] == 0)
    };
    leave_unturned(config, is_unturned);

    own.ignore("max_window_layers");
    let is_used = own.take("use_sliding_window")? == Some(true);
    let window = own.take("sliding_window")?.filter(|_| is_used);
    config.read_windows(own, window, is_unturned)
}

fn leave_unturned(config: &mut Config, is_unturned: impl Fn(usize) -> bool) {
    for (layer, mixer) in config.mixers.iter_mut().enumerate() {
        *mixer = Mixer::Attention { window: None, turns: !is_unturned(layer) };
    }
}
