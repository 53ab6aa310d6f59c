//! The unit of work: a band of one weight, turned into its part of the output.

use std::cell::RefCell;
use std::ops::{Deref, Range};

use narrowcast_checkpoint::{Dtype, Mapped};
use narrowcast_codec::{Element, FP8_BLOCK, Format, Kernels, Loss, NonFinite, ScaleRule, e8m0_value, transpose};
use narrowcast_plan::{Action, Item, Plan};
use narrowcast_weights::{Band, Error, Scratch, Weight, element_of};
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

pub(crate) enum Values {
    Source(Mapped),
    Made(Vec<u8>),
}

impl Deref for Values {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Source(mapped) => mapped,
            Self::Made(buffer) => buffer,
        }
    }
}

impl Values {
    /// A buffer to reuse. Mapped pages are released.
    pub fn into_buffer(self) -> Vec<u8> {
        match self {
            Self::Source(_) => Vec::new(),
            Self::Made(buffer) => buffer,
        }
    }
}

pub(crate) struct Produced {
    pub values: Values,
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
    pub fn produce(&self, kernels: Kernels, mut buffer: Vec<u8>) -> Result<Produced, Error> {
        let non_finite = |NonFinite| {
            let part = self.weight.spec.site.expert.map(|expert| format!(" (expert {expert})")).unwrap_or_default();
            let problem =
                format!("holds a NaN or an infinity{part}. Export the model again from a sound training checkpoint");
            self.plan.model.fault(self.weight, problem)
        };
        if self.action == Action::Copy {
            let data = self.map_plain()?;
            element_of(self.weight.dtype)
                .map_or(Ok(()), |element| kernels.check_finite(element, &data))
                .map_err(non_finite)?;
            let source_digest = digest(&data, &[]);
            return Ok(Produced {
                values: Values::Source(data),
                scales: Vec::new(),
                loss: Loss::default(),
                source_digest,
            });
        }

        let band = self.band()?;
        let source_digest = digest(band.data(), band.scale_bytes());
        let mut scales = Vec::new();
        let loss = match self.action {
            Action::Encode(format, rule) => self.encode(&band, kernels, format, rule, &mut buffer, &mut scales),
            Action::CopyCodes(format) => {
                if format != Format::Mxfp4 {
                    kernels.check_e4m3(band.data()).map_err(non_finite)?;
                }
                let scales = self.respell_scales(&band)?;
                return Ok(Produced {
                    values: Values::Source(band.into_data()),
                    scales,
                    loss: Loss::default(),
                    source_digest,
                });
            }
            Action::Decode | Action::Copy => self.decode(&band, kernels, &mut buffer),
        };
        Ok(Produced { loss: loss.map_err(non_finite)?, values: Values::Made(buffer), scales, source_digest })
    }

    fn map_plain(&self) -> Result<Mapped, Error> {
        Ok(self.plan.model.checkpoint.map(self.weight.data.slice(self.range.clone()))?)
    }

    fn band(&self) -> Result<Band<'_>, Error> {
        self.plan.model.band(self.weight, self.range.clone())
    }

    fn strips(&self) -> impl Iterator<Item = Range<usize>> {
        self.range.clone().step_by(FP8_BLOCK).map(|start| start..self.range.end.min(start + FP8_BLOCK))
    }

    fn encode(
        &self,
        band: &Band,
        kernels: Kernels,
        format: Format,
        rule: ScaleRule,
        codes: &mut Vec<u8>,
        scales: &mut Vec<u8>,
    ) -> Result<Loss, NonFinite> {
        let columns = self.weight.matrix()[1];
        codes.resize(format.code_bytes(self.range.len(), columns), 0);
        scales.resize(format.scale_bytes(self.range.len(), columns), 0);
        let codes = codes.chunks_mut(format.code_bytes(FP8_BLOCK, columns));
        let outputs = codes.zip(scales.chunks_mut(format.scale_bytes(FP8_BLOCK, columns)));
        SCRATCH.with_borrow_mut(|(scratch, _)| {
            let mut loss = Loss::default();
            for (strip, (codes, scales)) in self.strips().zip(outputs) {
                loss += kernels.encode(format, rule, band.rows(strip, kernels, scratch), codes, scales)?;
            }
            Ok(loss)
        })
    }

    fn decode(&self, band: &Band, kernels: Kernels, output: &mut Vec<u8>) -> Result<Loss, NonFinite> {
        let [rows, columns] = self.weight.matrix();
        output.resize(2 * self.range.len() * columns, 0);
        SCRATCH.with_borrow_mut(|(scratch, narrowed)| {
            let mut loss = Loss::default();
            for strip in self.strips() {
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
