//! Tells whether policies can stand in for others, among those that are there.

use std::collections::BTreeSet;

use weir_model::{Action, Cluster, Direction, Object, Policy, Rule, Settings, TierId};

use super::remark::{Remark, Result};
use crate::diff::{Cause, diff};

/// It judges one direction alone, so that no rewrite leans on what a flow's other end denies, and
/// only possible pods, so that its cost does not grow with the cluster.
pub(super) fn trial(
    (cluster, settings): (&Cluster, &Settings),
    direction: Direction,
    others: &[&Policy],
    [old, new]: [&[&Policy]; 2],
) -> Result<()> {
    let only_allows =
        |it: &&Policy| it.rules[direction].iter().all(|it| it.action == Action::Allow);
    let in_default_tier = |it: &&Policy| it.tier == TierId::DEFAULT;
    // Among rules that allow, order decides nothing.
    if old.iter().chain(new).all(|it| in_default_tier(it) && only_allows(it))
        && others.iter().copied().filter(in_default_tier).all(|it| only_allows(&it))
    {
        return Ok(());
    }
    let all = || others.iter().chain(old).chain(new);
    let mut bare = Cluster::with_tiers(all().filter_map(|it| cluster.tier(&it.tier)).cloned());
    let homes =
        BTreeSet::from_iter(all().filter(|it| it.is_namespaced()).map(|it| &it.key.namespace));
    bare.extend(homes.into_iter().map(|it| Object::from(cluster.namespace(it).into_owned())));
    let [before, after] = [old, new].map(|side| {
        let applying = others.iter().chain(side).enumerate().filter(|it| it.1.applies(direction));
        let mut cluster = bare.clone();
        cluster.extend(applying.map(|(at, policy)| one_way(policy, direction, at)));
        cluster
    });
    let diff = diff(&before, &after, settings);
    let (verb, effect) = match (diff.opened.first(), diff.closed.first()) {
        (None, None) if diff.complete => return Ok(()),
        (None, None) => {
            let message = "its selectors overlap with others in too many ways to compare";
            return Err(Remark::new(message, "split or simplify it"));
        }
        (Some(effect), _) => ("open", effect),
        (None, Some(effect)) => ("close", effect),
    };
    let example = effect.possible.first().map_or(String::new(), |it| {
        let [from, to] = [&it.from, &it.to].map(|end| diff.universe.words(end));
        format!(", and would {verb} {from} -> {to} on {}", it.ports)
    });
    let is_ours = matches!(&effect.cause, Cause::Policy(line) if old.iter().any(|it| it.key == line.policy.key));
    let remark = Remark::new(
        format!(
            "in Kubernetes' kinds its {direction} rules cannot keep their place among the other policies{example}"
        ),
        "convert those too, or narrow the rules that overlap",
    );
    Err(if is_ours { remark.at(&effect.location) } else { remark })
}

/// New policies have no names yet, so `at` tells them apart.
fn one_way(policy: &Policy, direction: Direction, at: usize) -> Object {
    let part = if policy.key.name.is_empty() { at as u32 } else { policy.part };
    let mut policy = Policy { part, left_out: Default::default(), ..policy.clone() };
    (policy.rules[direction.opposite()], policy.isolates[direction.opposite()]) =
        (Default::default(), false);
    policy.rules[direction].iter_mut().for_each(|rule: &mut Rule| rule.references.clear());
    policy.into()
}
