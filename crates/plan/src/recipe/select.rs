//! Which weights a role, a layer range or a pattern selects.

use std::ops::RangeInclusive;

use globset::{GlobBuilder, GlobMatcher};
use narrowcast_arch::RoleSet;
use narrowcast_weights::{Model, Weight};

use crate::{Error, Rule};

/// A [`Rule`]'s roles, layers and names, resolved for one model.
pub(crate) struct RuleSelection<'a> {
    model: &'a Model<'a>,
    roles: Vec<RoleSet>,
    layers: Vec<RangeInclusive<usize>>,
    /// Each with whether it matches a linear layer of the decoder.
    names: Vec<(Pattern, bool)>,
}

impl<'a> RuleSelection<'a> {
    pub fn of_rule(rule: &Rule, model: &'a Model<'a>) -> Result<Self, Error> {
        let words =
            |list: &[String]| list.iter().flat_map(|item| item.split(',')).map(str::to_owned).collect::<Vec<_>>();
        let pattern_of = |text: &String| {
            let pattern = Pattern::new("names", text)?;
            let mut matched = model.weights.iter().filter(|weight| pattern.matches(model, weight)).peekable();
            if matched.peek().is_none() {
                return Err(Error::Recipe(format!("{text:?} matches no tensor. `narrowcast inspect` shows the names")));
            }
            let matches_linear = matched.any(|weight| weight.spec.is_quantizable());
            Ok((pattern, matches_linear))
        };
        Ok(Self {
            model,
            roles: words(&rule.roles).iter().map(|word| role_set(word)).collect::<Result<_, _>>()?,
            layers: words(&rule.layers).iter().map(|text| layer_range(text, model)).collect::<Result<_, _>>()?,
            names: rule.names.iter().map(pattern_of).collect::<Result<_, _>>()?,
        })
    }

    /// The embedding and the head must be singled out, by their role or by a pattern that matches no linear layer.
    pub fn contains(&self, weight: &Weight) -> bool {
        let spec = &weight.spec;
        let must_be_named = spec.spans_vocabulary() && self.roles.is_empty();
        let in_range = |range: &RangeInclusive<usize>| spec.site.layer.is_some_and(|layer| range.contains(&layer));
        let names_it = |(pattern, matches_linear): &(Pattern, bool)| {
            !(must_be_named && *matches_linear) && pattern.matches(self.model, weight)
        };
        (self.roles.is_empty() || self.roles.iter().any(|set| set.contains(spec.role, spec.site.draft)))
            && (self.layers.is_empty() || self.layers.iter().any(in_range))
            && ((self.names.is_empty() && !must_be_named) || self.names.iter().any(names_it))
    }
}

pub(crate) fn role_set(word: &str) -> Result<RoleSet, Error> {
    RoleSet::parse(word).ok_or_else(|| {
        let groups = RoleSet::groups().join(", ");
        Error::Recipe(format!("{word:?} is not a role. Use one that `narrowcast inspect` lists, or a group: {groups}"))
    })
}

fn layer_range(text: &str, model: &Model) -> Result<RangeInclusive<usize>, Error> {
    let count = |drafts: bool| {
        let sites = model.weights.iter().map(|weight| weight.spec.site).filter(|site| drafts || !site.draft);
        sites.filter_map(|site| site.layer).max().map_or(0, |last| last.saturating_add(1))
    };
    let last = count(true).saturating_sub(1);
    let number = |digits: &str| digits.trim().parse::<usize>().ok();
    let bounds = match text.trim().split_once('-') {
        None => number(text).map(|layer| (layer, layer)),
        Some(("", back)) => number(back)
            .filter(|&back| back > 0)
            .and_then(|back| count(false).checked_sub(back))
            .map(|layer| (layer, layer)),
        Some((first, "")) => number(first).map(|first| (first, last)),
        Some((first, end)) => number(first).zip(number(end)),
    };
    match bounds {
        Some((first, end)) if first <= end && end <= last => Ok(first..=end),
        _ => Err(Error::Recipe(format!(
            "layers {text:?} are not a range within this model's 0-{last}. Write \"3\", \"0-2\" (inclusive), \"2-\" or \"-1\""
        ))),
    }
}

/// A pattern of names.
pub(crate) struct Pattern(GlobMatcher);

impl Pattern {
    /// `key` is the flag or the key that has it.
    pub fn new(key: &str, pattern: &str) -> Result<Self, Error> {
        if pattern.starts_with("re:") {
            return Err(Error::Recipe(format!(
                "{key} {pattern:?} is a regular expression. Write a glob, such as '*.o_proj'"
            )));
        }
        let glob = GlobBuilder::new(pattern.trim()).build();
        Ok(Self(glob.map_err(|error| Error::Recipe(format!("{key}: {error}. Correct the pattern")))?.compile_matcher()))
    }

    /// Matches the name on disk or the published one, or any module that contains the tensor.
    pub fn matches(&self, model: &Model, weight: &Weight) -> bool {
        let matches =
            |name: &str| self.0.is_match(name) || name.match_indices('.').any(|(dot, _)| self.0.is_match(&name[..dot]));
        let published = weight.spec.name.as_str();
        let stored = model.source_name(weight);
        matches(published) || (stored != published && matches(stored))
    }
}
