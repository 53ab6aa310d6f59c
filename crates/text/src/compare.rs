//! Whether two models turn text into the same tokens. Tools save a tokenizer again in their own ways, so files that
//! differ are compared by what they hold and by what they do.

use narrowcast_checkpoint::{Store, read_whole};
use serde_json::{Map, Value, json};

use crate::files::{is_template_file, is_tokenizer_file, is_vocabulary_file};
use crate::record::chat::Chat;
use crate::template::{Prompt, Template};
use crate::tokenizer::{SpecialTokens, Tokenizer, read_settings, token_setting};
use crate::{Error, builtin};

/// The special tokens that a server or a template uses. The one for padding is not among them.
const SPECIAL_TOKEN_KEYS: [&str; 3] = ["bos_token", "eos_token", "unk_token"];
/// Settings that transformers applies beside `tokenizer.json`. It leaves some out when it saves.
const FLAG_KEYS: [&str; 5] =
    ["add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "clean_up_tokenization_spaces"];
/// Makes special tokens ordinary text.
const SPLIT_KEY: &str = "split_special_tokens";
/// What the built-in texts lack: odd spaces, digits, accents in both Unicode forms, wide letters, emoji and controls.
const ODD_TEXT: &str = " Two  spaces\t\ttabs\r\n\n\nLINES 1234567.890 e\u{301} \u{e9} \u{fb01} \u{ff21} \u{1f642}\u{200b} \u{1} it's WE'LL ";
/// How much of a rendered chat a message quotes.
const QUOTED_CHARACTERS: usize = 40;

/// How a candidate's tokenizer and template differ from its source's.
#[derive(Debug, Default)]
pub struct Differences {
    /// What changes the tokens that a server sees, each as a sentence.
    pub found: Vec<String>,
    /// What differs and showed no effect.
    pub warnings: Vec<String>,
}

/// Compares a source, which is first, with a candidate. It fails only if the source's files cannot be read.
pub fn compare_tokenizers(stores: [&dyn Store; 2]) -> Result<Differences, Error> {
    let [source, candidate] = stores;
    let mut differences = Differences::default();
    let is_text_file = |file: &str| is_tokenizer_file(file) || is_template_file(file);
    if changed_file(stores, is_text_file).is_none() {
        return Ok(differences);
    }
    let has_vocabulary = |store: &dyn Store| store.files().keys().any(|file| is_vocabulary_file(file));
    if has_vocabulary(source) && !has_vocabulary(candidate) {
        differences.found.push("the candidate has no tokenizer, and its source has one".into());
        return Ok(differences);
    }
    let source_settings = read_settings(source)?;
    if let Err(error) = differences.compare(stores, &source_settings) {
        differences.found.push(error.to_string());
    }
    Ok(differences)
}

/// The first of some files that only one of two models has, or that they have with other bytes.
fn changed_file(stores: [&dyn Store; 2], is_compared: impl Fn(&str) -> bool) -> Option<&String> {
    let content =
        |store: &dyn Store, file: &str| store.files().contains_key(file).then(|| read_whole(store, file).ok());
    let mut files = stores.into_iter().flat_map(|store| store.files().keys()).filter(|file| is_compared(file));
    files.find(|file| content(stores[0], file) != content(stores[1], file))
}

impl Differences {
    fn compare(&mut self, stores: [&dyn Store; 2], source_settings: &Map<String, Value>) -> Result<(), Error> {
        let [source, candidate] = stores;
        let settings = [source_settings, &read_settings(candidate)?];
        self.compare_settings(settings);
        if Tokenizer::file_in(source).is_some() {
            if changed_file(stores, is_tokenizer_file).is_some() {
                self.found.extend(tokenizer_difference([&Tokenizer::open(source)?, &Tokenizer::open(candidate)?])?);
            }
        } else if let Some(file) =
            changed_file(stores, |file| is_vocabulary_file(file) && source.files().contains_key(file))
        {
            self.found.push(format!("the tokenizer's {file} is not the source's"));
        }
        self.compare_templates(stores, settings)
    }

    fn compare_templates(&mut self, stores: [&dyn Store; 2], settings: [&Map<String, Value>; 2]) -> Result<(), Error> {
        let texts = |side: usize| Template::texts(stores[side], settings[side]);
        let has_same_text = texts(0)? == texts(1)?;
        let open = |side: usize| Template::open(stores[side], settings[side], builtin::now());
        // A template that only Python renders can be compared only as text.
        let Ok(source_template) = open(0) else {
            self.found.extend((!has_same_text).then(|| "the chat template is not the source's".into()));
            return Ok(());
        };
        let difference = match [source_template, open(1)?] {
            [None, None] => None,
            [Some(_), None] => Some("the candidate has no chat template, and its source has one".into()),
            [None, Some(_)] => Some("the candidate has a chat template, and its source has none".into()),
            [Some(source), Some(candidate)] => template_difference([&source, &candidate]),
        };
        if difference.is_none() && !has_same_text {
            self.warnings
                .push("the chat template's text is not the source's, though both render the trial chats alike".into());
        }
        self.found.extend(difference);
        Ok(())
    }

    fn compare_settings(&mut self, [source, candidate]: [&Map<String, Value>; 2]) {
        let mut report = |key: &str, expected: &Value, found: &Value| {
            if expected != found {
                self.found.push(format!("the tokenizer's {key} is {found}, and the source's is {expected}"));
            }
        };
        // A tool that saves a tokenizer writes out the defaults of its class.
        for key in SPECIAL_TOKEN_KEYS {
            if let Some(expected) = token_setting(source, key) {
                report(key, expected, token_setting(candidate, key).unwrap_or(&Value::Null));
            }
        }
        for key in FLAG_KEYS {
            if let Some((expected, found)) = source.get(key).zip(candidate.get(key)) {
                report(key, expected, found);
            }
        }
        let [expected, found] =
            [source, candidate].map(|settings| settings.get(SPLIT_KEY).unwrap_or(&Value::Bool(false)));
        report(SPLIT_KEY, expected, found);
    }
}

fn tokenizer_difference([source, candidate]: [&Tokenizer; 2]) -> Result<Option<String>, Error> {
    let expected_tokens = source.tokens();
    let found_tokens = candidate.tokens();
    for id in expected_tokens.keys().chain(found_tokens.keys()) {
        let [expected, found] = [&expected_tokens, &found_tokens].map(|tokens| tokens.get(id));
        if expected != found {
            let [expected, found] =
                [expected, found].map(|token| token.map_or("no token".into(), |text| format!("{text:?}")));
            return Ok(Some(format!(
                "the tokenizer gives the id {id} to {found}, and the source's gives it to {expected}"
            )));
        }
    }
    if source.rules_digest() != candidate.rules_digest() {
        return Ok(Some("the tokenizer has other merges or scores than the source's".into()));
    }
    let added = source.added_tokens();
    let among_spaces: String = added.iter().map(|token| format!("a {token} b{token}\n")).collect();
    for text in [builtin::EVALUATION, builtin::CALIBRATION, ODD_TEXT, &among_spaces] {
        let ids = source.encode(text, SpecialTokens::Omit)?;
        if ids != candidate.encode(text, SpecialTokens::Omit)? {
            return Ok(Some("the tokenizer splits or normalizes text otherwise than the source's".into()));
        }
        if source.decode(&ids) != candidate.decode(&ids) {
            return Ok(Some("the tokenizer decodes tokens to other text than the source's".into()));
        }
        if source.decode_for_user(&ids) != candidate.decode_for_user(&ids) {
            return Ok(Some("the tokenizer has other special tokens than the source's".into()));
        }
    }
    let adds_the_same = source.encode("a", SpecialTokens::Add)? == candidate.encode("a", SpecialTokens::Add)?;
    Ok((!adds_the_same).then(|| "the tokenizer puts other special tokens around a text than the source's".into()))
}

/// Chats that reach the branches that templates usually have.
fn trial_chats() -> Vec<Chat> {
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let system = say("system", "Be brief.");
    let question = say("user", " What is the time in Lima? ");
    let answer =
        json!({"role": "assistant", "content": "It is noon.", "reasoning_content": "Look.", "thinking": "Look."});
    let function = json!({"name": "clock", "arguments": {"city": "Lima"}});
    let call = json!({"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "type": "function", "function": function}]});
    let result = json!({"role": "tool", "tool_call_id": "call00001", "name": "clock", "content": "12:00"});
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]});
    let tools = json!([{"type": "function", "function": {"name": "clock", "description": "Tells the time.", "parameters": parameters}}]);
    let chat = |messages: &[&Value], tools: &Value| Chat {
        messages: messages.iter().map(|&message| message.clone()).collect(),
        tools: tools.clone(),
        ..Chat::default()
    };
    vec![
        chat(&[&question], &Value::Null),
        chat(&[&system, &question], &Value::Null),
        chat(&[&question, &answer], &Value::Null),
        chat(&[&system, &question, &answer, &question], &Value::Null),
        chat(&[&question], &tools),
        chat(&[&system, &question, &call, &result], &tools),
        chat(&[&question, &call, &result, &answer], &tools),
    ]
}

fn template_difference(templates: [&Template; 2]) -> Option<String> {
    let chats = trial_chats();
    for prompt in Prompt::ALL {
        for chat in &chats {
            let [expected, found] =
                templates.map(|template| template.render(chat, prompt).unwrap_or_else(|_| "an error".into()));
            if expected != found {
                let shared = expected.chars().zip(found.chars()).take_while(|(left, right)| left == right).count();
                let [expected, found] = [expected, found].map(|text| {
                    String::from_iter(
                        text.chars().skip(shared.saturating_sub(QUOTED_CHARACTERS / 2)).take(QUOTED_CHARACTERS),
                    )
                });
                let part = if prompt == Prompt::None { "a chat" } else { "the generation prompt" };
                return Some(format!(
                    "the chat template renders {part} as {found:?}, and the source's as {expected:?}"
                ));
            }
        }
    }
    None
}
