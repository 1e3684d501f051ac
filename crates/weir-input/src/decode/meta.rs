//! The `metadata` that every kind has.

use weir_model::{Key, Name, OwnerRef, Timestamp, WorkloadKind};

use super::context::Result;
use super::field::{Field, Known, known};
use crate::problem::quoted;

/// The top of an object that has a spec and a status.
pub const OBJECT: Known = known![apiVersion kind metadata spec status];
pub const METADATA: Known = known![
    name namespace labels annotations creationTimestamp resourceVersion uid generation
    ownerReferences managedFields generateName finalizers deletionTimestamp
    deletionGracePeriodSeconds selfLink
];

/// An object's `metadata`.
pub struct Meta<'a> {
    field: Field<'a>,
    pub name: Name,
    pub labels: Field<'a>,
    pub annotations: Field<'a>,
}

impl<'a> Meta<'a> {
    pub fn of(object: Field<'a>) -> Result<Self> {
        let field = object.get("metadata").object(METADATA)?;
        let name = match (object_name(field.get("name"))?, field.get("generateName").name()?) {
            (Some(name), _) => name,
            (None, Some(prefix)) => prefix.trim_end_matches('-').into(),
            (None, None) => {
                let diagnostic = field.diagnostic("this object has no name");
                return Err(diagnostic.help("add `name` under `metadata`"));
            }
        };
        let (labels, annotations) = (field.get("labels").map()?, field.get("annotations").map()?);
        Ok(Self { field, name, labels, annotations })
    }

    /// The key of a namespaced object.
    pub fn key(&self) -> Result<Key> {
        let namespace = match self.field.overrides_namespace() {
            true => None,
            false => object_name(self.field.get("namespace"))?,
        };
        let namespace = namespace.unwrap_or_else(|| self.field.default_namespace().into());
        Ok(Key::new(namespace, self.name.clone()))
    }

    pub fn created(&self) -> Result<Option<Timestamp>> {
        Ok(self.field.get("creationTimestamp").time()?.map(|time| time.as_second()))
    }

    pub fn uid(&self) -> Result<Option<&'a str>> {
        self.field.get("uid").written("a uid")
    }

    /// Anything but a plain yes leaves policies enforced.
    pub fn is_audited(&self) -> Result<bool> {
        let field = self.annotations.get("weir.dev/audit");
        let text = field.text()?;
        if let Some(odd) = text.filter(|text| !matches!(*text, "true" | "false")) {
            let message = format!("`weir.dev/audit` is {}, so nothing is audited", quoted(odd));
            field.warn(message, "write \"true\" or \"false\"");
        }
        Ok(text == Some("true"))
    }

    /// The checks that the annotation `weir.dev/ignore` names.
    pub fn silenced(&self) -> Result<Box<[Name]>> {
        Ok(check_names(self.annotations.get("weir.dev/ignore").text()?.unwrap_or_default()))
    }

    pub fn is_being_deleted(&self) -> bool {
        self.field.get("deletionTimestamp").is_present()
    }

    /// The controller, else the first owner, if that can be a workload.
    pub fn owner_ref(&self) -> Result<Option<OwnerRef>> {
        let owner_refs = self.field.get("ownerReferences").each(|owner_ref| {
            let owner_ref =
                owner_ref.object(known![apiVersion kind name uid controller blockOwnerDeletion])?;
            Ok(Some((owner_ref.get("controller").flag()? != Some(true), owner_ref)))
        })?;
        let Some(&(_, owner_ref)) = owner_refs.iter().min_by_key(|(bystander, _)| *bystander)
        else {
            return Ok(None);
        };
        let kind = owner_ref.get("kind").name()?.map(|kind| WorkloadKind::named(&kind));
        // No custom resource is read from a live cluster, so none is known to be a workload.
        if self.field.is_live() && kind.as_ref().is_some_and(WorkloadKind::is_custom) {
            return Ok(None);
        }
        Ok(owner_ref.get("name").name()?.map(|name| OwnerRef { kind, name }))
    }
}

/// The names in a value of `weir.dev/ignore`.
pub fn check_names(list: &str) -> Box<[Name]> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Name::new).collect()
}

fn object_name(field: Field<'_>) -> Result<Option<Name>> {
    let Some(name) = field.name()? else { return Ok(None) };
    let inner = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.');
    if name.len() > 253 || !name.bytes().all(inner) || name.trim_matches(['-', '.']) != name {
        field.warn(
            format!("the API server would refuse the name {}", quoted(&name)),
            "use lower-case letters, digits and `-`, with a letter or digit at each end",
        );
    }
    Ok(Some(name))
}
