//! `adapter_config.json`, as PEFT saves it for LoRA.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use crate::source::Settings;

const FILE: &str = "adapter_config.json";

/// What an adapter's product is multiplied by, in each module.
#[derive(Clone, Debug)]
pub(crate) struct Scaling {
    alpha: f64,
    /// The alphas of the modules whose names end in these ways.
    others: BTreeMap<String, f64>,
    is_rank_stabilised: bool,
}

impl Scaling {
    pub(crate) fn open(directory: &Path) -> Result<Self, String> {
        let text = super::read(directory, FILE)?;
        Self::parse(&text.ok_or_else(|| format!("the directory has no {FILE}"))?)
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let keys: Map<_, _> = super::object(FILE, text)?;
        // Each version of PEFT has more variants of LoRA, which are all off unless their keys say otherwise.
        let is_off = |value: &Value| [json!(false), json!({}), json!([])].contains(value);
        let mut own = Settings::new(FILE, keys.into_iter().filter(|it| !is_off(&it.1)));
        own.only("peft_type", "LORA")?;
        own.only("bias", "none")?;
        own.only("task_type", "CAUSAL_LM")?;
        // The other ways to start change the model's own weights too.
        let start = own.take::<Value>("init_lora_weights")?.filter(|it| *it != true);
        if let Some(other) =
            start.filter(|it| !matches!(it.as_str(), Some("gaussian" | "eva" | "orthogonal")))
        {
            return Err(own.unsupported("init_lora_weights", other));
        }
        let others: BTreeMap<String, f64> = own.take("alpha_pattern")?.unwrap_or_default();
        let is_plain =
            |name: &str| name.chars().all(|it| it.is_alphanumeric() || "._".contains(it));
        if let Some(pattern) = others.keys().find(|name| !is_plain(name)) {
            return Err(own.unsupported("alpha_pattern", pattern.as_str()));
        }
        let alpha = own.take("lora_alpha")?.unwrap_or(8.0);
        let is_rank_stabilised = own.take("use_rslora")?.unwrap_or(false);
        // The tensors show which modules have an adapter, and of what rank.
        own.ignore(
            "r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern",
        );
        own.ignore(
            "auto_mapping revision inference_mode megatron_core qalora_group_size eva_config",
        );
        own.finish()?;
        Ok(Self { alpha, others, is_rank_stabilised })
    }

    /// `module` is a name such as `model.layers.0.mlp.up_proj`.
    pub(crate) fn factor(&self, module: &str, rank: usize) -> Result<f64, String> {
        let is_named = |end: &str| {
            module.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        let mut alphas = self.others.iter().filter(|it| is_named(it.0)).map(|it| *it.1);
        let alpha = alphas.next().unwrap_or(self.alpha);
        if alphas.any(|other| other != alpha) {
            return Err(format!("alpha_pattern in {FILE} gives {module} more than one alpha"));
        }
        Ok(alpha / if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 })
    }
}
