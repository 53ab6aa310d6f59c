//! Tells, from the weights alone, that plain rounding has undone a fine-tune.
//!
//! A fine-tune of a quantized model lies near that model's grid. Rounding takes it back there, so its error is the
//! update itself, and far smaller than a trained weight's usually is.

use narrowcast_calibrate::near_grid_error;
use narrowcast_codec::Format;
use narrowcast_plan::{Action, Plan};
use narrowcast_writer::TensorRecord;

pub(super) fn lost_update_warning(plan: &Plan, tensors: &[TensorRecord]) -> Option<String> {
    let on_grid_errors = plan.model.weights.iter().zip(&plan.actions).filter_map(|(weight, action)| match action {
        Action::Encode(_, rule) => Some(weight.on_grid_error(*rule)),
        Action::Copy | Action::CopyCodes(_) | Action::Decode => None,
    });
    let on_grid_error = on_grid_errors.reduce(f64::max)?;
    let mut rounded = 0;
    let mut near_grid = Vec::new();
    for tensor in tensors.iter().filter(|tensor| tensor.relative_error > on_grid_error) {
        let Some(format) = Format::named(&tensor.format) else { continue };
        rounded += 1;
        if tensor.relative_error < near_grid_error(format) {
            near_grid.push(tensor);
        }
    }
    // A few tensors of any model may be near the grid by chance.
    let example = near_grid.first().filter(|_| 2 * near_grid.len() > rounded)?;
    Some(format!(
        "{} tensors, such as {}, lie just off the {} grid, as a fine-tune of a quantized base does. Rounding takes them back \
         to the base, and most of the update is lost. Pass --calibration with the fine-tune's data, or use a finer scheme",
        near_grid.len(),
        example.name,
        example.format
    ))
}
