//! The objects of several files, put together.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use weir_model::{Declaration, FlowTest, Key, Location, Object, Workload};

use super::contents::{Contents, MAX_ERRORS};
use crate::decode::{Context, Decoded};
use crate::syntax::digest;
use crate::{Culprit, Errors, Omission, Problem, Slip};

/// The objects of some files, in the order read. [`weir_model::complete::complete`] makes them a
/// cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifests {
    pub objects: Vec<Object>,
    pub workloads: Vec<Workload>,
    pub tests: Vec<FlowTest>,
    pub declarations: Vec<Declaration>,
    pub warnings: Vec<Problem>,
    pub left_out: Vec<Omission>,
    /// How many objects there were, of any kind.
    pub count: usize,
}

#[derive(Default)]
pub(crate) struct Gathered {
    manifests: Manifests,
    pub(crate) errors: Vec<Problem>,
    /// A digest of the objects of each name that a release may take values from.
    inputs: HashMap<String, u64>,
    objects: HashMap<(weir_model::Kind, Key), usize>,
    workloads: HashMap<(weir_model::WorkloadKind, Key), usize>,
}

impl Gathered {
    pub(crate) fn add_file(&mut self, contents: Contents) {
        self.errors.extend(contents.errors);
        self.manifests.left_out.extend(contents.left_out);
        self.manifests.count += contents.count;
        for (name, digest) in contents.inputs {
            let sum = self.inputs.entry(name).or_default();
            *sum = sum.wrapping_add(digest);
        }
        self.manifests.declarations.extend(contents.declarations);
        contents.warnings.into_iter().for_each(|warning| self.warn(warning));
        contents.decoded.into_iter().for_each(|decoded| self.add(decoded));
    }

    pub(crate) fn finish(mut self) -> Result<Manifests, Errors> {
        self.errors.truncate(MAX_ERRORS);
        for omission in &mut self.manifests.left_out {
            let inputs = Vec::from_iter(omission.inputs.iter().map(|name| self.inputs.get(name)));
            omission.digest = digest((omission.digest, inputs));
        }
        if self.errors.is_empty() { Ok(self.manifests) } else { Err(Errors(self.errors)) }
    }

    fn add(&mut self, decoded: Decoded) {
        let (what, earlier, later) = match decoded {
            Decoded::Nothing => return,
            Decoded::Test(test) => return self.manifests.tests.push(test),
            Decoded::Object(object) => {
                let (id, later) = ((object.kind(), object.key()), location(&object));
                let all = &mut self.manifests.objects;
                // Many apps bring their Namespace along, and nothing is lost if they agree.
                if let Object::Namespace(new) = &object
                    && let Some(Object::Namespace(old)) = self.objects.get(&id).map(|&at| &all[at])
                    && (&old.labels, old.audit) == (&new.labels, new.audit)
                {
                    return;
                }
                let Some(old) = put(&mut self.objects, all, id, object) else { return };
                (format!("{} {}", old.kind().name(), old.key()), location(&old), later)
            }
            Decoded::Workload(workload) => {
                let id = (workload.kind.clone(), workload.template.key.clone());
                let (all, later) =
                    (&mut self.manifests.workloads, workload.template.location.clone());
                let Some(old) = put(&mut self.workloads, all, id, *workload) else { return };
                (format!("{} {}", old.kind.name(), old.template.key), old.template.location, later)
            }
        };
        let culprit =
            Arc::new(Culprit { object: what.replacen(' ', "/", 1), silenced: Vec::new() });
        let warning = Problem::new(format!("{what} is also defined at {earlier}")).at(later);
        let warning = Problem { slip: Slip::Overwritten, ..warning.about(&culprit) };
        self.warn(
            warning.help("this one replaces it, as with `kubectl apply`; remove or rename one"),
        );
    }

    fn warn(&mut self, warning: Problem) {
        let warnings = &mut self.manifests.warnings;
        match warnings.len() {
            ..Context::MAX_WARNINGS => warnings.push(warning),
            Context::MAX_WARNINGS => warnings.push(Problem::new("further warnings are not shown")),
            _ => {}
        }
    }
}

/// Adds `value`, or puts it in the place of the earlier one with its id and returns that.
fn put<I: Hash + Eq, T>(
    index: &mut HashMap<I, usize>,
    all: &mut Vec<T>,
    id: I,
    value: T,
) -> Option<T> {
    match index.entry(id) {
        Entry::Occupied(at) => Some(std::mem::replace(&mut all[*at.get()], value)),
        Entry::Vacant(at) => {
            at.insert(all.len());
            all.push(value);
            None
        }
    }
}

fn location(object: &Object) -> Location {
    match object {
        Object::Node(node) => node.location.clone(),
        Object::Pod(pod) => pod.location.clone(),
        Object::Service(service) => service.location.clone(),
        Object::EndpointSlice(slice) => slice.location.clone(),
        Object::ServiceCidr(cidr) => cidr.location.clone(),
        Object::Namespace(namespace) => namespace.location.clone(),
        Object::Policy(policy) => policy.location.clone(),
        Object::WrittenPolicy(policy) => policy.location.clone(),
        Object::Tier(tier) => tier.location.clone(),
        Object::AddressSet(set) => set.location.clone(),
        Object::ServiceAccount(account) => account.location.clone(),
        Object::RedirectPolicy(policy) => policy.location.clone(),
    }
}
