//! Pods that cannot resolve names.

use std::borrow::Cow;
use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use indexmap::IndexMap;
use itertools::Itertools;
use weir_model::{
    Action, Cluster, Direction, Family, Key, Labels, Operator, Peer, Pod, Policy, Protocol,
};

use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{Scene, names, rules_of};
use crate::backends::Backend;
use crate::dns::{ASSUMPTION, Dns, LABEL, NAMESPACE, PORT, PROTOCOLS};
use crate::matrix::Matrix;
use crate::{Citation, Ports, words};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    if scene.cluster.enforced_policies().next().is_none() {
        return;
    }
    let (cluster, imagined) = with_imagined_pods(scene);
    let own_matrix = matches!(cluster, Cow::Owned(_)).then(|| Matrix::of(&cluster, |_| false));
    let matrix = own_matrix.as_ref().unwrap_or(&scene.matrix);
    let Some(dns) = Dns::find(&cluster) else { return };

    let (mut blocked, mut known) = (IndexMap::<_, Vec<&Pod>>::new(), HashMap::new());
    for pod in cluster.pods().filter(|pod| pod.is_selectable()) {
        if dns.backends[0].iter().any(|backend| backend.pod.is_some_and(|it| it.key == pod.key)) {
            continue;
        }
        let identities = matrix.identities_of(pod);
        let detours = PROTOCOLS.map(|it| dns.redirected(&cluster, &scene.resolutions, pod, it));
        let node = pod.node.as_ref().filter(|_| detours.iter().any(Option::is_some));
        let obstacle = known.entry((identities, node)).or_insert_with(|| {
            let lines = [0, 1].map(|at| {
                let backends = detours[at].as_ref().map_or(&dns.backends[at], |it| &it.1);
                obstacle(matrix, identities, backends, PROTOCOLS[at])
            });
            let at = lines.iter().position(Option::is_some)?;
            let (line, detour) = (lines[at]?, detours[at].as_ref().map(|it| it.0));
            Some((line, lines.map(|line| line.is_some()), excuse(&cluster, pod, line), detour))
        });
        if let Some(obstacle) = *obstacle {
            blocked.entry(obstacle).or_default().push(pod);
        }
    }

    for ((line, [udp, tcp], excuse, detour), pods) in blocked {
        let who = match imagined.get(&pods[0].key) {
            Some(policy) => words::selector(&policy.subject),
            None => names(pods),
        };
        let over = match (udp, tcp) {
            (true, true) => "",
            (true, false) => " over UDP",
            _ => " over TCP, which long answers need",
        };
        let mut message = format!("{who} cannot reach {} on port {PORT}{over}", dns.service);
        message.extend(excuse.map(|excuse| format!(", but {excuse}")));
        message.extend(scene.dns.is_none().then(|| format!(" ({ASSUMPTION})")));
        let severity = match (excuse, udp) {
            (Some(_), _) => Severity::Note,
            (None, true) => Severity::Error,
            (None, false) => Severity::Warning,
        };
        report
            .add(Check::DnsBlocked, severity, Culprit::Policy(line.policy), line.location(), message)
            .help(match detour {
            Some(id) => format!("{id} redirects the queries, so allow its backends: their pods, or an `ipBlock` if they use the node's address or another"),
            None => cure(&cluster, &dns, line),
        });
    }
}

/// Adds cluster DNS if the input has none, and a pod for each policy of a namespace without pods.
fn with_imagined_pods<'a>(scene: &Scene<'a>) -> (Cow<'a, Cluster>, HashMap<Key, &'a Policy>) {
    let pod = |key, labels| Pod {
        key,
        labels,
        ips: vec![
            Ipv4Addr::new(10, 244, 0, 53).into(),
            Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 0x53).into(),
        ],
        ..Pod::default()
    };
    let (mut cluster, mut imagined) = (Cow::Borrowed(scene.cluster), HashMap::new());
    if scene.dns.is_none() {
        let port = |name: &str, protocol| weir_model::ContainerPort {
            name: name.into(),
            protocol,
            number: PORT,
            host_port: None,
        };
        let ports = [port("dns", Protocol::Udp), port("dns-tcp", Protocol::Tcp)].into();
        let dns = pod(Key::new(NAMESPACE, "assumed dns"), [LABEL].into_iter().collect());
        cluster.to_mut().extend([Pod { ports, ..dns }.into()]);
    }
    for policy in
        scene.cluster.enforced_policies().filter(|it| it.is_namespaced() && it.isolates.egress)
    {
        if scene.homes(&policy.subject.namespaces).next().is_none() {
            let labels =
                Labels::from_iter(policy.subject.pods.requirements().iter().filter_map(|it| {
                    match &it.operator {
                        Operator::In(values) => Some((it.key.clone(), values.first()?.clone())),
                        Operator::Exists => Some((it.key.clone(), "some".into())),
                        Operator::NotIn(_) | Operator::DoesNotExist | Operator::Text { .. } => None,
                    }
                }));
            cluster.to_mut().extend([pod(policy.key.clone(), labels).into()]);
            imagined.insert(policy.key.clone(), policy);
        }
    }
    (cluster, imagined)
}

/// The line that stops queries, unless in some family they reach every backend.
fn obstacle<'a>(
    matrix: &Matrix<'a>,
    sources: &[usize],
    backends: &[Backend],
    protocol: Protocol,
) -> Option<Citation<'a>> {
    let mut found = None;
    for family in Family::ALL {
        let (mut tried, mut lines) = (false, Vec::new());
        for backend in backends.iter().filter(|backend| family.holds(backend.address.ip())) {
            let (target, port) =
                (matrix.identity_at(backend.address.ip(), backend.pod), backend.address.port());
            for pair in matrix.pairs(sources, target.as_slice()) {
                tried = true;
                for direction in Direction::ALL {
                    matrix.side(direction, pair, |line, ports| {
                        if line.action() == Action::Deny && ports.contains(protocol, port) {
                            lines.push(line);
                        }
                    });
                }
            }
        }
        if tried && lines.is_empty() {
            return None;
        }
        // Of the policies that isolate, the one with rules is where its author lists what is
        // needed.
        found = found.or(lines.into_iter().min_by_key(|line| {
            let is_bare = line.policy.rules[line.direction].is_empty();
            (line.direction, is_bare, line.policy.subject.pods.is_empty())
        }));
    }
    found
}

/// Why a pod may be meant to do without cluster DNS.
fn excuse(cluster: &Cluster, pod: &Pod, line: Citation) -> Option<&'static str> {
    let policies = cluster.policies_of(pod).into_iter().filter(|it| !cluster.is_audited(it));
    let allowing = |(direction, rule): &(_, &weir_model::Rule)| {
        *direction == Direction::Egress && rule.action == Action::Allow
    };
    let rules = Vec::from_iter(policies.flat_map(rules_of).filter(allowing).map(|it| it.1));
    let names_a_resolver = |rule: &&weir_model::Rule| {
        let is_service = |peer: &Peer| {
            cluster.services().flat_map(|it| &it.cluster_ips).any(|&ip| peer.cidr_holds(ip))
        };
        let mut blocks = (rule.peers.iter().flatten())
            .filter(|it| it.value.as_cidr().is_some_and(|(cidr, _)| cidr.prefix_len() > 0));
        rule.ports.is_some()
            && Ports::of_rule(rule, &[]).contains(Protocol::Udp, PORT)
            && blocks.any(|peer| !is_service(&peer.value))
    };
    if line.direction == Direction::Ingress {
        None
    } else if rules.is_empty() && line.rule.is_none() {
        Some("no egress at all is allowed, so no name may be needed")
    } else {
        rules
            .iter()
            .any(names_a_resolver)
            .then_some("an ipBlock is allowed on that port, which may be a resolver")
    }
}

fn cure(cluster: &Cluster, dns: &Dns, line: Citation) -> String {
    if line.rule.is_some() {
        return "put a rule that accepts or passes DNS before this one".into();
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
    let selector =
        cluster.service(&dns.service).map(|it| it.selector.clone()).filter(|it| !it.is_empty());
    let labels = selector.unwrap_or_else(|| [LABEL].into_iter().collect());
    let labels = labels.iter().map(|(key, value)| format!("{key}: {value}")).join(", ");
    let peers = if dns.backends[0].iter().all(|it| it.pod.is_some_and(Pod::is_selectable)) {
        format!(
            "\n    - namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {}}}}}\n      podSelector: {{matchLabels: {{{labels}}}}}",
            dns.service.namespace
        )
    } else {
        let block = |it: &Backend| {
            format!("\n    - ipBlock: {{cidr: {}}}", ipnet::IpNet::from(it.address.ip()))
        };
        dns.backends[0].iter().map(block).collect()
    };
    format!("add this egress rule:\n- to:{peers}\n  ports: [{ports}]")
}
