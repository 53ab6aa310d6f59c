//! The tokenizer classes of transformers that replace parts of `tokenizer.json`. The engines tokenize through them.

use narrowcast_arch::{Family, TIKTOKEN, TokenizerChoice};
use serde_json::{Map, Value, json};
use tokenizers::{ModelWrapper, Tokenizer};

/// The classes that take `tokenizer.json` as it is.
const PLAIN_CLASSES: [&str; 4] = ["PreTrainedTokenizer", "TokenizersBackend", "PythonBackend", TIKTOKEN.class];
const QWEN2_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Here combining marks stay with their letters.
const QWEN3_5_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// SentencePiece's symbol for a space.
const SPACE: &str = "\u{2581}";

/// What a class builds around the file's vocabulary and merges.
pub(super) struct Class {
    normalizer: Value,
    pre_tokenizer: Value,
    /// Whether a character outside the vocabulary is spelled in bytes.
    byte_fallback: bool,
    /// Whether the special tokens lose settings such as `rstrip`.
    pub resets_special_tokens: bool,
}

impl Class {
    /// `None` if the file stays as it is. The error is the name of a class that is not known here.
    pub fn chosen(config: &Value, settings: &Map<String, Value>) -> Result<Option<Self>, String> {
        let family = config["model_type"].as_str().and_then(Family::named);
        let named = settings.get("tokenizer_class").unwrap_or(&config["tokenizer_class"]).as_str();
        let name = match family.map_or(TokenizerChoice::Named(None), |family| family.tokenizer) {
            TokenizerChoice::Named(default) => named.or(default),
            TokenizerChoice::Always(name) => Some(name),
            TokenizerChoice::FileAlone => None,
        };
        let Some(name) = name.map(|name| name.trim_end_matches("Fast")) else { return Ok(None) };
        if PLAIN_CLASSES.contains(&name) {
            return Ok(None);
        }
        Self::named(name, settings).map(Some).ok_or_else(|| name.to_owned())
    }

    fn named(name: &str, settings: &Map<String, Value>) -> Option<Self> {
        let flag = |key: &str| settings.get(key).and_then(Value::as_bool);
        let bytes = |use_regex: bool| {
            let add_prefix_space = flag("add_prefix_space") == Some(true);
            json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
        };
        let split = |pattern: Value, behavior: &str| json!({"type": "Split", "pattern": pattern, "behavior": behavior, "invert": false});
        let plain = Self {
            normalizer: Value::Null,
            pre_tokenizer: Value::Null,
            byte_fallback: false,
            resets_special_tokens: false,
        };
        let qwen = |pattern: &str| {
            let steps = [split(json!({"Regex": pattern}), "Isolated"), bytes(false)];
            let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
            Self { normalizer: json!({"type": "NFC"}), pre_tokenizer, ..plain }
        };
        Some(match name {
            "GPT2Tokenizer" => Self { pre_tokenizer: bytes(true), ..plain },
            "Qwen2Tokenizer" => Self { resets_special_tokens: true, ..qwen(QWEN2_SPLIT) },
            "Qwen3_5Tokenizer" => qwen(QWEN3_5_SPLIT),
            "LlamaTokenizer" => {
                // Only a legacy one puts a space after each special token too.
                let prepend = match (flag("add_prefix_space"), flag("legacy")) {
                    (Some(false), _) => "never",
                    (_, Some(true)) => "always",
                    _ => "first",
                };
                let spaces =
                    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": prepend, "split": false});
                Self { pre_tokenizer: spaces, byte_fallback: true, ..plain }
            }
            "GemmaTokenizer" => Self {
                normalizer: json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE}),
                pre_tokenizer: split(json!({"String": " "}), "MergedWithPrevious"),
                byte_fallback: true,
                ..plain
            },
            _ => return None,
        })
    }

    /// Every one of these classes is for byte-pair encoding, and a tokenizer of another kind stays as it is.
    pub fn apply(self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return Ok(()) };
        if model.byte_fallback != self.byte_fallback || model.ignore_merges || model.dropout.is_some() {
            let mut model = model.clone();
            model.byte_fallback = self.byte_fallback;
            model.ignore_merges = false;
            model.dropout = None;
            tokenizer.with_model(model);
        }
        tokenizer.with_normalizer(serde_json::from_value::<Option<tokenizers::NormalizerWrapper>>(self.normalizer)?)?;
        let pre_tokenizer: tokenizers::PreTokenizerWrapper = serde_json::from_str(&self.pre_tokenizer.to_string())?;
        tokenizer.with_pre_tokenizer(Some(pre_tokenizer));
        Ok(())
    }
}
