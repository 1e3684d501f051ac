//! The peers of one of Cilium's rules.

use weir_model::{
    Action, Addresses, Concern, Direction, Family, Key, Located, Name, Peer, PodSelector, Quirk,
    Reference, Referent, Selector, SetKind, Which,
};

use super::labels::{Endpoints, without_sources};
use crate::decode::caveats::{Draft, is_given};
use crate::decode::context::Result;
use crate::decode::field::{Field, Known, known};
use crate::decode::kubernetes::policy::selector;
use crate::problem::quoted;

const FROM: Known = known![fromEndpoints fromEntities fromCIDR fromCIDRSet fromNodes fromGroups];
const TO: Known =
    known![toEndpoints toEntities toCIDR toCIDRSet toNodes toGroups toServices toFQDNs];

/// What a rule says of its peers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stated {
    Nothing,
    Endpoints,
    Others,
}

/// Gives `draft` the peers of `entry`. `home` is the namespace of a namespaced policy.
pub fn read(
    draft: &mut Draft,
    entry: Field<'_>,
    direction: Direction,
    home: Option<&Name>,
) -> Result<Stated> {
    let names = if direction == Direction::Ingress { FROM } else { TO };
    let lists = names.iter().map(|&name| (name, entry.get(name))).filter(|it| it.1.is_present());
    let (given, empty): (Vec<_>, Vec<_>) =
        lists.partition(|(_, list)| is_given(*list) || list.entries().is_err());
    let kind = |name: &'static str| name.trim_start_matches("from").trim_start_matches("to");
    // Cilium takes these three for absent when they are empty. That must not open a rule's ports.
    let is_nobody = |name| {
        !matches!(kind(name), "Groups" | "Services" | "FQDNs")
            || (draft.rule.action == Action::Allow && given.is_empty())
    };
    if let Some((_, list)) = empty.iter().find(|(name, _)| is_nobody(name)) {
        draft.caveats.quirk(*list, Quirk::EmptyList);
        draft.rule.peers = Some(Vec::new());
        return Ok(Stated::Others);
    }
    if let [(first, _), (second, list), ..] = given[..] {
        draft.conflict(list, first, second);
    }
    let mut reader = Reader { draft, home, peers: Vec::new(), anyone: given.is_empty() };
    for &(name, list) in &given {
        let read = reader.list(name, kind(name), list);
        reader.anyone |= reader.draft.salvage(list, read)?.is_none();
    }
    match reader.anyone {
        true => reader.draft.rule.references.clear(),
        false => reader.draft.rule.peers = Some(reader.peers),
    }
    Ok(match given.first().map(|it| kind(it.0)) {
        None => Stated::Nothing,
        Some("Endpoints") => Stated::Endpoints,
        Some(_) => Stated::Others,
    })
}

struct Reader<'r, 'c> {
    draft: &'r mut Draft<'c>,
    home: Option<&'r Name>,
    peers: Vec<Located<Peer>>,
    /// The rule matches every peer, or has lost its condition on them.
    anyone: bool,
}

fn other_nodes(labels: Selector) -> Peer {
    Peer::all_of([Peer::Nodes(labels), !Peer::OwnNode])
}

fn outside(addresses: Addresses) -> Peer {
    Peer::all_of([addresses.into(), Peer::Outside])
}

fn api_server(field: Field<'_>, within: Vec<Peer>) -> Reference {
    let to =
        Referent::Endpoints { service: Key::new("default", "kubernetes"), on_their_ports: false };
    Reference::new(to, field.location(), within)
}

impl Reader<'_, '_> {
    fn add(&mut self, field: Field<'_>, peer: Peer) {
        self.peers.push(field.located(peer));
    }

    fn refer(&mut self, field: Field<'_>, to: Referent, within: Vec<Peer>) {
        self.draft.rule.references.push(Reference::new(to, field.location(), within));
    }

    fn give_up(&mut self, field: Field<'_>, why: &str) {
        self.draft.doubt(field, why, "name the peers by labels, entities or CIDRs");
        self.anyone = true;
    }

    /// A slip that makes a selector match more is a doubt.
    fn selector(&mut self, field: Field<'_>) -> Result<Selector> {
        let read = selector(field)?;
        self.draft.doubts_unknown(field, known![matchLabels matchExpressions]);
        for entry in field.get("matchExpressions").list()? {
            self.anyone |= self.draft.doubts_unknown(entry, known![key operator values]);
            let lax = if is_given(entry.get("values")) { "Exists" } else { "NotIn" };
            if entry.get("operator").peek().is_some_and(|it| it.eq_ignore_ascii_case(lax)) {
                let why = format!("`values` does not fit the operator `{lax}`");
                self.draft.invalid(entry, &why, "give values to `In` and `NotIn` alone");
            }
        }
        Ok(read)
    }

    fn note_envoy(&mut self, field: Field<'_>) {
        let message = "the entity `ingress` is Cilium's own Envoy, so it matches nothing here";
        let help = "select the pods of your ingress controller";
        let remark = self.draft.caveats.note(field, Concern::NotEnforced, message, help);
        if self.draft.rule.action == Action::Allow {
            self.draft.remark = Some(remark);
        }
    }

    fn list(&mut self, name: &str, kind: &str, list: Field<'_>) -> Result<()> {
        match kind {
            "Endpoints" => list.entries()?.try_for_each(|entry| self.endpoints(entry))?,
            "Entities" => list.entries()?.try_for_each(|entry| self.entity(entry))?,
            "CIDR" => {
                self.add(list, outside(self.draft.caveats.cidrs(list)?.into_iter().collect()))
            }
            "CIDRSet" => self.cidr_sets(list)?,
            "Nodes" => {
                for entry in list.entries()? {
                    let labels = without_sources(&self.selector(entry)?);
                    self.add(entry, other_nodes(labels));
                }
            }
            "Services" => list.entries()?.try_for_each(|entry| self.service(entry))?,
            "FQDNs" => {
                list.each(|entry| entry.object(known![matchName matchPattern]).map(Some))?;
                self.draft.doubt(
                    list,
                    "Weir does not enforce `toFQDNs`",
                    "name the peers by CIDRs",
                );
                self.draft.caveats.quirk(list, Quirk::NeedsNames);
                self.add(list, Peer::Outside);
            }
            _ => self.give_up(list, &format!("Weir does not enforce `{name}`")),
        }
        Ok(())
    }

    fn endpoints(&mut self, entry: Field<'_>) -> Result<()> {
        let wanted = Endpoints::of(self.selector(entry)?.requirements(), entry, self.draft.caveats);
        if wanted.reserved.iter().any(|it| it.key == "ingress" && !it.operator.admits(None)) {
            self.note_envoy(entry);
        }
        if let Some(source) = &wanted.foreign_source {
            self.give_up(entry, &format!("Weir has no labels of the source `{source}:`"));
        }
        let world = |family| outside(Addresses::family(family));
        let entities: [(_, &[_]); 4] = [
            (Peer::OwnNode, &["host"]),
            (other_nodes(Selector::default()), &["remote-node"]),
            (world(Family::V4), &["world", "world-ipv4"]),
            (world(Family::V6), &["world", "world-ipv6"]),
        ];
        for (peer, labels) in entities {
            // The API server has a label of its own beside those of what it is.
            let as_server = [labels, &["kube-apiserver"]].concat();
            match (wanted.matches_entity(labels), wanted.matches_entity(&as_server)) {
                (true, true) => self.add(entry, peer),
                (false, false) => {}
                (negated, _) => {
                    let reference = Reference { negated, ..api_server(entry, vec![peer]) };
                    self.draft.rule.references.push(reference);
                }
            }
        }
        let home = self.home.filter(|_| !wanted.names_namespace && wanted.reserved.is_empty());
        if wanted.pods.is_nothing() {
            return Ok(());
        }
        let pods = PodSelector::new(home, wanted.pods);
        match wanted.cluster.is_empty() {
            true => self.add(entry, Peer::Pods(pods)),
            false => {
                self.refer(entry, Referent::PodsIfCluster(pods, wanted.cluster.into()), Vec::new())
            }
        }
        Ok(())
    }

    fn entity(&mut self, entry: Field<'_>) -> Result<()> {
        match entry.text()?.unwrap_or_default() {
            "all" => self.anyone = true,
            "host" => self.add(entry, Peer::OwnNode),
            "remote-node" => self.add(entry, other_nodes(Selector::default())),
            "world" => self.add(entry, Peer::Outside),
            "world-ipv4" => self.add(entry, outside(Addresses::family(Family::V4))),
            "world-ipv6" => self.add(entry, outside(Addresses::family(Family::V6))),
            "kube-apiserver" => self.draft.rule.references.push(api_server(entry, Vec::new())),
            "cluster" | "cluster-mesh" => {
                self.add(entry, Peer::Pods(PodSelector::default()));
                self.add(entry, Peer::Nodes(Selector::default()));
                self.add(entry, Peer::OwnNode);
                self.draft.rule.references.push(api_server(entry, Vec::new()));
            }
            "none" | "health" | "init" | "unmanaged" => {}
            "ingress" => self.note_envoy(entry),
            unknown => {
                let help = "use all, cluster, host, remote-node, kube-apiserver or world";
                self.draft.invalid(entry, &format!("there is no entity {}", quoted(unknown)), help);
                self.anyone = true;
            }
        }
        Ok(())
    }

    fn cidr_sets(&mut self, list: Field<'_>) -> Result<()> {
        let (caveats, mut cidrs) = (self.draft.caveats, Vec::new());
        for entry in list.entries()? {
            let entry =
                self.draft.object(entry, known![cidr cidrGroupRef cidrGroupSelector except])?;
            let except = Addresses::from_iter(caveats.cidrs(entry.get("except"))?);
            let (name, labels) =
                (entry.get("cidrGroupRef").name()?, entry.get("cidrGroupSelector"));
            let has_cidr = entry.get("cidr").written("a CIDR")?.is_some();
            if usize::from(has_cidr)
                + usize::from(name.is_some())
                + usize::from(labels.is_present())
                != 1
            {
                let why =
                    "an entry needs exactly one of `cidr`, `cidrGroupRef` and `cidrGroupSelector`";
                self.draft.invalid(entry, why, "give each an entry of its own");
                self.anyone = true;
            } else if has_cidr {
                let block = Addresses::from_iter([caveats.cidr(entry.get("cidr"))?]);
                if !except.minus(&block).is_empty() {
                    caveats.invalid(
                        entry.get("except"),
                        &format!("`except` reaches beyond {block}"),
                        "narrow it",
                    );
                }
                cidrs.extend(block.minus(&except).cidrs());
            } else {
                let labels = without_sources(&self.selector(labels)?);
                let which = Which { namespace: None, name, labels };
                let holes = (!except.is_empty()).then(|| !Peer::from(except));
                let within = [Peer::Outside].into_iter().chain(holes).collect();
                self.refer(entry, Referent::Sets { kinds: &[SetKind::CiliumGroup], which }, within);
            }
        }
        if !cidrs.is_empty() {
            self.add(list, outside(cidrs.into_iter().collect()));
        }
        Ok(())
    }

    fn service(&mut self, entry: Field<'_>) -> Result<()> {
        let draft = &mut *self.draft;
        let entry = draft.object(entry, known![k8sService k8sServiceSelector])?;
        let named = draft.object(entry.get("k8sService"), known![serviceName namespace])?;
        let labelled = draft.object(entry.get("k8sServiceSelector"), known![selector namespace])?;
        if !labelled.get("selector").is_present() && !is_given(named.get("serviceName")) {
            self.give_up(entry, "an entry of `toServices` names no Service");
            return Ok(());
        }
        // Of an entry with both, Cilium reads the selector.
        let which = if labelled.get("selector").is_present() {
            let labels = without_sources(&self.selector(labelled.get("selector"))?);
            Which { namespace: labelled.get("namespace").name()?, name: None, labels }
        } else {
            let name = Some(named.get("serviceName").name()?.unwrap_or_default());
            Which { namespace: named.get("namespace").name()?, name, labels: Selector::default() }
        };
        self.refer(entry, Referent::Backends(which), Vec::new());
        Ok(())
    }
}
