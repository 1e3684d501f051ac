//! The flows that are the same on every node.

use weir_model::{Family, Protocol};

use super::sheet::Sheet;
use super::{Refusal, out_of_range};
use crate::flow::Action::{self, Call, Commit, Copy, Goto, Move, Switch, Track, Untrack};
use crate::flow::Match::{Arp, Discovery, Fragment, Icmp, InPort, Ip, SourceMac, State, Transport};
use crate::flow::Table::*;
use crate::flow::field::*;
use crate::flow::{GATEWAY, MAIN_ZONE, Nat, all};
use crate::steering::{MADE_BY_NODE, MADE_BY_SKIPPED, REJECTOR};

/// Makes an allowed connection known, with all that its later packets need.
pub(super) fn commit(nat: Nat) -> Vec<Action> {
    let marks = all![
        ALLOWED.on(),
        TRANSLATED.is((nat != Nat::None).into()),
        Copy(FROM_POD, CAME_FROM_POD),
        Copy(TO_POD, WENT_TO_POD),
        Copy(NEEDS_SNAT, HAS_SNAT),
    ];
    vec![Commit { zone: MAIN_ZONE, nat, marks, then: L3Forwarding }]
}

impl Sheet {
    pub(super) fn frame(&mut self) {
        self.serve("the pipeline");
        self.classify_ingress();
        self.tracking();
        self.selection();
        self.departure();
        for flow in Refusal::ALL.iter().map(|it| it.flow()).chain([out_of_range()]) {
            self.flows.push((flow, self.serving.clone()));
        }
    }

    fn classify_ingress(&mut self) {
        // IP is forwarded by address, so a pod gains nothing by lying in these.
        for neighbourly in [Arp, Discovery(135), Discovery(136)] {
            self.add(Classifier, 220, all![neighbourly], all![Switch]);
        }
        let tagged = |tag| all![InPort(GATEWAY), SourceMac(tag)];
        let node =
            |redirectable: Bits| all![FROM_NODE.on(), INSIDE.on(), redirectable, Goto(UnSNAT)];
        // The kernel's module would take the node's own conntrack entry for one of the bridge's.
        self.add(Classifier, 210, tagged(REJECTOR), all![Untrack, Goto(L3Forwarding)]);
        self.add(Classifier, 210, tagged(MADE_BY_NODE), node(REDIRECTABLE.on()));
        self.add(Classifier, 210, tagged(MADE_BY_SKIPPED), node(REDIRECTABLE.off()));
        self.add(Classifier, 200, all![InPort(GATEWAY)], all![Goto(UnSNAT)]);
        self.add(Classifier, 0, all![], Refusal::Unknown.actions());
        self.add(SpoofGuard, 0, all![], Refusal::ForgedSource.actions());
    }

    fn tracking(&mut self) {
        self.otherwise(UnSNAT, ConntrackZone);
        for family in Family::ALL {
            let track = Track { zone: MAIN_ZONE, then: ConntrackState };
            self.add(ConntrackZone, 200, all![Ip(family)], all![track]);
        }
        self.add(ConntrackZone, 0, all![], Refusal::Invalid.actions());

        self.add(ConntrackState, 220, all![State("+inv")], Refusal::Invalid.actions());
        // The node has routed a pod's packet back, to a pod that has not checked it yet.
        let again = all![InPort(GATEWAY), State("-rel-rpl"), CAME_FROM_POD.on(), TRANSLATED.off()];
        self.add(ConntrackState, 210, again, all![Goto(Untranslated)]);
        self.add(ConntrackState, 200, all![State(""), ALLOWED.on()], all![Goto(L3Forwarding)]);
        self.otherwise(ConntrackState, PreRouting);
    }

    fn selection(&mut self) {
        let marks = all![TO_SELECT, Call(SourceMark), Call(ServiceMark), Goto(Redirect)];
        self.add(PreRouting, 0, all![], marks);
        self.otherwise(Redirect, ServiceLB);
        self.otherwise(ServiceLB, Untranslated);
        self.add(AffinityLearn, 0, all![], all![SELECTED, Goto(EgressClassifier)]);

        // Policy reads the registers, so it need not know whether a Service filled them.
        for family in Family::ALL {
            let header = if family == Family::V4 { "ip_dst" } else { "ipv6_dst" };
            let address = Move(header, endpoint_field(family));
            let load = |protocol: Protocol, port| {
                let (protocol, port) = (protocol_is(protocol), Move(port, ENDPOINT_PORT));
                all![protocol, address.clone(), port, Goto(EgressClassifier)]
            };
            let split = all![Transport(family, Protocol::Tcp), Fragment];
            self.add(PreRouting, 200, split, Refusal::Fragment.actions());
            for (protocol, port) in
                Protocol::ALL.into_iter().zip(["tcp_dst", "udp_dst", "sctp_dst"])
            {
                self.add(
                    Untranslated,
                    200,
                    all![Transport(family, protocol)],
                    load(protocol, port),
                );
            }
            let [icmp_type, code] = match family {
                Family::V4 => ["icmp_type", "icmp_code"],
                Family::V6 => ["icmpv6_type", "icmpv6_code"],
            };
            let message =
                all![Move(icmp_type, ENDPOINT_PORT.byte(1)), Move(code, ENDPOINT_PORT.byte(0))];
            let portless = all![Move("nw_proto", PROTOCOL), address, Goto(EgressClassifier)];
            self.add(Untranslated, 200, all![Icmp(family)], [message, portless.clone()].concat());
            self.add(Untranslated, 190, all![Ip(family)], portless);
        }
    }

    fn departure(&mut self) {
        for family in Family::ALL {
            self.add(EndpointDNAT, 190, all![Ip(family)], commit(Nat::None));
        }
        self.add(L3Forwarding, 230, all![State(""), ALLOWED.off()], Refusal::TableFull.actions());
        // It began before its target had a port, so ingress policy has never seen it.
        let unjudged = all![State("-rel-rpl"), WENT_TO_POD.off(), TO_POD.on()];
        self.add(SNAT, 210, unjudged, Refusal::Invalid.actions());
        self.otherwise(SNAT, Output);
        self.add(Output, 200, all![State(""), ALLOWED.off()], Refusal::NoPortFree.actions());
        self.add(Output, 0, all![], all![Action::Output]);
    }
}

pub(super) fn protocol_is(protocol: Protocol) -> Bits {
    PROTOCOL.is(protocol.number().into())
}
