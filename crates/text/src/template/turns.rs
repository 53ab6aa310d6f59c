//! Finds the assistant's turns among a chat's tokens. Few templates mark them, so each turn is found by what changes
//! in the rendered chat when that turn says something else.

use std::ops::Range;

use serde_json::{Value, json};

use super::{Prompt, Template};
use crate::Error;
use crate::record::chat::Chat;
use crate::tokenizer::Tokenizer;

/// A character for private use, so that no text starts or ends as it does.
const PLACEHOLDER: &str = "\u{e000}";

/// A chat as its template has rendered it.
pub(crate) struct RenderedChat<'a> {
    pub chat: &'a Chat,
    pub text: &'a str,
    /// Its tokens, or the first of them.
    pub ids: &'a [u32],
    pub template: &'a Template,
    pub tokenizer: &'a Tokenizer,
}

impl RenderedChat<'_> {
    /// The positions of each of the assistant's turns, with the token that ends it. `None` for one that is not found.
    pub fn turns(&self) -> Result<Vec<Option<Range<usize>>>, Error> {
        let mut turns = Vec::new();
        for (index, _) in self.chat.messages.iter().enumerate().filter(|(_, message)| message["role"] == "assistant") {
            let Some(bytes) = self.bytes_of_turn(index) else {
                turns.push(None);
                continue;
            };
            let start = self.tokens_before(bytes.start)?;
            if start == self.ids.len() {
                break;
            }
            let after_end_token = self.tokens_before(bytes.end)? + 1;
            turns.push(Some(start..after_end_token.min(self.ids.len())));
        }
        Ok(turns)
    }

    fn bytes_of_turn(&self, index: usize) -> Option<Range<usize>> {
        let render_with = |message: Value| {
            let mut chat = self.chat.clone();
            chat.messages[index] = message;
            self.template.render(&chat, Prompt::None).ok().filter(|text| text.contains(PLACEHOLDER))
        };
        // Some templates refuse a tool's answer without the call before it.
        let mut with_its_calls = self.chat.messages[index].clone();
        with_its_calls["content"] = PLACEHOLDER.into();
        let other = render_with(json!({"role": "assistant", "content": PLACEHOLDER}))
            .or_else(|| render_with(with_its_calls))?;
        let start = shared_bytes(self.text.chars(), other.chars());
        let shared_end = shared_bytes(self.text[start..].chars().rev(), other.chars().rev());
        Some(start..self.text.len() - shared_end)
    }

    /// How many of its tokens lie wholly before a byte.
    fn tokens_before(&self, byte: usize) -> Result<usize, Error> {
        let of_beginning = self.tokenizer.encode_start(&self.text[..byte], self.ids.len())?;
        Ok(of_beginning.iter().zip(self.ids).take_while(|(left, right)| left == right).count())
    }
}

fn shared_bytes(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(shared, _)| shared.len_utf8()).sum()
}
