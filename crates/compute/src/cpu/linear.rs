//! Grouped products. Each task decodes the tile of weights that it multiplies by, so no weight is
//! ever whole in f32.

use std::cell::RefCell;

use faer::{Accum, MatRef};
use rayon::prelude::*;

use super::{Cpu, multiply, tiles};
use crate::{Matrix, Product, View, WeightOperand};

const TILE_TOKENS: usize = 1024;
const TILE_OUTPUTS: usize = 256;

thread_local! {
    static DECODED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn linear(cpu: &Cpu, input: View<Cpu>, products: &[Product<Cpu>], output: &mut Matrix<Cpu>) {
    let mut tasks = Vec::new();
    let mut below = output.faer();
    let mut done = 0;
    for product in products {
        let weight = match &product.weight {
            WeightOperand::Stored(stored) => stored,
            WeightOperand::Staged(never, _) => match **never {},
        };
        assert_eq!(weight.columns, input.columns);
        let even_height = product.tokens.len().div_ceil(product.tokens.len().div_ceil(TILE_TOKENS));
        for tokens in tiles(product.tokens.clone(), even_height) {
            let (stripe, rest) = below.split_at_row_mut(tokens.start - done).1.split_at_row_mut(tokens.len());
            below = rest;
            done = tokens.end;
            let mut right = stripe.split_at_col_mut(product.column).1;
            for outputs in tiles(weight.rows.clone(), TILE_OUTPUTS) {
                let tile;
                (tile, right) = right.split_at_col_mut(outputs.len());
                tasks.push((weight, product.bias, input.rows(tokens.clone()), outputs, tile));
            }
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(weight, bias, input, outputs, mut tile)| {
        DECODED.with_borrow_mut(|decoded| {
            let values = outputs.len() * input.columns;
            decoded.resize(values.max(decoded.len()), 0.0);
            weight.decode(cpu.kernels, outputs.clone(), &mut decoded[..values]);
            let weight = MatRef::from_row_major_slice(&decoded[..values], outputs.len(), input.columns);
            let mode = bias.map_or(Accum::Replace, |bias| {
                tile.copy_from(
                    View { rows: input.rows, stride: 0, ..bias.columns(outputs.start, outputs.len()) }.faer(),
                );
                Accum::Add
            });
            multiply(tile, mode, input.faer(), weight.transpose(), 1.0);
        });
    });
}
