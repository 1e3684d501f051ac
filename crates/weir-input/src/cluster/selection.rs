//! Which objects of each kind the agent asks for.

use itertools::Itertools;
use kube::api::{ApiResource, GroupVersionKind};
use weir_model::{Kind, Name};

use crate::PolicyKinds;
use crate::decode::{KINDS, KindRow, Resource, Watch};

/// The objects of one kind that a request asks for.
#[derive(Clone)]
pub struct Selection {
    pub row: &'static KindRow,
    pub resource: &'static Resource,
    pub labels: &'static str,
    pub fields: String,
    /// Whether to go on without them where the server lacks or forbids them.
    pub optional: bool,
}

impl Selection {
    /// All objects of each kind that a live cluster has, in the first of its [forms](Self::forms).
    pub fn all() -> impl Iterator<Item = Self> {
        Self::in_every_form().dedup_by(|a, b| a.resource.kind == b.resource.kind)
    }

    pub fn of(kind: Kind) -> Option<Self> {
        Self::all().find(|it| it.resource.kind == kind)
    }

    /// The same objects in each API group and version that may serve them, the best first.
    pub fn forms(&self) -> impl Iterator<Item = Self> + use<> {
        let this = self.clone();
        let same = Self::in_every_form().filter(move |it| it.resource.kind == this.resource.kind);
        let this = self.clone();
        same.map(move |Self { row, resource, .. }| Self { row, resource, ..this.clone() })
    }

    /// Itself, if it has no such form.
    pub fn in_form(&self, api_version: &str) -> Self {
        self.forms().find(|it| it.row.api_version == api_version).unwrap_or_else(|| self.clone())
    }

    pub fn in_every_form() -> impl Iterator<Item = Self> {
        KINDS.iter().filter_map(|row| {
            let resource = row.resource.as_ref().filter(|it| !matches!(it.watch, Watch::Off))?;
            Some(Self {
                row,
                resource,
                labels: "",
                fields: String::new(),
                optional: resource.optional,
            })
        })
    }

    pub fn group_and_version(&self) -> (&'static str, &'static str) {
        self.row.api_version.split_once('/').unwrap_or(("", self.row.api_version))
    }

    pub fn api_resource(&self) -> ApiResource {
        let (group, version) = self.group_and_version();
        let kind = GroupVersionKind::gvk(group, version, self.row.name);
        ApiResource::from_gvk_with_plural(&kind, self.resource.plural)
    }

    /// As kubectl takes it. A vendor's has its group, since Kubernetes may have its plural too.
    pub fn resource_name(&self) -> String {
        match self.is_discovered() {
            true => format!("{}.{}", self.resource.plural, self.group_and_version().0),
            false => self.resource.plural.into(),
        }
    }

    pub fn is_discovered(&self) -> bool {
        matches!(self.resource.watch, Watch::Discovered)
    }

    /// They are policies, or what policies refer to.
    pub fn is_policy(&self) -> bool {
        self.resource.kind.as_policy().is_some()
            || matches!(self.resource.watch, Watch::Discovered | Watch::OnDemand)
    }
}

/// What the agent follows all the time.
pub fn selections(options: &LiveOptions) -> Vec<Selection> {
    // Any node may be a policy's peer.
    let only_node = options.only_node.as_ref().filter(|_| !options.policy);
    let selection = |all: Selection| {
        Some(match (&all.resource.watch, only_node) {
            (Watch::Off | Watch::OnDemand, _) => return None,
            (Watch::All, _) | (Watch::Nodes, None) => all,
            (Watch::ForPolicy | Watch::Discovered, _) => options.policy.then_some(all)?,
            (Watch::Pods, _) => {
                let fields = format!("spec.nodeName={}", options.node.as_ref()?);
                // Services do not wait for what only redirects need.
                Selection { fields, optional: !options.policy, ..all }
            }
            (Watch::Nodes, Some(name)) => {
                Selection { fields: format!("metadata.name={name}"), ..all }
            }
            (&Watch::Labelled(labels), _) => Selection { labels, ..all },
        })
    };
    let is_redirect = |it: &Selection| {
        matches!(it.resource.kind, Kind::LocalRedirectPolicy | Kind::CiliumLocalRedirectPolicy)
    };
    let all =
        Selection::all().filter(|it| options.kinds.admits(it.resource.kind)).filter_map(selection);
    all.filter(|it| !(options.without_redirects && is_redirect(it))).collect()
}

/// The pods that can be peers on nodes other than `node`: those that are scheduled and not finished.
pub fn other_pods(node: &str, optional: bool) -> Option<Selection> {
    let fields = format!(
        "spec.nodeName!={node},spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    );
    Some(Selection { fields, optional, ..Selection::of(Kind::Pod)? })
}

/// The options that say which objects of a live cluster the agent watches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LiveOptions {
    /// Watch this Node alone, rather than all.
    pub only_node: Option<Name>,
    /// Follow this node's pods. For the others see [`Feed::want_all_pods`].
    pub node: Option<Name>,
    /// Follow what it takes to enforce policy: policies, Namespaces, and every Node, whatever
    /// `only_node` says.
    pub policy: bool,
    /// Whose kinds of policy to follow.
    pub kinds: PolicyKinds,
    /// Follow neither kind of redirect policy.
    pub without_redirects: bool,
    /// An earlier process has left its state, so the first lists must be no older than that.
    pub is_restart: bool,
}
