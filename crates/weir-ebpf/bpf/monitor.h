/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Reports verdicts to `weir monitor`. */
#pragma once

#include "conntrack/table.h"
#include "lb/service.h"

/* Sends a flow event to `weir monitor`, if anybody is watching, and counts an audited verdict. */
VERIFIED_ONCE int observe(const struct ct_entry *ct, struct packet *p,
			  const struct verdicts *verdicts)
{
	if (!ct || !p || !verdicts || p->observed)
		return 0;
	p->observed = verdicts->enforced != ALLOW;
	/* The first fragment, or the hook that allowed it, has sent the same event. */
	if (!p->observed && (p->ip.fragment == LATER_FRAGMENT || p->admitted))
		return 0;
	if ((verdicts->enforced == ALLOW) != (verdicts->audited == ALLOW))
		count(verdicts->enforced == ALLOW ? WOULD_DROP : WOULD_ALLOW);
	if (!is_set(MONITORED))
		return 0;

	struct observation *seen = bpf_ringbuf_reserve(&observations, sizeof(*seen), 0);

	if (!seen) {
		count(OBSERVATION_LOST);
		return 0;
	}

	struct frontend_key orig_dst;

	original_destination(&orig_dst, &ct->client, LAYER_SERVICES);
	seen->client = ct->client;
	seen->client.dst = orig_dst.addr;
	seen->client.dport = orig_dst.port;
	seen->server = ct->server;
	seen->client_device = ct->client_device;
	seen->server_device = ct->server_device;
	seen->enforced = verdicts->enforced;
	seen->audited = verdicts->audited;
	seen->from_node = ct->from_node;
	seen->icmp = p->icmp;
	seen->policy_tag = verdicts->policy_tag;
	seen->rule = verdicts->rule;
	/* The agent polls. */
	bpf_ringbuf_submit(seen, BPF_RB_NO_WAKEUP);
	return 0;
}

/* The same for a packet that has no draft entry. It overwrites the draft in the scratch space. */
VERIFIED_ONCE int observe_packet(struct __sk_buff *skb, __u32 enforced, __u32 audited)
{
	struct scratch *s = lookup_number(&scratch, 0);
	struct device *device = lookup_number(&devices, skb->ifindex);
	struct verdicts verdicts = {enforced, audited};

	if (!s || !device)
		return 0;

	__u32 veth = device->role == ROLE_POD ? skb->ifindex : 0;

	s->draft.client = s->draft.server = s->packet.ip.tuple;
	s->draft.from_node = false;
	s->draft.client_device = s->packet.at_egress ? 0 : veth;
	s->draft.server_device = s->packet.at_egress ? veth : 0;
	return observe(&s->draft, &s->packet, &verdicts);
}
