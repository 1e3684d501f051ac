//! Which objects of each kind the agent asks for.

use kube::api::{ApiResource, GroupVersionKind};
use weir_model::{Kind, Name};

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
    /// All objects of each kind that a live cluster has.
    pub fn all() -> impl Iterator<Item = Self> {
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

    pub fn is_policy(&self) -> bool {
        self.resource.kind.as_policy().is_some()
    }
}

/// What the agent follows all the time.
pub fn selections(options: &LiveOptions) -> Vec<Selection> {
    // Any node may be a policy's peer.
    let only_node = options.only_node.as_ref().filter(|_| !options.policy);
    let selection = |all: Selection| {
        Some(match (&all.resource.watch, only_node) {
            (Watch::Off, _) => return None,
            (Watch::All, _) | (Watch::Nodes, None) => all,
            (Watch::ForPolicy, _) => options.policy.then_some(all)?,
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
    let all = Selection::all().filter_map(selection);
    all.filter(|it| !(options.without_redirects && is_redirect(it))).collect()
}

/// The pods that can be peers on nodes other than `node`: those that are scheduled and not finished.
pub fn other_pods(node: &str, optional: bool) -> Option<Selection> {
    let fields = format!(
        "spec.nodeName!={node},spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    );
    Some(Selection {
        fields,
        optional,
        ..Selection::all().find(|it| it.resource.kind == Kind::Pod)?
    })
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
    /// Follow neither kind of redirect policy.
    pub without_redirects: bool,
    /// An earlier process has left its state, so the first lists must be no older than that.
    pub is_restart: bool,
}
