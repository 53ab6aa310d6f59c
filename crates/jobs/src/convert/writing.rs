//! Writes the shards that are missing, while their sources download.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Source;
use narrowcast_hub::LOOKAHEAD;
use narrowcast_writer::{Calibrated, Job, Settings, Space};
use sha2::{Digest, Sha256};

use crate::Error;
use crate::convert::calibrated::{Pass, Prepared, Resumed};
use crate::convert::watcher::Watcher;
use crate::convert::{ConvertOptions, ConvertReport, Progress};

pub(crate) struct Writing<'a> {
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
        report.reused_layers = resumed.as_ref().map_or(0, |resumed| resumed.layers() as u64);
        let private_folder = self.private_folder(job);
        self.check_space(job, space, private_folder.as_deref(), report.source_bytes)?;
        job.begin()?;
        loop {
            match self.pass(job, resumed, private_folder.clone())? {
                Pass::Again(next) => resumed = Some(next),
                Pass::Done(calibrated) => {
                    private_folder.and_then(|folder| fs::remove_dir_all(folder).ok());
                    return Ok(calibrated);
                }
            }
        }
    }

    /// Where downloads go that are not to stay in the cache.
    fn private_folder(&self, job: &Job) -> Option<PathBuf> {
        let ConvertOptions { output, part, drop_downloads, resources, .. } = self.options;
        let part = part.map(|part| format!("-{}-of-{}", part.index(), part.count())).unwrap_or_default();
        (*drop_downloads && self.source.is_online()).then(|| match &resources.scratch {
            Some(scratch) => scratch.join(scratch_name(output) + &part),
            None => job.state(&format!("downloads{part}")),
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
        if let Some((prepared, resumed)) =
            calibration.as_ref().filter(|(prepared, resumed)| prepared.runs_model(resumed))
        {
            start.total_bytes = prepared.work_from(resumed.layers());
            start.layer = resumed.layers() as u64;
            start.layers = prepared.layers() as u64;
            held = prepared.files_of_head();
        }
        let watcher = Watcher::new(self.source, held, start, self.progress);
        let files = job.sources().into_iter().map(|(file, _)| file.to_owned()).collect();
        let scratch = self.options.resources.scratch.as_deref();
        self.source.fetching(files, private_folder, || match calibration {
            Some((prepared, resumed)) => prepared.run(job, resumed, scratch, self.settings, &watcher),
            None => Ok(job.write(job.pending().len(), None, &watcher).map(|()| Pass::Done(None))?),
        })
    }
}

/// The same for a rerun, and different for conversions that share a scratch folder.
fn scratch_name(output: &Path) -> String {
    let absolute = output.canonicalize().unwrap_or_else(|_| output.to_owned());
    format!("narrowcast-{}", hex::encode(&Sha256::digest(absolute.as_os_str().as_encoded_bytes())[..8]))
}

/// The most that is on disk at once when used shards are dropped.
fn peak_downloads(job: &Job, source: &Source) -> u64 {
    let uses: Vec<_> = job.sources().into_iter().map(|(file, turns)| (source.missing_bytes(file), turns)).collect();
    let in_use = |turn| uses.iter().filter(|(_, turns)| turns.contains(&turn)).map(|(bytes, _)| bytes).sum::<u64>();
    let largest = uses.iter().map(|(bytes, _)| *bytes).max().unwrap_or(0);
    (0..job.pending().len()).map(in_use).max().unwrap_or(0) + LOOKAHEAD as u64 * largest
}
