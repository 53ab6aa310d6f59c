//! A tokenizer from `tiktoken.model`. That file has the ranks alone, and the rest comes from the family that uses it.

use std::collections::{BTreeSet, HashMap};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use narrowcast_arch::TIKTOKEN;
use tiktoken_rs::CoreBPE;

pub(crate) struct Tiktoken(CoreBPE);

impl Tiktoken {
    /// `file` has a line of `base64(bytes) rank` for each token.
    pub fn new(file: &[u8], named: impl Iterator<Item = (String, u32)>) -> Result<Self, String> {
        let mut ranks = HashMap::default();
        let text = String::from_utf8_lossy(file);
        for (number, line) in
            text.trim_start_matches('\u{feff}').lines().enumerate().filter(|(_, line)| !line.trim().is_empty())
        {
            let entry = line
                .split_once(' ')
                .and_then(|(token, rank)| STANDARD.decode(token).ok().zip(rank.trim().parse::<u32>().ok()));
            let (token, rank) =
                entry.ok_or_else(|| format!("line {} is not a token in base64 and a rank", number + 1))?;
            ranks.insert(token, rank);
        }
        let count = ranks.len() as u32;
        if !BTreeSet::from_iter(ranks.values().copied()).into_iter().eq(0..count) {
            return Err("its ranks are not 0, 1, 2 and so on, once each".into());
        }
        if let Some(byte) = (0..=u8::MAX).find(|byte| !ranks.contains_key(&[*byte][..])) {
            return Err(format!("it has no token for the byte {byte}"));
        }
        let mut specials: HashMap<_, _> =
            (count..count + TIKTOKEN.special_ids).map(|id| (id, format!("<|reserved_token_{id}|>"))).collect();
        specials.extend(named.filter(|(name, id)| *id >= count && !name.is_empty()).map(|(name, id)| (id, name)));
        let specials = specials.into_iter().map(|(id, name)| (name, id)).collect();
        CoreBPE::new(ranks, specials, &(TIKTOKEN.split_pattern)()).map(Self).map_err(|error| error.to_string())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>, String> {
        let mut cuts = Vec::new();
        let mut run = 0;
        let mut in_spaces = false;
        for (count, (at, char)) in text.char_indices().enumerate() {
            run = if char.is_whitespace() == in_spaces { run + 1 } else { 1 };
            in_spaces = char.is_whitespace();
            if count % TIKTOKEN.chunk_chars == 0 || run > TIKTOKEN.longest_run {
                cuts.push(at);
                run = 1;
            }
        }
        cuts.push(text.len());
        let mut ids = Vec::new();
        let specials = self.0.special_tokens();
        for piece in cuts.windows(2) {
            ids.extend(self.0.encode(&text[piece[0]..piece[1]], &specials).map_err(|error| error.to_string())?.0);
        }
        Ok(ids)
    }

    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        Some(String::from_utf8_lossy(&self.0.decode_bytes(ids).ok()?).into_owned())
    }
}
