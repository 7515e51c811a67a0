//! The rules that cut text into words before BPE, by the names that `tokenizer.ggml.pre` gives them.

const CONTRACTIONS: &str = "'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const THREE_DIGITS: &str = r"\p{N}{1,3}";

pub(super) struct Rule {
    /// Each cuts the pieces that the one before it has left, around every match.
    pub(super) patterns: Vec<String>,
    /// As in Llama 3: a word that is a token is not built from merges, and a text starts with a token by default.
    pub(super) is_like_llama3: bool,
}

/// Contractions, words, numbers, punctuation, line ends and spaces.
fn words(number: &str) -> String {
    format!(
        r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
    )
}

/// The same, but a capital after a small letter starts a word.
fn cased_words(ending: &str, number: &str) -> String {
    let (lead, upper, lower) = (r"[^\r\n\p{L}\p{N}]?", r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]");
    let word = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
    format!(r"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
}

pub(super) fn rule(name: &str) -> Result<Rule, String> {
    let all = |patterns: &[&str]| patterns.iter().map(|&it| it.to_owned()).collect();
    let is_llama3 = matches!(
        name,
        "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "pixtral" | "midm-2.0" | "lfm2"
    );
    let patterns = match name {
        _ if is_llama3 => vec![words(THREE_DIGITS)],
        "smaug-bpe" | "dbrx" => vec![words(THREE_DIGITS)],
        "qwen2" | "deepseek-r1-qwen" | "megrez" | "stablelm2" | "kormo" => vec![words(DIGIT)],
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "trillion" | "mellum" | "a.x-4.0"
        | "granite-docling" => all(&[GPT2]),
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" => {
            all(&[DIGIT, GPT2])
        }
        "tekken" => vec![cased_words("", DIGIT)],
        "gpt-4o" | "llama4" => vec![cased_words(&format!("(?:{CONTRACTIONS})?"), THREE_DIGITS)],
        "deepseek-coder" => all(&[
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+",
            DIGIT,
        ]),
        "falcon" => all(&[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
        "default" | "" => all(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"]),
        _ => {
            return Err(format!(
                "its tokenizer cuts text by the rule {name:?} (tokenizer.ggml.pre), which is not supported"
            ));
        }
    };
    Ok(Rule { patterns, is_like_llama3: is_llama3 || name == "tekken" })
}
