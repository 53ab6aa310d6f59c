//! Says a format for each group in the rules of a recipe.

use std::collections::BTreeMap;

use narrowcast_plan::{Recipe, Rule, Scheme};

use crate::{Choice, Group};

/// The scheme is that of most groups. Each other scheme has a rule for each kind of group that takes it.
pub(crate) fn recipe_of(constraints: &Recipe, groups: &[Group], taken: &[Choice]) -> Recipe {
    let mut counts = BTreeMap::new();
    for choice in taken {
        *counts.entry(choice.format).or_insert(0) += 1;
    }
    let commonest = counts.into_iter().max_by_key(|(_, count)| *count).and_then(|(format, _)| format);
    let mut exceptions: BTreeMap<_, (Scheme, Vec<usize>)> = BTreeMap::new();
    for (group, choice) in groups.iter().zip(taken).filter(|(_, choice)| choice.format != commonest) {
        let key = (choice.format, group.marker, group.role_names());
        exceptions.entry(key).or_insert((choice.scheme(), Vec::new())).1.push(group.layer);
    }

    let mut recipe = constraints.clone();
    recipe.scheme = Some(commonest.map_or(Scheme::Bf16, Scheme::of));
    recipe.group_size = recipe.group_size.filter(|_| taken.iter().any(|choice| choice.scheme() == Scheme::Int4));
    for ((.., roles), (scheme, layers)) in exceptions {
        let mut rule = Rule::new(scheme);
        rule.roles = roles.into_iter().map(str::to_owned).collect();
        rule.layers = layers.chunk_by(|layer, next| layer + 1 == *next).map(range_of).collect();
        recipe.rules.push(rule);
    }
    recipe
}

fn range_of(consecutive: &[usize]) -> String {
    match consecutive {
        [first, .., last] => format!("{first}-{last}"),
        _ => consecutive[0].to_string(),
    }
}
