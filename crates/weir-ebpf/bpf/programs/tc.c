/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* The packet path, at tc's ingress and egress hooks of every pod's veth, every uplink and `lo`.
 * Start reading at `handle`.
 *
 * Ingress rewrites a packet's tuple to its connection's inner one, and egress rewrites that to the
 * one for the wire. So netfilter, in between, sees both directions of one connection. */

#include "../conntrack/create.h"
#include "../conntrack/lookup.h"
#include "../forward/forward.h"
#include "../forward/reorder.h"

/* Handles a fragment of a datagram whose first came late. GO_ON if this is the first, and is to be
 * handled as usual. */
VERIFIED_ONCE int handle_out_of_order(struct __sk_buff *skb, struct packet *p,
				      const struct device *device)
{
	if (!p || !device)
		return TC_ACT_SHOT;

	bool veth = device->role == ROLE_POD;

	if (veth && !p->at_egress && !is_own_address(&p->ip.tuple.src, device, skb->ifindex) &&
	    drops_spoofing(skb))
		return drop(DROP_FORGED_SOURCE);

	int diverted = p->reordered ? false : divert_fragment(skb, p, device);

	if (diverted < 0)
		return TC_ACT_SHOT;
	if (diverted) {
		struct device *bridge = lookup_number(&devices, device->bridge);

		/* Past the bridge, whose netfilter would forget how large the fragments were. */
		return bridge ? as_if_from(skb, p->ip.l3, bridge, device->bridge) : PASS;
	}
	if (p->ip.fragment != FIRST_FRAGMENT)
		return veth ? apply_verdict(skb, p, device, enforce_unparsed(skb, p)) : PASS;
	/* The others may be waiting for it in the stack. */
	if (!p->reordered) {
		p->through_stack = p->reordered = true;
		follow_fragment(p);
	}
	return GO_ON;
}

/* Stage 1: fills in `p`. GO_ON if it has a tuple to look up. Anything else ends here, with its tc
 * action: what is malformed or not IP, neighbour discovery, and fragments out of order. */
static __always_inline int parse(struct __sk_buff *skb, struct packet *p,
				 const struct device *device, bool at_egress, __u32 handoff)
{
	p->ip.l3 = device->l3_offset;
	p->at_egress = at_egress;
	p->admitted = at_egress && handoff == admitted_to(skb->ifindex);
	p->reordered = handoff == HANDOFF_REORDERED;

	int parsed = parse_packet(skb, p);
	bool veth = device->role == ROLE_POD;

	if (unlikely(parsed == MALFORMED))
		return drop(DROP_MALFORMED);
	if (unlikely(device->role == ROLE_NODE &&
		     reserved_host(&p->ip.tuple.dst) == RESERVED_REASSEMBLY))
		return return_fragment(skb, p, handoff);
	if (unlikely(p->out_of_order)) {
		int action = handle_out_of_order(skb, p, device);

		if (action != GO_ON)
			return action;
	}
	if (unlikely(parsed != PARSED))
		return veth ? apply_verdict(skb, p, device, enforce_unparsed(skb, p)) : PASS;
	if (unlikely(p->icmp_type && p->ip.v6 && !p->quoted_l3)) {
		if (veth && !at_egress && spoofs_discovery(skb, p, device) && drops_spoofing(skb))
			return drop(DROP_FORGED_SOURCE);
		if (is_discovery(p))
			return PASS;
	}
	return GO_ON;
}

/* A packet's life at one hook, in five stages: parse, ct_lookup, lb_select, policy_check and
 * forward. One of a known connection goes from the second straight to the last. The stages pass
 * what they find in `s`, since the stack has no room for it. */
static __always_inline int handle(struct __sk_buff *skb, struct scratch *s,
				  const struct device *device, bool at_egress, __u32 handoff)
{
	struct settings *all = lookup_number(&settings, 0);
	struct ct_entry *ct = NULL;

	if (!all)
		return TC_ACT_SHOT;

	int action = parse(skb, &s->packet, device, at_egress, handoff);

	if (unlikely(action != GO_ON))
		return action;
	if (unlikely(at_egress && (device->role == ROLE_LOOPBACK || device->role == ROLE_NODE))) {
		action = take_reply_to_node(skb, s);
		if (action != PASS)
			return action;
	}

	int found = ct_lookup(skb, s, device, at_egress, all, &ct);

	if (unlikely(found != LOOKUP_HIT)) {
		if (is_refusal(found))
			return apply_verdict(skb, &s->packet, device, verdict_of(found));
		lb_select(skb, s, device, ct);
		policy_check(skb, s);

		int stored = ct_create(skb, s, device, ct);

		if (stored != INSERT_DONE)
			return apply_verdict(skb, &s->packet, device, verdict_of(stored));
		ct = ct_find(s, at_egress);
		if (is_icmp(&s->packet.ip))
			expect_icmp_replies(ct, &s->packet, &s->match);
	}
	return forward(skb, s, ct, device, at_egress);
}

static __always_inline __u32 take_handoff(struct __sk_buff *skb)
{
	__u32 handoff = skb->tc_index;

	/* That handoff is for `weir_deliver`, and must survive the way through `lo`. */
	if (handoff == HANDOFF_CHECK_LISTENER && skb->ifindex == LOOPBACK_INDEX)
		return HANDOFF_DONE;
	skb->tc_index = 0;
	return handoff;
}

/* A tagged frame is seen again, without its tag, on the VLAN's own device. */
static __always_inline bool is_for_vlan(const struct __sk_buff *skb, const struct device *device)
{
	return device->role == ROLE_UPLINK && skb->vlan_present && (skb->vlan_tci & 0xfff);
}

SEC("classifier")
int weir_packet(struct __sk_buff *skb)
{
	bool at_egress = skb->tc_classid;
	__u32 handoff = take_handoff(skb);

	skb->tc_classid = 0;
	if (at_egress)
		clear_request(skb);
	if (unlikely(at_egress && handoff == HANDOFF_DONE))
		return PASS;

	struct device *device = lookup_number(&devices, skb->ifindex);
	struct scratch *s = lookup_number(&scratch, 0);
	int action = PASS;

	if (unlikely(!device || !s || is_for_vlan(skb, device)))
		return PASS;
	if (at_egress && handoff == HANDOFF_IN_TRANSIT && ends_transit(skb, device))
		return PASS;
	/* Only an uplink is trusted with this: a pod that may change its own tc rules could set
	 * it. */
	if (unlikely(handoff == HANDOFF_TRANSLATED && device->role == ROLE_UPLINK))
		return PASS;
	/* Overheard, or meant for a macvlan device on top of this one. */
	if (unlikely(!at_egress && device->role == ROLE_UPLINK && !device->bridged &&
		     skb->pkt_type == PACKET_OTHERHOST))
		return PASS;
	__builtin_memset(&s->packet, 0, sizeof(s->packet));
	if (at_egress || device->role != ROLE_LOOPBACK)
		action = handle(skb, s, device, at_egress, handoff);
	else if (handoff == HANDOFF_FRAGMENT)
		action = send_fragment(skb);
	else if (handoff == HANDOFF_TO_LISTENER)
		action = deliver_to_listener(skb);
	else if (handoff == HANDOFF_TO_NODE)
		action = to_node(skb, ETH_HLEN);
	/* The bridge learns only from what goes on to it. */
	if (action == PASS && !at_egress && device->bridge && device->role == ROLE_POD &&
	    spoofs_mac(skb, device) && drops_spoofing(skb))
		action = drop(DROP_FORGED_SOURCE);
	return unlikely(is_drop(action)) ? report_drop(skb, action >> 8) : action;
}

/* The hooks only record their direction and make a tail call. So the path is verified once for
 * both, and one write to `packet_path` replaces it on every device at once. During an upgrade one
 * release's hooks call the next one's path, so `tc_classid` and HANDOFF_DONE must keep their
 * meaning. */
static __always_inline int call_packet_path(struct __sk_buff *skb, bool at_egress)
{
	skb->tc_classid = at_egress;
	bpf_tail_call(skb, &packet_path, 0);
	return PASS;
}

SEC("classifier")
int weir_ingress(struct __sk_buff *skb)
{
	return call_packet_path(skb, false);
}

SEC("classifier")
int weir_egress(struct __sk_buff *skb)
{
	/* Saves the tail call for every packet on the short cut. The path has the same exit, for an
	 * earlier release's hook and for `lo`. */
	if (skb->tc_index == HANDOFF_DONE) {
		skb->tc_index = 0;
		clear_request(skb);
		return PASS;
	}
	return call_packet_path(skb, true);
}
