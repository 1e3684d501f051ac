//! Whose kinds of policy count.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use weir_model::Kind;

/// An author of kinds of policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Author {
    Kubernetes,
    Cilium,
    Calico,
}

const AUTHORS: [(&str, Author); 3] =
    [("kubernetes", Author::Kubernetes), ("cilium", Author::Cilium), ("calico", Author::Calico)];

/// The value of `--policy-kinds`: the authors whose kinds are read. The default is all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PolicyKinds {
    is_left_out: [bool; AUTHORS.len()],
}

impl PolicyKinds {
    /// True as well for a kind that has nothing to do with policy.
    pub fn admits(self, kind: Kind) -> bool {
        author(kind).is_none_or(|author| !self.is_left_out[author as usize])
    }

    /// The words of the flag.
    pub fn words(self) -> impl Iterator<Item = &'static str> {
        AUTHORS.into_iter().filter(move |it| !self.is_left_out[it.1 as usize]).map(|it| it.0)
    }
}

/// The word that `--policy-kinds` has for the author of `kind`.
pub fn word_for(kind: Kind) -> Option<&'static str> {
    author(kind).map(|author| AUTHORS[author as usize].0)
}

fn author(kind: Kind) -> Option<Author> {
    match kind {
        Kind::NetworkPolicy
        | Kind::ClusterNetworkPolicy
        | Kind::AdminNetworkPolicy
        | Kind::BaselineAdminNetworkPolicy => Some(Author::Kubernetes),
        Kind::CiliumNetworkPolicy
        | Kind::CiliumClusterwideNetworkPolicy
        | Kind::CiliumCidrGroup => Some(Author::Cilium),
        // Only Calico's selectors read the labels of a service account.
        Kind::ServiceAccount
        | Kind::Tier
        | Kind::NetworkSet
        | Kind::GlobalNetworkSet
        | Kind::CalicoNetworkPolicy
        | Kind::GlobalNetworkPolicy
        | Kind::StagedNetworkPolicy
        | Kind::StagedGlobalNetworkPolicy
        | Kind::StagedKubernetesNetworkPolicy
        | Kind::HostEndpoint
        | Kind::Profile => Some(Author::Calico),
        Kind::Node
        | Kind::Pod
        | Kind::Service
        | Kind::EndpointSlice
        | Kind::ServiceCidr
        | Kind::Namespace
        | Kind::LocalRedirectPolicy
        | Kind::CiliumLocalRedirectPolicy => None,
    }
}

impl FromStr for PolicyKinds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut is_left_out = [true; AUTHORS.len()];
        for word in text.split(',').map(str::trim) {
            let known = AUTHORS.iter().find(|it| it.0.eq_ignore_ascii_case(word));
            let known = known.ok_or("write one or more of kubernetes, cilium and calico")?;
            is_left_out[known.1 as usize] = false;
        }
        Ok(Self { is_left_out })
    }
}

impl fmt::Display for PolicyKinds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.words().format(",").fmt(f)
    }
}
