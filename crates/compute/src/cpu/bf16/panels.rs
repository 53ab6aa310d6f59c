//! An operand in the order in which the kernel reads it.

use std::ops::Range;

use rayon::prelude::*;

use super::Lines;
use super::instructions::Instructions;
use crate::View;
use crate::cpu::buffer::Buffer;
use crate::cpu::{Cpu, TASK_VALUES};

/// The lines of a panel. A line is the values that one row or one column of the result is summed from.
pub(super) const PANEL_LINES: usize = 16;
/// A vector that straddles two cache lines takes two loads.
const ALIGNMENT: usize = size_of::<Step>();

/// For each line of a panel, two consecutive BF16 values in one word, the earlier in the low half.
pub(super) type Step = [u32; PANEL_LINES];

/// The direction in which a product sums over a matrix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Along each row, so that the rows are the lines.
    AlongRows,
    /// Down each column, so that the columns are the lines.
    DownColumns,
}

/// A matrix in BF16, as one panel after another. Zeros fill the last panel and the last step.
pub struct Panels {
    words: Buffer,
    first_word: usize,
    /// The steps of each panel.
    pub(super) steps: usize,
    /// How many lines the matrix has.
    pub line_count: usize,
}

impl Panels {
    pub(super) fn pack(cpu: &Cpu, instructions: Instructions, from: View<Cpu>, depth: Depth) -> Self {
        let [line_count, length] = match depth {
            Depth::AlongRows => [from.rows, from.columns],
            Depth::DownColumns => [from.columns, from.rows],
        };
        let steps = length.div_ceil(2);
        let word_count = line_count.next_multiple_of(PANEL_LINES) * steps;
        let mut words = cpu.recycler.take(word_count + PANEL_LINES);
        let first_word = words.as_ptr().align_offset(ALIGNMENT);
        let all_steps: &mut [Step] = bytemuck::cast_slice_mut(&mut words[first_word..][..word_count]);

        // Down columns, a task takes several panels, so that it reads a long run of each row.
        const NEIGHBOURING_PANELS: usize = 8;
        let fewest_panels = if depth == Depth::DownColumns { NEIGHBOURING_PANELS } else { 1 };
        let task_panels = (TASK_VALUES / (PANEL_LINES * length)).max(fewest_panels);
        all_steps.par_chunks_mut(task_panels * steps).enumerate().for_each(|(task, panels)| {
            let first = task * task_panels * PANEL_LINES;
            let count = (line_count - first).min(task_panels * PANEL_LINES);
            match depth {
                Depth::AlongRows => instructions.pack_rows(from.rows(first..first + count), panels),
                Depth::DownColumns => instructions.pack_columns(from.columns(first, count), panels),
            }
        });
        Self { words, first_word, steps, line_count }
    }

    pub fn all(&self) -> Lines<'_> {
        self.lines(0..self.line_count)
    }

    pub fn lines(&self, lines: Range<usize>) -> Lines<'_> {
        Lines { panels: self, lines }
    }

    /// The panel that holds a line.
    pub(super) fn holding(&self, line: usize) -> &[Step] {
        let panel_words = self.steps * PANEL_LINES;
        bytemuck::cast_slice(&self.words[self.first_word + line / PANEL_LINES * panel_words..][..panel_words])
    }
}
