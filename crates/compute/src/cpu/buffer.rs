//! The memory of matrices. A freed buffer serves the next matrix, since fresh pages cost a fault and zeroing each.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};

/// Enough for the temporaries of a batch of a small model. A large one spends its time in products anyway.
pub(super) const RECYCLED_BYTES: usize = 48 << 20;
/// The allocator reuses smaller buffers well by itself.
const FEWEST_RECYCLED_VALUES: usize = 1 << 14;
/// A buffer serves a matrix that is smaller by up to this fraction of it.
const SLACK_DIVISOR: usize = 8;

/// Freed buffers, the oldest first.
#[derive(Default)]
pub(super) struct Recycler(Mutex<VecDeque<Vec<f32>>>);

/// The values of a matrix.
pub struct Buffer {
    values: Vec<f32>,
    recycler: Arc<Recycler>,
}

impl Recycler {
    /// A buffer of so many values, which may be any.
    pub fn take(self: &Arc<Self>, count: usize) -> Buffer {
        let mut idle = self.idle();
        let fits = |values: &Vec<f32>| (count..=count + count / SLACK_DIVISOR).contains(&values.capacity());
        let recycled = idle.iter().rposition(fits).and_then(|newest| idle.remove(newest));
        drop(idle);
        let mut values = recycled.unwrap_or_else(|| vec![0.0; count]);
        values.resize(count, 0.0);
        self.adopt(values)
    }

    pub fn adopt(self: &Arc<Self>, values: Vec<f32>) -> Buffer {
        Buffer { values, recycler: self.clone() }
    }

    fn keep(&self, values: Vec<f32>) {
        let most_values = RECYCLED_BYTES / size_of::<f32>();
        if !(FEWEST_RECYCLED_VALUES..=most_values).contains(&values.capacity()) {
            return;
        }
        let mut idle = self.idle();
        idle.push_back(values);
        while idle.iter().map(Vec::capacity).sum::<usize>() > most_values {
            idle.pop_front();
        }
    }

    fn idle(&self) -> MutexGuard<'_, VecDeque<Vec<f32>>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

impl Buffer {
    pub(super) fn into_values(mut self) -> Vec<f32> {
        std::mem::take(&mut self.values)
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.recycler.keep(std::mem::take(&mut self.values));
    }
}
