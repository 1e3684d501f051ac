//! Finds the rules that may cover another, without comparing every pair.

use std::collections::HashMap;

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::{Peer, Rule, Selector};

use super::scene::MANY;
use crate::Citation;

type Label<'a> = (&'a str, &'a str);

/// Something that all members of a peer have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Trait<'a> {
    Label(Label<'a>),
    Block(IpNet),
    /// That it is a block, and so may hold pods with any labels.
    Addresses,
    None,
}

/// The positions of rules, by a label that their subject demands and a trait of each peer.
pub(super) struct Rivals<'a>(HashMap<(Option<Label<'a>>, Trait<'a>), Vec<usize>>);

fn rule_of<'a>(line: &Citation<'a>) -> Option<&'a Rule> {
    line.policy.rules[line.direction].get(line.rule?.0)
}

fn peers_of<'a>(line: &Citation<'a>) -> impl Iterator<Item = &'a Peer> + use<'a> {
    rule_of(line).into_iter().flat_map(|it| it.peers.iter().flatten()).map(|it| &it.value)
}

impl<'a> Rivals<'a> {
    /// `lines` has one for each rule.
    pub fn of(lines: &[Citation<'a>]) -> Self {
        let subjects = lines.iter().map(|line| &line.policy.subject.pods);
        let peers = lines.iter().flat_map(peers_of).filter_map(Peer::as_pods).map(|it| &it.pods);
        let uses = subjects.chain(peers).flat_map(Selector::exact_labels).counts();
        let rarest = |selector: &'a Selector| selector.exact_labels().min_by_key(|it| uses.get(it));
        let mut index = HashMap::<_, Vec<_>>::new();
        for (at, line) in lines.iter().enumerate() {
            let traits = peers_of(line).flat_map(|peer| match peer.as_cidr() {
                Some((cidr, _)) => vec![Trait::Block(cidr), Trait::Addresses],
                None => vec![
                    peer.as_pods()
                        .and_then(|it| rarest(&it.pods))
                        .map_or(Trait::None, Trait::Label),
                ],
            });
            let is_for_anyone = rule_of(line).is_none_or(|rule| rule.peers.is_none());
            let subject = rarest(&line.policy.subject.pods);
            for each in traits.chain(is_for_anyone.then_some(Trait::None)).unique() {
                index.entry((subject, each)).or_default().push(at);
            }
        }
        Self(index)
    }

    /// The first rules that may match some of the first peer of `line`'s, as one that covers it must.
    pub fn around(&self, line: &Citation<'a>) -> impl Iterator<Item = usize> {
        let mut traits = vec![Trait::None];
        let peer = peers_of(line).next();
        if let Some((cidr, _)) = peer.and_then(Peer::as_cidr) {
            let first = IpNet::from(cidr.network());
            traits.extend(std::iter::successors(Some(first), IpNet::supernet).map(Trait::Block));
        } else {
            let labels =
                peer.and_then(Peer::as_pods).into_iter().flat_map(|it| it.pods.exact_labels());
            traits.extend(labels.map(Trait::Label).chain([Trait::Addresses]));
        }
        let subjects = line.policy.subject.pods.exact_labels().map(Some).chain([None]);
        let lists = subjects.cartesian_product(traits).filter_map(|key| self.0.get(&key));
        lists.kmerge().dedup().copied().take(MANY)
    }
}
