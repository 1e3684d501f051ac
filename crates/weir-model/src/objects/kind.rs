//! The kinds of API object, by which output names them.

use strum::{IntoStaticStr, VariantArray};

/// The kinds that a [`Cluster`](crate::Cluster) holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, IntoStaticStr, VariantArray)]
pub enum Kind {
    Node,
    Pod,
    Service,
    EndpointSlice,
    #[strum(serialize = "ServiceCIDR")]
    ServiceCidr,
    Namespace,
    NetworkPolicy,
    ClusterNetworkPolicy,
    AdminNetworkPolicy,
    BaselineAdminNetworkPolicy,
    LocalRedirectPolicy,
    CiliumLocalRedirectPolicy,
    ServiceAccount,
    Tier,
    #[strum(serialize = "CiliumCIDRGroup")]
    CiliumCidrGroup,
    NetworkSet,
    GlobalNetworkSet,
    CiliumNetworkPolicy,
    CiliumClusterwideNetworkPolicy,
    #[strum(serialize = "NetworkPolicy.projectcalico.org")]
    CalicoNetworkPolicy,
    GlobalNetworkPolicy,
    StagedNetworkPolicy,
    StagedGlobalNetworkPolicy,
    StagedKubernetesNetworkPolicy,
    HostEndpoint,
    Profile,
}

impl Kind {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// As the API spells it, and with its group as kubectl takes it if another kind has its name.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn as_set(self) -> Option<SetKind> {
        SetKind::VARIANTS.iter().copied().find(|&kind| Self::from(kind) == self)
    }

    pub fn as_policy(self) -> Option<PolicyKind> {
        PolicyKind::VARIANTS.iter().copied().find(|&kind| Self::from(kind) == self)
    }

    pub fn as_redirect(self) -> Option<RedirectKind> {
        RedirectKind::VARIANTS.iter().copied().find(|&kind| Self::from(kind) == self)
    }
}

impl From<RedirectKind> for Kind {
    fn from(kind: RedirectKind) -> Self {
        match kind {
            RedirectKind::Cilium => Self::CiliumLocalRedirectPolicy,
            RedirectKind::Weir => Self::LocalRedirectPolicy,
        }
    }
}

impl From<PolicyKind> for Kind {
    fn from(kind: PolicyKind) -> Self {
        match kind {
            PolicyKind::Network => Self::NetworkPolicy,
            PolicyKind::Cluster => Self::ClusterNetworkPolicy,
            PolicyKind::Admin => Self::AdminNetworkPolicy,
            PolicyKind::BaselineAdmin => Self::BaselineAdminNetworkPolicy,
            PolicyKind::Cilium => Self::CiliumNetworkPolicy,
            PolicyKind::CiliumClusterwide => Self::CiliumClusterwideNetworkPolicy,
            PolicyKind::Calico => Self::CalicoNetworkPolicy,
            PolicyKind::CalicoGlobal => Self::GlobalNetworkPolicy,
            PolicyKind::Staged => Self::StagedNetworkPolicy,
            PolicyKind::StagedGlobal => Self::StagedGlobalNetworkPolicy,
            PolicyKind::StagedKubernetes => Self::StagedKubernetesNetworkPolicy,
            PolicyKind::HostEndpoint => Self::HostEndpoint,
            PolicyKind::Profile => Self::Profile,
        }
    }
}

/// The API kind that a policy was written as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, VariantArray)]
pub enum PolicyKind {
    #[default]
    Network,
    Cluster,
    Admin,
    BaselineAdmin,
    Cilium,
    CiliumClusterwide,
    Calico,
    CalicoGlobal,
    Staged,
    StagedGlobal,
    StagedKubernetes,
    /// This and `Profile` never give a policy, only caveats.
    HostEndpoint,
    Profile,
}

impl PolicyKind {
    /// Whether it has a `priority`, whose ties its API leaves open.
    pub fn has_priority(self) -> bool {
        matches!(self, Self::Cluster | Self::Admin | Self::BaselineAdmin)
    }

    /// What stands for it in a [`Rank`](crate::Rank). Priorities tie by the name alone.
    pub(crate) fn name_in_ties(self) -> Option<&'static str> {
        (!self.has_priority()).then(|| match Kind::from(self).name() {
            "NetworkPolicy" => "KubernetesNetworkPolicy",
            name => name.trim_end_matches(".projectcalico.org"),
        })
    }
}

/// The API kind that a set of addresses was written as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, VariantArray)]
pub enum SetKind {
    CiliumGroup,
    Calico,
    CalicoGlobal,
}

impl From<SetKind> for Kind {
    fn from(kind: SetKind) -> Self {
        match kind {
            SetKind::CiliumGroup => Self::CiliumCidrGroup,
            SetKind::Calico => Self::NetworkSet,
            SetKind::CalicoGlobal => Self::GlobalNetworkSet,
        }
    }
}

/// A pattern for the kinds whose objects are [`WrittenPolicy`](crate::WrittenPolicy)s.
macro_rules! written_kinds {
    () => {
        Kind::CiliumNetworkPolicy
            | Kind::CiliumClusterwideNetworkPolicy
            | Kind::CalicoNetworkPolicy
            | Kind::GlobalNetworkPolicy
            | Kind::StagedNetworkPolicy
            | Kind::StagedGlobalNetworkPolicy
            | Kind::StagedKubernetesNetworkPolicy
            | Kind::HostEndpoint
            | Kind::Profile
    };
}
pub(crate) use written_kinds;

/// The API kind that a redirect policy was written as. They sort by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, VariantArray)]
pub enum RedirectKind {
    Cilium,
    #[default]
    Weir,
}
