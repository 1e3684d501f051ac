//! The lenient way in which declarations read a field.

use crate::decode::field::Field;
use crate::problem::is_unprintable;

/// A scalar that can be printed. It raises no warning, since the object's own decoder has.
pub fn word(field: Field<'_>) -> Option<&str> {
    field.written("").ok()?.filter(|text| !text.contains(is_unprintable))
}
