//! Regular expressions, JSON schemas and tool calls, as grammars of `llguidance`.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{INVALID_TOKEN, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::{Map, Value, json};

use super::forecast::Forecast;
use crate::message::object;
use crate::text::{Opener, Text, Tokenizer};
use crate::{Error, Result, Tool};

/// How many compiled grammars a model keeps.
const KEPT: usize = 64;

/// What a grammar is made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Pattern {
    Regex(String),
    Schema(String),
    /// A call of one of these, or unless it `must` be that, any text.
    Call {
        tools: Vec<Tool>,
        must: bool,
    },
}

/// A compiled pattern, and what the replies to it have learnt.
pub(super) struct Grammar {
    pattern: Pattern,
    /// Before any token. Its clones share the states of its lexer, so each state is only built once.
    start: Mutex<Matcher>,
    pub(super) forecast: Mutex<Option<Forecast>>,
}

impl Grammar {
    pub(super) fn start(&self) -> Matcher {
        self.start.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// The grammars for one vocabulary.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    end_tokens: Vec<u32>,
    factory: OnceLock<Result<ParserFactory>>,
    /// The one that was used last comes last.
    compiled: Mutex<Vec<Arc<Grammar>>>,
}

impl Grammars {
    /// A large vocabulary takes a good part of a second to index, so another thread starts on it now.
    pub(crate) fn new(text: &Text, vocabulary: usize, end_tokens: &[u32]) -> Arc<Self> {
        let grammars = Arc::new(Self {
            tokenizer: text.tokenizer.clone(),
            vocabulary,
            end_tokens: end_tokens.to_vec(),
            factory: OnceLock::new(),
            compiled: Mutex::default(),
        });
        if vocabulary > 1024 {
            let own = grammars.clone();
            // With no threads, as in a browser, the first grammar does it.
            let _ = std::thread::Builder::new().spawn(move || own.factory().is_ok());
        }
        grammars
    }

    fn factory(&self) -> Result<&ParserFactory> {
        let factory = self.factory.get_or_init(|| {
            let words: TokEnv = Arc::new(Words::new(self));
            let mut factory = ParserFactory::new_simple(&words).map_err(Error::request)?;
            factory.quiet().limits_mut().verbose_errors = false;
            Ok(factory)
        });
        factory.as_ref().map_err(Error::clone)
    }

    pub(super) fn get(&self, pattern: &Pattern, text: &Text) -> Result<Arc<Grammar>> {
        let mut all = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let grammar = match all.iter().position(|it| it.pattern == *pattern) {
            Some(at) => all.remove(at),
            None => {
                let parser = self.factory()?.create_parser(pattern.grammar(text)?);
                let start = Matcher::new(Ok(parser.map_err(|why| pattern.refusal(why))?)).into();
                Arc::new(Grammar { pattern: pattern.clone(), start, forecast: Mutex::default() })
            }
        };
        if all.len() == KEPT {
            all.remove(0);
        }
        all.push(grammar.clone());
        Ok(grammar)
    }

    /// Has a grammar compiled anew next time. A lexer that has passed its limit of states fails every later reply.
    pub(super) fn discard(&self, grammar: &Arc<Grammar>) {
        let mut all = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|it| !Arc::ptr_eq(it, grammar));
    }
}

impl Pattern {
    fn refusal(&self, reason: impl std::fmt::Display) -> Error {
        let what = match self {
            Self::Regex(_) => "the regular expression",
            Self::Schema(_) => "the JSON schema",
            Self::Call { .. } => "a tool's schema",
        };
        Error::request(format!("{what} cannot be used: {reason:#}"))
    }

    fn grammar(&self, text: &Text) -> Result<TopLevelGrammar> {
        Ok(match self {
            Self::Regex(regex)
                if regex.bytes().rev().take_while(|&it| it == b'\\').count() % 2 == 1 =>
            {
                return Err(self.refusal("it ends in a lone backslash"));
            }
            Self::Regex(regex) => {
                TopLevelGrammar::from_lark(format!("start: /{}/", regex_to_lark(regex, "d")))
            }
            Self::Schema(schema) => {
                TopLevelGrammar::from_json_schema(on_one_line(object(schema, "the JSON schema")?))
            }
            Self::Call { tools, must } => TopLevelGrammar::from_lark(calls(tools, *must, text)?),
        })
    }
}

/// A schema whose JSON has a space after each colon and comma and no other, so that no model can fill a reply with them.
fn on_one_line(mut schema: Map<String, Value>) -> Value {
    let layout =
        json!({ "item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false });
    schema.entry("x-guidance").or_insert(layout);
    let mut schema = schema.into();
    refuse_negative_zero(&mut schema);
    schema
}

/// `-0` fits a schema's integers, but `serde_json` reads it as a float, which no Rust integer takes.
fn refuse_negative_zero(schema: &mut Value) {
    const HAVE_NAMES: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
    const HAVE_SCHEMAS: [&str; 7] = [
        "items",
        "prefixItems",
        "additionalItems",
        "additionalProperties",
        "anyOf",
        "oneOf",
        "allOf",
    ];
    let Some(own) = schema.as_object_mut() else {
        return schema.as_array_mut().into_iter().flatten().for_each(refuse_negative_zero);
    };
    for (key, inner) in &mut *own {
        match inner {
            Value::Object(named) if HAVE_NAMES.contains(&&**key) => {
                named.values_mut().for_each(refuse_negative_zero)
            }
            _ if HAVE_SCHEMAS.contains(&&**key) => refuse_negative_zero(inner),
            _ => {}
        }
    }
    let kinds =
        own.get("type").map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    if kinds.is_some_and(|all| {
        all.iter().any(|it| it == "integer") && all.iter().all(|it| it != "number")
    }) {
        own.entry("anyOf").or_insert(json!([{ "maximum": -1 }, { "minimum": 0 }]));
    }
}

/// The grammar of [`Pattern::Call`], in Lark's syntax.
fn calls(tools: &[Tool], must: bool, text: &Text) -> Result<String> {
    let (format, tokenizer) = (text.call_format()?, &text.tokenizer);
    let literal = |text: &str| {
        let parts = tokenizer.around_controls(text).into_iter().map(|(text, control)| {
            control.map_or_else(|| Value::from(text).to_string(), |id| format!("<[{id}]>"))
        });
        parts.collect::<Vec<_>>().join(" ")
    };
    let mut lark = match format.opener(tokenizer) {
        _ if must => "start: call\n".to_owned(),
        Opener::Control(_) => "start: TEXT call? | call\nTEXT: /(?s:.+)/\n".to_owned(),
        Opener::Character(first) => {
            format!("start: TEXT | call\nTEXT: /[^\\x{{{:x}}}](?s:.*)/\n", u32::from(first))
        }
    };
    let mut alternatives = Vec::new();
    for (at, tool) in tools.iter().enumerate() {
        let mut schema = tool.parameters()?;
        schema.entry("type").or_insert("object".into());
        lark += &format!("arguments{at}: %json {}\n", on_one_line(schema));
        let head = literal(&[&*format.before, &tool.name, &format.between].concat());
        alternatives.push(format!("{head} arguments{at} {}", literal(&format.after)));
    }
    Ok(format!("{lark}call: {}\n", alternatives.join(" | ")))
}

/// The vocabulary, as `llguidance` takes it.
struct Words {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl Words {
    fn new(Grammars { tokenizer, vocabulary, end_tokens, .. }: &Grammars) -> Self {
        const MARK: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        // No text can match a token that starts with the mark, which is no part of UTF-8.
        let word = |id: u32| match tokenizer.is_control(id) || end_tokens.contains(&id) {
            true => [&[MARK], format!("<{id}>").as_bytes()].concat(),
            false => tokenizer.piece(id).filter(|it| !it.contains(&MARK)).unwrap_or_default(),
        };
        let words: Vec<_> = (0..*vocabulary as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, INVALID_TOKEN), &words);
        let trie = if end_tokens.is_empty() { trie } else { trie.with_eos_tokens(end_tokens) };
        Self { trie, tokenizer: tokenizer.clone() }
    }
}

impl TokenizerEnv for Words {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar dictates gets the tokens that the model is used to.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let is_text = |&id: &u32| {
                (id as usize) < self.trie.vocab_size() && !self.trie.is_special_token(id)
            };
            let own = self.tokenizer.encode_within(text).filter(|ids| ids.iter().all(is_text));
            own.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
