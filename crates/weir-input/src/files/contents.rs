//! How one text is read, and what comes of it.

use weir_model::Declaration;

use crate::Problem;
use crate::decode::Decoded;
use crate::omission::Omission;
use crate::variables::Variables;

pub(crate) const MAX_ERRORS: usize = 20;

/// What a text is read with.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    /// For objects that name none.
    pub namespace: String,
    /// For those that name one too, as Flux's `targetNamespace` is.
    pub overrides_namespace: bool,
    pub variables: Variables,
    /// Whether to fill [`Contents::json`].
    pub keeps_json: bool,
}

impl Settings {
    pub fn new(namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..Self::default() }
    }
}

/// All that one text holds.
#[derive(Default)]
pub(crate) struct Contents {
    pub decoded: Vec<Decoded>,
    pub declarations: Vec<Declaration>,
    pub warnings: Vec<Problem>,
    pub errors: Vec<Problem>,
    pub left_out: Vec<Omission>,
    /// Of objects of any kind.
    pub count: usize,
    /// The name and digest of each object that a release may take values from.
    pub inputs: Vec<(String, u64)>,
    /// The decoded objects of a rendered text. Two with the same name clash, unless they have the
    /// same digest.
    pub defined: Vec<(String, Option<u64>)>,
    /// The decoded objects, with their variables and namespaces filled in.
    pub json: Vec<String>,
}
