//! ClusterNetworkPolicy, and the two older kinds that it replaces.

use weir_model::{
    Action, Direction, Key, L4, Located, Namespaces, Order, Peer, PerDirection, PodSelector,
    Policy, PolicyKind, Protocol, Rule, TierId,
};

use super::fields::{named, range, selector, unless_empty, whole};
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::meta::{Meta, OBJECT};

/// A BaselineAdminNetworkPolicy has no priority, and comes after any that can be written.
const MAX_PRIORITY: u32 = 1000;

pub fn cluster(object: Field<'_>) -> Result<Decoded> {
    let spec = object.get("spec").object(known![tier priority subject ingress egress])?;
    let field = spec.get("tier");
    let tiers = [("Admin", &TierId::ADMIN), ("Baseline", &TierId::BASELINE)];
    let rank = || {
        let tier = field.word(&tiers)?;
        Ok((tier.cloned().ok_or_else(|| field.must_be("Admin or Baseline"))?, priority(spec)?))
    };
    policy(object, PolicyKind::Cluster, spec.salvage(rank())?)
}

pub fn admin(object: Field<'_>) -> Result<Decoded> {
    let spec = object.get("spec").object(known![priority subject ingress egress])?;
    policy(object, PolicyKind::Admin, Some(TierId::ADMIN).zip(spec.salvage(priority(spec))?))
}

pub fn baseline_admin(object: Field<'_>) -> Result<Decoded> {
    object.get("spec").object(known![subject ingress egress])?;
    let name = object.get("metadata").get("name");
    if name.written("a name")?.is_some_and(|name| name != "default") {
        name.warn(
            "a cluster has one BaselineAdminNetworkPolicy, and it is named `default`",
            "rename it, or use a ClusterNetworkPolicy with `tier: Baseline`",
        );
    }
    policy(
        object,
        PolicyKind::BaselineAdmin,
        Some((TierId::BASELINE, Order::from(MAX_PRIORITY + 1))),
    )
}

fn priority(spec: Field<'_>) -> Result<Order> {
    let field = spec.get("priority");
    field
        .number(0..=MAX_PRIORITY)?
        .map(Order::from)
        .ok_or_else(|| field.must_be("a number from 0 to 1000"))
}

/// `rank` is the tier and priority, unless they cannot be read.
fn policy(object: Field<'_>, kind: PolicyKind, rank: Option<(TierId, Order)>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let spec = object.get("spec");
    let rules = |direction: Direction| -> Result<_> {
        let list = spec.get(direction.name());
        let denial = || Rule { action: Action::Deny, ..Rule::default() }.fail_closed();
        let rules = unless_empty(list, |entry| {
            let rule = entry.salvage(rule(entry, kind, direction))?.unwrap_or_else(denial);
            // A policy of unknown rank goes first, where it may only deny.
            Ok(Some(match (&rank, rule.action) {
                (None, Action::Allow) => rule.fail_closed(),
                (None, Action::Pass) => Rule { action: Action::Deny, ..rule },
                _ => rule,
            }))
        });
        Ok(list.salvage(rules)?.map_or_else(|| vec![denial()], Option::unwrap_or_default))
    };
    let (tier, order) = rank.clone().unwrap_or((TierId::ADMIN, Order::from(0)));
    let policy = Policy {
        kind,
        key: Key::cluster_scoped(meta.name.clone()),
        location: object.location(),
        tier,
        order,
        // Never salvaged: to guess "every pod" would let one typo cut off the whole cluster.
        subject: subject(spec.get("subject"), kind)?,
        audit: meta.is_audited()?,
        rules: PerDirection {
            ingress: rules(Direction::Ingress)?.into(),
            egress: rules(Direction::Egress)?.into(),
        },
        silenced: meta.silenced()?,
        ..Policy::default()
    };
    Ok(Decoded::Object(policy.into()))
}

/// The one field of `known` that `entry` has, with its name.
fn one_of(entry: Field<'_>, known: Known) -> Result<Option<(&'static str, Field<'_>)>> {
    let entry = entry.object(known)?;
    let mut present = known.iter().filter(|name| entry.get(name).is_present());
    match (present.next(), present.next()) {
        (Some(first), Some(second)) => Err(entry
            .diagnostic(format!("`{first}` and `{second}` cannot stand together"))
            .help("keep one; in a list, begin each with its own `-`")),
        (first, _) => Ok(first.map(|&name| (name, entry.get(name)))),
    }
}

fn subject(field: Field<'_>, kind: PolicyKind) -> Result<PodSelector> {
    let pods = one_of(field, known![namespaces pods])?.map(|(name, it)| pods(name, it, kind));
    pods.transpose()?.flatten().ok_or_else(|| {
        field
            .diagnostic("`subject` must have one of `namespaces` and `pods`")
            .help("for every pod, write `subject: {namespaces: {}}`")
    })
}

/// `field` is `namespaces` or `pods`. `None` if it relates namespaces to the subject's, as early
/// drafts of the API could; read as a selector, that would match all of them.
fn pods(name: &str, field: Field<'_>, kind: PolicyKind) -> Result<Option<PodSelector>> {
    let is_draft = |field: Field<'_>| {
        ["sameLabels", "notSameLabels", "related"].iter().any(|key| field.has_key(key))
    };
    // Those drafts also wrapped the selector of namespaces in one more field.
    let unwrapped = |field| match Field::has_key(field, "namespaceSelector") {
        true => field.get("namespaceSelector"),
        false => field,
    };
    if is_draft(field) || is_draft(field.get("namespaces")) {
        return Ok(None);
    }
    let (namespaces, pods) = if name == "namespaces" {
        (unwrapped(field), Default::default())
    } else {
        let field = field.object(known![namespaceSelector podSelector namespaces])?;
        let namespaces = match field.has_key("namespaces") {
            true => unwrapped(field.get("namespaces")),
            false => field.get("namespaceSelector"),
        };
        let pods = field.get("podSelector");
        let missing = [
            ("namespaceSelector", !namespaces.is_present() && kind != PolicyKind::Cluster),
            ("podSelector", !pods.is_present()),
        ];
        for (name, _) in missing.into_iter().filter(|(_, missing)| *missing) {
            let message = format!("`pods` has no `{name}`, which is read as matching all");
            field.warn(message, format!("add `{name}: {{}}`; the API server requires it"));
        }
        (namespaces, selector(pods)?)
    };
    Ok(Some(PodSelector { namespaces: Namespaces::Matching(selector(namespaces)?), pods }))
}

fn rule(entry: Field<'_>, kind: PolicyKind, direction: Direction) -> Result<Rule> {
    let fields: Known = match (direction, kind) {
        (Direction::Ingress, PolicyKind::Cluster) => known![from protocols name action],
        (Direction::Egress, PolicyKind::Cluster) => known![to protocols name action],
        (Direction::Ingress, _) => known![from ports name action],
        (Direction::Egress, _) => known![to ports name action],
    };
    let entry = entry.object(fields)?;
    let rule = Rule {
        name: entry.salvage(entry.get("name").name())?.flatten().unwrap_or_default(),
        location: entry.location(),
        action: action(entry.get("action"), kind)?,
        ..Rule::default()
    };
    let effect = match rule.action {
        Action::Allow => "so this rule allows nothing",
        Action::Deny | Action::Pass => "so this rule denies everything",
    };
    let reader = Reader { kind, direction, effect };
    let peers = entry.salvage(reader.peers(entry.get(fields[0])))?.flatten();
    let ports = entry.salvage(reader.ports(entry.get(fields[1])))?.flatten();
    Ok(match peers.zip(ports) {
        Some((peers, ports)) => {
            Rule { peers: Some(peers), ports: (!ports.is_empty()).then_some(ports), ..rule }
        }
        None => rule.fail_closed(),
    })
}

fn action(field: Field<'_>, kind: PolicyKind) -> Result<Action> {
    let (ours, other) = match kind == PolicyKind::Cluster {
        true => ("Accept", "Allow"),
        false => ("Allow", "Accept"),
    };
    if field.written("a word")? == Some(other) {
        let help = format!("write `{ours}`; the API server refuses `{other}` in this kind");
        field.warn(format!("`{other}` is read as `{ours}`"), help);
        return Ok(Action::Allow);
    }
    let words = [(ours, Action::Allow), ("Deny", Action::Deny), ("Pass", Action::Pass)];
    let action =
        field.word(&words)?.ok_or_else(|| field.must_be(&format!("{ours}, Deny or Pass")))?;
    if action == Action::Pass && kind == PolicyKind::BaselineAdmin {
        let message = "the API server refuses `Pass` in this kind, since no tier follows";
        field.warn(message, "write `Allow`, which has the same effect");
    }
    Ok(action)
}

/// Reads the two lists of one rule. `None` is a list that weir cannot follow, which it has
/// reported.
struct Reader {
    kind: PolicyKind,
    direction: Direction,
    /// What then becomes of the rule.
    effect: &'static str,
}

impl Reader {
    fn give_up<T>(&self, field: Field<'_>, why: &str, help: &str) -> Result<Option<T>> {
        field.warn_unsupported(format!("{why}, {}", self.effect), help);
        Ok(None)
    }

    fn peers(&self, list: Field<'_>) -> Result<Option<Vec<Located<Peer>>>> {
        let Some(all) = unless_empty(list, |entry| self.peer(entry).map(Some))? else {
            return self.give_up(list, "there is no peer", "for every pod, add `namespaces: {}`");
        };
        Ok(all.into_iter().collect::<Option<Vec<_>>>().map(|all| all.concat()))
    }

    fn peer(&self, entry: Field<'_>) -> Result<Option<Vec<Located<Peer>>>> {
        let (known, help): (Known, _) = match self.direction {
            Direction::Ingress => (known![namespaces pods], "use `namespaces` or `pods`"),
            Direction::Egress => (
                known![namespaces pods networks nodes domainNames],
                "use `namespaces`, `pods`, `networks` or `nodes`",
            ),
        };
        let peer = match one_of(entry, known)? {
            Some(("domainNames", field)) => {
                return self.give_up(field, "weir does not implement `domainNames`", help);
            }
            Some(("networks", list)) => {
                let blocks = unless_empty(list, |entry| {
                    let cidr = entry.cidr()?.ok_or_else(|| entry.must_be("a CIDR"))?;
                    Ok(Some(entry.located(Peer::Cidr { cidr, except: Vec::new() })))
                })?;
                return match blocks {
                    None => self.give_up(list, "`networks` is empty", "add a CIDR"),
                    blocks => Ok(blocks),
                };
            }
            Some(("nodes", field)) => Some(Peer::Nodes(selector(field)?)),
            Some((name, field)) => pods(name, field, self.kind)?.map(Peer::Pods),
            None => None,
        };
        match peer {
            Some(peer) => Ok(Some(vec![entry.located(peer)])),
            None => self.give_up(entry, "this peer has no field that weir knows", help),
        }
    }

    fn ports(&self, list: Field<'_>) -> Result<Option<Vec<Located<L4>>>> {
        let all = unless_empty(list, |entry| {
            let (port, help) = match self.kind == PolicyKind::Cluster {
                true => (protocol(entry)?, "use `tcp`, `udp`, `sctp` or `destinationNamedPort`"),
                false => (older_port(entry)?, "use `portNumber`, `portRange` or `namedPort`"),
            };
            Ok(Some(match port {
                Some(port) => Some(entry.located(port)),
                None => self.give_up(entry, "this port has no field that weir knows", help)?,
            }))
        })?;
        if all.is_none() && list.is_present() {
            let help = "remove the field; the API server refuses an empty list here";
            list.warn("with no entry, this rule matches every protocol", help);
        }
        Ok(all.into_iter().flatten().collect())
    }
}

fn protocol(entry: Field<'_>) -> Result<Option<L4>> {
    let Some((name, field)) = one_of(entry, known![tcp udp sctp destinationNamedPort])? else {
        return Ok(None);
    };
    let Some(protocol) = Protocol::named(name) else { return named(field, None).map(Some) };
    let port = field.object(known![destinationPort])?.get("destinationPort");
    match one_of(port, known![number range])? {
        Some(("number", number)) => range(protocol, number, number).map(Some),
        Some((_, ends)) => {
            let ends = ends.object(known![start end])?;
            range(protocol, ends.get("start"), ends.get("end")).map(Some)
        }
        // Only a protocol with nothing in it means all of its ports.
        None => Ok(field.is_empty_map().then(|| whole(protocol))),
    }
}

fn older_port(entry: Field<'_>) -> Result<Option<L4>> {
    let port = |(name, field): (_, Field<'_>)| {
        let (known, first, last): (Known, _, _) = match name {
            "portNumber" => (known![protocol port], "port", "port"),
            "portRange" => (known![protocol start end], "start", "end"),
            _ => return named(field, None),
        };
        let field = field.object(known)?;
        range(field.get("protocol").protocol()?, field.get(first), field.get(last))
    };
    one_of(entry, known![portNumber portRange namedPort])?.map(port).transpose()
}
