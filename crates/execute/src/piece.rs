//! The unit of work: a band of one weight, turned into its part of the output.

use std::cell::RefCell;
use std::ops::Range;

use narrowcast_checkpoint::{Dtype, Mapped};
use narrowcast_codec::{Element, FP8_BLOCK, Format, Kernels, Loss, NonFinite, e8m0_value, transpose};
use narrowcast_plan::{Action, Item, Plan};
use narrowcast_weights::{Band, Bytes, Error, Revision, Scratch, Stash, Weight, element_of};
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
    weight: &'a Weight,
    action: Action,
    /// Rows, or bytes for a plain copy.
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
    item.weights.iter().flat_map(move |index| {
        let (weight, action) = (&plan.model.weights[*index], plan.actions[*index]);
        let [rows, columns] = weight.matrix();
        let (len, step) = match action {
            Action::Copy => (weight.data.len, 2 * PIECE_VALUES),
            _ if weight.transposed || item.transposed => (rows, rows),
            _ => (rows, (PIECE_VALUES / columns).max(1).next_multiple_of(FP8_BLOCK)),
        };
        (0..len.max(1)).step_by(step).map(move |start| {
            let range = start..len.min(start + step);
            let is_last = range.end == len && Some(index) == item.weights.last();
            Piece { plan, item, weight, action, range, is_last }
        })
    })
}

impl Piece<'_> {
    pub fn source_bytes(&self) -> u64 {
        match self.action {
            Action::Copy => self.range.len() as u64,
            _ => {
                let up_to = |row: usize| {
                    (u128::from(self.weight.bytes()) * row as u128 / self.weight.matrix()[0] as u128) as u64
                };
                up_to(self.range.end) - up_to(self.range.start)
            }
        }
    }

    /// The most that it holds from being started until it is written.
    pub fn memory(&self) -> u64 {
        let values = (self.range.len() * self.weight.matrix()[1]) as u64;
        self.source_bytes() + if self.action == Action::Copy { 0 } else { 2 * values }
    }

    /// What a worker keeps afterwards: one strip of decoded rows, and its BF16 form.
    pub fn scratch(&self) -> u64 {
        let in_place = self.action == Action::Copy || (self.weight.quantized.is_none() && !self.weight.transposed);
        if in_place { 0 } else { (FP8_BLOCK * self.weight.matrix()[1] * 6) as u64 }
    }

    /// Reads the piece's source, and only digests it.
    pub fn source_digest(&self) -> Result<u64, Error> {
        match self.action {
            Action::Copy => Ok(digest(&self.map_plain()?, &[])),
            _ => self.band().map(|band| digest(band.data(), band.scale_bytes())),
        }
    }

    /// `buffer` is reused for the result.
    pub fn produce(&self, stash: Option<&Stash>, kernels: Kernels, mut buffer: Vec<u8>) -> Result<Produced, Error> {
        if let Some(produced) = stash.map_or(Ok(None), |stash| self.stashed(stash))? {
            return Ok(produced);
        }
        let non_finite = |NonFinite| self.plan.model.not_finite(self.weight);
        if self.action == Action::Copy {
            let data = self.map_plain()?;
            element_of(self.weight.dtype)
                .map_or(Ok(()), |element| kernels.check_finite(element, &data))
                .map_err(non_finite)?;
            let source_digest = digest(&data, &[]);
            return Ok(Produced {
                values: Bytes::Mapped(data),
                scales: Vec::new(),
                loss: Loss::default(),
                source_digest,
            });
        }

        let band = self.band()?;
        let source_digest = digest(band.data(), band.scale_bytes());
        let mut scales = Vec::new();
        let loss = match self.action {
            Action::Encode(format, rule) => SCRATCH.with_borrow_mut(|(scratch, _)| {
                band.encode((format, rule), kernels, scratch, [&mut buffer, &mut scales])
            }),
            Action::CopyCodes(format) => {
                if format != Format::Mxfp4 {
                    kernels.check_e4m3(band.data()).map_err(non_finite)?;
                }
                let scales = self.respell_scales(&band)?;
                return Ok(Produced { values: band.into_data(), scales, loss: Loss::default(), source_digest });
            }
            Action::Decode | Action::Copy => self.decode(&band, kernels, &mut buffer),
        };
        Ok(Produced { loss: loss.map_err(non_finite)?, values: Bytes::Made(buffer), scales, source_digest })
    }

    fn map_plain(&self) -> Result<Mapped, Error> {
        Ok(self.plan.model.checkpoint.map(self.weight.data.slice(self.range.clone()))?)
    }

    fn band(&self) -> Result<Band, Error> {
        self.plan.model.band(self.weight, self.range.clone())
    }

    /// The piece as calibration left it, if it did. The weight's loss comes with its first piece.
    fn stashed(&self, stash: &Stash) -> Result<Option<Produced>, Error> {
        let Some(loss) = stash.loss(self.weight)? else { return Ok(None) };
        let is_whole = self.action == Action::Copy;
        let rows = if is_whole { 0..self.weight.matrix()[0] } else { self.range.clone() };
        let band = stash.band(self.weight, rows)?.expect("it has a loss");
        let (scales, source_digest) = (band.scale_bytes().to_vec(), self.source_digest()?);
        let values = if is_whole && !self.weight.is_measured() {
            Bytes::Made(band.data()[self.range.clone()].to_vec())
        } else {
            band.into_data()
        };
        Ok(Some(Produced {
            values,
            scales,
            loss: if self.range.start == 0 { loss } else { Loss::default() },
            source_digest,
        }))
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

    /// The same values, in the output's dtype.
    fn respell_scales(&self, band: &Band) -> Result<Vec<u8>, Error> {
        if self.item.scales.as_ref().is_some_and(|scales| scales.dtype == Dtype::F32) {
            return Ok(band.scales().iter().flat_map(|scale| scale.to_le_bytes()).collect());
        }
        let exponent = |&scale: &f32| Some((scale.to_bits() >> 23) as u8).filter(|&byte| e8m0_value(byte) == scale);
        let problem = "has FP4 codes with scales that are not powers of two, so it is not MXFP4. Decode it with --scheme bf16 first";
        band.scales()
            .iter()
            .map(exponent)
            .collect::<Option<_>>()
            .ok_or_else(|| self.plan.model.fault(self.weight, problem))
    }
}

fn digest(data: &[u8], scales: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(scales), data)
}

/// Joins the digests of a shard's pieces, in order.
pub(crate) fn join_digests(digests: &[u64]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytemuck::cast_slice(digests)))
}
