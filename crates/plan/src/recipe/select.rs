//! Which weights a role, a layer range or a pattern selects.

use std::ops::RangeInclusive;

use globset::{GlobBuilder, GlobMatcher};
use narrowcast_arch::{RoleSet, TensorSpec};
use narrowcast_weights::{Model, Weight};

use crate::{Error, Rule};

/// A [`Rule`]'s roles and layers, resolved for one model.
pub(crate) struct RuleSelection {
    roles: Vec<RoleSet>,
    layers: Vec<RangeInclusive<usize>>,
}

impl RuleSelection {
    pub fn of_rule(rule: &Rule, model: &Model) -> Result<Self, Error> {
        let words =
            |list: &[String]| list.iter().flat_map(|item| item.split(',')).map(str::to_owned).collect::<Vec<_>>();
        Ok(Self {
            roles: words(&rule.roles).iter().map(|word| role_set(word)).collect::<Result<_, _>>()?,
            layers: words(&rule.layers).iter().map(|text| layer_range(text, model)).collect::<Result<_, _>>()?,
        })
    }

    pub fn contains(&self, spec: &TensorSpec) -> bool {
        let in_range = |range: &RangeInclusive<usize>| spec.site.layer.is_some_and(|layer| range.contains(&layer));
        (self.roles.is_empty() || self.roles.iter().any(|set| set.contains(spec.role, spec.site.draft)))
            && (self.layers.is_empty() || self.layers.iter().any(in_range))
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

/// A `--keep` pattern.
pub(crate) struct Pattern(GlobMatcher);

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self, Error> {
        if pattern.starts_with("re:") {
            return Err(Error::Recipe(format!(
                "--keep {pattern:?} is a regular expression. Write a glob, such as '*.o_proj'"
            )));
        }
        let glob = GlobBuilder::new(pattern.trim()).build();
        Ok(Self(
            glob.map_err(|error| Error::Recipe(format!("--keep: {error}. Correct the pattern")))?.compile_matcher(),
        ))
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
