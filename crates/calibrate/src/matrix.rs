//! Matrix arithmetic that is composed of a backend's operations.

use narrowcast_compute::{Backend, Matrix, View};

use crate::Error;

/// `to += factor * from`.
pub(crate) fn add_scaled<B: Backend>(backend: &B, to: &mut Matrix<B>, from: View<B>, factor: f32) -> Result<(), Error> {
    let rows = Vec::from_iter(0..from.rows);
    let factors = vec![factor; from.rows];
    Ok(backend.scatter_add(to, from, &rows, &factors)?)
}
