//! Chooses the folder that a job works in, and says what it finds there.

use std::path::Path;

use narrowcast_plan::Plan;

use crate::closing::planned_files;
use crate::destination::Occupant;
use crate::folder::{Folder, STATE};
use crate::receipt::Identity;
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
    let home = destination.claim(settings.part)?;
    let occupant = Occupant::of(home)?;
    let at_home = survey.run(home, &occupant)?;
    if let Some(objection) = &at_home.objection {
        survey.check_replaceable(home, &occupant)?;
        let may_replace = settings.overwrite || (is_gated && occupant.is_as_a_batch_left_it(home));
        if !may_replace {
            let remedy = match settings.part {
                Some(_) => "Give every part the same source, recipe and empty folder",
                None => "Pass --overwrite to replace it, or choose another folder",
            };
            return Err(Error::folder(&home.path, format!("{objection}. {remedy}")));
        }
    }
    if at_home.finished.is_some() && settings.part.is_none() && home.has(STATE) {
        home.clear_state()?;
    }
    let stays_home = at_home.finished.is_some() || (is_written_in_place(&at_home, &occupant) && !is_gated);
    if !stays_home && settings.part.is_some() {
        let problem = "is finished, and has lost files. Run the command without --part to restore them";
        return Err(Error::folder(&home.path, problem));
    }
    destination.accept(occupant);
    if stays_home {
        return Ok(Start { found: at_home, adopted: Vec::new() });
    }

    for failed in if is_gated { destination.failed_folders() } else { Vec::new() } {
        let found = survey.run(&failed, &Occupant::of(&failed)?)?;
        if found.finished.is_some() {
            destination.reuse(failed);
            return Ok(Start { found, adopted: Vec::new() });
        }
    }
    let candidate = destination.open_candidate()?;
    let found = survey.run(candidate, &Occupant::of(candidate)?)?;
    if found.finished.is_some() || (found.continues && found.objection.is_none()) {
        return Ok(Start { found, adopted: Vec::new() });
    }
    destination.clear_candidate()?;
    let adopted = at_home.receipts.iter().flatten().map(|receipt| receipt.file.name.clone()).collect();
    Ok(Start { found: Found { receipts: at_home.receipts, ..Found::nothing(0) }, adopted })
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
    Ok(if settings.overwrite { occupant.replacement(&folder, &planned_files(plan)) } else { Replacement::default() })
}
