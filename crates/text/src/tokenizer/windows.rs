//! The first tokens of a long text. A tokenizer takes a hundred times its text in memory, so it sees a window at a time.
//!
//! Near its edges, a window's tokens may differ from the whole text's. Windows therefore overlap, and are joined at a
//! run of tokens on which both agree.

/// A token's id, and the byte of the whole text at which it starts.
type Token = (u32, usize);

/// No window is larger, unless it has to grow to reach past one word.
const WINDOW_BYTES: usize = 256 << 10;
const MAX_WINDOW_BYTES: usize = 4 << 20;
/// Tokens further than this from a window's end are final.
const MARGIN_BYTES: usize = 4 << 10;
/// So many tokens in a row must agree.
const AGREEING_TOKENS: usize = 8;
/// A first guess at how much text gives a number of tokens.
const GUESSED_BYTES_PER_TOKEN: usize = 5;

/// The first `wanted` tokens that the whole text would give. `encode` gives each token's id and first byte.
pub(super) fn first_tokens(
    text: &str,
    wanted: usize,
    encode: impl Fn(&str) -> Result<Vec<Token>, String>,
) -> Result<Vec<u32>, String> {
    let window = |start: usize, bytes: usize| {
        let end = (start + bytes..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
        let tokens = encode(&text[start..end])?.into_iter().map(|(id, offset)| (id, start + offset));
        Ok::<_, String>((tokens.collect::<Vec<_>>(), end))
    };
    let usual_bytes = WINDOW_BYTES.min(GUESSED_BYTES_PER_TOKEN * wanted + 4 * MARGIN_BYTES);
    let mut ids = Vec::new();
    let mut start = 0;
    let mut bytes = usual_bytes;
    // So many of the current window's tokens were taken from the one before.
    let mut taken = 0;
    let (mut tokens, mut end) = window(start, bytes)?;
    loop {
        let count_before = |byte: usize| tokens.partition_point(|&(_, offset)| offset < byte);
        let settled = if end == text.len() { tokens.len() } else { count_before(end - MARGIN_BYTES) };
        if end == text.len() || ids.len() + settled >= wanted + taken {
            ids.extend(tokens.iter().take(settled).skip(taken).map(|&(id, _)| id));
            ids.truncate(wanted);
            return Ok(ids);
        }
        let restart = tokens.get(count_before(end - 3 * MARGIN_BYTES)).map(|&(_, offset)| offset);
        let joint = count_before(end - 2 * MARGIN_BYTES);
        let run = tokens.get(joint..joint + AGREEING_TOKENS).filter(|_| joint >= taken);
        if let Some((restart, run)) = restart.filter(|&restart| text.is_char_boundary(restart)).zip(run) {
            let (next, next_end) = window(restart, usual_bytes)?;
            if let Some(position) = next.windows(AGREEING_TOKENS).position(|other| other == run) {
                ids.extend(tokens[taken..joint].iter().map(|&(id, _)| id));
                (start, end, bytes) = (restart, next_end, usual_bytes);
                (tokens, taken) = (next, position);
                continue;
            }
        }
        bytes *= 2;
        if bytes > MAX_WINDOW_BYTES {
            return Err(format!("it has a word of over {} bytes", MAX_WINDOW_BYTES / 2));
        }
        (tokens, end) = window(start, bytes)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A token for each word, whose id is its length. The first of a text differs, as with SentencePiece's space.
    fn words(text: &str) -> Result<Vec<Token>, String> {
        let start_of = |word: &str| word.as_ptr() as usize - text.as_ptr() as usize;
        let mut tokens: Vec<_> = text.split_whitespace().map(|word| (word.len() as u32, start_of(word))).collect();
        tokens[0].0 += 1_000_000;
        Ok(tokens)
    }

    #[test]
    fn windows_give_the_tokens_of_the_whole_text() {
        let length = |number: usize| if number == 70_000 { WINDOW_BYTES } else { 1 + number * number % 11 };
        let text: String = (0..150_000).map(|number| "\u{e9}".repeat(length(number)) + " ").collect();
        let whole: Vec<_> = words(&text).unwrap().into_iter().map(|(id, _)| id).collect();
        for wanted in [1, 5000, 100_000, 200_000] {
            assert!(first_tokens(&text, wanted, words).unwrap() == whole[..wanted.min(whole.len())], "{wanted}");
        }
    }
}
