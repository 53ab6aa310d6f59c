//! Reads four-bit integers in the layouts that are never written: with zero points, reordered, GPTQ's and AWQ's.

use std::ops::Range;

use narrowcast_checkpoint::{Span, element_of, scale_type_of};
use narrowcast_codec::{Component, Element, Int4Layout, Int4Words, transpose};

use crate::band::ReadSpan;
use crate::{Error, Model, Weight};

/// Codes in a 32-bit word.
pub(crate) const WORD_CODES: usize = 8;
const WORD_BYTES: usize = size_of::<u32>();
/// The code that stands for zero where there are no zero points.
const SYMMETRIC_ZERO: u32 = 8;
/// The nibble of an AWQ word that holds each of its eight outputs.
const AWQ_NIBBLES: [usize; WORD_CODES] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The values of some rows. A transposed tensor is mapped whole.
pub(crate) fn int4_rows(
    model: &Model,
    weight: &Weight,
    layout: Int4Layout,
    rows: Range<usize>,
    read: ReadSpan,
) -> Result<Vec<f32>, Error> {
    let [height, columns] = weight.matrix();
    let [_, length] = layout.group.shape(columns);
    let groups = columns / length;
    let side = |component| weight.side_tensors.iter().find(|tensor| tensor.component == component);
    let read_side = |component| side(component).map(|tensor| read(tensor.span)).transpose();
    let scale_tensor = side(Component::GroupScales).expect("codes are paired with scales");
    let scale_type = scale_type_of(scale_tensor.dtype).expect("the scales' type was checked");
    let scales = read(scale_tensor.span)?;
    let zero_points = read_side(Component::ZeroPoints)?;
    let group_of = match read_side(Component::GroupIndices)? {
        Some(table) => group_indices(&table, groups).ok_or_else(|| {
            model.fault(weight, "has a g_idx that names no group of its scales. Restore the original")
        })?,
        None => Vec::from_iter((0..columns).map(|column| column / length)),
    };
    let codes = read(code_span(weight, layout, &rows))?;

    let mut values = Vec::with_capacity(rows.len() * columns);
    for row in rows.clone() {
        let scale_and_zero = |group: usize| {
            let place = if is_transposed(layout) { group * height + row } else { row * groups + group };
            let zero = zero_points.as_ref().map(|words| zero_point(layout, words, [height, groups], row, group));
            (scale_type.read(&scales[place * scale_type.size()..]), zero.unwrap_or(SYMMETRIC_ZERO) as f32)
        };
        let of_groups = Vec::from_iter((0..groups).map(scale_and_zero));
        for (column, &group) in group_of.iter().enumerate() {
            let (word, place) = match layout.words {
                Int4Words::CompressedTensors => {
                    (((row - rows.start) * columns + column) / WORD_CODES, column % WORD_CODES)
                }
                Int4Words::Gptq | Int4Words::GptqV2 => (column / WORD_CODES * height + row, column % WORD_CODES),
                Int4Words::Awq => ((column * height + row) / WORD_CODES, AWQ_NIBBLES[row % WORD_CODES]),
            };
            let (scale, zero) = of_groups[group];
            values.push((nibble(word_at(&codes, word), place) as f32 - zero) * scale);
        }
    }
    Ok(values)
}

/// The codes and the scales of some rows of symmetric GPTQ, as the written formats have them.
pub(crate) fn turned_rows(
    model: &Model,
    weight: &Weight,
    layout: Int4Layout,
    rows: Range<usize>,
    read: ReadSpan,
) -> Result<[Vec<u8>; 2], Error> {
    let [height, columns] = weight.matrix();
    let [_, length] = layout.group.shape(columns);
    let groups = columns / length;
    let mut scales = Vec::new();
    for tensor in &weight.side_tensors {
        let stored = read(tensor.span)?;
        let is_as_declared = match tensor.component {
            Component::ZeroPoints => {
                let is_symmetric =
                    |row, group| zero_point(layout, &stored, [height, groups], row, group) == SYMMETRIC_ZERO;
                rows.clone().all(|row| (0..groups).all(|group| is_symmetric(row, group)))
            }
            Component::GroupIndices => group_indices(&stored, groups)
                .is_some_and(|indices| indices.into_iter().eq((0..columns).map(|column| column / length))),
            _ => true,
        };
        if !is_as_declared {
            let problem = "has zero points or a g_idx that config.json's sym and desc_act rule out. Correct those";
            return Err(model.fault(weight, problem));
        }
        if tensor.component == Component::GroupScales {
            let element = element_of(tensor.dtype).expect("the scales' type was checked");
            scales = turned(element, &stored, [groups, height], &rows);
        }
    }
    // Words are moved as any other values of their size.
    Ok([turned(Element::F32, &read(weight.data)?, [columns / WORD_CODES, height], &rows), scales])
}

/// Some columns of a matrix of this shape, as rows.
fn turned(element: Element, stored: &[u8], [down, across]: [usize; 2], wanted: &Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; wanted.len() * down * element.size()];
    transpose(element, &stored[wanted.start * element.size()..], across, [down, wanted.len()], &mut bytes, down);
    bytes
}

/// Whether its tensors are `[in, out]`.
pub(crate) fn is_transposed(layout: Int4Layout) -> bool {
    layout.words != Int4Words::CompressedTensors
}

fn code_span(weight: &Weight, layout: Int4Layout, rows: &Range<usize>) -> Span {
    let row_bytes = weight.data.len / weight.matrix()[0];
    if is_transposed(layout) { weight.data } else { weight.data.slice(rows.start * row_bytes..rows.end * row_bytes) }
}

fn zero_point(layout: Int4Layout, words: &[u8], [height, groups]: [usize; 2], row: usize, group: usize) -> u32 {
    let place = row % WORD_CODES;
    let of_transposed = || word_at(words, (group * height + row) / WORD_CODES);
    match layout.words {
        Int4Words::CompressedTensors => nibble(word_at(words, row / WORD_CODES * groups + group), place),
        Int4Words::Gptq => (nibble(of_transposed(), place) + 1) & 15,
        Int4Words::GptqV2 => nibble(of_transposed(), place),
        Int4Words::Awq => nibble(of_transposed(), AWQ_NIBBLES[place]),
    }
}

/// `None` if one is not below `groups`.
fn group_indices(table: &[u8], groups: usize) -> Option<Vec<usize>> {
    let indices = table.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes) as usize);
    indices.map(|index| (index < groups).then_some(index)).collect()
}

fn word_at(words: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(words.as_chunks::<WORD_BYTES>().0[index])
}

fn nibble(word: u32, place: usize) -> u32 {
    word >> (4 * place) & 15
}
