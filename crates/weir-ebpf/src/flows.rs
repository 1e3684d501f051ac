//! The agent's share in the flow table: it removes idle flows, and reads the counters.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use weir_model::{Family, Reason, Verdict};
use weir_plan::{Counters, TableReport};

use crate::error::{Doing, Error};
use crate::layout::*;
use crate::maps::Maps;
use crate::sys::{Cursor, RawMap};
use crate::table::Table;

/// The longest that one turn of the sweep keeps changes waiting.
const TURN: Duration = Duration::from_millis(4);

pub struct Flows {
    flows: Table<Tuple, Flow>,
    aliases: Table<Tuple, Tuple>,
    events: RawMap,
    cursor: Option<Cursor>,
    /// The live flows that this round of the sweep has met so far, and that the last one met.
    counting: u64,
    counted: u64,
}

/// By the programs' clock.
pub fn now() -> Result<u64, Error> {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).doing(|| "read the clock".into())?;
    Ok(u64::try_from(Duration::from(now).as_nanos()).unwrap_or(u64::MAX))
}

impl Flows {
    pub fn new(maps: &Maps) -> Result<Self, Error> {
        Ok(Self {
            flows: maps.table("flows")?,
            aliases: maps.table("aliases")?,
            events: maps.raw("events")?,
            cursor: None,
            counting: 0,
            counted: 0,
        })
    }

    /// Goes on through the table for one turn. The programs ignore an expired flow by themselves, so
    /// this only gives back its room.
    pub fn sweep(&mut self) -> Result<(), Error> {
        self.sweep_at(now()?).map(drop)
    }

    /// Says whether the round has come to its end.
    pub fn sweep_at(&mut self, now: u64) -> Result<bool, Error> {
        let started = Instant::now();
        while started.elapsed() < TURN {
            let mut expired = Vec::new();
            self.cursor =
                self.flows.read_some(self.cursor.take(), |key, flow| match flow.expires < now {
                    true => expired.push(key),
                    false => self.counting += 1,
                })?;
            for key in expired {
                // Its tuple may have started a new flow since the batch was read.
                if let Some(flow) = self.flows.get(&key)?.filter(|flow| flow.expires < now) {
                    self.retire(key, &flow)?;
                }
            }
            if self.cursor.is_none() {
                self.counted = std::mem::take(&mut self.counting);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn retire(&self, key: Tuple, flow: &Flow) -> Result<(), Error> {
        if flow.client != flow.server {
            for outer in [flow.client, flow.server.reversed()] {
                if self
                    .aliases
                    .get(&outer)?
                    .is_some_and(|inner| inner == key || inner == key.reversed())
                {
                    self.aliases.delete([outer])?;
                }
            }
        }
        self.flows.delete([key])
    }

    pub fn report(&self) -> TableReport {
        self.flows.report(self.counted as usize, 0)
    }

    pub fn total(&self, event: u32) -> u64 {
        let by_cpu = self.events.get(&event.to_ne_bytes()).ok().flatten().unwrap_or_default();
        by_cpu.chunks_exact(8).map(bytemuck::pod_read_unaligned::<u64>).fold(0, u64::wrapping_add)
    }

    pub fn counters(&self) -> Counters {
        let total = |event| self.total(event);
        let named = |events: &[(&str, u32)]| -> BTreeMap<String, u64> {
            events.iter().map(|&(name, event)| (name.into(), total(event))).collect()
        };
        let refused = |verdict| {
            let events = (REJECT_NO_ENDPOINTS..FLOW_OPENED)
                .filter_map(|event| Some((refusal(event)?, event)));
            events
                .filter(|((its, _), _)| *its == verdict)
                .map(|((_, reason), event)| (reason.into(), total(event)))
                .collect()
        };
        Counters {
            dropped: refused(Verdict::Drop),
            rejected: refused(Verdict::Reject),
            audited: named(&[("would-drop", WOULD_DROP), ("would-allow", WOULD_ALLOW)]),
            verdicts_skipped: total(OBSERVATION_LOST),
            flows_opened: total(FLOW_OPENED),
            flows_short_cut: total(FLOW_SHORT_CUT),
            flows_evicted: total(FLOW_EVICTED),
            packets_untracked: total(FLOW_UNTRACKED),
            port_collisions: total(PORT_COLLISION),
            stale_udp_flows: named(&[
                (&Family::V4.to_string(), STALE_UDP_V4),
                (&Family::V6.to_string(), STALE_UDP_V6),
            ]),
            sockets_translated: total(SOCKET_TRANSLATED),
        }
    }
}

/// The verdict and the reason of an event that refuses a packet.
pub fn refusal(event: u32) -> Option<(Verdict, &'static str)> {
    Some(match event {
        REJECT_NO_ENDPOINTS => (Verdict::Reject, Reason::NoEndpoints.word()),
        REJECT_NO_SUCH_PORT => (Verdict::Reject, Reason::NoSuchPort.word()),
        REJECT_NO_LISTENER => (Verdict::Reject, "no-listener"),
        DROP_SOURCE_RANGE => (Verdict::Drop, Reason::SourceRange.word()),
        DROP_NO_LOCAL_ENDPOINTS => (Verdict::Drop, Reason::NoLocalEndpoints.word()),
        DROP_NO_SUCH_SERVICE => (Verdict::Drop, Reason::NoSuchService.word()),
        DROP_EGRESS_POLICY => (Verdict::Drop, Reason::EgressPolicy.word()),
        DROP_INGRESS_POLICY => (Verdict::Drop, Reason::IngressPolicy.word()),
        DROP_FORGED_SOURCE => (Verdict::Drop, "forged-source"),
        DROP_NOT_THE_OWNER => (Verdict::Drop, "not-the-owner"),
        DROP_MALFORMED => (Verdict::Drop, "malformed"),
        DROP_NO_ROUTE => (Verdict::Drop, "no-route"),
        DROP_TABLE_FULL => (Verdict::Drop, "table-full"),
        DROP_NO_PORT_FREE => (Verdict::Drop, "no-port-free"),
        _ => return None,
    })
}
