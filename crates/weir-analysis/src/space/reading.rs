//! Reads selectors and peers as sets of possible pods and hosts. One with alternatives or negations
//! becomes several sets, which may overlap.

use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use weir_model::{
    Cluster, Located, Name, Namespace, Namespaces, Operator, Peer, PodSelector, Rule, Selector,
    Term,
};

use super::end::Who;
use super::labels::LabelSet;
use super::pods::{Homes, Pods, Role};
use super::universe::{SERVICE, Universe};
use super::values::Values;
use super::{MOST_ALTERNATIVES, TooIntricate, few_enough};
use crate::Addresses;
use crate::peers::{Holder, without_made_up_pods};

type Parts = Result<Vec<Pods>, TooIntricate>;

/// The possible pods that a selector matches.
pub(crate) struct Selected(Vec<Pods>);

impl Selected {
    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().any(|ours| other.0.iter().any(|theirs| ours.meets(theirs)))
    }

    pub(super) fn subjects(&self) -> Vec<Rc<Who>> {
        let who = |pods: &Pods| Who { pods: Some(pods.clone()), addresses: Addresses::default() };
        self.0.iter().map(who).map(Rc::new).collect()
    }
}

/// Without those that another holds.
fn pruned(parts: impl Iterator<Item = Pods>) -> Parts {
    let mut kept = Vec::<Pods>::new();
    for part in parts {
        if !kept.iter().any(|wider| part.is_within(wider)) {
            kept.retain(|narrower| !narrower.is_within(&part));
            kept.push(part);
            kept = few_enough(kept)?;
        }
    }
    Ok(kept)
}

fn both(ours: &[Pods], theirs: &[Pods]) -> Parts {
    // They are counted first, since to prune them costs the square of their number.
    let pairs = ours.iter().cartesian_product(theirs).filter_map(|(a, b)| a.and(b));
    pruned(few_enough(pairs.take(MOST_ALTERNATIVES + 1).collect())?.into_iter())
}

fn labelled(part: &Pods, labels: &LabelSet) -> Option<Pods> {
    let labels = part.labels.and(labels)?;
    Some(Pods { homes: part.homes.clone(), labels, addresses: part.addresses.clone() })
}

impl Universe {
    pub(crate) fn selected(&self, cluster: &Cluster, selector: &PodSelector) -> Selected {
        let all = std::slice::from_ref(self.all(Role::Pod));
        let parts = self.matching(all, cluster, selector);
        Selected(parts.unwrap_or_else(|_| self.roughly(all, Peer::Pods(selector.clone()))))
    }

    /// Those of `selected` that match one of `wanted`.
    pub(super) fn narrowed(
        &self,
        cluster: &Cluster,
        selected: &Selected,
        wanted: &[Located<Peer>],
    ) -> Selected {
        let each = wanted.iter().map(|peer| self.within(selected.0.clone(), cluster, &peer.value));
        let parts = each.flatten_ok().try_collect().and_then(|all: Vec<_>| pruned(all.into_iter()));
        let wanted = || Vec::from_iter(wanted.iter().map(|it| &it.value));
        Selected(parts.unwrap_or_else(|_| self.roughly(&selected.0, format!("{:?}", wanted()))))
    }

    /// Whom the peers of `rule` match, each with the position of its peer.
    pub(super) fn peers(&self, cluster: &Cluster, rule: &Rule) -> Vec<(usize, Who)> {
        let Some(peers) = &rule.peers else {
            return self.anyone().iter().map(|who| (0, Who::clone(who))).collect();
        };
        let mut all = Vec::new();
        let host = |pods| Who { pods: Some(pods), addresses: Addresses::default() };
        for (at, Located { value: peer, .. }) in peers.iter().enumerate() {
            let parts = match peer.as_pods() {
                Some(selector) => self.selected(cluster, selector).0,
                None => (self.within(self.everyone.clone(), cluster, peer))
                    .unwrap_or_else(|_| self.roughly(&self.everyone, peer)),
            };
            let mut whos = Vec::from_iter(parts.into_iter().map(host));
            let addresses = self.blocks.of(cluster, peer, Holder::Other);
            match whos.iter_mut().find(|who| who.role() == Role::Pod) {
                Some(first) => first.addresses = addresses,
                None if addresses.is_empty() => {}
                None => whos.insert(0, Who { pods: None, addresses }),
            }
            all.extend(whos.into_iter().map(|who| (at, who)));
        }
        let endpoints = self.everyone.iter().filter(|it| it.homes.role == Role::Endpoint);
        for (endpoints, reference) in endpoints.cartesian_product(&rule.references) {
            let names = Values::of(&Operator::In(
                super::services::name_of(reference).into_iter().collect(),
            ));
            let named =
                LabelSet::default().with(&SERVICE, &names).and_then(|it| labelled(endpoints, &it));
            let parts = self.within(
                Vec::from_iter(named),
                cluster,
                &Peer::all_of(reference.within.clone()),
            );
            all.extend(parts.into_iter().flatten().map(|pods| (peers.len(), host(pods))));
        }
        all
    }

    /// What has too many alternatives stands as one label, which anybody may have or lack.
    fn roughly(&self, parts: &[Pods], text: impl std::fmt::Display) -> Vec<Pods> {
        self.is_rough.set(true);
        let labels = LabelSet([(format!("({text})").into(), Values::of(&Operator::Exists))].into());
        parts.iter().filter_map(|part| labelled(part, &labels)).collect()
    }

    /// Those of `parts` that `peer` matches.
    fn within(&self, mut parts: Vec<Pods>, cluster: &Cluster, peer: &Peer) -> Parts {
        match peer {
            Peer::Pods(selector) => return self.matching(&parts, cluster, selector),
            Peer::Cidr { .. } | Peer::Addresses(_) => {
                let mut set = Addresses::of_peer(peer, cluster);
                if peer.as_cidr().is_none() {
                    set = without_made_up_pods(&set, cluster);
                }
                let spread = self.pool.spread(&set);
                for part in &mut parts {
                    part.addresses = part.addresses.and(if part.homes.role == Role::Pod {
                        &spread
                    } else {
                        &set
                    });
                }
                parts.retain(|part| !part.addresses.is_empty());
            }
            Peer::Nodes(selector) => {
                parts.retain(|part| matches!(part.homes.role, Role::OwnNode | Role::NewNode));
                let sets = LabelSet::all_of(selector, Name::clone)?;
                return pruned(
                    parts.iter().cartesian_product(&sets).filter_map(|(a, b)| labelled(a, b)),
                );
            }
            Peer::OwnNode => parts.retain(|part| part.homes.role == Role::OwnNode),
            // Nothing tells whether an endpoint that the input lacks is outside the cluster.
            Peer::Outside => parts.clear(),
            Peer::All(all) => {
                return all.iter().try_fold(parts, |parts, it| self.within(parts, cluster, it));
            }
            Peer::Not(inner) => {
                for hole in self.within(self.everyone.clone(), cluster, inner)? {
                    let rest =
                        |part: Pods| if part.meets(&hole) { part.minus(&hole) } else { vec![part] };
                    parts = pruned(parts.into_iter().flat_map(rest))?;
                }
            }
        }
        Ok(parts)
    }

    fn matching(&self, parts: &[Pods], cluster: &Cluster, selector: &PodSelector) -> Parts {
        self.selecting(self.at_home(parts, cluster, &selector.namespaces)?, cluster, &selector.pods)
    }

    fn selecting(&self, parts: Vec<Pods>, cluster: &Cluster, selector: &Selector) -> Parts {
        let required =
            |part: Pods| Some(Pods { labels: part.labels.meeting(selector, Name::clone)?, ..part });
        let parts = Vec::from_iter(parts.into_iter().filter_map(required));
        selector.terms().iter().try_fold(parts, |parts, term| match term {
            Term::Any(choices) => {
                let all = || vec![self.all(Role::Pod).clone()];
                let each = choices.iter().map(|it| self.selecting(all(), cluster, it));
                both(&parts, &few_enough(each.flatten_ok().try_collect()?)?)
            }
            Term::Namespace(labels) => {
                self.at_home(&parts, cluster, &Namespaces::Matching(labels.clone()))
            }
            Term::Account(labels) => both(
                &parts,
                &self.accounts.matching(
                    (self.all(Role::Pod), &self.namespaces),
                    cluster,
                    labels,
                )?,
            ),
        })
    }

    fn at_home(&self, parts: &[Pods], cluster: &Cluster, namespaces: &Namespaces) -> Parts {
        let mut matched = self.matched.borrow_mut();
        let homes = matched
            .entry((cluster, namespaces.clone()))
            .or_insert_with(|| self.homes(cluster, namespaces));
        let pairs = parts.iter().cartesian_product(homes.as_ref().map_err(|it| *it)?);
        pruned(pairs.filter_map(|(part, homes)| {
            let (labels, addresses) = (part.labels.clone(), part.addresses.clone());
            Pods { homes: part.homes.and(homes), labels, addresses }.checked()
        }))
    }

    fn homes(
        &self,
        cluster: &Cluster,
        namespaces: &Namespaces,
    ) -> Result<Vec<Homes>, TooIntricate> {
        let none = || FixedBitSet::with_capacity(self.namespaces.len());
        let (role, mut known) = (Role::Pod, none());
        let selector = match namespaces {
            Namespaces::Matching(selector) => selector,
            Namespaces::Named(name) => {
                known.extend(self.index_of(name));
                return Ok(vec![Homes { role, known, unknown: None }]);
            }
        };
        // One that this side knows nothing of is as the other side has it.
        let mut own = cluster.namespaces().peekable();
        for (at, other) in self.namespaces.iter().enumerate() {
            let unused = || {
                cluster.pods_in(&other.name).next().is_none()
                    && cluster.policies_in(&other.name).next().is_none()
            };
            let matches = match own.next_if(|own| own.name == other.name) {
                Some(own) => selector.matches(&own.labels),
                None if unused() => selector.matches(&other.labels),
                None => selector.matches(&Namespace::implied(other.name.clone()).labels),
            };
            known.set(at, matches);
        }
        let mut unknown =
            LabelSet::all_of(selector, Name::clone)?.into_iter().filter_map(|mut labels| {
                if let Some((key, mut names)) = labels.0.remove_entry(Namespace::NAME_LABEL) {
                    names
                        .listed
                        .retain(|name| name.as_ref().is_none_or(|it| self.index_of(it).is_none()));
                    labels = labels.with(&key, &names)?;
                }
                labels.and(&Homes::named())
            });
        let first = Homes { role, known, unknown: unknown.next() };
        let rest = unknown.map(|labels| Homes { role, known: none(), unknown: Some(labels) });
        Ok([first].into_iter().chain(rest).collect())
    }
}
