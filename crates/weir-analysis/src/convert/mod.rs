//! Rewrites the vendors' policies as NetworkPolicy and ClusterNetworkPolicy.
//!
//! Each object gets a few [rewrites](rewrites), a [search](search) takes one that means the same
//! among the other policies, and the [proof](proof) compares the whole result with the input.

mod assemble;
mod crowd;
mod lines;
mod lower;
mod proof;
mod ranking;
mod remark;
mod rewrites;
mod search;
mod selectors;
mod snapshot;
mod source;
mod trial;

use ipnet::IpNet;
use weir_model::{
    Action, Addresses, Cluster, Object, Peer, PerDirection, Policy, Quirk, Settings, TierId,
    WrittenPolicy,
};

use self::assemble::{Names, assemble, prioritise};
pub use self::proof::Proof;
use self::ranking::Ranking;
pub use self::remark::Remark;
use self::rewrites::Rewrites;
use self::search::{Candidate, choose};
use self::snapshot::Snapshot;
use self::source::Source;

/// What becomes of each of the vendors' policy objects in a cluster.
pub struct Conversion<'a> {
    /// This and `kept` are sorted by kind and key.
    pub converted: Vec<Converted<'a>>,
    pub kept: Vec<Kept<'a>>,
    cluster: &'a Cluster,
    snapshot: Snapshot<'a>,
}

/// An object, and the policies that replace it.
pub struct Converted<'a> {
    pub original: &'a WrittenPolicy,
    /// None if it has no effect.
    pub policies: Vec<Policy>,
    /// Why they may come to mean something else than the original. With any, they are not proven.
    pub doubts: Vec<Remark>,
    /// What the reader should know, though it changes no verdict.
    pub notes: Vec<Remark>,
}

/// An object that has no equivalent, and stays as it is.
pub struct Kept<'a> {
    pub original: &'a WrittenPolicy,
    pub reasons: Vec<Remark>,
}

/// `node_cidrs` hold every address that a new node could have. Without any, it could have any.
pub fn convert<'a>(
    cluster: &'a Cluster,
    settings: &Settings,
    node_cidrs: &[IpNet],
) -> Conversion<'a> {
    let (ranking, snapshot) = (Ranking::of(cluster), Snapshot::of(cluster, settings, node_cidrs));
    let has_names = |it: &&WrittenPolicy| it.places_of(Quirk::NeedsNames).next().is_some();
    let with_names = Vec::from_iter(cluster.written_policies().filter(has_names));
    let (mut candidates, mut kept) = (Vec::new(), Vec::new());
    for written in cluster.written_policies() {
        let candidate =
            Source::of(cluster, written, &with_names).and_then(|Source { parts, doubts }| {
                let rewrites =
                    PerDirection::from_fn(|it| Rewrites::of(&ranking, &snapshot, &parts, it));
                let hopeless = rewrites.values().filter(|it| it.all.is_empty());
                let mut reasons =
                    Vec::from_iter(hopeless.map(|it| it.obstacle.clone().unwrap_or_default()));
                reasons.dedup();
                match reasons.is_empty() {
                    true => Ok(Candidate {
                        written,
                        parts,
                        doubts,
                        rewrites,
                        chosen: None,
                        refusal: None,
                    }),
                    false => Err(reasons),
                }
            });
        match candidate {
            Ok(candidate) => candidates.push(candidate),
            Err(reasons) => kept.push(Kept { original: written, reasons }),
        }
    }
    candidates.sort_by_key(|it| it.parts.first().map(|it| ranking.place(it)));
    choose(cluster, settings, &mut candidates);
    candidates.sort_by_key(|it| (it.written.kind, &it.written.key));

    let (mut names, mut converted) = (Names::of(cluster), Vec::new());
    for candidate in &candidates {
        let original = candidate.written;
        if candidate.chosen.is_none() {
            let obstacles = candidate.rewrites.values().filter_map(|it| it.obstacle.clone());
            let reasons =
                obstacles.chain(candidate.refusal.clone()).map(|it| it.at(&original.location));
            kept.push(Kept { original, reasons: reasons.collect() });
            continue;
        }
        let pieces = candidate.choices().flat_map(|it| it.policies.iter().chain(&it.fallback));
        let policies = assemble(pieces, &original.key, &mut names);
        let doubts = candidate.doubts.iter().chain(candidate.choices().flat_map(|it| &it.doubts));
        let mut doubts = Vec::from_iter(doubts.cloned());
        doubts.dedup();
        let notes = candidate.choices().filter_map(|it| it.note.clone());
        let notes = notes.chain(shadow(&policies).map(|it| it.at(&original.location))).collect();
        converted.push(Converted { original, policies, doubts, notes });
    }
    kept.sort_by_key(|it| (it.original.kind, &it.original.key));

    if !prioritise(cluster, converted.iter_mut().flat_map(|it| &mut it.policies)) {
        let is_ranked = |it: &&mut Converted| it.policies.iter().any(|it| !it.is_namespaced());
        for it in converted.iter_mut().filter(is_ranked) {
            let remark = Remark::new(
                "too few priorities are free to give each ClusterNetworkPolicy its place",
                "lower the priorities in the Admin tier, and raise those in the Baseline tier",
            );
            it.doubts.push(remark.at(&it.original.location));
        }
    }
    Conversion { converted, kept, cluster, snapshot }
}

/// A `Pass` ends the tier, which is safe only for the policies that the proof knows.
fn shadow(policies: &[Policy]) -> Option<Remark> {
    let admin = policies.iter().filter(|it| it.tier == TierId::ADMIN);
    let passes =
        admin.flat_map(|it| it.rules.values().flatten()).any(|it| it.action == Action::Pass);
    let message = "what a `Pass` matches skips the rest of the Admin tier, so give the policies that you add there a lower `priority`";
    passes.then(|| Remark::new(message, ""))
}

impl Conversion<'_> {
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.converted.iter().flat_map(|it| &it.policies)
    }

    /// Whether every object is converted, and without a doubt.
    pub fn is_whole(&self) -> bool {
        self.kept.is_empty() && self.converted.iter().all(|it| it.doubts.is_empty())
    }

    /// Whether a new policy has the peer `nodes`.
    pub fn names_nodes(&self) -> bool {
        let rules = self.policies().flat_map(|it| &it.rules.egress);
        rules.flat_map(|it| it.peers.iter().flatten()).any(|it| matches!(it.value, Peer::Nodes(_)))
    }

    /// The cluster with `written` in the place of the converted objects.
    pub fn applied(&self, written: Vec<Object>) -> Cluster {
        proof::applied(self.cluster, self.converted.iter().map(|it| it.original), written)
    }

    /// `written` are the new policies as they were read back from their text.
    pub fn prove(&self, settings: &Settings, written: Vec<Object>) -> Proof {
        let rules = self
            .policies()
            .filter(|it| it.is_namespaced())
            .flat_map(|it| it.rules.values().flatten());
        let blocks = rules.flat_map(|it| it.peers.iter().flatten());
        let blocks = Vec::from_iter(blocks.map(|it| Addresses::of_peer(&it.value, self.cluster)));
        let before =
            proof::without_strays(self.cluster, &self.snapshot, &Addresses::union(&blocks));
        let after = proof::applied(&before, self.converted.iter().map(|it| it.original), written);
        proof::prove([&before, &after], settings, &self.snapshot)
    }
}
