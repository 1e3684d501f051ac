//! The parts of policies that are not enforced as they are written: for the log, `weir status`
//! and Events.

use std::collections::BTreeSet;

use weir_input::cluster::Notice;
use weir_model::{Cluster, Concern, Key, Kind, Origin, WrittenPolicy};

use super::pacing::digest;
use crate::api::status::Caveat;

/// The most that the API of Events takes in a note, in bytes.
const LONGEST_MESSAGE: usize = 1024;

/// A policy that has caveats.
#[derive(PartialEq, Eq)]
pub struct Flagged {
    kind: Kind,
    key: Key,
    origin: Option<Origin>,
    pub caveats: Vec<Caveat>,
}

/// Makes `all` those of `cluster`, logs what is new, and says whether anything changed.
pub fn update(all: &mut Vec<Flagged>, cluster: &Cluster) -> bool {
    let now = Vec::from_iter(cluster.written_policies().filter_map(|it| Flagged::of(it, cluster)));
    if now == *all {
        return false;
    }
    let lines = |all: &[Flagged]| -> BTreeSet<_> {
        let caveats = all.iter().flat_map(|it| &it.caveats);
        caveats
            .map(|it| format!("{} {}: {}; {}", it.kind, it.policy, it.message, it.help))
            .collect()
    };
    for line in lines(&now).difference(&lines(all)) {
        tracing::warn!("{line}");
    }
    *all = now;
    true
}

impl Flagged {
    fn of(written: &WrittenPolicy, cluster: &Cluster) -> Option<Self> {
        let kind = Kind::from(written.kind);
        let caveat = |concern: &str, message: String, help: &str| Caveat {
            kind: kind.name().into(),
            policy: written.key.to_string().escape_debug().to_string(),
            concern: concern.into(),
            message,
            help: help.into(),
        };
        // A live object has no lines, so two rules with one fault would read alike.
        let mut seen = BTreeSet::new();
        let stated = written.caveats.iter().filter(|it| seen.insert(&it.message));
        let stated = stated.map(|it| caveat(word(it.concern), it.message.clone(), &it.help));
        let mut tiers = written.parts.iter().map(|part| &part.policy.tier);
        let homeless = tiers.find(|tier| cluster.tier(tier).is_none()).map(|tier| {
            let name = tier.0.escape_debug();
            let message = format!("there is no tier {name}, so it is in a last tier that denies");
            caveat("missing-tier", message, "create the Tier")
        });
        let caveats = Vec::from_iter(stated.chain(homeless));
        (!caveats.is_empty()).then(|| Self {
            kind,
            key: written.key.clone(),
            origin: written.origin.clone(),
            caveats,
        })
    }

    /// One Event for all its caveats. `None` if it comes from a file.
    pub fn notice(&self) -> Option<Notice> {
        let origin = self.origin.clone()?;
        let mut message = Vec::from_iter(self.caveats.iter().map(|it| &*it.message)).join("; ");
        let digest = digest(&format!("{} {message}", origin.uid));
        if message.len() > LONGEST_MESSAGE {
            let end = "...; `weir status` lists all";
            message.truncate(message.floor_char_boundary(LONGEST_MESSAGE - end.len()));
            message += end;
        }
        let reason = "NotEnforcedAsWritten";
        Some(Notice { kind: self.kind, key: self.key.clone(), origin, reason, message, digest })
    }
}

fn word(concern: Concern) -> &'static str {
    match concern {
        Concern::Invalid => "invalid",
        Concern::FailsClosed => "fails-closed",
        Concern::OnNodes => "on-nodes",
        Concern::NotEnforced => "not-enforced",
        Concern::Ineffective => "ineffective",
    }
}
