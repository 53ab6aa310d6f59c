//! Writes the shards that are missing, while their sources download.

use std::fs;
use std::path::{Path, PathBuf};

use narrowcast_hub::LOOKAHEAD;
use narrowcast_writer::{Calibrated, Job, Settings, Space};
use sha2::{Digest, Sha256};

use super::calibrated::{Pass, Prepared, Resumed};
use super::watcher::Watcher;
use super::{ConvertOptions, ConvertReport, Progress};
use crate::{Error, Source};

/// How much of the hash of the output's path goes into the name of its scratch folder.
const SCRATCH_HASH_BYTES: usize = 8;

pub(super) struct Writing<'a> {
    pub source: &'a Source,
    pub options: &'a ConvertOptions,
    pub settings: Settings<'a>,
    pub prepared: Option<&'a Prepared<'a>>,
    pub progress: &'a (dyn Fn(Progress) + Sync),
}

impl Writing<'_> {
    /// `space` has what a calibration needs.
    pub fn run(&self, job: &mut Job, space: Space, report: &mut ConvertReport) -> Result<Option<Calibrated>, Error> {
        let mut resumed = self.prepared.map(|prepared| prepared.resume(job, self.settings)).transpose()?;
        let shards = report.part.as_ref().map_or(report.shards, |part| part.shards.len() as u64);
        report.reused_shards = shards - job.pending().len() as u64;
        report.reused_layers = resumed.as_ref().map_or(0, |start| start.layers() as u64);
        let private_folder = self.private_folder(job);
        self.check_space(job, space, private_folder.as_deref(), report.source_bytes)?;
        job.begin()?;
        loop {
            match self.pass(job, resumed, private_folder.clone())? {
                Pass::Again(next) => resumed = Some(next),
                Pass::Done(calibrated) => {
                    if let Some(folder) = private_folder {
                        fs::remove_dir_all(folder).ok();
                    }
                    return Ok(calibrated);
                }
            }
        }
    }

    /// Where downloads go that are not to stay in the cache.
    fn private_folder(&self, job: &Job) -> Option<PathBuf> {
        let ConvertOptions { output, part, drop_downloads, resources, .. } = self.options;
        if !drop_downloads || !self.source.is_online() {
            return None;
        }
        let suffix = part.map(|own| format!("-{}-of-{}", own.index(), own.count())).unwrap_or_default();
        Some(match &resources.scratch {
            Some(scratch) => scratch.join(scratch_name(output) + &suffix),
            None => job.state(&format!("downloads{suffix}")),
        })
    }

    fn download_bytes(&self, job: &Job) -> u64 {
        job.sources().into_iter().map(|(file, _)| self.source.missing_bytes(file)).sum()
    }

    fn check_space(
        &self,
        job: &Job,
        mut space: Space,
        private_folder: Option<&Path>,
        source_bytes: u64,
    ) -> Result<(), Error> {
        let download_bytes = self.download_bytes(job);
        space.add(job.path(), job.growth())?;
        // A calibration holds a whole layer's files at once.
        let layer_bytes = self.prepared.map_or(0, |prepared| source_bytes / prepared.layers() as u64);
        match private_folder {
            Some(folder) => space.add(folder, (peak_downloads(job, self.source) + layer_bytes).min(download_bytes))?,
            None => space.add(&self.source.root, download_bytes)?,
        }
        let advice = if download_bytes > 0 && private_folder.is_none() {
            "Free some, or pass --drop-downloads"
        } else if job.path() != self.options.output {
            "Free some: whatever the output folder holds stays until the new checkpoint is whole"
        } else {
            "Free some, or choose another place"
        };
        Ok(space.check(advice)?)
    }

    /// One pass over the source. A second follows only if calibration is rejected.
    fn pass(&self, job: &mut Job, resumed: Option<Resumed>, private_folder: Option<PathBuf>) -> Result<Pass, Error> {
        let calibration = self.prepared.zip(resumed);
        let mut start = Progress {
            done_bytes: 0,
            total_bytes: job.source_bytes(),
            download_bytes: self.download_bytes(job),
            layer: 0,
            layers: 0,
        };
        let mut held = Vec::new();
        if let Some((prepared, resumed)) = &calibration
            && prepared.runs_model(resumed)
        {
            start.total_bytes = prepared.bytes_to_quantize_from(resumed.layers());
            start.layer = resumed.layers() as u64;
            start.layers = prepared.layers() as u64;
            held = prepared.files_outside_layers();
        }
        let watcher = Watcher::new(self.source, held, start, self.progress);
        let files = job.sources().into_iter().map(|(file, _)| file.to_owned()).collect();
        let scratch = self.options.resources.scratch.as_deref();
        self.source.fetching(files, private_folder, || match calibration {
            Some((prepared, resumed)) => prepared.run(job, resumed, scratch, self.settings, &watcher),
            None => {
                job.write(job.pending().len(), None, &watcher)?;
                Ok(Pass::Done(None))
            }
        })
    }
}

/// The same for a rerun, and different for conversions that share a scratch folder.
fn scratch_name(output: &Path) -> String {
    let absolute = output.canonicalize().unwrap_or_else(|_| output.to_owned());
    let hash = Sha256::digest(absolute.as_os_str().as_encoded_bytes());
    format!("narrowcast-{}", hex::encode(&hash[..SCRATCH_HASH_BYTES]))
}

/// The most that is on disk at once when used shards are dropped: the files in use, and those that are fetched ahead.
fn peak_downloads(job: &Job, source: &Source) -> u64 {
    let mut bytes_during_shard = vec![0; job.pending().len()];
    let mut largest_file = 0;
    for (file, readers) in job.sources() {
        let bytes = source.missing_bytes(file);
        largest_file = largest_file.max(bytes);
        for (shard, in_use) in bytes_during_shard.iter_mut().enumerate() {
            if readers.contains(&shard) {
                *in_use += bytes;
            }
        }
    }
    bytes_during_shard.into_iter().max().unwrap_or(0) + LOOKAHEAD as u64 * largest_file
}
