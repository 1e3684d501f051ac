//! Internal to weir.
