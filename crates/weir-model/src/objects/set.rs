use std::sync::Arc;

use crate::{Addresses, Key, Labels, Location, SetKind};

/// A labelled set of addresses that rules refer to: a network set or a CIDR group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressSet {
    pub kind: SetKind,
    pub key: Key,
    pub location: Location,
    pub labels: Labels,
    /// Shared with every rule that selects the set.
    pub addresses: Arc<Addresses>,
}
