//! The words for what policies decided, and for the rule that nearly allowed a flow.

use std::net::IpAddr;

use super::renderer::{Cite, LISTED, Renderer, capitalised};
use crate::policy::{DecidedBy, Question, RuleOf};
use crate::trace::facts::{Finding, PolicyVerdict, Seen};
use crate::trace::flow::Origin;
use crate::trace::nearest::Miss;
use crate::trace::outcome::Step;
use crate::{
    Action, Caveat, Concern, Direction, Family, Kind, L4, Labels, Located, Location, Policy,
    PolicyKind, Requirement, Term, TierId,
};

impl Cite {
    fn policy(policy: &Policy, location: &Location) -> Self {
        Self::new(Kind::from(policy.kind).name(), &policy.key, location.or(&policy.location))
    }

    fn rule(of: &RuleOf) -> Self {
        Self::policy(of.policy, &of.rule.location)
    }
}

impl Renderer<'_> {
    /// Backends that fare alike are listed once, and those that are stopped come first.
    pub(super) fn verdicts(&mut self, all: &[PolicyVerdict]) {
        let mut groups: Vec<(&PolicyVerdict, usize)> = Vec::new();
        let (allowed, stopped): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.allows());
        let mut unlisted = 0;
        for verdict in stopped.into_iter().chain(allowed) {
            let is_full = groups.len() == LISTED;
            match groups.iter_mut().find(|(first, _)| first.is_like(verdict)) {
                Some((_, others)) => *others += 1,
                None if is_full => unlisted += 1,
                None => groups.push((verdict, 0)),
            }
        }
        for &(verdict, others) in &groups {
            self.verdict(verdict, others);
        }
        if let Some(first) = all.first().filter(|_| unlisted > 0) {
            let text = format!("{unlisted} more backends have other verdicts or causes.");
            self.say(first.question.direction.name(), text, Cite::default());
        }
        if let Some((verdict, rule)) = all.iter().find_map(|it| Some((it, it.guessed?))) {
            let peer = self.peer(&verdict.question);
            let text = format!(
                "The input gives {peer} no address, so weir chose one. With another, a block in \
                 {rule} would change the answer."
            );
            self.say(Step::MADE_UP, text, Cite::rule(&rule));
        }
    }

    /// Names the objects that would protect a node, where one is an end of the flow.
    pub(super) fn policies_on_nodes(&mut self) {
        if self.flow.origin != Origin::Node && self.cluster.node_at(self.flow.target.ip()).is_none()
        {
            return;
        }
        let written = self.cluster.written_policies();
        let on_nodes = |it: &&Caveat| it.concern == Concern::OnNodes;
        let all = written.filter_map(|it| Some((it, it.caveats.iter().find(on_nodes)?)));
        for (policy, caveat) in all.take(LISTED) {
            let kind = Kind::from(policy.kind).name();
            let text = format!("{kind} {}: {}.", policy.key, caveat.message);
            self.say(Step::NOT_ENFORCED, text, Cite::new(kind, &policy.key, &caveat.location));
        }
    }

    fn verdict(&mut self, verdict: &PolicyVerdict, others: usize) {
        let question = &verdict.question;
        let (topic, subject) = (question.direction.name(), question.subject.shown());
        let alike = match others {
            0 => String::new(),
            1 => " One more backend fares alike.".into(),
            _ => format!(" {others} more backends fare alike."),
        };
        let Some(enforced) = &verdict.enforced else {
            let text = format!("No policy can shut {subject} off from its own node.{alike}");
            return self.say(topic, text, Cite::default());
        };
        if let Seen::Masked(node) = verdict.seen
            && (enforced.decision.decided_by != DecidedBy::Open || verdict.audit.is_some())
        {
            let text = format!(
                "{subject} is on another node than {node}, so its policies see {node}, not the client."
            );
            self.say(topic, text, Cite::default());
        }
        self.finding(topic, question, enforced, &alike);
        if verdict.seen == Seen::OwnNode && !verdict.allows() {
            let text =
                "Such a rule binds even the pod's own node, so the kubelet's probes fail too.";
            self.say(topic, text, Cite::default());
        }
        for of in verdict.left_out.iter().take(LISTED) {
            let text =
                format!("{of} could apply, but {}.", of.rule.caveat.as_deref().unwrap_or_default());
            self.say(Step::NOT_ENFORCED, capitalised(&text), Cite::rule(of));
        }
        if let Some(audit) = &verdict.audit {
            let would = if audit.decision.allows() { "allow" } else { "drop" };
            let text = format!("With the audited policies enforced, {topic} would {would} it.");
            self.say("audit", text, Cite::default());
            self.finding("audit", question, audit, "");
        }
    }

    fn finding(&mut self, topic: &'static str, question: &Question, found: &Finding, alike: &str) {
        let (direction, subject) = (question.direction, question.subject.shown());
        let flow = self.flow_in(question);
        for pass in &found.decision.passes {
            let text = format!("{pass} passes it out of the {} tier.", pass.policy.tier);
            self.say(topic, capitalised(&text), Cite::rule(pass));
            self.tie(topic, question, pass);
        }
        match &found.decision.decided_by {
            DecidedBy::Open => {
                let text = format!("No enforced policy stops {flow}.{alike}");
                self.say(topic, text, Cite::default());
                self.ignored_rules(topic, question);
            }
            DecidedBy::Rule(of) => {
                let verb = if of.rule.action == Action::Allow { "allows" } else { "denies" };
                let within = match of.policy.tier == TierId::DEFAULT {
                    true => String::new(),
                    false => format!(", in the {} tier,", of.policy.tier),
                };
                let why = match (&of.rule.caveat, of.rule.failed_closed) {
                    (Some(caveat), _) => format!(" {}.", capitalised(caveat)),
                    (None, true) => {
                        " Weir cannot follow it as written, so it denies everything.".into()
                    }
                    (None, false) => String::new(),
                };
                let text = format!("{of}{within} {verb} {flow}.{why}{alike}");
                self.say(topic, capitalised(&text), Cite::rule(of));
                self.tie(topic, question, of);
            }
            DecidedBy::Isolated(policies) => {
                let text = format!("No rule allows {flow}.{alike} {subject} is isolated by:");
                self.say(topic, text, Cite::default());
                self.list(topic, policies, |_, policy| isolator(policy, direction));
                if let Some(policy) = policies.first().filter(|it| it.tier != TierId::DEFAULT) {
                    let text = match self.cluster.tier(&policy.tier) {
                        Some(tier) => {
                            format!("The {} tier denies what none of its rules match.", tier.id)
                        }
                        None => format!(
                            "There is no tier {}, so it stands last, and denies.",
                            policy.tier
                        ),
                    };
                    self.say(topic, text, Cite::policy(policy, &policy.location));
                }
            }
        }
        if let Some(nearest) = &found.nearest {
            let topic = if topic == "audit" { topic } else { "nearest" };
            let text = capitalised(&format!("{} comes closest, but:", nearest.rule));
            self.say(topic, text, Cite::rule(&nearest.rule));
            self.list(topic, &nearest.misses, |renderer, (miss, location)| {
                (renderer.miss(question, miss), Cite::policy(nearest.rule.policy, location))
            });
        }
    }

    /// Warns of a later policy of the same priority, which another engine may take first.
    fn tie(&mut self, topic: &'static str, question: &Question, of: &RuleOf) {
        let ours = of.policy;
        let rival = self.cluster.policies_of(question.subject).into_iter().find(|theirs| {
            (&theirs.tier, theirs.order) == (&ours.tier, ours.order)
                && theirs.rank() > ours.rank()
                && theirs.applies(question.direction)
        });
        if let Some(rival) = rival.filter(|it| ours.kind.has_priority() && it.kind.has_priority()) {
            let text = format!(
                "{} has the same priority. Weir goes by name; the API leaves the order open.",
                rival.id()
            );
            self.say(topic, text, Cite::policy(rival, &rival.location));
        }
    }

    fn ignored_rules(&mut self, topic: &'static str, question: &Question) {
        let direction = question.direction;
        for policy in self.cluster.policies_of(question.subject).into_iter().take(LISTED) {
            if let Some(rules) = policy.ignored_rules.as_ref().filter(|it| it.value == direction) {
                let text = format!(
                    "The {direction} rules of {} do not count, since its policyTypes omit {}.",
                    policy.id(),
                    capitalised(direction.name())
                );
                self.say(topic, text, Cite::policy(policy, &rules.location));
            }
        }
    }

    /// `shop/web → shop/db on 5432/tcp`.
    fn flow_in(&self, question: &Question) -> String {
        let (subject, peer) = (question.subject.shown(), self.peer(question));
        match question.direction {
            Direction::Egress => format!("{subject} → {peer} on {}", question.traffic),
            Direction::Ingress => format!("{peer} → {subject} on {}", question.traffic),
        }
    }

    fn peer(&self, question: &Question) -> String {
        match (question.peer_pod, self.cluster.node_at(question.peer)) {
            (Some(pod), _) => pod.shown().to_string(),
            (None, Some(node)) => format!("node {}", node.name),
            (None, None) => self.ip(question.peer),
        }
    }

    fn ip(&self, ip: IpAddr) -> String {
        if self.cluster.is_made_up(ip) { "its made-up address".into() } else { ip.to_string() }
    }

    fn miss(&self, question: &Question, miss: &Miss) -> String {
        let (peer, ip) = (self.peer(question), self.ip(question.peer));
        let pod = question.peer_pod;
        let home = pod.map(|pod| pod.key.namespace.as_str()).unwrap_or_default();
        match miss {
            Miss::Namespace(name) => format!(
                "with no namespaceSelector it means pods in {name}, and {peer} is in {home}"
            ),
            Miss::NamespaceLabel(wanted) => {
                let has = label(&self.cluster.namespace(home).labels, wanted);
                format!("it wants a namespace with {wanted}, and {home} has {has}")
            }
            Miss::Label(wanted) => {
                let has = pod.map(|pod| label(&pod.labels, wanted)).unwrap_or_default();
                format!("it wants a pod with {wanted}, and {peer} has {has}")
            }
            Miss::Term(wanted) => {
                let account = pod.filter(|_| matches!(wanted, Term::Account(_)));
                let account =
                    account.map(|it| format!(", whose service account is {}", it.account()));
                format!(
                    "it wants a pod with {wanted}, unlike {peer}{}",
                    account.unwrap_or_default()
                )
            }
            Miss::Peer(wanted) => format!("it wants {wanted}, and {peer} is not among them"),
            Miss::Subject(wanted) => {
                format!(
                    "it is only for {wanted}, and {} is not among them",
                    question.subject.shown()
                )
            }
            Miss::NotAPod if self.cluster.node_at(question.peer).is_some() => {
                format!("it selects pods; {peer}, hostNetwork pods included, needs an ipBlock")
            }
            Miss::NotAPod => format!("it selects pods, and {peer} is not one"),
            Miss::Excepted(hole) => format!("it excepts {hole}, which holds {ip}"),
            Miss::Outside(cidr) if !Family::of(question.peer).holds(cidr.addr()) => {
                format!("{cidr} holds no {} address", Family::of(question.peer))
            }
            Miss::Outside(cidr) => format!("{cidr} does not hold {ip}"),
            Miss::ServiceAddress(cidr) => {
                format!("{cidr} holds the Service's address, and policy sees the backend's")
            }
            Miss::Ports(all) => {
                format!("it allows {}, not {}", ports(question, all), question.traffic)
            }
            Miss::ServicePort(number) => {
                format!("{number} is the Service's port, and policy sees the backend's")
            }
        }
    }
}

fn isolator(policy: &Policy, direction: Direction) -> (String, Cite) {
    let is_bare = policy.rules[direction].is_empty();
    let remark = match (is_bare, &policy.policy_types) {
        (false, _) => String::new(),
        (true, None) if policy.kind == PolicyKind::Network => {
            ", which has no policyTypes, and so shuts ingress".into()
        }
        (true, _) => format!(", which has no {direction} rule"),
    };
    (format!("{}{remark}", policy.id()), Cite::policy(policy, &policy.location))
}

fn label(labels: &Labels, wanted: &Requirement) -> String {
    let key = &wanted.key;
    labels.get(key).map_or_else(|| format!("no label {key}"), |value| format!("{key}={value}"))
}

/// With what each name comes to on the target.
fn ports(question: &Question, all: &[Located<L4>]) -> String {
    let one = |entry: &Located<L4>| {
        let wanted = &entry.value;
        let (name, protocol) = match wanted {
            L4::Named { name, protocol } => (name, protocol),
            L4::Ports { .. } | L4::From { .. } | L4::Except { .. } | L4::Portless { .. } => {
                return wanted.to_string();
            }
        };
        let Some(pod) = question.target() else {
            return format!("{wanted} (only pods name ports)");
        };
        match pod.port_named(name, protocol.unwrap_or_default()) {
            Some(number) => format!("{wanted} ({number} on {})", pod.shown()),
            None => format!("{wanted} (which {} lacks)", pod.shown()),
        }
    };
    let mut words: Vec<_> = all.iter().take(LISTED).map(one).collect();
    words.extend((all.len() > LISTED).then(|| format!("{} more", all.len() - LISTED)));
    words.join(" and ")
}
