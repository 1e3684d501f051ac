//! The steps so far, and the ways to add one.

use std::net::SocketAddr;

use crate::trace::flow::Flow;
use crate::trace::outcome::Step;
use crate::{Cluster, Location, Pod, Service};

/// A list names this many, and counts the rest.
pub(super) const LISTED: usize = 8;

pub(super) struct Renderer<'a> {
    pub cluster: &'a Cluster,
    pub flow: &'a Flow,
    pub steps: Vec<Step>,
}

/// The object and the line behind a step.
#[derive(Clone, Default)]
pub(super) struct Cite {
    pub object: Option<String>,
    pub location: Location,
}

impl Cite {
    pub(super) fn new(kind: &str, name: impl std::fmt::Display, location: &Location) -> Self {
        Self { object: Some(format!("{kind}/{name}")), location: location.clone() }
    }

    pub(super) fn service(service: &Service, location: &Location) -> Self {
        Self::new("Service", &service.key, location.or(&service.location))
    }

    pub(super) fn pod(pod: &Pod) -> Self {
        Self::new(kind_of(pod), pod.shown(), &pod.location)
    }
}

pub(super) fn kind_of(pod: &Pod) -> &str {
    let kind = pod.owner_ref.as_ref().and_then(|it| it.kind.as_ref()).filter(|_| pod.stand_in);
    kind.map_or("Pod", |kind| kind.name())
}

pub(super) fn describe(pod: &Pod) -> String {
    if pod.stand_in && pod.own_name() == pod.shown() {
        format!("a pod of {} {}", kind_of(pod), pod.shown())
    } else {
        format!("pod {}", pod.key)
    }
}

pub(super) fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

impl Renderer<'_> {
    pub(super) fn say(&mut self, topic: &'static str, text: impl Into<String>, cite: Cite) {
        let Cite { object, location } = cite;
        self.steps.push(Step { topic, item: false, text: text.into(), object, location });
    }

    pub(super) fn guess(&mut self, text: impl Into<String>) {
        self.say(Step::MADE_UP, text, Cite::default());
    }

    /// Lists the first few of `all`, and how many more there are.
    pub(super) fn list<T>(
        &mut self,
        topic: &'static str,
        all: &[T],
        render: impl Fn(&Self, &T) -> (String, Cite),
    ) {
        let mut items: Vec<_> = all.iter().take(LISTED).map(|item| render(self, item)).collect();
        if all.len() > LISTED {
            items.push((format!("and {} more", all.len() - LISTED), Cite::default()));
        }
        for (text, Cite { object, location }) in items {
            self.steps.push(Step { topic, item: true, text, object, location });
        }
    }

    /// An address and port, or the port alone where the address is made up.
    pub(super) fn address(&self, address: SocketAddr) -> String {
        if self.cluster.is_made_up(address.ip()) {
            format!("port {}", address.port())
        } else {
            address.to_string()
        }
    }

    pub(super) fn target(&self) -> String {
        match self.flow.portless {
            Some(portless) => portless.to_string(),
            None => format!("{}/{}", self.address(self.flow.target), self.flow.protocol),
        }
    }

    pub(super) fn cite_node(&self, name: &str) -> Cite {
        let node = self.cluster.node(name).filter(|_| !self.cluster.made_up.nodes.contains(name));
        node.map(|node| Cite::new("Node", name, &node.location)).unwrap_or_default()
    }
}
