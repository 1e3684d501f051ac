//! What the input's workloads are open to among pods and namespaces that the input lacks.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;
use weir_model::policy::Audited;
use weir_model::{Action, Cluster, Direction, PerDirection, Pod, Settings};

use super::{Filter, Link, Members, Reach};
use crate::space::{Budget, End, Flows, PortNames, Tiers, TooIntricate, Universe, joined};
use crate::{Citation, Ports};

/// What the search may spend, and how much more for each statement and each workload.
const STEPS: (usize, usize) = (1_000_000, 200);
/// With more subjects among the other pods than this, their own policies are not looked into.
const MOST_SUBJECTS: usize = 16;
/// Among more openings than this, those that others hold are not looked for.
const MOST_COMPARED: usize = 200;

/// Pods that the input lacks, and the ports on which one workload's own policies let them connect.
struct Opening<'a> {
    peer: End,
    ports: Ports,
    /// Only on egress. A workload's own ports are known.
    names: PortNames,
    /// Its peer, in words.
    words: String,
    /// How many subjects of the other direction may hold some of the peers.
    subjects: usize,
    rules: Vec<Citation<'a>>,
}

struct Search<'a> {
    cluster: &'a Cluster,
    universe: Universe,
    tiers: PerDirection<Tiers<'a>>,
    budget: Budget,
    /// The words for an end, or `None` if it is not shown, and its [`Opening::subjects`].
    described: HashMap<(End, Direction), Option<(String, usize)>>,
}

impl<'a> Search<'a> {
    /// An end that picks pods of the input's namespaces by label is shown only if it has no
    /// workload, since that workload's edge says the same.
    fn describe(&mut self, end: &End, direction: Direction) -> Option<(String, usize)> {
        let describe = || {
            let is_new = || self.universe.workloads_in(self.cluster, end).is_empty();
            let subjects = self.tiers[direction.opposite()].subjects_in(end, MOST_SUBJECTS + 1);
            (end.is_broad() || is_new()).then(|| (self.universe.words(end), subjects))
        };
        self.described.entry((end.clone(), direction)).or_insert_with(describe).clone()
    }

    /// What the policies of `pod`, whose end is `own`, allow in `direction`.
    fn openings(
        &mut self,
        (pod, own): (&Pod, &End),
        direction: Direction,
    ) -> Result<Vec<Opening<'a>>, TooIntricate> {
        // A pod's own node is among the input's addresses. Those matter here only to other hosts.
        let has_hosts = self.universe.ends().any(|end| end.hosts_addresses().is_some());
        let mut all = Vec::new();
        for anyone in
            self.universe.ends().filter(|it| it.is_pods() || has_hosts && !it.is_own_node())
        {
            let flows =
                Flows::between(direction, own.clone(), anyone, Ports::all(), PortNames::default());
            all.extend(self.tiers[direction].part(flows, Action::Allow, &self.budget)?);
        }
        if direction == Direction::Ingress {
            all.iter_mut().for_each(|flows| resolve_names(flows, pod));
        }
        all.retain(|flows| !flows.ports.is_empty());
        let is_addresses = |flows: &Flows| flows.roles(direction).1.addresses().is_some();
        let (addresses, mut all): (Vec<_>, Vec<_>) =
            joined(all, direction).into_iter().partition(is_addresses);
        let by_ports = addresses.iter().into_group_map_by(|flows| &flows.ports);
        let is_implied = |flows: &Flows, ports: &Ports| {
            by_ports.get(&ports).is_some_and(|said| flows.is_implied(said, direction))
        };
        let widest = Ports::all();
        all.retain(|flows| !is_implied(flows, &flows.ports) && !is_implied(flows, &widest));
        let mut openings = Vec::new();
        for (at, flows) in all.iter().enumerate() {
            let mut others = all.iter().enumerate().filter(|other| other.0 != at);
            let holds = |(its, wider): (usize, &Flows)| {
                flows.is_within(wider) && (its < at || !wider.is_within(flows))
            };
            if all.len() <= MOST_COMPARED && others.any(holds) {
                continue;
            }
            let peer = flows.roles(direction).1.clone();
            let Some((words, subjects)) = self.describe(&peer, direction) else { continue };
            let rules = self.tiers[direction].admitting(flows, &self.budget);
            let (ports, names) = (flows.ports.clone(), flows.names.clone());
            openings.push(Opening { peer, ports, names, words, subjects, rules });
        }
        Ok(openings)
    }

    /// The words and the ports of an opening, once the policies of the other pods have had their say.
    fn with_other_side(
        &self,
        (pod, own): (&Pod, &End),
        direction: Direction,
        opening: &Opening,
    ) -> Result<(String, Ports), TooIntricate> {
        let (mut ports, mut is_for_all) = (opening.ports.clone(), opening.subjects == 0);
        if (1..=MOST_SUBJECTS).contains(&opening.subjects) {
            let part = |ports: &Ports, wanted| {
                let (own, peer, names) = (own.clone(), opening.peer.clone(), opening.names.clone());
                let flows = Flows::between(direction, own, peer, ports.clone(), names);
                let mut all = self.tiers[direction.opposite()].part(flows, wanted, &self.budget)?;
                if direction == Direction::Ingress {
                    all.iter_mut().for_each(|flows| resolve_names(flows, pod));
                }
                Ok(Ports::from_iter(all.into_iter().map(|flows| flows.ports)))
            };
            ports = part(&ports, Action::Allow)?;
            is_for_all = ports.is_empty() || part(&ports, Action::Deny)?.is_empty();
        }
        let (mut words, condition) = (opening.words.clone(), opening.names.words(&ports));
        if !condition.is_empty() {
            words += &format!(", on a port {condition}");
        }
        if !is_for_all {
            words += &format!(", if its {} allows", direction.opposite());
        }
        Ok((words, ports))
    }
}

/// Turns conditions on the names of the target's ports into numbers.
fn resolve_names(flows: &mut Flows, target: &Pod) {
    flows.ports = std::mem::take(&mut flows.names).on(&flows.ports, &target.ports);
}

impl<'a> Reach<'a> {
    /// Adds links to and from [`Members::Possible`]. The arguments are those that it was made of.
    pub fn add_possible_pods(&mut self, cluster: &'a Cluster, filter: &Filter) {
        let universe = Universe::of(&[cluster], &Settings::default());
        let tiers = PerDirection::from_fn(|it| Tiers::of(&universe, cluster, Audited::LeftOut, it));
        if universe.is_rough() {
            self.complete = false;
            return;
        }
        let size = tiers.values().map(Tiers::size).sum::<usize>() + self.matrix.groups.len();
        let budget = Budget::of(STEPS.0 + STEPS.1 * size);
        let mut search = Search { cluster, universe, tiers, budget, described: HashMap::new() };

        let mut ports = IndexSet::<_>::from_iter(std::mem::take(&mut self.ports));
        let (mut ends, mut known) = (IndexSet::new(), HashMap::new());
        for (at, group) in self.matrix.groups.iter().enumerate() {
            let is_chosen = group.members.workloads().first().is_some_and(|it| filter.chooses(it));
            let is_wanted =
                |it: &Direction| is_chosen && filter.direction.is_none_or(|only| only == *it);
            for direction in Direction::ALL.into_iter().filter(is_wanted) {
                let mut found = IndexMap::<String, (Vec<Ports>, Vec<Citation>)>::new();
                let outcome = group.identities.iter().try_for_each(|&identity| {
                    let Some((pod, address)) = self.matrix.example(identity) else { return Ok(()) };
                    let own = (pod, &search.universe.only(cluster, pod, address));
                    let openings = known
                        .entry((direction, self.matrix.stance(identity, direction)))
                        .or_insert_with(|| search.openings(own, direction).map(Rc::<[_]>::from));
                    for opening in &*openings.clone()? {
                        let (words, ports) = search.with_other_side(own, direction, opening)?;
                        if !ports.is_empty() {
                            let entry = found.entry(words).or_default();
                            entry.0.push(ports);
                            entry.1.extend(&opening.rules);
                        }
                    }
                    Ok::<_, TooIntricate>(())
                });
                self.complete &= outcome.is_ok();
                for (words, (sets, rules)) in found {
                    let (own, end) =
                        (at as u32, (self.ends.len() + ends.insert_full(words).0) as u32);
                    let (from, to) =
                        if direction == Direction::Egress { (own, end) } else { (end, own) };
                    let link = Link {
                        from,
                        to,
                        ports: ports.insert_full(Ports::from_iter(sets)).0 as u32,
                    };
                    self.links.push(link);
                    self.cited.insert(link, rules);
                }
            }
        }
        self.ports = Vec::from_iter(ports);
        self.ends.extend(ends.into_iter().map(Members::Possible));
        self.groups.resize(self.ends.len(), Vec::new());
        self.links.sort_unstable();
    }
}
