//! Enums whose values users type, on the command line and in recipes. clap's `ValueEnum` gives each its list of words.

use clap::ValueEnum;

/// A word is none of those that a setting takes.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{word:?} is not one of {}", choices.join(", "))]
pub struct UnknownWord {
    word: String,
    choices: Vec<String>,
}

/// Reads a word in any case, with `_` for `-`.
pub fn parse_choice<T: ValueEnum>(word: &str) -> Result<T, UnknownWord> {
    T::from_str(&word.trim().replace('_', "-"), true).map_err(|_| {
        let choices = T::value_variants().iter().filter_map(T::to_possible_value);
        UnknownWord { word: word.to_owned(), choices: choices.map(|choice| choice.get_name().to_owned()).collect() }
    })
}

/// Gives `ValueEnum`s their `FromStr`, `Display` and `Deserialize`.
#[macro_export]
macro_rules! impl_choice {
    ($($name:ty),*) => {$(
        impl std::str::FromStr for $name {
            type Err = $crate::UnknownWord;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                $crate::parse_choice(word)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.pad(clap::ValueEnum::to_possible_value(self).expect("no value is skipped").get_name())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}
