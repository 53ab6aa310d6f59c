//! Turns a piece of the source into the bytes that the output stores.

use std::cell::RefCell;
use std::ops::Range;

use narrowcast_checkpoint::{element_of, scale_type_of};
use narrowcast_codec::{Element, Format, Kernels, Loss, NonFinite, ScaleType, transpose};
use narrowcast_plan::{Action, Cut};
use narrowcast_weights::{Band, Bytes, Error, Overrides, Scratch, Stash};

use super::{Divisors, Piece, digest};

/// What a worker thread reuses from piece to piece.
#[derive(Default)]
struct WorkerBuffers {
    scratch: Scratch,
    /// A strip in its float type, before it is transposed.
    narrow_strip: Vec<u8>,
}

thread_local! {
    static BUFFERS: RefCell<WorkerBuffers> = RefCell::default();
}

/// A piece as the output stores it.
pub(crate) struct Produced {
    pub values: Bytes,
    pub scales: Vec<u8>,
    pub loss: Loss,
    pub source_digest: u64,
}

impl Piece<'_> {
    /// `buffer` is reused for the result.
    pub fn produce(
        &self,
        stash: Option<&Stash>,
        divisors: &Divisors,
        kernels: Kernels,
        buffer: Vec<u8>,
    ) -> Result<Produced, Error> {
        let stashed = match stash {
            Some(stash) => self.stashed(stash)?,
            None => None,
        };
        let divisor = self.item.has_divisor().then(|| divisors.of(self.weight)).transpose()?;
        let mut produced = match stashed {
            Some(produced) => produced,
            None if self.is_raw => self.copy_raw(kernels)?,
            None => self.convert(kernels, buffer)?,
        };
        if let (Some(divisor), Action::Encode(..), Bytes::Made(codes)) = (divisor, self.action, &mut produced.values) {
            produced.scales = kernels.fit_nvfp4(divisor, &produced.scales, codes);
        }
        Ok(match self.cut {
            Some(cut) => self.take_columns(cut, produced),
            None => produced,
        })
    }

    fn copy_raw(&self, kernels: Kernels) -> Result<Produced, Error> {
        let data = self.map_raw()?;
        self.check_finite(kernels, &data)?;
        let source_digest = digest(&data, &[]);
        Ok(Produced { values: Bytes::Mapped(data), scales: Vec::new(), loss: Loss::default(), source_digest })
    }

    fn convert(&self, kernels: Kernels, mut buffer: Vec<u8>) -> Result<Produced, Error> {
        let non_finite = |NonFinite| self.plan.model.not_finite(self.weight);
        let band = self.band()?;
        let source_digest = digest(band.data(), band.scale_bytes());
        let mut scales = Vec::new();
        let mut loss = Loss::default();
        let values = match self.action {
            Action::Encode(format, rule) => {
                let encode = |buffers: &mut WorkerBuffers| {
                    band.encode((format, rule), kernels, &mut buffers.scratch, [&mut buffer, &mut scales])
                };
                loss = BUFFERS.with_borrow_mut(encode).map_err(non_finite)?;
                scales = self.convert_encoded_scales(scales)?;
                Bytes::Made(buffer)
            }
            Action::CopyCodes(format) => {
                kernels.check_codes(format, band.data()).map_err(non_finite)?;
                scales = self.convert_scales(
                    band.group_scale_bytes().to_vec(),
                    self.weight.scale_dtype().and_then(scale_type_of),
                )?;
                band.into_data()
            }
            Action::Decode => {
                loss = self.decode(&band, kernels, &mut buffer).map_err(non_finite)?;
                Bytes::Made(buffer)
            }
            Action::Copy => {
                self.check_finite(kernels, band.data())?;
                self.transpose_if_needed(band, buffer)
            }
        };
        Ok(Produced { values, scales, loss, source_digest })
    }

    /// A tensor that does not hold floats passes.
    fn check_finite(&self, kernels: Kernels, data: &[u8]) -> Result<(), Error> {
        let Some(element) = element_of(self.weight.dtype) else { return Ok(()) };
        kernels.check_finite(element, data).map_err(|NonFinite| self.plan.model.not_finite(self.weight))
    }

    /// The piece as calibration left it, if it did. The weight's loss comes with its first piece.
    fn stashed(&self, stash: &Stash) -> Result<Option<Produced>, Error> {
        let Some(mut loss) = stash.loss(self.weight)? else { return Ok(None) };
        let rows = if self.is_raw { 0..self.weight.matrix()[0] } else { self.range.clone() };
        let band = stash.band(self.weight, rows)?.expect("it has a loss");
        let scales = self.convert_encoded_scales(band.scale_bytes().to_vec())?;
        let source_digest = self.source_digest()?;
        let values = if self.item.transposed {
            // The stash has every matrix as `[out, in]`.
            let element = element_of(self.weight.unquantized_dtype()).expect("an expert holds floats");
            let [rows, columns] = self.weight.matrix();
            let mut turned = vec![0; band.data().len()];
            transpose(element, band.data(), columns, [rows, columns], &mut turned, rows);
            Bytes::Made(if self.is_raw { turned[self.range.clone()].to_vec() } else { turned })
        } else if self.is_raw && !self.weight.is_measured() {
            Bytes::Made(band.data()[self.range.clone()].to_vec())
        } else {
            band.into_data()
        };
        if self.range.start > 0 {
            let starts_cut = self.cut.is_some_and(|cut| cut.rows.start == self.range.start);
            if starts_cut {
                // Each cut reports the weight's error, but its changed values are counted only once.
                loss.changed = 0;
            } else {
                loss = Loss::default();
            }
        }
        Ok(Some(Produced { values, scales, loss, source_digest }))
    }

    /// Floats, with their axes in the item's order.
    fn transpose_if_needed(&self, band: Band, mut buffer: Vec<u8>) -> Bytes {
        let element = element_of(self.weight.dtype).expect("an expert holds floats");
        let [rows, columns] = self.weight.matrix();
        if self.weight.transposed == self.item.transposed {
            return band.into_data();
        }
        buffer.resize(self.range.len() * columns * element.size(), 0);
        if self.weight.transposed {
            let from = &band.data()[self.range.start * element.size()..];
            transpose(element, from, rows, [columns, self.range.len()], &mut buffer, columns);
        } else {
            transpose(element, band.data(), columns, [rows, columns], &mut buffer, rows);
        }
        Bytes::Made(buffer)
    }

    fn take_columns(&self, cut: &Cut, mut produced: Produced) -> Produced {
        let rows = self.range.len();
        let [_, columns] = self.weight.matrix();
        if cut.is_zero {
            produced.values = Bytes::Made(vec![0; produced.values.len() / columns * cut.columns.len()]);
        } else if cut.columns.len() < columns {
            produced.values = Bytes::Made(slice_rows(&produced.values, rows, columns, cut.columns.clone()));
            if let Some(format) = self.action.format() {
                let [scale_rows, scale_columns] = format.scale_shape(rows, columns);
                let [_, group_width] = format.group_shape(columns);
                let kept_groups = cut.columns.start / group_width..cut.columns.end.div_ceil(group_width);
                produced.scales = slice_rows(&produced.scales, scale_rows, scale_columns, kept_groups);
            }
        }
        if cut.repeats {
            produced.loss.changed = 0;
        }
        produced
    }

    /// Rounds to the weight's float type, a strip at a time.
    fn decode(&self, band: &Band, kernels: Kernels, output: &mut Vec<u8>) -> Result<Loss, NonFinite> {
        let element = element_of(self.weight.unquantized_dtype()).expect("what is decoded becomes floats");
        let [rows, columns] = self.weight.matrix();
        output.resize(element.size() * self.range.len() * columns, 0);
        let loss = BUFFERS.with_borrow_mut(|WorkerBuffers { scratch, narrow_strip }| {
            let mut loss = Loss::default();
            for strip in band.strips() {
                let values = band.decode(strip.clone(), kernels, scratch);
                kernels.check_finite(Element::F32, bytemuck::cast_slice(values))?;
                let rows_done = strip.start - self.range.start;
                let strip_bytes = element.size() * values.len();
                if self.item.transposed {
                    narrow_strip.resize(strip_bytes, 0);
                    loss += kernels.narrow(element, values, narrow_strip);
                    let target = &mut output[element.size() * rows_done..];
                    transpose(element, narrow_strip, columns, [strip.len(), columns], target, rows);
                } else {
                    let target = &mut output[element.size() * rows_done * columns..][..strip_bytes];
                    loss += kernels.narrow(element, values, target);
                }
            }
            Ok(loss)
        })?;
        // A finite value may overflow a narrower type.
        kernels.check_finite(element, output)?;
        Ok(loss)
    }

    /// [`Self::convert_scales`], for those that an encoder gave. NVFP4's wait for their divisor.
    fn convert_encoded_scales(&self, scales: Vec<u8>) -> Result<Vec<u8>, Error> {
        let format = self.action.format().filter(|_| !self.item.has_divisor());
        self.convert_scales(scales, format.map(Format::encoded_scale_type))
    }

    /// The same values, in the output's type, or in the type that its grid rearranges once the item is whole.
    fn convert_scales(&self, scales: Vec<u8>, own_type: Option<ScaleType>) -> Result<Vec<u8>, Error> {
        let Some(own_type) = own_type else { return Ok(scales) };
        let stored_dtype = self.item.scales().expect("a quantized item has scales").dtype;
        let dtype = self.item.grid.as_ref().map_or(stored_dtype, |grid| grid.row_major_dtype());
        let scale_type = scale_type_of(dtype).expect("plans give scales only such types");
        if scale_type == own_type {
            return Ok(scales);
        }
        let mut bytes = Vec::new();
        for scale in own_type.read_all(&scales) {
            let is_exact = scale_type.write(scale, &mut bytes);
            if !is_exact {
                let problem = "has scales that the output's type does not hold, such as FP4's that are not powers of \
                               two. Decode it with --scheme bf16 first";
                return Err(self.plan.model.fault(self.weight, problem));
            }
        }
        Ok(bytes)
    }
}

/// Keeps the same part of every row. A row has `units_per_row` units of one size, and keeps those in `kept`.
fn slice_rows(bytes: &[u8], rows: usize, units_per_row: usize, kept: Range<usize>) -> Vec<u8> {
    let row_bytes = bytes.len() / rows;
    let start = kept.start * row_bytes / units_per_row;
    let end = kept.end * row_bytes / units_per_row;
    let slices: Vec<_> = bytes.chunks(row_bytes).map(|row| &row[start..end]).collect();
    slices.concat()
}
