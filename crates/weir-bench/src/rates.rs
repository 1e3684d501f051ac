//! How many connections, round trips, packets and bytes pass each proxy in a second.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use weir_lab::Host;

use crate::Args;
use crate::figure::{Figure, Kind, Table, Target};
use crate::load::Load;
use crate::objects::{Node, Pod, Service};
use crate::proxy::{Proxy, Running};
use crate::testbed::{Testbed, check_interrupt};

const PROXIES: [Proxy; 3] = [Proxy::Weir, Proxy::Nftables, Proxy::Iptables];

const ROWS: [(&str, Load, Frontend); 6] = [
    ("TCP connects/s, pod to cluster IP", Load::Connects, Frontend::ClusterIp),
    ("TCP round trips/s", Load::RoundTrips, Frontend::ClusterIp),
    ("small UDP packets/s", Load::Datagrams, Frontend::ClusterIp),
    ("TCP connects/s, outside to node port", Load::Connects, Frontend::NodePort),
    ("TCP connects/s, outside to load balancer", Load::Connects, Frontend::Balancer),
    ("bulk TCP, Gbit/s", Load::Bulk, Frontend::ClusterIp),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Frontend {
    ClusterIp,
    NodePort,
    Balancer,
}

/// One row of the table.
#[derive(Clone, Copy)]
struct Path {
    index: u16,
    name: &'static str,
    load: Load,
    frontend: Frontend,
    far: bool,
}

pub fn measure(args: &Args) -> Result<Table> {
    let (services, rounds) = (args.services.unwrap_or(1000), args.rounds.unwrap_or(9));
    let rows = [false, true].into_iter().flat_map(|far| ROWS.map(|row| (row, far)));
    let paths = Vec::from_iter(rows.zip(0..).map(|(((name, load, frontend), far), index)| Path {
        index,
        name,
        load,
        frontend,
        far,
    }));
    let bed = Testbed::new(args, services, (paths.len() * PROXIES.len()) as u32)?;
    for path in &paths {
        for object in PROXIES.iter().flat_map(|&proxy| path.objects(proxy, args.ranges)) {
            bed.server.apply(&object)?;
        }
    }

    eprintln!("rates: loading the proxies");
    let mut running = Vec::new();
    for node in PROXIES.into_iter().flat_map(|proxy| [Node::Near(proxy), Node::Far(proxy)]) {
        let mut proxy = Running::start(&bed, node)?;
        bed.wait_for_witness(&mut proxy, Node::Witness.pods()[0])?;
        proxy.wait_until_whole()?;
        proxy.wait_until_idle()?;
        running.push(proxy);
    }

    let mut figures = Vec::from_iter(
        paths.iter().map(|path| Figure::new(path.title(), Kind::Rate).target(Target::Times(1.0))),
    );
    for round in 0..rounds {
        eprintln!("rates: round {} of {rounds}", round + 1);
        for (path, figure) in paths.iter().zip(&mut figures) {
            for proxy in Proxy::turns(round) {
                check_interrupt()?;
                let rate = path.rate(&bed, proxy, Duration::from_millis(args.millis));
                figure.add(proxy, rate.with_context(|| format!("{proxy}: {}", path.title()))?);
            }
        }
    }
    let caption = format!(
        "{services} Services, {} source ranges on the load balancer, {rounds} rounds of {} ms. More \
         is better. The floor goes straight to the pod, through nodes with no proxy.",
        args.ranges, args.millis
    );
    Ok(Table { caption, figures })
}

impl Path {
    fn title(self) -> String {
        format!("{}{}", self.name, if self.far { ", backend on another node" } else { "" })
    }

    fn rate(self, bed: &Testbed, proxy: Proxy, time: Duration) -> Result<f64> {
        let (server, port) = (bed.pod(self.backend(proxy))?, self.service(proxy).port);
        self.load.measure(&self.client(bed, proxy)?, self.target(proxy), &server, port, time)
    }

    /// Each path has a port of its own, so that it never meets another's connections in TIME_WAIT.
    fn service(self, proxy: Proxy) -> Service {
        let index = self.index * PROXIES.len() as u16 + proxy as u16;
        let protocol = if self.load == Load::Datagrams { "UDP" } else { "TCP" };
        Service { index: index.into(), protocol, port: 8000 + self.index }
    }

    fn node_port(self, proxy: Proxy) -> u16 {
        30_000 + self.service(proxy).index as u16
    }

    fn balancer(self, proxy: Proxy) -> Ipv4Addr {
        Ipv4Addr::new(198, 51, 100, self.service(proxy).index as u8)
    }

    fn backend(self, proxy: Proxy) -> Pod {
        if self.far { Node::Far(proxy) } else { Node::Near(proxy) }.pods()[1]
    }

    fn client(self, bed: &Testbed, proxy: Proxy) -> Result<Host> {
        let node = Node::Near(proxy);
        match self.frontend {
            Frontend::ClusterIp => bed.pod(node.pods()[0]),
            _ => bed.lab.outside(Ipv4Addr::new(192, 168, 77, node.number()).into(), &node.name()),
        }
    }

    fn target(self, proxy: Proxy) -> SocketAddrV4 {
        let service = self.service(proxy);
        let (ip, port) = match self.frontend {
            _ if proxy == Proxy::Floor => (self.backend(proxy).ip(), service.port),
            Frontend::ClusterIp => (service.cluster_ip(), service.port),
            Frontend::NodePort => (Node::Near(proxy).ip(), self.node_port(proxy)),
            Frontend::Balancer => (self.balancer(proxy), service.port),
        };
        SocketAddrV4::new(ip, port)
    }

    fn objects(self, proxy: Proxy, ranges: u32) -> [Value; 2] {
        let service = self.service(proxy);
        let mut object = service.object();
        if self.frontend != Frontend::ClusterIp {
            object["spec"]["type"] = "NodePort".into();
            object["spec"]["ports"][0]["nodePort"] = self.node_port(proxy).into();
        }
        if self.frontend == Frontend::Balancer {
            object["spec"]["type"] = "LoadBalancer".into();
            object["spec"]["loadBalancerSourceRanges"] = source_ranges(ranges);
            object["status"] = json!({"loadBalancer": {"ingress": [{"ip": self.balancer(proxy)}]}});
        }
        [object, service.slice([self.backend(proxy).endpoint()])]
    }
}

/// No two can be merged. The clients' is in the middle, which is a linear search's average case.
fn source_ranges(count: u32) -> Value {
    let range = |index| match index == count / 2 {
        true => "192.168.77.0/24".to_owned(),
        false => format!("100.{}.{}.0/25", 64 + index / 256, index % 256),
    };
    (0..count).map(range).collect()
}
