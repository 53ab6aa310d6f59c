//! Chooses the folder that a job works in, and says what it finds there.

use std::path::Path;

use narrowcast_plan::Plan;

use crate::closing::planned_files;
use crate::destination::Occupant;
use crate::folder::Folder;
use crate::folder::names::STATE;
use crate::identity::Identity;
use crate::resume::{Found, Survey};
use crate::{CalibrationRecord, Destination, Error, Replacement, Settings};

/// Where a job starts.
pub(crate) struct Start {
    pub found: Found,
    /// The sound shards of the output folder that the candidate is to get, rather than have them written again.
    pub adopted: Vec<String>,
}

/// Claims the destination. Its checkpoint, if it has one, is not touched.
pub(crate) fn start(survey: &Survey, destination: &mut Destination, settings: Settings) -> Result<Start, Error> {
    let is_gated = destination.is_gated;
    let output = destination.claim(settings.part)?;
    let occupant = Occupant::of(output)?;
    let in_output = survey.run(output, &occupant)?;
    if let Some(objection) = &in_output.objection {
        survey.check_replaceable(output, &occupant)?;
        let may_replace = settings.overwrite || (is_gated && occupant.is_a_batch_release(output));
        if !may_replace {
            let remedy = match settings.part {
                Some(_) => "Give every part the same source, recipe and empty folder",
                None => "Pass --overwrite to replace it, or choose another folder",
            };
            return Err(Error::folder(&output.path, format!("{objection}. {remedy}")));
        }
    }
    if in_output.finished.is_some() && settings.part.is_none() && output.has(STATE) {
        // A run was killed between writing the config and clearing its working state.
        output.clear_state()?;
    }
    let stays_in_place = in_output.finished.is_some() || (is_written_in_place(&in_output, &occupant) && !is_gated);
    if !stays_in_place && settings.part.is_some() {
        let problem = "is finished, and has lost files. Run the command without --part to restore them";
        return Err(Error::folder(&output.path, problem));
    }
    destination.accept(occupant);
    if stays_in_place {
        return Ok(Start { found: in_output, adopted: Vec::new() });
    }
    if is_gated && let Some(found) = reuse_failed_candidate(survey, destination)? {
        return Ok(Start { found, adopted: Vec::new() });
    }
    start_in_candidate(survey, destination, in_output)
}

/// A candidate that missed its gate is not converted again, if it is this very conversion.
fn reuse_failed_candidate(survey: &Survey, destination: &mut Destination) -> Result<Option<Found>, Error> {
    for failed in destination.failed_folders() {
        let found = survey.run(&failed, &Occupant::of(&failed)?)?;
        if found.finished.is_some() {
            destination.reuse(failed);
            return Ok(Some(found));
        }
    }
    Ok(None)
}

/// Continues the candidate if it is this conversion's. Otherwise it starts with the output folder's sound shards.
fn start_in_candidate(survey: &Survey, destination: &mut Destination, in_output: Found) -> Result<Start, Error> {
    let candidate = destination.open_candidate()?;
    let found = survey.run(candidate, &Occupant::of(candidate)?)?;
    if found.finished.is_some() || (found.continues && found.objection.is_none()) {
        return Ok(Start { found, adopted: Vec::new() });
    }
    destination.clear_candidate()?;
    let adopted = in_output.receipts.iter().flatten().map(|receipt| receipt.file.name.clone()).collect();
    let found = Found { objection: None, receipts: in_output.receipts, continues: false, finished: None };
    Ok(Start { found, adopted })
}

/// Whether the folder holds nothing, or this very conversion unfinished.
fn is_written_in_place(found: &Found, occupant: &Occupant) -> bool {
    found.objection.is_none() && occupant.manifest.is_none()
}

/// What a job would do to the files in `output`, for a dry run. It hashes them only under `--overwrite`.
pub fn preview(
    plan: &Plan,
    source_name: String,
    calibration: Option<CalibrationRecord>,
    output: &Path,
    settings: Settings,
) -> Result<Replacement, Error> {
    let folder = Folder::view(output);
    if !output.is_dir() {
        return Ok(Replacement::default());
    }
    let occupant = Occupant::of(&folder)?;
    if !settings.overwrite && (occupant.manifest.is_some() || occupant.started.is_some()) {
        return Ok(Replacement::default());
    }
    let identity = Identity::new(plan, source_name, calibration)?;
    let survey = Survey { plan, shards: settings.shards(plan), is_part: settings.part.is_some(), identity: &identity };
    let found = survey.run(&folder, &occupant)?;
    if found.finished.is_some() || is_written_in_place(&found, &occupant) {
        return Ok(Replacement::default());
    }
    survey.check_replaceable(&folder, &occupant)?;
    if !settings.overwrite {
        return Ok(Replacement::default());
    }
    Ok(occupant.replacement(&folder, &planned_files(plan)))
}
