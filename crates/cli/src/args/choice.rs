//! Flags that take one of a few words.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::str::FromStr;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, Command, ValueEnum};

/// Lists the words in help and completions as clap does, and reads them as a recipe does: in any case, with `_` for `-`.
#[derive(Clone)]
pub(super) struct ChoiceParser<T>(PhantomData<T>);

pub(super) fn choice<T>() -> ChoiceParser<T> {
    ChoiceParser(PhantomData)
}

impl<T> TypedValueParser for ChoiceParser<T>
where
    T: ValueEnum + FromStr<Err: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + Sync + 'static,
{
    type Value = T;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<T, clap::Error> {
        StringValueParser::new().try_map(|word| word.parse()).parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(T::value_variants().iter().filter_map(T::to_possible_value)))
    }
}
