//! The unit of work: a band of one weight, turned into its part of the output.

use std::cell::RefCell;
use std::ops::Range;

use narrowcast_checkpoint::{Mapped, element_of, scale_type_of};
use narrowcast_codec::{Element, Kernels, Loss, NonFinite, STRIP_ROWS, ScaleType, transpose};
use narrowcast_plan::{Action, Cut, Item, Plan};
use narrowcast_weights::{Band, Bytes, Error, Overrides, Scratch, Stash, Weight};
use twox_hash::XxHash3_64;

/// Enough to dwarf the cost of a map and a hand-over, and little enough to stay in cache.
const PIECE_VALUES: usize = 1 << 20;

thread_local! {
    static SCRATCH: RefCell<(Scratch, Vec<u8>)> = RefCell::default();
}

/// Where pieces begin and end depends on the plan alone, so the thread count changes no byte.
#[derive(Clone)]
pub(crate) struct Piece<'a> {
    plan: &'a Plan<'a>,
    pub item: &'a Item,
    pub weight: &'a Weight,
    action: Action,
    cut: Option<&'a Cut>,
    /// Whether its bytes pass as they are.
    is_raw: bool,
    /// Rows, or bytes if it is raw.
    range: Range<usize>,
    /// Whether its item ends with it.
    pub is_last: bool,
}

pub(crate) struct Produced {
    pub values: Bytes,
    pub scales: Vec<u8>,
    pub loss: Loss,
    pub source_digest: u64,
}

pub(crate) fn pieces<'a>(plan: &'a Plan<'a>, item: &'a Item) -> impl Iterator<Item = Piece<'a>> {
    item.weights.iter().enumerate().flat_map(move |(place, &index)| {
        let weight = &plan.model.weights[index];
        let action = plan.actions[index];
        let cut = item.cuts.get(place);
        let is_raw = action == Action::Copy && cut.is_none() && weight.transposed == item.transposed;
        let [rows, columns] = weight.matrix();
        let all = if is_raw { 0..weight.data.len } else { cut.map_or(0..rows, |cut| cut.rows.clone()) };
        let step = match () {
            () if is_raw => 2 * PIECE_VALUES,
            () if weight.transposed || item.transposed => rows,
            () => (PIECE_VALUES / columns).max(1).next_multiple_of(STRIP_ROWS),
        };
        (all.start..all.end.max(1)).step_by(step).map(move |start| {
            let range = start..all.end.min(start + step);
            let is_last = range.end == all.end && place + 1 == item.weights.len();
            Piece { plan, item, weight, action, cut, is_raw, range, is_last }
        })
    })
}

impl Piece<'_> {
    pub fn source_bytes(&self) -> u64 {
        let up_to =
            |row: usize| (u128::from(self.weight.bytes()) * row as u128 / self.weight.matrix()[0] as u128) as u64;
        if self.is_raw { self.range.len() as u64 } else { up_to(self.range.end) - up_to(self.range.start) }
    }

    /// The most that it holds from being started until it is written.
    pub fn memory(&self) -> u64 {
        if self.is_raw {
            return self.source_bytes();
        }
        let mapped = if self.weight.transposed { self.weight.bytes() } else { self.source_bytes() };
        mapped + self.source_bytes().max(2 * (self.range.len() * self.weight.matrix()[1]) as u64)
    }

    /// What a worker keeps afterwards: one strip of decoded rows, and its BF16 form.
    pub fn scratch(&self) -> u64 {
        let in_place = self.is_raw || (!self.weight.is_quantized() && !self.weight.transposed);
        if in_place { 0 } else { (STRIP_ROWS * self.weight.matrix()[1] * 6) as u64 }
    }

    /// Reads the piece's source, and only digests it.
    pub fn source_digest(&self) -> Result<u64, Error> {
        if self.is_raw {
            Ok(digest(&self.map_raw()?, &[]))
        } else {
            self.band().map(|band| digest(band.data(), band.scale_bytes()))
        }
    }

    /// `buffer` is reused for the result.
    pub fn produce(&self, stash: Option<&Stash>, kernels: Kernels, buffer: Vec<u8>) -> Result<Produced, Error> {
        let stashed = stash.map_or(Ok(None), |stash| self.stashed(stash))?;
        let produced = stashed.map_or_else(|| self.convert(kernels, buffer), Ok)?;
        Ok(match self.cut {
            Some(cut) => self.take_columns(cut, produced),
            None => produced,
        })
    }

    fn convert(&self, kernels: Kernels, mut buffer: Vec<u8>) -> Result<Produced, Error> {
        let non_finite = |NonFinite| self.plan.model.not_finite(self.weight);
        let check = |data: &[u8]| {
            element_of(self.weight.dtype)
                .map_or(Ok(()), |element| kernels.check_finite(element, data))
                .map_err(non_finite)
        };
        let mut scales = Vec::new();
        let mut loss = Loss::default();
        if self.is_raw {
            let data = self.map_raw()?;
            return check(&data).map(|()| Produced {
                source_digest: digest(&data, &[]),
                values: Bytes::Mapped(data),
                scales,
                loss,
            });
        }
        let band = self.band()?;
        let source_digest = digest(band.data(), band.scale_bytes());
        let values = match self.action {
            Action::Encode(format, rule) => {
                let encode = |(scratch, _): &mut (Scratch, _)| {
                    band.encode((format, rule), kernels, scratch, [&mut buffer, &mut scales])
                };
                loss = SCRATCH.with_borrow_mut(encode).map_err(non_finite)?;
                Bytes::Made(buffer)
            }
            Action::CopyCodes(format) => {
                kernels.check_codes(format, band.data()).map_err(non_finite)?;
                scales = self.convert_scales(&band)?;
                band.into_data()
            }
            Action::Decode => {
                loss = self.decode(&band, kernels, &mut buffer).map_err(non_finite)?;
                Bytes::Made(buffer)
            }
            Action::Copy => check(band.data()).map(|()| self.turn(band, buffer))?,
        };
        Ok(Produced { values, scales, loss, source_digest })
    }

    fn map_raw(&self) -> Result<Mapped, Error> {
        Ok(self.plan.model.checkpoint.map(self.weight.data.slice(self.range.clone()))?)
    }

    fn band(&self) -> Result<Band, Error> {
        self.plan.model.band(self.weight, self.range.clone())
    }

    /// The piece as calibration left it, if it did. The weight's loss comes with its first piece.
    fn stashed(&self, stash: &Stash) -> Result<Option<Produced>, Error> {
        let Some(mut loss) = stash.loss(self.weight)? else { return Ok(None) };
        let rows = if self.is_raw { 0..self.weight.matrix()[0] } else { self.range.clone() };
        let band = stash.band(self.weight, rows)?.expect("it has a loss");
        let scales = band.scale_bytes().to_vec();
        let source_digest = self.source_digest()?;
        let values = if self.is_raw && !self.weight.is_measured() {
            Bytes::Made(band.data()[self.range.clone()].to_vec())
        } else {
            band.into_data()
        };
        match self.range.start {
            0 => {}
            start if self.cut.is_some_and(|cut| cut.rows.start == start) => loss.changed = 0,
            _ => loss = Loss::default(),
        }
        Ok(Some(Produced { values, scales, loss, source_digest }))
    }

    /// Floats, with their axes in the item's order.
    fn turn(&self, band: Band, mut buffer: Vec<u8>) -> Bytes {
        let element = element_of(self.weight.dtype).expect("an expert holds floats");
        let [rows, columns] = self.weight.matrix();
        if self.weight.transposed == self.item.transposed {
            return band.into_data();
        }
        buffer.resize(self.range.len() * columns * element.size(), 0);
        if self.weight.transposed {
            transpose(
                element,
                &band.data()[self.range.start * element.size()..],
                rows,
                [columns, self.range.len()],
                &mut buffer,
                columns,
            );
        } else {
            transpose(element, band.data(), columns, [rows, columns], &mut buffer, rows);
        }
        Bytes::Made(buffer)
    }

    fn take_columns(&self, cut: &Cut, mut produced: Produced) -> Produced {
        let columns = self.weight.matrix()[1];
        let format = self.action.format();
        // Each row has `across` units of some size, and keeps those in `kept`.
        let take = |bytes: &[u8], rows: usize, across: usize, kept: Range<usize>| {
            let row_bytes = bytes.len() / rows;
            Vec::from_iter(
                bytes.chunks(row_bytes).map(|row| &row[kept.start * row_bytes / across..kept.end * row_bytes / across]),
            )
            .concat()
        };
        if cut.is_zero {
            produced.values = Bytes::Made(vec![0; produced.values.len() / columns * cut.columns.len()]);
        } else if cut.columns.len() < columns {
            produced.values = Bytes::Made(take(&produced.values, self.range.len(), columns, cut.columns.clone()));
            if let Some(format) = format {
                let [down, across] = format.scale_shape(self.range.len(), columns);
                let width = format.group_shape(columns)[1];
                produced.scales =
                    take(&produced.scales, down, across, cut.columns.start / width..cut.columns.end.div_ceil(width));
            }
        }
        produced.loss.changed *= u64::from(!cut.repeats);
        produced
    }

    fn decode(&self, band: &Band, kernels: Kernels, output: &mut Vec<u8>) -> Result<Loss, NonFinite> {
        let [rows, columns] = self.weight.matrix();
        output.resize(2 * self.range.len() * columns, 0);
        SCRATCH.with_borrow_mut(|(scratch, narrowed)| {
            let mut loss = Loss::default();
            for strip in band.strips() {
                let values = band.decode(strip.clone(), kernels, scratch);
                kernels.check_finite(Element::F32, bytemuck::cast_slice(values))?;
                let done = strip.start - self.range.start;
                if self.item.transposed {
                    narrowed.resize(2 * values.len(), 0);
                    loss += kernels.narrow_to_bf16(values, narrowed);
                    transpose(Element::Bf16, narrowed, columns, [strip.len(), columns], &mut output[2 * done..], rows);
                } else {
                    loss += kernels.narrow_to_bf16(values, &mut output[2 * done * columns..][..2 * values.len()]);
                }
            }
            Ok(loss)
        })
    }

    /// The same values, in the output's type. Packed exponents are made from F32, once the item is whole.
    fn convert_scales(&self, band: &Band) -> Result<Vec<u8>, Error> {
        let dtype = self.item.scales().expect("a quantized item has scales").dtype;
        if Some(dtype) == self.weight.scale_dtype() {
            return Ok(band.scale_bytes().to_vec());
        }
        let scale_type = scale_type_of(dtype).unwrap_or(ScaleType::F32);
        let mut bytes = Vec::new();
        let problem = "has scales that the output's type does not hold, such as FP4's that are not powers of two. Decode it with --scheme bf16 first";
        let is_exact = band.scales().iter().all(|&scale| scale_type.write(scale, &mut bytes));
        if is_exact { Ok(bytes) } else { Err(self.plan.model.fault(self.weight, problem)) }
    }
}

fn digest(data: &[u8], scales: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(scales), data)
}

/// Joins the digests of a shard's pieces, in order.
pub(crate) fn join_digests(digests: &[u64]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytemuck::cast_slice(digests)))
}
