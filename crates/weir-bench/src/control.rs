//! How quickly a proxy follows the API server, and in how much memory.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::figure::{Figure, Kind, Table, median};
use crate::objects::{Node, Pod};
use crate::proxy::{Proxy, Running};
use crate::testbed::Testbed;
use crate::{Args, machine};

/// A turn's figure is the median of this many slice writes, or of as many as begin in this time.
const WRITES: usize = 5;
const WRITING: Duration = Duration::from_secs(3);

const LISTS: [&str; 2] = [
    "/api/v1/services?resourceVersion=0",
    "/apis/discovery.k8s.io/v1/endpointslices?resourceVersion=0",
];

pub fn measure(args: &Args) -> Result<Table> {
    let (services, rounds) = (args.services.unwrap_or(10_000), args.rounds.unwrap_or(5));
    let bed = Testbed::new(args, services, 0)?;
    let mut control = Control {
        bed: &bed,
        backends: Node::Witness.pods(),
        start: Figure::new("cold start, s", Kind::Cost),
        memory: Figure::new("resident memory, MiB", Kind::Cost),
        maps: Figure::new("eBPF maps in the kernel, MiB", Kind::Aside),
        write: Figure::new("slice write to first packet, ms", Kind::Cost),
    };

    // It takes minutes to load, so it does so once and is frozen between its turns.
    eprintln!("control: loading nftables mode");
    let mut nftables = control.start(Proxy::Nftables)?;
    nftables.freeze(true)?;
    for round in 0..rounds {
        eprintln!("control: round {} of {rounds}", round + 1);
        for proxy in Proxy::turns(round) {
            match proxy {
                Proxy::Floor => control.floor()?,
                Proxy::Nftables => {
                    nftables.freeze(false)?;
                    control.writes(&mut nftables)?;
                    nftables.freeze(true)?;
                }
                Proxy::Weir | Proxy::Iptables => {
                    let mut running = control.start(proxy)?;
                    control.writes(&mut running)?;
                    running.remove()?;
                }
            }
        }
    }
    let caption = format!(
        "{services} Services of {} endpoints, {rounds} rounds. Less is better. The floor is the API \
         server's own time for the lists, and for the write.",
        args.endpoints
    );
    Ok(Table { caption, figures: vec![control.start, control.memory, control.maps, control.write] })
}

struct Control<'a> {
    bed: &'a Testbed,
    /// The witness's backend, and the one that takes its place next.
    backends: [Pod; 2],
    start: Figure,
    memory: Figure,
    maps: Figure,
    write: Figure,
}

impl<'a> Control<'a> {
    fn start(&mut self, proxy: Proxy) -> Result<Running<'a>> {
        let node = Node::Near(proxy);
        for backend in self.backends {
            ensure!(!self.bed.witness_answers(node, backend)?, "{proxy} has left its rules behind");
        }
        let began = Instant::now();
        let mut running = Running::start(self.bed, node)?;
        self.bed.wait_for_witness(&mut running, self.backends[0])?;
        running.wait_until_whole()?;
        self.start.add(proxy, began.elapsed().as_secs_f64());

        running.wait_until_idle()?;
        self.memory.add(proxy, machine::resident_mib(running.pid()?)?);
        if proxy == Proxy::Weir {
            self.maps.add(proxy, machine::maps_mib(running.pid()?)?);
        }
        Ok(running)
    }

    fn writes(&mut self, running: &mut Running) -> Result<()> {
        // One that was frozen must first catch up with the writes of the others' turns.
        running.wait_until_idle()?;
        self.bed.wait_for_witness(running, self.backends[0])?;
        running.wait_until_idle()?;
        let bed = self.bed;
        self.time_writes(running.proxy, |backend| {
            let began = Instant::now();
            // The packet may well get there before the write's own answer does.
            let took = std::thread::scope(|scope| {
                let write = scope.spawn(|| bed.point_witness(backend));
                let took = bed.wait_for_witness(running, backend).map(|()| began.elapsed());
                write.join().map_err(|_| anyhow!("the write panicked"))?.and(took)
            })?;
            running.wait_until_idle()?;
            Ok(took)
        })
    }

    fn floor(&mut self) -> Result<()> {
        let (bed, began) = (self.bed, Instant::now());
        bed.server.get(&LISTS)?;
        self.start.add(Proxy::Floor, began.elapsed().as_secs_f64());
        self.time_writes(Proxy::Floor, |backend| {
            let began = Instant::now();
            bed.point_witness(backend).map(|()| began.elapsed())
        })
    }

    fn time_writes(
        &mut self,
        proxy: Proxy,
        mut write: impl FnMut(Pod) -> Result<Duration>,
    ) -> Result<()> {
        let (began, mut millis) = (Instant::now(), Vec::new());
        while millis.len() < WRITES && began.elapsed() < WRITING {
            self.backends.reverse();
            millis.push(write(self.backends[0])?.as_secs_f64() * 1000.0);
        }
        self.write.add(proxy, median(&millis));
        Ok(())
    }
}
