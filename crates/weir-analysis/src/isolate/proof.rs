//! Shows that policies allow all that is needed and nothing else, by other means than made them.

use std::collections::HashMap;

use itertools::Itertools;
use weir_model::{Cluster, Key, Location, Object, Peer, Pod, Settings};

use super::open::without_policies;
use super::{Demand, Plan};
use crate::diff::{Cause, diff};
use crate::reach::{Filter, reach};
use crate::{Addresses, Ports, workload_of};

/// An objection to a plan: a flow that it breaks, or one that it allows and nobody asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    pub message: String,
    pub location: Location,
    /// False for what an administrator allows, which no NetworkPolicy can take away.
    pub fatal: bool,
}

/// `written` are the plan's policies as they were read back from their text.
pub fn prove(
    cluster: &Cluster,
    settings: &Settings,
    plan: &Plan,
    written: Vec<Object>,
    demands: &[Demand],
) -> Vec<Objection> {
    let mut together = cluster.clone();
    together.extend(written.iter().cloned());
    let mut alone = without_policies(cluster);
    alone.extend(written);

    let fatal = |message, location: &Location| Objection {
        message,
        location: location.clone(),
        fatal: true,
    };
    let provable = demands.iter().enumerate().filter(|(at, _)| !plan.doubts.contains_key(at));
    let unmet = provable
        .filter_map(|(_, it)| Some(fatal(it.check(&together, settings).err()?, &it.location)));
    let mut objections = Vec::from_iter(unmet);
    objections.extend(surplus(&alone, plan).map(|message| fatal(message, &Location::default())));
    if together
        .policies()
        .any(|policy| together.is_audited(policy) && alone.policy(&policy.id()).is_some())
    {
        objections.push(fatal(
            "the namespace is audited, so the policies would not be enforced".into(),
            &Location::default(),
        ));
    }
    let wider = diff(&alone, &together, settings);
    if !wider.complete {
        objections.push(fatal(
            "the other policies overlap in too many ways to tell what they add".into(),
            &Location::default(),
        ));
    }
    for effect in wider.opened.iter().filter(|effect| !effect.audited) {
        if let Cause::Policy(line) = &effect.cause {
            let message = format!("{} allows more than the flows need", line.words());
            objections.push(Objection {
                message,
                location: effect.location.clone(),
                fatal: line.policy.is_namespaced(),
            });
        }
    }
    objections
}

/// A connection of an isolated pod that no flow asked for.
fn surplus(cluster: &Cluster, plan: &Plan) -> Option<String> {
    let pods: HashMap<Key, &Pod> = cluster
        .pods()
        .filter(|pod| pod.is_selectable())
        .map(|pod| (workload_of(pod), pod))
        .collect();
    let selects = |selector: &weir_model::PodSelector, pod: &Pod| cluster.selects(selector, pod);
    let isolated = pods.iter().filter(|(_, pod)| plan.subjects.iter().any(|it| selects(it, pod)));
    let reach = reach(
        cluster,
        &Filter { workloads: isolated.map(|it| it.0.clone()).collect(), ..Filter::default() },
    );
    // A hostNetwork workload is its node, whose addresses are among the ends as well.
    let members = |end: u32| -> Vec<Result<&Pod, Addresses>> {
        let end = &reach.ends[end as usize];
        let cidrs = end.addresses().into_iter().flat_map(Addresses::cidrs);
        let pods = end.workloads().iter().filter_map(|key| pods.get(key).copied());
        pods.map(Ok).chain(cidrs.map(|cidr| Err(Addresses::from_iter([cidr])))).collect()
    };
    for link in &reach.links {
        let ports = &reach.ports[link.ports as usize];
        for (from, to) in members(link.from).iter().cartesian_product(members(link.to)) {
            let mut asked = HashMap::<Option<&Peer>, Ports>::new();
            for ((source, target), granted) in &plan.grants {
                let fits = |peer: &Peer, member: &Result<&Pod, Addresses>| match (peer, member) {
                    (Peer::Pods(selector), Ok(pod)) => selects(selector, pod),
                    (Peer::Cidr { .. }, Err(set)) => set.meets(&Addresses::of_peer(peer, cluster)),
                    (Peer::Pods(_), Err(_))
                    | (Peer::Cidr { .. }, Ok(_))
                    | (
                        Peer::Nodes(_)
                        | Peer::Addresses(_)
                        | Peer::OwnNode
                        | Peer::Outside
                        | Peer::All(_)
                        | Peer::Not(_),
                        _,
                    ) => false,
                };
                if fits(source, from) && fits(target, &to) {
                    let block = [source, target].into_iter().find(|it| it.as_cidr().is_some());
                    let all = asked.entry(block).or_default();
                    *all = all.or(granted);
                }
            }
            asked.retain(|_, granted| ports.minus(granted).is_empty());
            let covered = asked
                .keys()
                .flatten()
                .fold(Addresses::default(), |all, it| all.or(&Addresses::of_peer(it, cluster)));
            let outside = [from, &to].into_iter().find_map(|member| member.as_ref().err());
            if asked.is_empty() || outside.is_some_and(|set| !set.minus(&covered).is_empty()) {
                let [from, to] = [from, &to].map(|it| {
                    it.as_ref()
                        .map_or_else(Addresses::to_string, |pod| workload_of(pod).to_string())
                });
                return Some(format!(
                    "the policies would allow {from} -> {to} on {ports}, which no flow needs"
                ));
            }
        }
    }
    None
}
