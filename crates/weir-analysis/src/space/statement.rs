//! The smallest part of a policy that the search works on.

use std::rc::Rc;

use weir_model::Name;

use super::end::Who;
use super::names::PortName;
use crate::{Citation, Ports};

/// The flows that a statement matches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub subject: Rc<Who>,
    pub peer: Rc<Who>,
    pub ports: Ports,
    pub port_name: Option<PortName>,
    /// The port has none of these names.
    pub not_named: Box<[Name]>,
}

/// One peer of a rule, with its numbered ports or with one named port. Or a policy's isolation.
#[derive(Clone)]
pub(crate) struct Statement<'a> {
    pub scope: Scope,
    pub line: Citation<'a>,
    /// Its peer is a matter of addresses alone.
    pub(super) is_block: bool,
    /// How many blocks it stands for beside that of its line.
    pub more_blocks: usize,
}
