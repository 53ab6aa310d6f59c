//! Where calibrated tensors wait, one file each, until their shard is written.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use narrowcast_codec::{Component, Format, Loss};
use twox_hash::XxHash3_64;

use crate::form::Form;
use crate::{Band, Bytes, Error, Weight};

/// A file starts with the place of its format in the table, or -1 for floats, and with its loss. Then come the values or
/// codes, and the scales.
type Header = [f64; 4];
const UNQUANTIZED: f64 = -1.0;
const READ_BYTES: usize = 1 << 20;

/// Other values for some of a model's weights.
pub trait Overrides: Sync {
    /// Rows from the start of a strip on. `None` if the weight is as the checkpoint has it.
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error>;
}

/// A weight's new content.
pub struct StashedWeight {
    /// `None` for floats of the weight's own type.
    pub format: Option<Format>,
    /// The values or codes.
    pub data: Vec<u8>,
    /// The scales, as the encoders write them.
    pub scales: Vec<u8>,
    /// How far it is from the source, once any rescaling of channels is undone.
    pub loss: Loss,
}

/// A folder of calibrated weights.
pub struct Stash {
    folder: PathBuf,
    /// The digest of each file. Only these count: a killed run leaves others.
    names: Mutex<BTreeMap<String, u64>>,
}

impl Stash {
    /// Takes the names and digests that [`Self::sync`] gave an earlier run, or none.
    pub fn new(folder: PathBuf, names: BTreeMap<String, u64>) -> Self {
        Self { folder, names: Mutex::new(names) }
    }

    /// Stores a weight of a known family, whose name is fit for a file.
    pub fn put(&self, weight: &Weight, stashed: &StashedWeight) -> Result<(), Error> {
        let StashedWeight { format, data, scales, loss } = stashed;
        let place =
            Format::ALL.iter().position(|known| Some(*known) == *format).map_or(UNQUANTIZED, |place| place as f64);
        let header: Header = [place, loss.error, loss.energy, loss.changed as f64];
        self.put_file(weight.spec.name.clone(), &[bytemuck::bytes_of(&header), data, scales])
    }

    /// Stores the static scale of the inputs of a layer's matrices of this weight's role. It is never discarded.
    pub fn put_input_divisor(&self, weight: &Weight, divisor: f32) -> Result<(), Error> {
        self.put_file(input_divisor_name(weight), &[&divisor.to_le_bytes()])
    }

    /// What [`Self::put_input_divisor`] stored.
    pub fn input_divisor(&self, weight: &Weight) -> Result<f32, Error> {
        self.with_file(&input_divisor_name(weight), |path| {
            let mut bytes = [0; size_of::<f32>()];
            File::open(path)?.read_exact(&mut bytes)?;
            Ok(f32::from_le_bytes(bytes))
        })
    }

    fn put_file(&self, name: String, parts: &[&[u8]]) -> Result<(), Error> {
        self.with_file(&name, |path| {
            let mut file = fs::create_dir_all(&self.folder).and_then(|()| File::create(path))?;
            parts.iter().try_for_each(|part| file.write_all(part))
        })?;
        let mut digest = XxHash3_64::new();
        parts.iter().for_each(|part| digest.write(part));
        self.names().insert(name, digest.finish());
        Ok(())
    }

    /// What a weight lost, if it is here.
    pub fn loss(&self, weight: &Weight) -> Result<Option<Loss>, Error> {
        self.read(weight, |_, [_, error, energy, changed]| Ok(Loss { error, energy, changed: changed as u64 }))
    }

    /// Whether a weight should be here, and is missing or damaged.
    pub fn has_lost(&self, weight: &Weight) -> bool {
        [&weight.spec.name, &input_divisor_name(weight)].into_iter().any(|name| {
            let expected = self.names().get(name).copied();
            expected.is_some() && File::open(self.folder.join(name)).and_then(digest_of).ok() != expected
        })
    }

    /// Frees a weight's space. What cannot be deleted now goes with the folder.
    pub fn discard(&self, weight: &Weight) {
        if self.names().contains_key(&weight.spec.name) {
            fs::remove_file(self.folder.join(&weight.spec.name)).ok();
        }
    }

    /// Waits until every file is on the disk, and gives the names and digests of all that were ever stored.
    pub fn sync(&self) -> Result<BTreeMap<String, u64>, Error> {
        let names = self.names().clone();
        for name in names.keys().filter(|name| self.folder.join(name).exists()) {
            self.with_file(name, |path| File::open(path)?.sync_all())?;
        }
        Ok(names)
    }

    fn names(&self) -> MutexGuard<'_, BTreeMap<String, u64>> {
        self.names.lock().expect("nothing panics under this lock")
    }

    fn with_file<T>(&self, name: &str, work: impl FnOnce(&PathBuf) -> io::Result<T>) -> Result<T, Error> {
        let path = self.folder.join(name);
        work(&path).map_err(|cause| Error::Stash { path, cause })
    }

    fn read<T>(&self, weight: &Weight, rest: impl FnOnce(&File, Header) -> io::Result<T>) -> Result<Option<T>, Error> {
        if !self.names().contains_key(&weight.spec.name) {
            return Ok(None);
        }
        self.with_file(&weight.spec.name, |path| {
            let file = File::open(path)?;
            let mut header = Header::default();
            file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0)?;
            rest(&file, header).map(Some)
        })
    }
}

fn input_divisor_name(Weight { spec, .. }: &Weight) -> String {
    format!("inputs.{}.{}", spec.site.layer.unwrap_or_default(), spec.role.name())
}

/// The digest by which a resumed calibration knows its files.
pub fn digest_of(file: impl Read) -> io::Result<u64> {
    let mut file = BufReader::with_capacity(READ_BYTES, file);
    let mut digest = XxHash3_64::new();
    while let chunk @ [_, ..] = file.fill_buf()? {
        digest.write(chunk);
        let read = chunk.len();
        file.consume(read);
    }
    Ok(digest.finish())
}

impl Overrides for Stash {
    fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Option<Band>, Error> {
        self.read(weight, |file, [place, ..]| {
            let form = if place == UNQUANTIZED {
                Form::of(weight)
            } else {
                Form::encoded(weight, *Format::ALL.get(place as usize).ok_or(io::ErrorKind::InvalidData)?)
            };
            let mut start = size_of::<Header>();
            let mut read = |component| {
                let range = form.range_in(component, &rows);
                let mut bytes = vec![0; range.len()];
                file.read_exact_at(&mut bytes, (start + range.start) as u64)?;
                start += form.range_in(component, &(0..form.matrix[0])).end;
                Ok::<_, io::Error>(bytes)
            };
            let data = read(Component::Codes)?;
            let scales = read(Component::GroupScales)?;
            Ok(Band::new(form, rows.clone(), Bytes::Made(data), scales))
        })
    }
}
