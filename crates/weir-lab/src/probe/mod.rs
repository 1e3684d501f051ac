//! Finds out with real packets whether a flow is allowed, rejected or dropped, and where it lands.

mod inits;
mod messages;
mod outcome;
mod sockets;
mod tries;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollTimeout, poll};
use socket2::{Socket, Type};
use weir_model::trace::Flow;
use weir_model::{Cluster, Family, Protocol, RedirectPolicy, Service};

use self::inits::Inits;
use self::messages::Messages;
use self::sockets::Sockets;
use self::tries::{Prober, Reply, Tries};
use crate::host::{any_address, domain};
use crate::layout::Own;
use crate::server::CONTROL_PORT;
use crate::{Host, TIMEOUT, metadata};

pub use outcome::{Outcome, Stragglers};

/// The most tries in flight at once for one flow.
const WAVE: usize = 96;
/// How long it must be quiet before a control packet is sent.
const QUIET: Duration = Duration::from_millis(60);
/// Silence among answers is rare, so such tries get time for two retransmissions of a SYN.
const RETRANSMISSIONS: Duration = Duration::from_millis(3500);

/// On Open vSwitch's module a new flow waits for the switch's process, which a control packet passes by.
const UPCALLS: Duration = Duration::from_millis(1500);

/// Probes `flow` from `host`, often enough to miss a backend less than once in a billion runs.
/// `holder` has the target's address. `witness` sends the control packets, and must be a host that
/// no policy applies to. `switched` are the nodes with Open vSwitch, where a packet may be waiting
/// in a process.
pub fn probe(
    host: &Host,
    holder: &Host,
    witness: &Host,
    switched: &[&Host],
    cluster: &Cluster,
    flow: &Flow,
    stragglers: Stragglers,
) -> Result<Outcome> {
    metadata::refuse(flow.target.ip())?;
    let services: Vec<_> = cluster.services().filter(|service| may_serve(service, flow)).collect();
    let endpoints = |service: &&Service| {
        let slices =
            cluster.slices_of(&service.key).filter(|slice| slice.family.holds(flow.target.ip()));
        slices.map(|slice| slice.endpoints.len()).sum::<usize>()
    };
    let selected = |policy: &RedirectPolicy| {
        let local = cluster.pods().filter(|pod| pod.node.as_ref() == Some(&flow.node));
        local.filter(|pod| policy.selects(pod)).count()
    };
    let tries = match services.iter().map(endpoints).chain(cluster.redirects().map(selected)).max()
    {
        Some(count @ 2..) => count * (21 + count.ilog2() as usize),
        _ => 8,
    };

    // A node picks the same source by itself, unless the flow names another of its addresses.
    let usual = host.address(Family::of(flow.source)).ok() == Some(flow.source)
        || flow.source == flow.target.ip();
    let source = (!usual && host.addresses.contains(&flow.source)).then_some(flow.source);
    let mut prober = Prober {
        host,
        witness,
        switched,
        control: None,
        stragglers,
        source,
        target: flow.target,
        protocol: flow.protocol,
        portless: flow.portless.map(|it| (it, holder)),
        outcome: Outcome::default(),
    };
    // This fills neighbour tables, whose queues many waves at once could overflow.
    prober.control();
    prober.wave(tries.min(WAVE))?;
    if !prober.outcome.heard() {
        // Silence counts only if fresh tries meet it too.
        prober.outcome = Outcome::default();
        prober.wave(tries.min(WAVE))?;
    }
    for done in (WAVE..tries).step_by(WAVE) {
        prober.wave(WAVE.min(tries - done))?;
    }
    let sticky = services.iter().any(|service| service.affinity.is_some());
    Ok(Outcome { sticky, ..prober.outcome })
}

fn may_serve(service: &Service, flow: &Flow) -> bool {
    let mut addresses = (service.cluster_ips.iter().copied())
        .chain(service.external_ips.iter().map(|ip| ip.value))
        .chain(service.ingress.iter().map(|ingress| ingress.ip));
    let by_address = addresses.any(|address| address == flow.target.ip());
    service.ports.iter().filter(|port| port.protocol == flow.protocol).any(|port| {
        port.node_port == Some(flow.target.port())
            || (by_address && port.port == flow.target.port())
    })
}

impl Prober<'_> {
    fn wave(&mut self, count: usize) -> Result<()> {
        let mut tries: Box<dyn Tries> = match (self.portless, self.protocol) {
            (Some((portless, holder)), _) => {
                Box::new(Messages::start(self, portless, holder, count)?)
            }
            (None, Protocol::Sctp) => Box::new(Inits::start(self, count)?),
            _ => Box::new(Sockets::start(self, count)?),
        };
        let (start, mut controls) = (Instant::now(), 0);
        let has_upcalls = !self.switched.is_empty() && crate::switch::wants_kernel()?;
        let least_wait = if has_upcalls { UPCALLS } else { Duration::ZERO };
        loop {
            for reply in tries.collect() {
                match reply {
                    Reply::Report(report) => self.outcome.reports.push(report),
                    Reply::Foreign => self.outcome.foreign += 1,
                    Reply::Rejected => self.outcome.rejected += 1,
                }
            }
            let repeats = self.stragglers == Stragglers::Repeated;
            let patient = repeats && self.outcome.heard() && start.elapsed() <= RETRANSMISSIONS;
            let may_give_up = !tries.under_way() && !patient && start.elapsed() >= least_wait;
            if tries.pending() == 0 || (controls >= 2 && may_give_up) {
                self.outcome.silent += tries.pending();
                return Ok(());
            }
            ensure!(
                start.elapsed() < TIMEOUT,
                "{} completed a handshake with {}, but got no answer",
                self.host.name,
                self.target
            );
            if poll(&mut tries.waits(), PollTimeout::try_from(QUIET)?) == Ok(0) {
                if repeats {
                    tries.repeat();
                }
                self.control();
                controls += 1;
            }
        }
    }

    fn sockets(&self, kind: Type, protocol: i32, count: usize) -> Result<Vec<Socket>> {
        let family = Family::of(self.target.ip());
        let sockets =
            self.host.sockets(&vec![(domain(family), kind.nonblocking(), protocol); count])?;
        for socket in &sockets {
            if kind == Type::DGRAM {
                self.host.bind_fresh(socket, self.source.unwrap_or(any_address(family)))?;
            } else if let Some(source) = self.source {
                socket.bind(&SocketAddr::new(source, 0).into())?;
            }
        }
        Ok(sockets)
    }

    /// A round trip to the world. It crosses the client's node and the thread of all servers, so once it
    /// is back, a busy machine is no longer a reason for the silence of what was sent before it.
    fn control(&mut self) {
        let world = SocketAddr::new(Own::World.address(Family::of(self.target.ip())), CONTROL_PORT);
        for node in self.switched {
            let _ = cross_bridge(node, world);
        }
        let socket = self.control.take().or_else(|| self.witness.udp(world).ok());
        // If it is lost as well, waiting for it has served the same end. But it may only be late, and
        // must not then answer for the next.
        self.control = socket.filter(|socket| socket.echo(1, Duration::from_secs(2)).is_ok());
    }
}

/// A round trip by way of the node's bridge, with the mark by which its agent steers packets there.
fn cross_bridge(node: &Host, world: SocketAddr) -> Result<()> {
    let family = Family::of(world.ip());
    let socket = node.socket(domain(family), Type::DGRAM, 0)?;
    node.bind_fresh(&socket, node.address(family)?)?;
    socket.set_mark(0x1_0000)?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    // The node does not forward the answer to a socket that is connected.
    let socket = std::net::UdpSocket::from(socket);
    socket.send_to(b"?", world)?;
    Ok(socket.recv(&mut [0; 256]).map(drop)?)
}
