//! Grouped products. Unless a weight is staged, each task decodes the tile that it multiplies by, so no weight is ever
//! whole in f32.

use std::ops::Range;

use faer::{Accum, MatMut};
use narrowcast_codec::Stored;
use rayon::prelude::*;

use super::bf16::{Depth, KERNEL_COLUMNS, Panels};
use super::{Cpu, multiply};
use crate::{Matrix, Product, View, WeightOperand, tiles};

/// The most tokens in a task.
const TILE_TOKENS: usize = 1024;
/// The most rows of a weight in a task.
const TILE_OUTPUTS: usize = 4 * KERNEL_COLUMNS;

/// Rows of a weight, decoded once for many products.
pub struct Staged {
    rows: Range<usize>,
    /// One for each [`TILE_OUTPUTS`] rows.
    tiles: Vec<Operand<Matrix<Cpu>>>,
}

/// A matrix as the products of a backend's precision read it.
enum Operand<Values> {
    F32(Values),
    Bf16(Panels),
}

/// Some tokens times some rows of one weight.
struct ProductTask<'a> {
    input: &'a Operand<View<'a, Cpu>>,
    product: &'a Product<'a, Cpu>,
    weight_rows: Range<usize>,
    output: MatMut<'a, f32>,
}

pub(super) fn stage(cpu: &Cpu, stored: &Stored) -> Staged {
    let ranges = Vec::from_iter(tiles(stored.rows.clone(), TILE_OUTPUTS));
    Staged {
        rows: stored.rows.clone(),
        tiles: ranges.into_par_iter().map(|rows| decode_tile(cpu, stored, rows)).collect(),
    }
}

fn decode_tile(cpu: &Cpu, stored: &Stored, rows: Range<usize>) -> Operand<Matrix<Cpu>> {
    let mut values = cpu.matrix(rows.len(), stored.columns);
    stored.decode(cpu.kernels, rows, &mut values.buffer);
    match cpu.bf16 {
        Some(bf16) => Operand::Bf16(bf16.pack(cpu, values.view(), Depth::AlongRows)),
        None => Operand::F32(values),
    }
}

fn rows_of(weight: &WeightOperand<Cpu>) -> Range<usize> {
    match weight {
        WeightOperand::Stored(stored) => stored.rows.clone(),
        WeightOperand::Staged(staged) => staged.rows.clone(),
    }
}

pub(super) fn linear(cpu: &Cpu, input: View<Cpu>, products: &[Product<Cpu>], output: &mut Matrix<Cpu>) {
    let mut stripes = Vec::new();
    for product in products {
        let tile_count = product.tokens.len().div_ceil(TILE_TOKENS);
        let even_height = product.tokens.len().div_ceil(tile_count);
        stripes.extend(tiles(product.tokens.clone(), even_height).map(|tokens| (product, tokens)));
    }
    let prepare = |(_, tokens): &(_, Range<usize>)| match cpu.bf16 {
        Some(bf16) => Operand::Bf16(bf16.pack(cpu, input.rows(tokens.clone()), Depth::AlongRows)),
        None => Operand::F32(input.rows(tokens.clone())),
    };
    let inputs: Vec<_> = stripes.par_iter().map(prepare).collect();

    let mut tasks = Vec::new();
    // The rows of the output that no task has yet, and the first one's number.
    let mut free_rows = output.faer();
    let mut first_free_row = 0;
    for ((product, tokens), input) in stripes.into_iter().zip(&inputs) {
        let (_, from_first_token) = free_rows.split_at_row_mut(tokens.start - first_free_row);
        let (stripe, below) = from_first_token.split_at_row_mut(tokens.len());
        free_rows = below;
        first_free_row = tokens.end;

        let (_, mut free_columns) = stripe.split_at_col_mut(product.column);
        for weight_rows in tiles(rows_of(&product.weight), TILE_OUTPUTS) {
            let (tile, right) = free_columns.split_at_col_mut(weight_rows.len());
            free_columns = right;
            tasks.push(ProductTask { input, product, weight_rows, output: tile });
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|task| task.run(cpu));
}

impl ProductTask<'_> {
    fn run(self, cpu: &Cpu) {
        let Self { input, product, weight_rows, mut output } = self;
        let weight = match &product.weight {
            WeightOperand::Stored(stored) => &decode_tile(cpu, stored, weight_rows.clone()),
            WeightOperand::Staged(staged) => &staged.tiles[(weight_rows.start - staged.rows.start) / TILE_OUTPUTS],
        };
        let mut mode = Accum::Replace;
        if let Some(bias) = product.bias {
            let values = bias.columns(weight_rows.start, weight_rows.len()).faer().row(0);
            output.as_mut().row_iter_mut().for_each(|mut row| row.copy_from(values));
            mode = Accum::Add;
        }
        match (input, weight, cpu.bf16) {
            (Operand::Bf16(input), Operand::Bf16(weight), Some(bf16)) => {
                bf16.multiply(output, mode, input.all(), weight.all(), 1.0);
            }
            (Operand::F32(input), Operand::F32(weight), None) => {
                multiply(output, mode, input.faer(), weight.view().faer().transpose(), 1.0);
            }
            _ => unreachable!("a weight is used at the precision at which it was staged"),
        }
    }
}
