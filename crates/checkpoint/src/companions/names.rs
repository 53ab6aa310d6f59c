//! The files that loaders look for by name, in transformers 5, sentence-transformers, vLLM and SGLang.

use std::sync::LazyLock;

use regex::Regex;

use crate::{
    CAPACITY, CONFIG, GENERATION_CONFIG, GROUPED, INDEX, MANIFEST, PLACEMENT, SHARDED, STATEMENT, STATISTICS,
    UNVERIFIED,
};

/// Settings in JSON. They can name code, and they can hold the paths of the machine that saved them.
const SETTINGS: [&str; 10] = [
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "audio_tokenizer_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
];
/// Vocabularies and chat templates.
const TOKENIZER_FILES: [&str; 19] = [
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "bpe.codes",
    "normalizer.json",
    "spiece.model",
    "spm.model",
    "source.spm",
    "target.spm",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// The same, where a part of the name varies.
static TOKENIZER_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"tokenizer\.model\.v\d+(m\d+)?",
        r"tokenizer(\.\d+)+\.json",
        r"[\w-]+\.tiktoken",
        r"additional_chat_templates/[^/]+\.jinja",
    ];
    Regex::new(&format!("^({})$", patterns.join("|"))).expect("a valid pattern")
});
static POOLING_CONFIG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"^\d+_Pooling/config\.json$").expect("a valid pattern"));
/// Other tools' accounts of a quantization, which engines prefer to the config or fall back on.
const QUANTIZATION_RECORDS: [&str; 4] =
    ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"];
/// What a conversion writes about itself.
const OWN_RECORDS: [&str; 8] = [GROUPED, SHARDED, PLACEMENT, CAPACITY, MANIFEST, STATEMENT, STATISTICS, UNVERIFIED];
/// The names under which loaders look for weights. A `params.json` makes vLLM look for `consolidated`.
static WEIGHTS: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"model(-\d+-of-\d+)?\.safetensors",
        r"consolidated[-.\w]*\.(safetensors|pth)",
        r"model-rank-\d+-part-\d+\.safetensors",
        r"mtp\.safetensors",
        r"pytorch_model(-\d+-of-\d+)?\.bin",
    ];
    Regex::new(&format!("^({})$", patterns.join("|"))).expect("a valid pattern")
});
const OTHER_INDEXES: [&str; 3] = ["pytorch_model.bin.index.json", "consolidated.safetensors.index.json", "params.json"];
/// Licences, notices and terms. In capitals, a word marks them. Otherwise the name must be a usual one as a whole,
/// since `customer_notices.txt` may be training data.
static LEGAL: LazyLock<Regex> = LazyLock::new(|| {
    let document = r"(?i:\.(md|txt|rst|pdf|html))";
    let usual = r"licen[cs]es?|notices?|copying|copyright|patents|eula|terms(.of.(use|service))?|(use|usage).policy";
    let patterns = [
        format!(r"(?i:((model|code|acceptable|third.?party).)?({usual})(.(model|code))?){document}?"),
        r"([^/]+[-_ ])?(LICEN[CS]ES?|NOTICES?|COPYING|EULA)([-_ .][^/]*)?".to_owned(),
        format!(r"[^/]*( Licen[cs]e|Licen[cs]e |许可协议)[^/]*{document}"),
        format!(r"LICENSES/[^/]+{document}"),
    ];
    Regex::new(&format!("^({})$", patterns.join("|"))).expect("a valid pattern")
});
/// With one of these among its words, such a name is a credential's, a program's or a log's.
const NOT_LEGAL: [&str; 14] =
    ["key", "keys", "token", "secret", "password", "server", "env", "py", "sh", "json", "jsonl", "csv", "log", "sig"];

pub(super) fn is_settings(file: &str) -> bool {
    SETTINGS.contains(&file) || POOLING_CONFIG.is_match(file)
}

/// Whether a file holds a vocabulary or a chat template.
pub fn is_tokenizer(file: &str) -> bool {
    TOKENIZER_FILES.contains(&file) || TOKENIZER_PATTERN.is_match(file)
}

/// Whether a file holds a licence or a notice.
pub fn is_legal(file: &str) -> bool {
    let lowercase = file.to_lowercase();
    let mut words = lowercase.split(|char: char| !char.is_alphanumeric());
    !file.starts_with('.') && LEGAL.is_match(file) && !words.any(|word| NOT_LEGAL.contains(&word))
}

/// Whether a loader would take a file of this name for the model's weights.
pub fn is_weights(file: &str) -> bool {
    WEIGHTS.is_match(file)
}

/// Whether a file belongs to one set of weights, and would be false beside another.
pub(super) fn describes_weights(file: &str) -> bool {
    [CONFIG, INDEX].contains(&file)
        || OTHER_INDEXES.contains(&file)
        || QUANTIZATION_RECORDS.contains(&file)
        || OWN_RECORDS.contains(&file)
}

/// Whether a loader would take a file of this name for a part of the checkpoint.
pub fn is_read_by_loaders(file: &str) -> bool {
    (describes_weights(file) && ![STATEMENT, UNVERIFIED].contains(&file))
        || is_weights(file)
        || is_settings(file)
        || is_tokenizer(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn licences_are_told_from_their_namesakes() {
        let legal = "LICENSE licence.md LICENSE-MODEL LICENSE.DeepSeek LICENSE-APACHE-2.0 MODEL_LICENSE.txt NOTICE \
                     Notice.txt THIRD_PARTY_NOTICES.md USE_POLICY.md USAGE_POLICY LICENSES/MIT.txt COPYING.LESSER \
                     LICENSE.llama3 LICENSE_TOKENIZER EULA.txt TERMS.md PATENTS 模型社区许可协议.pdf";
        legal.split(' ').chain(["Community License for X.pdf"]).for_each(|file| assert!(is_legal(file), "{file}"));
        let others = "license.key license_key.txt licenses.py notice.json license_server.env data/LICENSE noticed.txt \
                      LICENSE_KEY.txt patents/1.txt patents_train.txt notices/acme customer_notices.txt gurobi_license.txt";
        others.split(' ').for_each(|file| assert!(!is_legal(file), "{file}"));
    }
}
