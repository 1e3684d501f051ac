//! What every decoder is given, and what it returns.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use weir_model::{FlowTest, Location, Object, Workload};

use crate::places::Places;
use crate::problem::Diagnostic;
use crate::syntax::Mark;

pub(super) type Result<T, E = Diagnostic> = std::result::Result<T, E>;

/// The result of decoding one manifest.
pub enum Decoded {
    Object(Object),
    Workload(Box<Workload>),
    Test(FlowTest),
    /// Nothing that decides a flow, such as a slice of host names.
    Nothing,
}

/// The context of a decoder: where its objects come from, and the warnings that they have raised.
#[derive(Default)]
pub struct Context<'a> {
    /// `None` for a live cluster.
    pub(super) file: Option<Arc<str>>,
    /// For objects that name none.
    pub(super) namespace: &'a str,
    pub(super) warnings: RefCell<Vec<Diagnostic>>,
    pub(super) salvaging: bool,
    /// Whether `namespace` is also for objects that name another.
    pub(super) overrides_namespace: bool,
    pub(super) places: Option<&'a Places>,
    /// The scalars that were read although a variable in them has no value.
    pub(super) unresolved: RefCell<Vec<(Mark, String)>>,
    /// How many warnings there have been.
    pub(super) raised: Cell<usize>,
}

impl<'a> Context<'a> {
    /// More warnings than anyone reads. Past it, hostile input costs no more memory.
    pub const MAX_WARNINGS: usize = 1000;

    pub fn new(file: Option<Arc<str>>, namespace: &'a str) -> Self {
        Self { file, namespace, ..Self::default() }
    }

    /// For a text that a tool has made, or will apply in a namespace of its choice.
    pub fn rendered(self, places: Option<&'a Places>, overrides_namespace: bool) -> Self {
        Self { places, overrides_namespace, ..self }
    }

    pub fn locate(&self, mark: Mark, is_collection: bool) -> Location {
        match (self.places, &self.file) {
            (Some(places), _) => places.get(mark.line, is_collection),
            (None, Some(file)) => Location::new(file.clone(), mark.line),
            (None, None) => Location::default(),
        }
    }

    /// The warnings and the unresolved scalars since the last call.
    pub fn drain(&self) -> (Vec<Diagnostic>, Vec<(Mark, String)>) {
        (self.warnings.take(), self.unresolved.take())
    }

    pub fn into_warnings(self) -> Vec<Diagnostic> {
        self.warnings.into_inner()
    }

    pub(super) fn takes_warnings(&self) -> bool {
        self.raised.get() <= Self::MAX_WARNINGS
    }

    pub(super) fn warn(&self, diagnostic: impl FnOnce() -> Diagnostic) {
        if self.takes_warnings() {
            let diagnostic = diagnostic();
            self.raised.update(|count| count + 1);
            self.warnings.borrow_mut().push(diagnostic);
        }
    }
}
