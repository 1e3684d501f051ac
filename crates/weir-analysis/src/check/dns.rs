//! Pods that cannot resolve names.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use indexmap::IndexMap;
use itertools::Itertools;
use weir_model::{
    Action, Declared, Direction, Family, Labels, Peer, Pod, Policy, PolicyKind, Protocol, Referent,
    Rule,
};

use super::matched::names;
use super::report::{Culprit, Report, Severity};
use super::resolvers::{OPENSHIFT_PORT, Resolver};
use super::rules::Check;
use super::scene::{MANY, Scene};
use crate::backends::Backend;
use crate::dns::{Dns, LABEL, PORT, PROTOCOLS};
use crate::{Citation, Ports, words};

/// The identities and ports of some backends, for each family.
type Targets = [Vec<(usize, u16)>; 2];

/// A [`Resolver`], with its backends.
struct Server<'a> {
    name: String,
    dns: Dns<'a>,
    /// For each of [`PROTOCOLS`].
    targets: [Targets; 2],
    stand_in: Option<&'a Pod>,
}

impl<'a> Server<'a> {
    fn of(scene: &Scene<'a>, resolver: &'a Resolver) -> Option<Self> {
        let at = |ips: &[IpAddr], port, pod| {
            let backend = |&ip| Backend { address: SocketAddr::new(ip, port), pod };
            PROTOCOLS.map(|_| ips.iter().map(backend).collect())
        };
        let dns = match resolver {
            Resolver::Found(None) => Dns::find(scene.cluster)?,
            Resolver::Found(Some(service)) => Dns::of(scene.cluster, service)?,
            Resolver::Assumed(service, pod) => {
                let backends = at(&pod.ips, pod.ports.first()?.number, Some(pod));
                Dns { service: service.clone(), backends }
            }
            &Resolver::Address(ip) => Dns {
                service: weir_model::Key::cluster_scoped(ip.to_string()),
                backends: at(&[ip], PORT, scene.cluster.pod_at(ip)),
            },
        };
        let targets = dns.backends.each_ref().map(|backends| targets(scene, backends));
        Some(Self { name: dns.service.to_string(), dns, targets, stand_in: resolver.stand_in() })
    }
}

fn targets(scene: &Scene, backends: &[Backend]) -> Targets {
    Family::ALL.map(|family| {
        let backends = backends.iter().filter(|it| family.holds(it.address.ip()));
        let target = |it: &Backend| {
            Some((scene.matrix.identity_at(it.address.ip(), it.pod)?, it.address.port()))
        };
        backends.filter_map(target).unique().collect()
    })
}

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let cluster = scene.cluster;
    let servers = scene.stand_ins.resolvers.iter().filter_map(|it| Server::of(scene, it));
    let servers = Vec::from_iter(servers);
    let (Some(first), Some(_)) = (servers.first(), cluster.enforced_policies().next()) else {
        return;
    };
    let backends = servers.iter().flat_map(|it| &it.dns.backends[0]);
    let serving = HashSet::<_>::from_iter(backends.filter_map(|it| Some(&it.pod?.key)));
    let is_client = |pod: &&Pod| {
        let declared = scene.declaration_of(pod).map(|it| &it.declared);
        pod.is_selectable()
            && !serving.contains(&pod.key)
            && !matches!(declared, Some(Declared::Pods(habits)) if habits.has_own_resolver)
    };
    let stand_ins = scene.stand_ins.subjects.iter().map(|(pod, policy)| (pod, Some(*policy)));
    let excuses = Excuses::of(scene);

    let (mut blocked, mut known) = (IndexMap::<_, Vec<_>>::new(), HashMap::new());
    for (pod, stands_for) in cluster.pods().filter(is_client).map(|it| (it, None)).chain(stand_ins)
    {
        let identities = scene.matrix.identities_of(pod);
        let detours =
            PROTOCOLS.map(|it| first.dns.redirected(cluster, &scene.resolutions, pod, it));
        let node = pod.node.as_ref().filter(|_| detours.iter().any(Option::is_some));
        let judge = || {
            let lines = servers.iter().enumerate().map(|(rank, server)| {
                [0, 1].map(|at| {
                    let detour = detours[at].as_ref().filter(|_| rank == 0);
                    let detour = detour.map(|it| targets(scene, &it.1));
                    let targets = detour.as_ref().unwrap_or(&server.targets[at]);
                    obstacle(scene, identities, targets, PROTOCOLS[at])
                })
            });
            // The pod is taken to use the server with which it gets furthest.
            let (rank, lines) = lines.enumerate().min_by_key(|it| it.1.map(|it| it.is_some()))?;
            let at = lines.iter().position(Option::is_some)?;
            let (line, detour) = (lines[at]?, detours[at].as_ref().filter(|_| rank == 0));
            if line.rule.is_none()
                && line.direction == Direction::Egress
                && names_a_server(scene, pod, &servers)
            {
                return None;
            }
            let excuse = excuses.of_pod(scene, pod, stands_for.is_some(), line);
            Some((rank, line, lines.map(|it| it.is_some()), excuse, detour.map(|it| it.0)))
        };
        let key = (identities, node, stands_for.map(|_| &pod.key));
        if let Some(obstacle) = *known.entry(key).or_insert_with(judge) {
            blocked.entry(obstacle).or_default().push((pod, stands_for));
        }
    }

    for ((rank, line, [udp, tcp], excuse, detour), pods) in blocked {
        let server = &servers[rank];
        // Real pods come first.
        let who = match pods[0].1 {
            Some(policy) => words::selector(&policy.subject),
            None => names(pods.iter().filter(|it| it.1.is_none()).map(|it| it.0)),
        };
        let over = match (udp, tcp) {
            (true, true) => "",
            (true, false) => " over UDP",
            _ => " over TCP, which long answers need",
        };
        let mut message = format!("{who} cannot reach {} on port {PORT}{over}", server.name);
        message.extend(excuse.map(|excuse| format!(", but {excuse}")));
        message.extend(server.stand_in.map(assumption));
        let severity = match (excuse, udp) {
            (Some(_), _) => Severity::Note,
            (None, true) => Severity::Error,
            (None, false) => Severity::Warning,
        };
        report
            .add(Check::DnsBlocked, severity, Culprit::Policy(line.policy), line.location(), message)
            .help(match detour {
            Some(id) => format!("{id} redirects the queries, so allow its backends: their pods, or an `ipBlock` if they use the node's address or another"),
            None => cure(scene, server, line),
        });
    }
}

/// Whether a rule allows `pod` a DNS Service by name. That matches nothing while the input lacks it.
fn names_a_server(scene: &Scene, pod: &Pod, servers: &[Server]) -> bool {
    let lacking =
        servers.iter().map(|it| &it.dns.service).filter(|it| Dns::of(scene.cluster, it).is_none());
    let policies = scene.policies_of(pod).into_iter().filter(|it| !scene.cluster.is_audited(it));
    let rules = policies.flat_map(|it| &it.rules.egress).filter(|it| it.action == Action::Allow);
    let references = rules.flat_map(|it| &it.references).filter(|it| !it.negated && !it.of_subject);
    references.cartesian_product(lacking).any(|(reference, key)| match &reference.to {
        Referent::Endpoints { service, .. } => service == key,
        Referent::Backends(which) => {
            which.namespace.as_ref().is_none_or(|it| *it == key.namespace)
                && which.name.as_ref().is_none_or(|it| *it == key.name)
                && which.labels.matches(&Labels::from_iter([LABEL]))
        }
        Referent::Sets { .. } | Referent::PodsIfCluster(..) => false,
    })
}

fn assumption(pod: &Pod) -> String {
    let labels = String::from_iter(pod.labels.iter().map(|(key, value)| format!("{key}={value} ")));
    let (namespace, port) = (&pod.key.namespace, pod.ports.first().map_or(PORT, |it| it.number));
    format!(
        " (the input has no cluster DNS, so it is assumed to be the {labels}pods of {namespace}, on port {port})"
    )
}

/// The line that stops queries, unless in some family they reach every backend.
fn obstacle<'a>(
    scene: &Scene<'a>,
    sources: &[usize],
    targets: &Targets,
    protocol: Protocol,
) -> Option<Citation<'a>> {
    let mut found = None;
    for targets in targets {
        if targets.first().is_none_or(|it| scene.matrix.pairs(sources, &[it.0]).is_empty()) {
            continue;
        }
        let refusal =
            |&(to, port): &_| scene.refusal(&Direction::ALL, (sources, &[to]), (protocol, port));
        found = found.or(Some(targets.iter().find_map(refusal)?));
    }
    found
}

/// The facts by which a pod may be meant to do without cluster DNS, or may get it after all.
struct Excuses<'a> {
    cluster_ips: BTreeSet<IpAddr>,
    /// By namespace, the policies that only give DNS to the pods which have some label.
    opt_ins: HashMap<&'a str, Vec<&'a Policy>>,
}

impl<'a> Excuses<'a> {
    fn of(scene: &Scene<'a>) -> Self {
        let is_opt_in = |policy: &&Policy| {
            let rules = &policy.rules.egress;
            !policy.subject.pods.is_empty() && !rules.is_empty() && rules.iter().all(is_for_dns)
        };
        let opt_ins = scene.cluster.enforced_policies().filter(is_opt_in);
        Self {
            cluster_ips: scene.cluster.services().flat_map(|it| &it.cluster_ips).copied().collect(),
            opt_ins: opt_ins.into_group_map_by(|&it| it.key.namespace.as_str()),
        }
    }

    fn of_pod(
        &self,
        scene: &Scene,
        pod: &Pod,
        is_stand_in: bool,
        line: Citation,
    ) -> Option<&'static str> {
        let policies = scene.policies_of(pod);
        let enforced = policies.iter().filter(|it| !scene.cluster.is_audited(it));
        let is_for_port = |rule: &Rule| {
            rule.action == Action::Allow
                && rule.ports.is_some()
                && Ports::of_rule(rule, &[]).contains(Protocol::Udp, PORT)
        };
        let mut left_out = enforced.clone().flat_map(|it| &it.left_out.egress);
        let is_blank = |rule: &Rule| {
            rule.peers.as_ref().is_some_and(Vec::is_empty) && rule.references.is_empty()
        };
        let rules = enforced.flat_map(|it| &it.rules.egress).filter(|it| !is_blank(it));
        let rules =
            Vec::from_iter(rules.filter(|it| it.action == Action::Allow && !it.failed_closed));
        let may_be_resolver = |peer: &Peer| {
            crate::peers::cidrs(peer, scene.cluster).iter().any(|cidr| {
                let holds = |&ip: &IpAddr| peer.leaves().iter().any(|it| it.cidr_holds(ip));
                let mut services = self.cluster_ips.range(cidr.network()..=cidr.broadcast());
                peer.as_cidr().is_none_or(|it| it.0 == *cidr)
                    && cidr.prefix_len() > 0
                    && !services.any(holds)
            })
        };
        let names_a_resolver = |rule: &&Rule| {
            is_for_port(rule)
                && rule.peers.iter().flatten().any(|peer| may_be_resolver(&peer.value))
        };
        let may_opt_in = |policy: &&Policy| {
            let mut unmet = policy.subject.pods.unmet(&pod.labels).peekable();
            unmet.peek().is_some() && unmet.all(|it| pod.labels.get(&it.key).is_none())
        };
        let mut opt_ins = self.opt_ins.get(&*pod.key.namespace).into_iter().flatten().take(MANY);
        if line.direction == Direction::Ingress {
            None
        } else if left_out.any(is_for_port) {
            Some("a rule that Weir does not enforce allows that port")
        } else if rules.is_empty() && line.rule.is_none() {
            Some("no egress at all is allowed, so no name may be needed")
        } else if rules.iter().any(names_a_resolver) {
            Some("an ipBlock is allowed on that port, which may be a resolver")
        } else {
            (is_stand_in && opt_ins.any(may_opt_in))
                .then_some("they are not in the input, and may have the label that another policy gives DNS to")
        }
    }
}

/// Whether a rule has no ports but those of DNS.
pub(super) fn is_for_dns(rule: &Rule) -> bool {
    let dns = PROTOCOLS.into_iter().cartesian_product([PORT, OPENSHIFT_PORT]);
    let ports = Ports::of_rule(rule, &[]);
    !ports.is_empty() && ports.minus(&dns.map(|it| Ports::one(it.0, it.1)).collect()).is_empty()
}

fn cure(scene: &Scene, Server { dns, stand_in, .. }: &Server, line: Citation) -> String {
    if line.rule.is_some() {
        return "put a rule that accepts or passes DNS before this one".into();
    }
    if line.policy.kind != PolicyKind::Network {
        let port = dns.backends[0].first().map_or(PORT, |it| it.address.port());
        return format!("add an {} rule for DNS, on port {port} of UDP and TCP", line.direction);
    }
    let mut ports = PROTOCOLS.into_iter().zip(&dns.backends).filter_map(|(protocol, backends)| {
        Some(format!(
            "{{port: {}, protocol: {}}}",
            backends.first()?.address.port(),
            protocol.name().to_uppercase()
        ))
    });
    let ports = ports.join(", ");
    if line.direction == Direction::Ingress {
        return format!(
            "add this ingress rule:\n- from: [{{namespaceSelector: {{}}}}]\n  ports: [{ports}]"
        );
    }
    let selector = scene.cluster.service(&dns.service).map(|it| &it.selector);
    let labels = stand_in.map(|it| &it.labels).or(selector.filter(|it| !it.is_empty()));
    let labels = labels.cloned().unwrap_or_else(|| Labels::from_iter([LABEL]));
    let labels = labels.iter().map(|(key, value)| format!("{key}: {value}")).join(", ");
    let backends = || dns.backends[0].iter().take(MANY);
    let is_service = !dns.service.namespace.is_empty();
    let peers = if is_service && backends().all(|it| it.pod.is_some_and(Pod::is_selectable)) {
        format!(
            "\n    - namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {}}}}}\n      podSelector: {{matchLabels: {{{labels}}}}}",
            dns.service.namespace
        )
    } else {
        let block = |it: &Backend| {
            format!("\n    - ipBlock: {{cidr: {}}}", ipnet::IpNet::from(it.address.ip()))
        };
        backends().map(block).collect()
    };
    format!("add this egress rule:\n- to:{peers}\n  ports: [{ports}]")
}
