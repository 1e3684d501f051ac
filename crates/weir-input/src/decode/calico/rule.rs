//! One of Calico's rules. Of its `source` and `destination`, one is the peer and one the subject.

use ipnet::IpNet;
use weir_model::{
    Addresses, Direction, Family, Key, Located, Name, Namespace, Operator, Peer, PodSelector,
    Reference, Referent, Requirement, Selector, SetKind, Term, Which,
};

use super::labels::{self, expression};
use super::ports;
use super::selector::{Expression, is_global};
use crate::decode::caveats::{Draft, is_given};
use crate::decode::context::Result;
use crate::decode::field::{Field, Known, known};

const RULE: Known =
    known![action ipVersion protocol notProtocol icmp notICMP source destination http metadata];
const END: Known = known![
    nets notNets selector notSelector namespaceSelector serviceAccounts domains ports notPorts services
];

/// Gives `draft` the conditions of `entry`. `home` is the namespace of a namespaced policy.
pub fn read(
    draft: &mut Draft,
    entry: Field<'_>,
    direction: Direction,
    home: Option<&Name>,
) -> Result<()> {
    let entry = draft.object(entry, RULE)?;
    if entry.get("http").is_present() {
        let why = "Weir does not enforce `http`";
        draft.doubt(entry.get("http"), why, "to open the port to every request, remove it");
    }
    let version = entry.get("ipVersion");
    let family = match version.number(0..=u8::MAX)? {
        None => None,
        Some(4) => Some(Family::V4),
        Some(6) => Some(Family::V6),
        Some(_) => return Err(version.must_be("4 or 6")),
    };
    for (name, peer_in) in [("source", Direction::Ingress), ("destination", Direction::Egress)] {
        let (field, is_peer) = (entry.get(name), direction == peer_in);
        let mut end = End { draft, field, home, is_peer, direction };
        let read = end.read(family.filter(|_| is_peer));
        let peers = draft.salvage(field, read)?.flatten();
        *(if is_peer { &mut draft.rule.peers } else { &mut draft.rule.subject }) = peers;
    }
    let read = ports::read(draft, entry);
    draft.salvage(entry, read).map(drop)
}

/// Reads a rule's `source` or `destination`.
struct End<'e, 'c> {
    draft: &'e mut Draft<'c>,
    field: Field<'e>,
    home: Option<&'e Name>,
    is_peer: bool,
    direction: Direction,
}

impl End<'_, '_> {
    fn refer(&mut self, to: Referent, negated: bool, within: Vec<Peer>) {
        let reference = Reference::new(to, self.field.location(), within);
        self.draft.rule.references.push(Reference {
            negated,
            of_subject: !self.is_peer,
            ..reference
        });
    }

    /// `None` is no condition.
    fn read(&mut self, family: Option<Family>) -> Result<Option<Vec<Located<Peer>>>> {
        let (field, caveats) = (self.draft.object(self.field, END)?, self.draft.caveats);
        if is_given(field.get("domains")) {
            self.draft.doubt(
                field.get("domains"),
                "Weir does not enforce `domains`",
                "name the peers by `nets`",
            );
        }
        let nets = field.get("nets").entries()?.map(|it| Ok(it.located(caveats.cidr(it)?)));
        let nets = nets.collect::<Result<Vec<_>>>()?;
        let holes = caveats.cidrs(field.get("notNets"))?;
        let cidrs = || nets.iter().map(|it| it.value);
        let families = families_of(cidrs().chain(holes.iter().copied()));
        if families == Addresses::all()
            || family.is_some_and(|it| !families.minus(&Addresses::family(it)).is_empty())
        {
            caveats.invalid(
                field,
                "IPv4 and IPv6 are in one rule",
                "give each family a rule of its own",
            );
        }
        let limits = [
            (!nets.is_empty()).then(|| cidrs().collect()),
            // `notNets` never matches the other family.
            (!holes.is_empty()).then(|| {
                families_of(holes.iter().copied()).minus(&holes.iter().copied().collect())
            }),
            family.map(Addresses::family),
        ];
        let addresses = limits.into_iter().flatten().reduce(|a, b| a.and(&b));
        let within = Vec::from_iter(addresses.map(Peer::from));

        if self.service(&within)? {
            return Ok(Some(Vec::new()));
        }
        Ok(match self.selectors(&within)? {
            Some(peers) => Some(peers),
            None if !nets.is_empty() && holes.is_empty() && family.is_none() => {
                let block = |it: Located<IpNet>| Located {
                    value: Peer::Cidr { cidr: it.value, except: Vec::new() },
                    location: it.location,
                };
                Some(nets.into_iter().map(block).collect())
            }
            None => within.into_iter().next().map(|it| vec![field.located(it)]),
        })
    }

    /// Says whether the end is a Service.
    fn service(&mut self, within: &[Peer]) -> Result<bool> {
        let field = self.draft.object(self.field.get("services"), known![name namespace])?;
        if !field.is_present() {
            return Ok(false);
        }
        let name = field
            .get("name")
            .name()?
            .ok_or_else(|| field.get("name").must_be("a Service's name"))?;
        let namespace = field.get("namespace").name()?.or(self.home.cloned());
        let Some(namespace) = namespace.filter(|_| self.is_peer) else {
            let why = match self.is_peer {
                true => "`services` in a global policy has no `namespace`",
                false => "`services` is on the side of the selected pod",
            };
            self.draft.invalid(
                field,
                why,
                "name a Service and its namespace, as an ingress source or an egress destination",
            );
            return Ok(false);
        };
        let is_egress = self.direction == Direction::Egress;
        let is_port = |name: &str| matches!(name, "ports" | "notPorts");
        let is_allowed = |name: &str| name == "services" || (!is_egress && is_port(name));
        // A denial that names ports all the same holds on those.
        let on_their_ports =
            is_egress && !END.iter().any(|it| is_port(it) && is_given(self.field.get(it)));
        let mut excluded = END.iter().filter(|name| !is_allowed(name));
        if let Some(other) = excluded.find(|it| is_given(self.field.get(it))) {
            self.draft.invalid(
                field,
                &format!("`services` stands beside `{other}`"),
                "give each a rule of its own",
            );
        }
        self.refer(
            Referent::Endpoints { service: Key::new(namespace, name), on_their_ports },
            false,
            within.to_vec(),
        );
        Ok(true)
    }

    /// The pods that the selectors match, with a reference to the sets. `None` if there is none.
    fn selectors(&mut self, within: &[Peer]) -> Result<Option<Vec<Located<Peer>>>> {
        let (field, caveats) = (self.field, self.draft.caveats);
        let wanted = expression(field.get("selector"), caveats)?;
        let unwanted = expression(field.get("notSelector"), caveats)?;
        let scope = field.get("namespaceSelector");
        let scope = match scope.written("a selector")?.is_some_and(is_global) {
            true => Some(Expression::Not(Box::new(Expression::All))),
            false => expression(scope, caveats)?,
        };
        let accounts = self.accounts()?;
        let is_scoped = wanted.is_some() || scope.is_some() || accounts.is_some();
        if !is_scoped && unwanted.is_none() {
            return Ok(None);
        }
        // Alone in a global policy, `notSelector` is every address but those of what it selects.
        let negated = !is_scoped && self.home.is_none();
        let [pods, sets] = [false, true].map(|for_sets| {
            let test = if for_sets { labels::of_set } else { labels::of_pod };
            let parts = [
                wanted.as_ref().map(|it| it.lower(false, &test, None)),
                unwanted.as_ref().map(|it| it.lower(!negated, &test, None)),
                scope.as_ref().map(|it| labels::namespaces(it, for_sets)),
                accounts.clone().map(|it| if for_sets { Selector::constant(false) } else { it }),
            ];
            Selector::all_of(parts.into_iter().flatten())
        });
        let home = self.home.filter(|_| scope.is_none());
        let pods = (!pods.is_nothing()).then(|| Peer::Pods(PodSelector::new(home, pods)));
        let has_sets = !sets.is_nothing();
        let which = Which { namespace: home.cloned(), name: None, labels: sets };
        let sets = Referent::Sets { kinds: &[SetKind::Calico, SetKind::CalicoGlobal], which };
        if negated {
            self.refer(sets, true, within.iter().cloned().chain(pods.map(|it| !it)).collect());
            return Ok(Some(Vec::new()));
        }
        if has_sets {
            self.refer(sets, false, within.to_vec());
        }
        let limited =
            |pods| field.located(Peer::all_of([pods].into_iter().chain(within.iter().cloned())));
        Ok(Some(pods.map(limited).into_iter().collect()))
    }

    fn accounts(&mut self) -> Result<Option<Selector>> {
        let field = self.draft.object(self.field.get("serviceAccounts"), known![names selector])?;
        let names = field.get("names").entries()?.map(|it| Ok(it.name()?.unwrap_or_default()));
        let names = names.collect::<Result<Vec<_>>>()?;
        let by_name = (!names.is_empty()).then(|| {
            let test = Requirement {
                key: Namespace::NAME_LABEL.into(),
                operator: Operator::In(names.into()),
            };
            Term::Account(test.into()).into()
        });
        let by_labels =
            expression(field.get("selector"), self.draft.caveats)?.map(|it| labels::accounts(&it));
        Ok(by_name.into_iter().chain(by_labels).reduce(|a, b| Selector::all_of([a, b])))
    }
}

/// All the addresses of the families that `cidrs` are of.
fn families_of(cidrs: impl Iterator<Item = IpNet>) -> Addresses {
    cidrs.filter_map(|it| IpNet::new(it.addr(), 0).ok()).collect()
}
