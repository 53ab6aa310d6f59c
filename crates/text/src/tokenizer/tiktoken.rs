//! A tokenizer from `tiktoken.model`. That file has the ranks alone, and the rest comes from the family that uses it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use narrowcast_arch::TIKTOKEN;
use tiktoken_rs::CoreBPE;

pub(crate) struct Tiktoken(CoreBPE);

impl Tiktoken {
    /// `file` has a line of `base64(bytes) rank` for each token. `named` has the text and id of special tokens.
    pub fn new(file: &[u8], named: impl Iterator<Item = (String, u32)>) -> Result<Self, String> {
        let mut ranks = HashMap::default();
        let text = String::from_utf8_lossy(file);
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            if line.trim().is_empty() {
                continue;
            }
            let (token, rank) =
                parse_line(line).ok_or_else(|| format!("line {} is not a token in base64 and a rank", index + 1))?;
            ranks.insert(token, rank);
        }
        let count = ranks.len() as u32;
        if !BTreeSet::from_iter(ranks.values().copied()).into_iter().eq(0..count) {
            return Err("its ranks are not 0, 1, 2 and so on, once each".into());
        }
        if let Some(byte) = (0..=u8::MAX).find(|byte| !ranks.contains_key(&[*byte][..])) {
            return Err(format!("it has no token for the byte {byte}"));
        }
        // The ids after the ranks are special tokens, whether or not the settings name them.
        let mut specials: HashMap<_, _> =
            (count..count + TIKTOKEN.special_ids).map(|id| (id, format!("<|reserved_token_{id}|>"))).collect();
        specials.extend(named.filter(|(name, id)| *id >= count && !name.is_empty()).map(|(name, id)| (id, name)));
        let specials = specials.into_iter().map(|(id, name)| (name, id)).collect();
        CoreBPE::new(ranks, specials, &(TIKTOKEN.split_pattern)()).map(Self).map_err(|error| error.to_string())
    }

    /// The first `wanted` tokens.
    pub fn encode(&self, text: &str, wanted: usize) -> Result<Vec<u32>, String> {
        let mut ids = Vec::new();
        let specials = self.0.special_tokens();
        for ends in chunk_boundaries(text).windows(2) {
            let chunk = &text[ends[0]..ends[1]];
            let (chunk_ids, _) = self.0.encode(chunk, &specials).map_err(|error| error.to_string())?;
            ids.extend(chunk_ids);
            if ids.len() >= wanted {
                ids.truncate(wanted);
                break;
            }
        }
        Ok(ids)
    }

    /// Every token, by its id. Bytes that are not printable ASCII are escaped.
    pub fn tokens(&self) -> BTreeMap<u32, String> {
        let token = |id| Some((id, self.0.decode_bytes(&[id]).ok()?.escape_ascii().to_string()));
        (0..).map_while(token).collect()
    }

    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        let bytes = self.0.decode_bytes(ids).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn parse_line(line: &str) -> Option<(Vec<u8>, u32)> {
    let (token, rank) = line.split_once(' ')?;
    Some((STANDARD.decode(token).ok()?, rank.trim().parse().ok()?))
}

/// The byte offsets at which a text is cut before it is encoded: at a fixed interval of characters, and within any
/// overlong run of whitespace or of other characters.
fn chunk_boundaries(text: &str) -> Vec<usize> {
    let mut boundaries = Vec::new();
    let mut run_length = 0;
    let mut in_whitespace = false;
    for (index, (offset, char)) in text.char_indices().enumerate() {
        run_length = if char.is_whitespace() == in_whitespace { run_length + 1 } else { 1 };
        in_whitespace = char.is_whitespace();
        if index % TIKTOKEN.chunk_chars == 0 || run_length > TIKTOKEN.longest_run {
            boundaries.push(offset);
            run_length = 1;
        }
    }
    boundaries.push(text.len());
    boundaries
}
