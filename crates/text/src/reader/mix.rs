//! Mixes several sources by weight. They take turns, so that every stretch of the sample has the same mix.

use super::Reader;
use crate::{Data, Error, MAX_SEQUENCES, Sample, Selection};

impl Reader<'_> {
    /// Each source gives its weight's share of the sequences. Where one has too few, the others make up for it.
    pub fn mix(&self, sources: &[(Data, f64)], selection: &Selection) -> Result<Sample, Error> {
        let total = selection.sequences.unwrap_or(MAX_SEQUENCES);
        let weights: Vec<_> = sources.iter().map(|&(_, weight)| weight).collect();
        let mut available = vec![total; sources.len()];
        let mut samples = vec![Sample::default(); sources.len()];
        let order = loop {
            let order = turns(&weights, &available, total);
            let mut falls_short = false;
            for (source, (data, _)) in sources.iter().enumerate() {
                let share = share_of(source, &order).max(1);
                if samples[source].sequences.len() < share {
                    samples[source] = self.read(data, &Selection { sequences: Some(share), ..selection.clone() })?;
                }
                if samples[source].sequences.len() < share {
                    available[source] = samples[source].sequences.len();
                    falls_short = true;
                }
            }
            if !falls_short {
                break order;
            }
        };

        let name = Vec::from_iter(sources.iter().map(|(data, _)| data.name.as_str())).join(" and ");
        let mut mixed = Sample { name, ..Sample::default() };
        let by_weight_alone = turns(&weights, &vec![total; sources.len()], order.len());
        for (source, sample) in samples.iter_mut().enumerate() {
            let given = share_of(source, &order);
            let due = share_of(source, &by_weight_alone).max(1);
            if given < due {
                mixed.warnings.push(format!("{} gives {given} sequences to the mix, and not {due}", sample.name));
            }
            mixed.columns.append(&mut sample.columns);
            mixed.cut_records += sample.cut_records;
            mixed.empty_records += sample.empty_records;
            sample.warnings.retain(|warning| !mixed.warnings.contains(warning));
            mixed.warnings.append(&mut sample.warnings);
        }
        let mut sequences: Vec<_> = samples.into_iter().map(|sample| sample.sequences.into_iter()).collect();
        mixed.sequences = order.into_iter().filter_map(|source| sequences[source].next()).collect();
        mixed.check_size(mixed.sequences.iter().map(Vec::len).sum())?;
        Ok(mixed)
    }
}

/// The source of each sequence, by Sainte-Laguë's method: the next is the one that is furthest behind its share.
fn turns(weights: &[f64], available: &[usize], total: usize) -> Vec<usize> {
    let mut taken = vec![0; weights.len()];
    let next = || {
        let lead = |source: usize| (taken[source] as f64 + 0.5) / weights[source];
        let open = (0..weights.len()).filter(|&source| taken[source] < available[source]);
        let source = open.min_by(|&left, &right| lead(left).total_cmp(&lead(right)))?;
        taken[source] += 1;
        Some(source)
    };
    std::iter::from_fn(next).take(total).collect()
}

fn share_of(source: usize, order: &[usize]) -> usize {
    order.iter().filter(|&&turn| turn == source).count()
}
