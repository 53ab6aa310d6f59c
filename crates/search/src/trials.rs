//! Shares a fixed number of tokens out among the groups.
//!
//! A trial is the start of a sequence, run with one group rounded and all else exact. It begins at that group's layer,
//! from the source's own state. Beside the trials run the source, and a uniform model for each format: one in which every
//! group that can have that format has it.

use std::collections::BTreeMap;
use std::ops::Range;

use narrowcast_codec::Format;

use crate::Group;

/// The source runs on one sequence in so many. The rest of the text only buys trials.
const SEQUENCE_STEP: usize = 4;
/// It takes more where that would leave it fewer tokens than this.
const FEWEST_SOURCE_TOKENS: usize = 2048;
/// The trials have this many times the tokens of the text. Each passes half of the layers on average, so the whole
/// costs about two passes over the text, which is less than a calibration does.
const TRIAL_TOKENS_PER_TOKEN: f64 = 2.5;
/// With fewer, a few tokens would decide a group's figure.
const FEWEST_GROUP_TOKENS: usize = 64;
/// What a group loses depends on the subject, so its tokens come from at least so many sequences.
const FEWEST_GROUP_SEQUENCES: usize = 4;
/// That does not make a trial shorter than this, since the first positions are unlike the rest.
const SHORTEST_TRIAL: usize = 128;
/// The finer uniform models run on one in so many of the source's sequences. Each is needed only as a ratio to the
/// coarsest on the same tokens, and that varies little.
const FINER_MODEL_STEP: usize = 4;

/// The start of one of the source's sequences, as some model runs it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Track {
    /// Its tokens' rows in the states.
    pub rows: Range<usize>,
    /// The source's row for the first of them.
    pub source_row: usize,
}

impl Track {
    pub fn source_rows(&self) -> Range<usize> {
        self.source_row..self.source_row + self.rows.len()
    }
}

/// Which tokens each model runs. Rows are those of the uniform models, then the source's, then the trials', so that
/// all that a layer runs with exact weights lies together.
pub struct TrialPlan {
    /// Each row's token.
    pub(crate) ids: Vec<u32>,
    /// The coarsest comes first, and has all of the source's sequences.
    pub(crate) uniform: Vec<(Format, Vec<Track>)>,
    pub(crate) source: Vec<Track>,
    /// For each group. One that loses nothing has none.
    pub(crate) trials: Vec<Vec<Track>>,
}

impl TrialPlan {
    /// `runs_alike` says whether so many first tokens of a sequence of so many can run by themselves.
    pub fn new(text: &[Vec<u32>], groups: &[Group], runs_alike: impl Fn(usize, usize) -> bool) -> Self {
        let tokens: usize = text.iter().map(Vec::len).sum();
        let step = (tokens / FEWEST_SOURCE_TOKENS).clamp(1, SEQUENCE_STEP);
        let sequences = Vec::from_iter(text.iter().step_by(step));
        let mut plan = Self { ids: Vec::new(), uniform: Vec::new(), source: Vec::new(), trials: Vec::new() };

        // Until the source has its rows, a track names its sequence by number.
        for (place, format) in formats_by_coarseness(groups).into_iter().enumerate() {
            let taken = sequences.iter().enumerate().step_by(if place == 0 { 1 } else { FINER_MODEL_STEP });
            let tracks = taken.map(|(number, ids)| plan.add_track(ids, number)).collect();
            plan.uniform.push((format, tracks));
        }
        plan.source = sequences.iter().map(|ids| plan.add_track(ids, plan.ids.len())).collect();
        for track in plan.uniform.iter_mut().flat_map(|(_, tracks)| tracks) {
            track.source_row = plan.source[track.source_row].source_row;
        }

        let is_tried = |group: &&Group| group.roundings().next().is_some();
        let tried_groups = groups.iter().filter(is_tried).count().max(1);
        let share = ((TRIAL_TOKENS_PER_TOKEN * tokens as f64) as usize / tried_groups).max(FEWEST_GROUP_TOKENS);
        let share = share.min(plan.source_rows().len());
        let longest_trial = longest_trial(share, &sequences);
        let mut turns = (0..sequences.len()).cycle();
        for group in groups {
            let mut tracks = Vec::new();
            let mut wanted = if is_tried(&group) { share } else { 0 };
            while wanted > 0 {
                let number = turns.next().expect("a text has a sequence");
                let ids = sequences[number];
                let prefix = wanted.min(ids.len()).min(longest_trial);
                let length = if runs_alike(prefix, ids.len()) { prefix } else { ids.len() };
                tracks.push(plan.add_track(&ids[..length], plan.source[number].source_row));
                wanted -= prefix;
            }
            plan.trials.push(tracks);
        }
        plan
    }

    /// Those of all the sequences that run.
    pub fn lengths(&self) -> Vec<usize> {
        let uniform = self.uniform.iter().flat_map(|(_, tracks)| tracks);
        uniform.chain(&self.source).chain(self.trials.iter().flatten()).map(|track| track.rows.len()).collect()
    }

    pub(crate) fn source_rows(&self) -> Range<usize> {
        self.source[0].rows.start..self.source[self.source.len() - 1].rows.end
    }

    /// Every track but the source's own.
    pub(crate) fn compared(&self) -> impl Iterator<Item = &Track> {
        self.uniform.iter().flat_map(|(_, tracks)| tracks).chain(self.trials.iter().flatten())
    }

    fn add_track(&mut self, ids: &[u32], source_row: usize) -> Track {
        let first = self.ids.len();
        self.ids.extend(ids);
        Track { rows: first..self.ids.len(), source_row }
    }
}

/// There is no limit where it would make a group take some tokens twice.
fn longest_trial(group_tokens: usize, sequences: &[&Vec<u32>]) -> usize {
    let limit = group_tokens.div_ceil(FEWEST_GROUP_SEQUENCES).max(SHORTEST_TRIAL);
    let tokens_within: usize = sequences.iter().map(|ids| ids.len().min(limit)).sum();
    if tokens_within >= group_tokens { limit } else { usize::MAX }
}

/// The formats that lose something. The first is the one that is the coarsest for most groups.
fn formats_by_coarseness(groups: &[Group]) -> Vec<Format> {
    let mut times_coarsest = BTreeMap::new();
    for (place, (format, _)) in groups.iter().flat_map(|group| group.roundings().enumerate()) {
        *times_coarsest.entry(format).or_insert(0) += usize::from(place == 0);
    }
    let mut formats = Vec::from_iter(times_coarsest.keys().copied());
    formats.sort_by_key(|format| std::cmp::Reverse(times_coarsest[format]));
    formats
}

#[cfg(test)]
mod tests {
    use narrowcast_arch::Role;
    use narrowcast_codec::ScaleRule;

    use super::*;
    use crate::Choice;

    fn groups(count: usize) -> Vec<Group> {
        let choices = [Format::Mxfp4, Format::Fp8Block].map(|format| Choice {
            format: Some(format),
            rule: Some(ScaleRule::PowerOfTwo),
            bytes: 1,
        });
        let group = |layer| Group {
            layer,
            marker: Role::MlpDown,
            roles: [Role::MlpDown].into(),
            weights: Vec::new(),
            is_measured: true,
            choices: choices.into(),
        };
        (0..count).map(group).collect()
    }

    fn text() -> Vec<Vec<u32>> {
        (0..40).map(|number| Vec::from_iter(1000 * number..1000 * number + 100 + 17 * number)).collect()
    }

    #[test]
    fn the_tokens_that_run_do_not_grow_with_the_groups() {
        let tokens = text().concat().len();
        for count in [20, 120, 400] {
            let plan = TrialPlan::new(&text(), &groups(count), |_, _| true);
            assert!((3 * tokens - tokens / 10..3 * tokens + tokens / 10).contains(&plan.ids.len()), "{count}");
            assert!(plan.compared().all(|track| plan.ids[track.rows.clone()] == plan.ids[track.source_rows()]));
            assert_eq!(plan.uniform[0].0, Format::Mxfp4);
        }
    }

    #[test]
    fn a_group_is_tried_on_several_sequences_and_on_none_twice() {
        for count in [1, 20, 70] {
            for tracks in TrialPlan::new(&text(), &groups(count), |_, _| true).trials {
                let sequences = std::collections::BTreeSet::from_iter(tracks.iter().map(|track| track.source_row));
                assert!(sequences.len() == tracks.len() && tracks.len() >= FEWEST_GROUP_SEQUENCES, "{count}");
            }
        }
    }

    #[test]
    fn a_sequence_whose_start_runs_otherwise_alone_is_taken_whole() {
        let plan = TrialPlan::new(&text(), &groups(400), |prefix, whole| prefix == whole);
        let is_whole = |track: &Track| plan.source.iter().any(|source| source.rows == track.source_rows());
        assert!(plan.trials.iter().flatten().all(is_whole));
    }
}
