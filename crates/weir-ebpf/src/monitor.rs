//! Reads the verdicts that the programs report while somebody watches.

use std::num::NonZeroU32;

use aya::maps::{MapData, RingBuf};
use weir_plan::policy::RuleRef;
use weir_plan::{IfIndex, OrigDst, Outcome, RawFlowEvent};

use crate::abi::{Observation, refusal};

fn outcome(number: u32) -> Outcome {
    refusal(number).map_or(Outcome::Allowed, |(verdict, reason)| Outcome::Refused(verdict, reason))
}

/// At most `most` of those that wait.
pub fn drain(ring: &mut RingBuf<MapData>, most: usize) -> Vec<RawFlowEvent> {
    let next = || bytemuck::try_pod_read_unaligned::<Observation>(&ring.next()?).ok();
    let event = |seen: Observation| RawFlowEvent {
        protocol: seen.client.protocol as u8,
        icmp: seen.icmp,
        from_node: seen.from_node != 0,
        client: seen.client.source(),
        orig_dst: OrigDst(seen.client.destination()),
        server: seen.server.destination(),
        client_veth: Some(seen.client_device).filter(|&index| index != 0).map(IfIndex),
        server_veth: Some(seen.server_device).filter(|&index| index != 0).map(IfIndex),
        enforced: outcome(seen.enforced),
        audited: outcome(seen.audited.into()),
        rule: NonZeroU32::new(seen.rule)
            .map(|number| RuleRef { endpoint_policy: seen.policy_tag, number }),
    };
    std::iter::from_fn(next).take(most).map(event).collect()
}
