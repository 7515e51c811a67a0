//! `tokenizer.json`, and what the files beside it change in that.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::{json, read, settings};
use crate::families::Family;
use crate::source::settings::Settings;
use crate::text::{Reference, Text, Tokenizer};

/// Each file that [`text`] reads.
#[cfg(feature = "hub")]
pub(super) const FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is no token")]
enum Token {
    Text(String),
    Described {
        content: String,
        #[serde(default)]
        lstrip: bool,
        #[serde(default)]
        rstrip: bool,
        #[serde(default)]
        single_word: bool,
        #[serde(default)]
        special: bool,
        normalized: Option<bool>,
    },
}

impl Token {
    fn added(self, is_special: bool) -> AddedToken {
        match self {
            Self::Text(content) => AddedToken::from(content, is_special),
            Self::Described { content, lstrip, rstrip, single_word, special, normalized } => {
                let special = special || is_special;
                let normalized = normalized.unwrap_or(!special);
                AddedToken { content, single_word, lstrip, rstrip, normalized, special }
            }
        }
    }
}

/// The special tokens: those that a template knows by a name such as `bos_token`, and the others.
#[derive(Default)]
struct Specials {
    named: BTreeMap<String, AddedToken>,
    others: Vec<AddedToken>,
}

impl Specials {
    fn read(&mut self, own: &mut Settings) -> Result<(), String> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "it is no list of tokens")]
        enum Several {
            Listed(Vec<Token>),
            Named(BTreeMap<String, Token>),
        }
        let names = own.keys().filter(|key| key.ends_with("_token") && !key.starts_with("add_"));
        for name in names.map(str::to_owned).collect::<Vec<_>>() {
            self.named.insert(name.clone(), own.need::<Token>(&name)?.added(true));
        }
        for key in
            ["additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"]
        {
            match own.take(key)? {
                Some(Several::Listed(all)) => {
                    self.others.extend(all.into_iter().map(|it| it.added(true)))
                }
                Some(Several::Named(all)) => {
                    self.named.extend(all.into_iter().map(|(name, it)| (name, it.added(true))));
                }
                None => {}
            }
        }
        Ok(())
    }

    /// In the order in which transformers gives ids to those that the vocabulary lacks.
    fn in_order(self) -> impl Iterator<Item = AddedToken> {
        let first =
            ["bos", "eos", "unk", "sep", "pad", "cls", "mask"].map(|it| format!("{it}_token"));
        let mut named: Vec<_> = self.named.into_iter().collect();
        named
            .sort_by_key(|(name, _)| first.iter().position(|it| it == name).unwrap_or(first.len()));
        named.into_iter().map(|(_, token)| token).chain(self.others)
    }
}

/// `class` is the one that `config.json` names.
pub(crate) fn text(
    directory: &Path,
    family: &Family,
    class: Option<String>,
) -> Result<Text, String> {
    const CONFIG: &str = "tokenizer_config.json";
    let file = json(directory, "tokenizer.json")?.ok_or("the directory has no tokenizer.json")?;
    let keys = json(directory, CONFIG)?.unwrap_or_default();
    let unset: Vec<_> = keys.iter().filter(|it| it.1.is_null()).map(|it| it.0.clone()).collect();
    let (mut file, mut own) = (Value::Object(file), Settings::new(CONFIG, keys));
    if !file["model"].is_object() {
        return Err("tokenizer.json has no model".to_owned());
    }
    own.only("split_special_tokens", false)?;
    own.only("fix_mistral_regex", false)?;

    let mut specials = Specials::default();
    let class = own.take("tokenizer_class")?.or(class);
    for &(name, token) in rebuild(&mut file, &mut own, family, class.as_deref())? {
        if !unset.iter().any(|it| it == name) {
            specials.named.insert(name.to_owned(), AddedToken::from(token, true));
        }
    }
    specials.read(&mut own)?;
    let mut tokenizer = Tokenizer::new(&file, Reference::Transformers)?;
    let added = match own.take::<BTreeMap<u32, Token>>("added_tokens_decoder")? {
        Some(all) => all.into_values().map(|token| token.added(false)).collect(),
        None => older_added_tokens(directory, &mut specials, &tokenizer)?,
    };
    tokenizer.add(added)?;
    let names =
        specials.named.iter().map(|(name, it)| (name.clone(), it.content.clone())).collect();
    tokenizer.add(specials.in_order().filter(|it| !tokenizer.is_added(&it.content)).collect())?;

    let template = read(directory, "chat_template.jinja")?.or(template(&mut own)?);
    // Every key that transformers applies to a tokenizer.json has now been read. It saves any other argument that a
    // tokenizer was ever given, so published files have many, and none of those changes a token.
    Ok(Text::new(tokenizer, template.as_deref(), &names, None))
}

/// Reads the two files that `added_tokens_decoder` has replaced.
fn older_added_tokens(
    directory: &Path,
    specials: &mut Specials,
    tokenizer: &Tokenizer,
) -> Result<Vec<AddedToken>, String> {
    if let Some(mut own) = settings(directory, "special_tokens_map.json")? {
        specials.read(&mut own)?;
        own.finish()?;
    }
    let mut added = BTreeMap::new();
    for (content, id) in json(directory, "added_tokens.json")?.unwrap_or_default() {
        let id = id
            .as_u64()
            .ok_or_else(|| format!("added_tokens.json has {id} for the id of {content}"))?;
        let is_special =
            specials.named.values().chain(&specials.others).any(|it| it.content == content);
        if !tokenizer.is_added(&content) {
            added.insert(id, AddedToken::from(content, is_special));
        }
    }
    Ok(added.into_values().collect())
}

fn template(own: &mut Settings) -> Result<Option<String>, String> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it is neither a template nor a list of named ones")]
    enum Templates {
        One(String),
        Listed(Vec<Named>),
        Named(BTreeMap<String, String>),
    }
    Ok(own.take("chat_template")?.and_then(|templates| match templates {
        Templates::One(only) => Some(only),
        Templates::Listed(all) => {
            all.into_iter().find(|it| it.name == "default").map(|it| it.template)
        }
        Templates::Named(mut all) => all.remove("default"),
    }))
}

/// Transformers' classes for Llama 2, Gemma, Qwen2 and GPT-2 take a file's vocabulary, and have their own steps around it.
/// This puts those steps in the file, and gives the special tokens that the class has by default.
fn rebuild(
    file: &mut Value,
    own: &mut Settings,
    family: &Family,
    class: Option<&str>,
) -> Result<&'static [(&'static str, &'static str)], String> {
    const END: &str = "<|endoftext|>";
    let (is_legacy, adds_space) = (own.take("legacy")?, own.take::<bool>("add_prefix_space")?);
    let steps = format!("{} {}", file["pre_tokenizer"], file["decoder"]);
    let bytes = |cuts: bool| json!({ "type": "ByteLevel", "add_prefix_space": adds_space == Some(true), "trim_offsets": true, "use_regex": cuts });
    let class = (family.directory.tokenizer_class)(class).unwrap_or("").trim_end_matches("Fast");
    let is_bpe = file["model"].get("merges").is_some();
    if is_bpe {
        // Dropout is for training, and would cut a text differently each time.
        file["model"]["dropout"] = Value::Null;
    }
    let ([normalizer, pre_tokenizer, decoder], specials): (_, &[_]) = match (
        class,
        steps.contains("ByteLevel"),
    ) {
        ("LlamaTokenizer", false) if is_bpe => {
            let (scheme, stripped) = match (adds_space, is_legacy) {
                (Some(false), _) => ("never", 0),
                (_, Some(true)) => ("always", 1),
                _ => ("first", 1),
            };
            file["model"]["byte_fallback"] = true.into();
            let spaces = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
            let decoder = json!({ "type": "Sequence", "decoders": [
                { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
                { "type": "ByteFallback" },
                { "type": "Fuse" },
                { "type": "Strip", "content": " ", "start": stripped, "stop": 0 },
            ] });
            (
                [Value::Null, spaces, decoder],
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            )
        }
        ("GemmaTokenizer", false) if is_bpe => {
            file["model"]["byte_fallback"] = true.into();
            let replace = |old: &str, new: &str| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
            let decoder = json!({ "type": "Sequence", "decoders": [
                replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
            ] });
            (
                [replace(" ", "▁"), Value::Null, decoder],
                &[
                    ("bos_token", "<bos>"),
                    ("eos_token", "<eos>"),
                    ("unk_token", "<unk>"),
                    ("pad_token", "<pad>"),
                    ("mask_token", "<mask>"),
                ],
            )
        }
        ("Qwen2Tokenizer", true) if is_bpe => {
            let words = json!({ "type": "Split", "pattern": { "Regex": QWEN2_WORDS }, "behavior": "Isolated", "invert": false });
            let steps = json!({ "type": "Sequence", "pretokenizers": [words, bytes(false)] });
            (
                [json!({ "type": "NFC" }), steps, bytes(true)],
                &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            )
        }
        ("GPT2Tokenizer", true) if is_bpe => (
            [Value::Null, bytes(true), bytes(true)],
            &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        ),
        _ => return Ok(&[]),
    };
    (file["normalizer"], file["pre_tokenizer"], file["decoder"]) =
        (normalizer, pre_tokenizer, decoder);
    file["model"]["ignore_merges"] = false.into();
    Ok(specials)
}
