//! Every pod that could exist, as sets of namespaces, labels and addresses.
//!
//! The sets are kept in the shape of selectors with exceptions, so that they can be read out.

mod accounts;
mod end;
mod flows;
mod halves;
mod index;
mod labels;
mod names;
mod pods;
mod pool;
mod reading;
mod rules;
mod sample;
mod services;
mod statement;
mod tiers;
mod universe;
mod values;
mod words;

use std::cell::Cell;

pub use end::End;
pub use flows::Flows;
pub(crate) use halves::joined;
pub use names::{PortName, PortNames};
pub use sample::{Occupant, Sample};
pub(crate) use services::for_new_endpoints;
pub(crate) use statement::Statement;
pub(crate) use tiers::Tiers;
pub use universe::Universe;

/// Selectors can spell out any Boolean formula, so some inputs would take for ever.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TooIntricate;

/// How many sets one selector or peer may take.
const MOST_ALTERNATIVES: usize = 256;

fn few_enough<T>(alternatives: Vec<T>) -> Result<Vec<T>, TooIntricate> {
    if alternatives.len() <= MOST_ALTERNATIVES { Ok(alternatives) } else { Err(TooIntricate) }
}

/// The steps that are left. Counting them, and not seconds, gives every machine the same answer.
pub(crate) struct Budget(Cell<usize>);

impl Budget {
    /// How many tests for overlap count as one step.
    const GLANCES: usize = 64;

    pub fn of(steps: usize) -> Self {
        Self(Cell::new(steps.saturating_mul(Self::GLANCES)))
    }

    pub fn spend(&self, steps: usize) -> Result<(), TooIntricate> {
        self.take(steps * Self::GLANCES)
    }

    pub fn glance(&self) -> Result<(), TooIntricate> {
        self.take(1)
    }

    /// For work on sets of this many ranges.
    fn handle(&self, ranges: usize) -> Result<(), TooIntricate> {
        self.take(ranges.saturating_sub(Self::GLANCES) * 8)
    }

    fn take(&self, glances: usize) -> Result<(), TooIntricate> {
        let left = self.0.get().checked_sub(glances);
        self.0.set(left.unwrap_or(0));
        left.map(drop).ok_or(TooIntricate)
    }
}
