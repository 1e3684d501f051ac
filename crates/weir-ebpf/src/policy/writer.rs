//! Brings the policy maps from one plan to the next.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use weir_plan::policy::{IdentityId, PeerTable, PolicyChanges, Rules, Side, VethPolicy};
use weir_plan::{IfIndex, TableReport};

use super::backlog::{Backlog, TURN, Write};
use super::rows::{Steps, cidr_steps, emptied, peer_row, rule_rows, steps, veth_rows};
use super::tables::{Tables, each_in_force, in_force, stage};
use crate::abi::*;
use crate::error::{Doing, Error};
use crate::load::limits::PLANS_AT_ONCE;
use crate::load::maps::Maps;

/// The writer of the policy maps, with the plan that they should hold.
pub struct PolicyWriter {
    tables: Tables,
    plan: Plan,
    /// What the kernel lacks of the plan. If that is not known, the next write reads the maps first.
    backlog: Option<Backlog>,
    /// Entries that `rules`, `peers` and `cidrs` had no room for.
    missing: [usize; 3],
    /// Those of `rules` and `cidrs` that the planner has left out.
    left_out: [usize; 2],
}

#[derive(Default)]
struct Plan {
    rules: HashMap<(Id, IdentityId), Rules>,
    peers: PeerTable,
    cidrs: BTreeMap<IpNet, IdentityId>,
    veths: BTreeMap<IfIndex, VethPolicy>,
}

impl PolicyWriter {
    pub fn new(maps: &Maps) -> Result<Self, Error> {
        Ok(Self {
            tables: Tables::new(maps)?,
            plan: Plan::default(),
            backlog: None,
            missing: [0; 3],
            left_out: [0; 2],
        })
    }

    /// Whether some of the last changes are left for the next `apply`.
    pub fn is_behind(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.writes.is_empty())
    }

    /// Takes one turn. Changes that come while it is behind must wait until it has caught up.
    pub fn apply(&mut self, changes: PolicyChanges) -> Result<(), Error> {
        let mut backlog = self.backlog.take();
        if changes != PolicyChanges::default() {
            let in_step = matches!(self.work_on(backlog, usize::MAX), Ok(Some(_)));
            backlog = self.follow(changes, in_step)?;
        }
        self.backlog = self.work_on(backlog, TURN)?;
        if self.backlog.is_none() {
            // Deleting comes last, and may make the room that the first attempt lacked.
            self.resync().or_else(|_| self.resync())?;
            self.backlog = Some(Backlog::default());
        }
        Ok(())
    }

    /// What is left of `backlog` after `most` entries, unless a map is full.
    fn work_on(&self, backlog: Option<Backlog>, most: usize) -> Result<Option<Backlog>, Error> {
        let Some(mut backlog) = backlog else { return Ok(None) };
        Ok(backlog.write(&self.tables, most)?.then_some(backlog))
    }

    /// Changes the plan. If the kernel was `in_step` with that, gives what it now lacks.
    fn follow(&mut self, changes: PolicyChanges, in_step: bool) -> Result<Option<Backlog>, Error> {
        self.left_out = changes.left_out.unwrap_or(self.left_out);
        let plan = &mut self.plan;
        let gone: HashSet<Id> = changes.gone.into_iter().collect();
        let gone_identities: HashSet<IdentityId> = changes.gone_identities.into_iter().collect();
        let old_rules: Vec<_> = match gone.is_empty() && gone_identities.is_empty() {
            true => Vec::new(),
            false => plan
                .rules
                .extract_if(|(policy, identity), _| {
                    gone.contains(policy) || gone_identities.contains(identity)
                })
                .collect(),
        };
        let new_rules: Vec<_> = changes
            .new_rules
            .iter()
            .filter(|_| in_step)
            .flat_map(|(ids, rules)| rule_rows(ids, rules))
            .collect();
        plan.rules.extend(changes.new_rules);

        let mut peers = Vec::new();
        plan.peers.prepare_for(changes.peers.iter().map(|it| it.0));
        for (address, after) in changes.peers {
            let before = plan.peers.set(address, after);
            peers.extend(in_step.then(|| (addr(address), peer_row(before), peer_row(after))));
        }
        let cidrs = changes.cidrs.map(|after| {
            let before = std::mem::replace(&mut plan.cidrs, after);
            cidr_steps(&before, &plan.cidrs)
        });
        let veths = changes.veths.map(|after| {
            let before = std::mem::replace(&mut plan.veths, after);
            steps(veth_rows(&before, |side| side), veth_rows(&plan.veths, |side| side))
        });

        if !in_step {
            return Ok(None);
        }

        let ((cidrs, old_cidrs), veths) = (cidrs.unwrap_or_default(), veths.unwrap_or_default());
        let old_peers = Write::DeletePeers(emptied(&peers).collect());
        let old_cidrs = Write::DeleteCidrs(old_cidrs);
        let old_rules = old_rules.iter().flat_map(|(ids, rules)| rule_rows(ids, rules));
        let mut writes = vec![Write::AddRules(new_rules)];
        if peers.len() + cidrs.len() + veths.len() > 0 {
            writes.extend([Write::StagePeers(peers), Write::StageCidrs(cidrs)]);
            writes.extend([Write::Switch(veths), old_peers, old_cidrs]);
        }
        writes.push(Write::DeleteRules(old_rules.map(|(key, _)| key).collect()));
        Ok(Some(Backlog { next: self.tables.now()? + 1, writes: writes.into() }))
    }

    /// Compares the whole plan with what the kernel holds, and writes the difference. A side whose
    /// verdict could be changed by what does not fit is closed.
    fn resync(&mut self) -> Result<(), Error> {
        let (now, plan) = (self.tables.now()?, &self.plan);
        let old_rules = self.tables.rules.read_all()?;
        let new_rules: HashMap<_, _> =
            plan.rules.iter().flat_map(|(ids, rules)| rule_rows(ids, rules)).collect();
        let left_out = self.tables.rules.write_changed(&old_rules, &new_rules)?;

        let (peers, peers_left_out) = self.stage_peers(now)?;
        let before = in_force(&self.tables.cidrs, now)?
            .into_iter()
            .map(|(key, identity)| (key.prefix(), IdentityId(identity)))
            .collect();
        let (cidrs, old_cidrs) = cidr_steps(&before, &plan.cidrs);
        self.missing = [
            left_out.len(),
            peers_left_out,
            stage(&self.tables.cidrs, cidrs.iter().copied(), now + 1)?,
        ];

        let mut lacking: HashSet<Id> = left_out.iter().map(|key| key.policy).collect();
        for (&(policy, _), rules) in &plan.rules {
            if matches!(rules, Rules::Table { id: table, .. } if lacking.contains(table)) {
                lacking.insert(policy);
            }
        }
        let [_, peers_missing, cidrs_missing] = self.missing.map(|missing| missing > 0);
        let safe = |side: Side| {
            let in_doubt = lacking.contains(&side.endpoint_policy)
                || (peers_missing && side.needs_every_pod)
                || cidrs_missing;
            if in_doubt { side.failed_closed() } else { side }
        };
        let veths = steps(in_force(&self.tables.endpoints, now)?, veth_rows(&plan.veths, safe));
        let open = self.tables.switch(now + 1, &veths)?;
        self.tables.peers.delete(emptied(&peers))?;
        self.tables.cidrs.delete(old_cidrs)?;
        self.tables.rules.delete_gone(&old_rules, &new_rules)?;
        // Unlike the other maps, this one cannot close what it leaves out.
        if open > 0 {
            let cause =
                std::io::Error::other("the map `subjects` is full; run fewer pods on this node");
            return Err(cause).doing(format_args!("give {open} veths their policy"));
        }

        Error::if_full(self.described())
    }

    /// Stages the peers that differ, and gives the steps of those that the kernel had, and how many
    /// found no room. They may be all the pods of a cluster, so no second table of them is made.
    fn stage_peers(&self, now: u64) -> Result<(Steps<Addr, Peer>, usize), Error> {
        let (mut steps, mut present) = (Vec::new(), Vec::new());
        each_in_force(&self.tables.peers, now, |key, before| {
            let after = peer_row(self.plan.peers.get(ip_of(key)));
            // An empty entry is one that an agent was killed before it could delete.
            let is_right = before == after && after != Peer::default();
            steps.extend((!is_right).then_some((key, before, after)));
            present.push(key);
        })?;
        present.sort_unstable();
        let wanted = self.plan.peers.iter().map(|(address, peer)| (addr(address), peer));
        let absent = wanted.filter(|(key, _)| present.binary_search(key).is_err());
        let absent = absent.map(|(key, peer)| (key, Peer::default(), peer_row(Some(peer))));
        let missing = stage(&self.tables.peers, steps.iter().copied().chain(absent), now + 1)?;
        Ok((steps, missing))
    }

    fn described(&self) -> [(TableReport, &'static str); 3] {
        let rules = self.plan.rules.values().map(Rules::entries).sum();
        let of_one_plan =
            |it: TableReport| TableReport { limit: it.limit / u64::from(PLANS_AT_ONCE), ..it };
        let cidrs = self.tables.cidrs.report(self.plan.cidrs.len(), self.missing[2]);
        [
            (of_one_plan(self.tables.rules.report(rules, self.missing[0])), "--max-policy-rules"),
            (
                self.tables.peers.report(self.plan.peers.len(), self.missing[1]),
                "--max-policy-peers",
            ),
            (of_one_plan(cidrs), "--max-policy-peers"),
        ]
    }

    pub fn report(&self) -> [TableReport; 3] {
        let [mut rules, peers, mut cidrs] = self.described().map(|(report, _)| report);
        rules.missing += self.left_out[0] as u64;
        cidrs.missing += self.left_out[1] as u64;
        [rules, peers, cidrs]
    }

    /// All that is in force, for comparing one set of maps with another.
    #[cfg(test)]
    pub fn read(&self) -> Result<impl PartialEq + std::fmt::Debug + use<>, Error> {
        let now = self.tables.now()?;
        Ok((
            self.tables.rules.read_all()?,
            in_force(&self.tables.peers, now)?,
            in_force(&self.tables.cidrs, now)?,
            in_force(&self.tables.endpoints, now)?,
        ))
    }
}
