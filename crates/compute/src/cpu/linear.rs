//! Grouped products. Each task decodes the tile of weights that it multiplies by, so no weight is
//! ever whole in f32.

use std::cell::RefCell;
use std::ops::Range;

use faer::{Accum, MatMut, MatRef};
use narrowcast_codec::Stored;
use rayon::prelude::*;

use super::{Cpu, multiply};
use crate::{Matrix, Product, View, WeightOperand, tiles};

/// The most tokens in a task.
const TILE_TOKENS: usize = 1024;
/// The most rows of a weight that a task decodes.
const TILE_OUTPUTS: usize = 256;

thread_local! {
    /// The tile of decoded weights, which a thread's tasks reuse.
    static DECODED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Some tokens times some rows of one weight.
struct ProductTask<'a> {
    input: View<'a, Cpu>,
    weight: &'a Stored<'a>,
    weight_rows: Range<usize>,
    bias: Option<View<'a, Cpu>>,
    output: MatMut<'a, f32>,
}

pub(super) fn linear(cpu: &Cpu, input: View<Cpu>, products: &[Product<Cpu>], output: &mut Matrix<Cpu>) {
    let mut tasks = Vec::new();
    // The rows of the output that no task has yet, and the first one's number.
    let mut free_rows = output.faer();
    let mut first_free_row = 0;
    for product in products {
        let weight = match &product.weight {
            WeightOperand::Stored(stored) => stored,
            WeightOperand::Staged(never, _) => match **never {},
        };
        assert_eq!(weight.columns, input.columns);
        let tile_count = product.tokens.len().div_ceil(TILE_TOKENS);
        let even_height = product.tokens.len().div_ceil(tile_count);
        for tokens in tiles(product.tokens.clone(), even_height) {
            let (_, from_first_token) = free_rows.split_at_row_mut(tokens.start - first_free_row);
            let (stripe, below) = from_first_token.split_at_row_mut(tokens.len());
            free_rows = below;
            first_free_row = tokens.end;

            let (_, mut free_columns) = stripe.split_at_col_mut(product.column);
            for weight_rows in tiles(weight.rows.clone(), TILE_OUTPUTS) {
                let (tile, right) = free_columns.split_at_col_mut(weight_rows.len());
                free_columns = right;
                tasks.push(ProductTask {
                    input: input.rows(tokens.clone()),
                    weight,
                    weight_rows,
                    bias: product.bias,
                    output: tile,
                });
            }
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|task| DECODED.with_borrow_mut(|decoded| task.run(cpu, decoded)));
}

impl ProductTask<'_> {
    fn run(self, cpu: &Cpu, decoded: &mut Vec<f32>) {
        let Self { input, weight, weight_rows, bias, mut output } = self;
        let count = weight_rows.len() * input.columns;
        decoded.resize(count.max(decoded.len()), 0.0);
        weight.decode(cpu.kernels, weight_rows.clone(), &mut decoded[..count]);
        let weight_tile = MatRef::from_row_major_slice(&decoded[..count], weight_rows.len(), input.columns);

        let mut mode = Accum::Replace;
        if let Some(bias) = bias {
            // A stride of zero repeats the bias for each token.
            let repeated = View { rows: input.rows, stride: 0, ..bias.columns(weight_rows.start, weight_rows.len()) };
            output.copy_from(repeated.faer());
            mode = Accum::Add;
        }
        multiply(output, mode, input.faer(), weight_tile.transpose(), 1.0);
    }
}
