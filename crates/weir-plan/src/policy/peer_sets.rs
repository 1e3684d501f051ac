//! A rule's peers, as conditions on the sets that identities are made of.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;
use weir_model::{Addresses, Family, Peer, PodSelector, Selector};

use crate::id::{Id, id_of};

/// A rule's blocks are taken as one peer from this many on. Fewer stay apart, since other rules are
/// likely to share them.
const LONG_LIST: usize = 16;

/// Peers that a rule does not tell apart.
#[derive(Debug, Hash)]
pub enum PeerSet {
    Pods(PodSelector),
    Nodes(Selector),
    /// Every address of this node.
    OwnNode,
    Blocks {
        cidrs: Vec<IpNet>,
        except: Vec<IpNet>,
    },
    /// Many blocks, in order and none within another.
    List(Vec<IpNet>),
}

/// The peers of one rule: those that any of its fields holds.
#[derive(Debug, Default, Hash)]
pub struct Peers {
    pub anyone: bool,
    pub any_pod: bool,
    /// The families of which it has a /0 block.
    pub families: BTreeSet<Family>,
    pub ids: BTreeSet<Id>,
    pub compounds: Vec<Compound>,
}

/// The peers that are in each of `all` and not in `except`.
#[derive(Debug, Default, Hash)]
pub struct Compound {
    pub all: Vec<Peers>,
    pub except: Peers,
    /// If it holds only that one.
    pub family: Option<Family>,
}

impl Peers {
    /// Whether, without its compounds, it holds identities that have none of its ids.
    pub fn is_wide(&self) -> bool {
        self.anyone || self.any_pod || !self.families.is_empty()
    }

    pub fn only_in(self, family: Family) -> Self {
        let compound = Compound { all: vec![self], family: Some(family), ..Compound::default() };
        Self { compounds: vec![compound], ..Self::default() }
    }

    /// Ids of which each identity that it holds has one, if there are such.
    pub fn anchors(&self) -> Option<Vec<Id>> {
        let mut ids = (!self.is_wide()).then(|| Vec::from_iter(self.ids.iter().copied()))?;
        for compound in &self.compounds {
            ids.extend(compound.all.iter().find_map(Self::anchors)?);
        }
        Some(ids)
    }

    /// The steps that it takes to hold its compounds against an identity.
    pub fn steps(&self) -> usize {
        let parts = self.compounds.iter().flat_map(|it| it.all.iter().chain([&it.except]));
        parts.map(|it| 1 + it.steps()).sum()
    }
}

/// The long lists of addresses in use. A network set is cut into blocks and hashed once, however
/// many rules and pods have it.
#[derive(Debug, Default)]
pub struct Lists(HashMap<*const Addresses, List>);

#[derive(Debug)]
struct List {
    /// Keeps its address from being used again.
    _addresses: Arc<Addresses>,
    id: Id,
    set: Rc<PeerSet>,
}

impl Lists {
    fn get(&mut self, addresses: &Arc<Addresses>) -> &List {
        self.0.entry(Arc::as_ptr(addresses)).or_insert_with(|| {
            let set = PeerSet::List(addresses.cidrs());
            List { _addresses: addresses.clone(), id: id_of(&set), set: Rc::new(set) }
        })
    }

    pub fn forget_unused(&mut self) {
        self.0.retain(|_, list| Rc::strong_count(&list.set) > 1);
    }
}

/// A lower bound on its blocks, which takes no time to find.
pub fn ranges_in(addresses: &Addresses) -> usize {
    Family::ALL.into_iter().map(|family| addresses.ranges(family).len()).sum()
}

/// The steps that [`Lowering`] takes for it. It also shows `long` each list that [`Lists`] keeps.
pub fn size_of_peer<'a>(peer: &'a Peer, long: &mut impl FnMut(&'a Arc<Addresses>)) -> usize {
    match peer {
        Peer::All(all) => {
            let sizes = all.iter().filter(|it| **it != Peer::Outside);
            sizes.map(|it| size_of_peer(it, long)).sum()
        }
        Peer::Not(inner) => size_of_peer(inner, long),
        Peer::Addresses(addresses) if ranges_in(addresses) < LONG_LIST => {
            ranges_in(addresses).max(1)
        }
        Peer::Addresses(addresses) => {
            long(addresses);
            1
        }
        Peer::Pods(_) | Peer::Cidr { .. } | Peer::Nodes(_) | Peer::OwnNode | Peer::Outside => 1,
    }
}

/// Turns the model's peers into [`Peers`].
pub struct Lowering<'a> {
    pub lists: &'a mut Lists,
    /// Gains the sets that the results name.
    pub sets: &'a mut Vec<(Id, Rc<PeerSet>)>,
}

impl Lowering<'_> {
    pub fn any_of<'p>(&mut self, all: impl IntoIterator<Item = &'p Peer>) -> Peers {
        let (mut peers, mut sets, mut plain) = (Peers::default(), Vec::new(), Vec::new());
        // Peers with the same limits, such as a rule's many CIDRs that hold no pod, share one
        // compound.
        let mut limited = BTreeMap::<&[Peer], Vec<&Peer>>::new();
        for peer in all {
            match peer {
                Peer::Pods(selector) if *selector == PodSelector::default() => peers.any_pod = true,
                Peer::Pods(selector) => sets.push(PeerSet::Pods(selector.clone())),
                Peer::Nodes(selector) => sets.push(PeerSet::Nodes(selector.clone())),
                Peer::OwnNode => sets.push(PeerSet::OwnNode),
                Peer::All(all) => match all.split_first() {
                    Some((first, limits)) if !matches!(first, Peer::Not(_) | Peer::Outside) => {
                        limited.entry(limits).or_default().push(first)
                    }
                    _ => peers.compounds.push(self.all_of(all)),
                },
                Peer::Outside | Peer::Not(_) => {
                    peers.compounds.push(self.all_of(std::slice::from_ref(peer)))
                }
                Peer::Addresses(addresses) => {
                    let is_whole =
                        |it: &Family| addresses.ranges(*it) == Addresses::family(*it).ranges(*it);
                    peers.families.extend(Family::ALL.into_iter().filter(is_whole));
                    if ranges_in(addresses) < LONG_LIST {
                        plain.extend(addresses.cidrs());
                        continue;
                    }
                    let List { id, set, .. } = self.lists.get(addresses);
                    peers.ids.insert(*id);
                    self.sets.push((*id, set.clone()));
                }
                Peer::Cidr { cidr, except } => {
                    peers
                        .families
                        .extend((cidr.prefix_len() == 0).then(|| Family::of(cidr.addr())));
                    match except.is_empty() {
                        true => plain.push(*cidr),
                        false => sets
                            .push(PeerSet::Blocks { cidrs: vec![*cidr], except: except.to_vec() }),
                    }
                }
            }
        }
        let lists = plain.chunks(if plain.len() < LONG_LIST { 1 } else { plain.len() });
        sets.extend(lists.map(|it| PeerSet::Blocks { cidrs: it.to_vec(), except: Vec::new() }));
        for set in sets {
            let id = id_of(&set);
            peers.ids.insert(id);
            self.sets.push((id, Rc::new(set)));
        }
        for (limits, members) in limited {
            let mut compound = self.all_of(limits);
            compound.all.insert(0, self.any_of(members));
            peers.compounds.push(compound);
        }
        peers
    }

    fn all_of(&mut self, parts: &[Peer]) -> Compound {
        let inside =
            [Peer::Pods(PodSelector::default()), Peer::Nodes(Selector::default()), Peer::OwnNode];
        let (mut all, mut except) = (Vec::new(), Vec::new());
        for part in parts {
            match part {
                Peer::Not(inner) => except.push(&**inner),
                Peer::Outside => except.extend(&inside),
                Peer::Pods(_)
                | Peer::Cidr { .. }
                | Peer::Addresses(_)
                | Peer::Nodes(_)
                | Peer::OwnNode
                | Peer::All(_) => all.push(self.any_of([part])),
            }
        }
        Compound { all, except: self.any_of(except), family: None }
    }
}

/// Whether it could hold a pod only because that pod is not known.
pub fn may_hold_unknown_pods(peer: &Peer) -> bool {
    match peer {
        Peer::Outside => true,
        Peer::Not(inner) => inner.needs_pods(),
        Peer::All(all) => all.iter().any(may_hold_unknown_pods),
        Peer::Pods(_) | Peer::Cidr { .. } | Peer::Addresses(_) | Peer::Nodes(_) | Peer::OwnNode => {
            false
        }
    }
}
