/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* The packet path: both hooks of every pod's veth, every uplink and `lo`.
 *
 * Ingress turns a packet's tuple into its flow's inner one, and egress turns that into the one for
 * the wire. So netfilter, in between, sees both directions of one connection. */
#pragma once

#include "answer.h"
#include "forward/node.h"
#include "open.h"

static __always_inline int refuse_stranger(const struct flow *flow, const struct packet *p)
{
	struct ruling ruling = {DROP_NOT_THE_OWNER, DROP_NOT_THE_OWNER};

	observe(flow, p, &ruling);
	return drop(DROP_NOT_THE_OWNER);
}

/* Carries out a decision other than TRACKED. */
VERIFIED_ONCE int conclude(struct __sk_buff *skb, const struct packet *p,
			   const struct device *device, __u32 event)
{
	if (!p || !device)
		return TC_ACT_SHOT;
	if (event == UNTOUCHED)
		return PASS;
	if (event == FLOODED)
		return TC_ACT_SHOT;
	count(event);
	if (event > REJECT_NO_LISTENER || p->ip.piece == LATER_FRAGMENT ||
	    (is_icmp(&p->ip) && is_icmp_error(p->ip.v6, p->icmp_type)))
		return TC_ACT_SHOT;
	if (is_syn(p)) {
		if (become_reset(skb, p))
			return TC_ACT_SHOT;
	} else if ((!p->leaving && device->role == ROLE_UPLINK && !icmp_allowed(p->now)) ||
		   become_port_unreachable(skb, &p->ip)) {
		return TC_ACT_SHOT;
	}
	if (device->role == ROLE_NODE)
		return from_node_device(skb, p->ip.l3, 0);
	return p->leaving ? back_to_node(skb, p->ip.l3) : back_to_sender(skb, p->ip.l3);
}

/* PASS if the stack must take this packet after all, to fragment it or to answer with an error. */
static __always_inline int cut_short(struct __sk_buff *skb, struct packet *p, struct flow *flow,
				     const struct match *m, const struct device *in)
{
	if (p->ip.ttl <= 1 || p->through_stack || in->short_cut == SHORT_CUT_BLOCKED)
		return PASS;

	struct hop hop = {.ifindex = m->reply ? flow->client_device : flow->server_device};
	struct device *out = lookup_number(&devices, hop.ifindex);
	struct tuple to;

	if (!out) {
		hop.ifindex = 0;
		/* The stack would route this tuple, and pick among several next hops by it. */
		find_hop(skb, p, &m->inner, skb->ifindex, &hop);
		out = lookup_number(&devices, hop.ifindex);
		if (!out || out->role != ROLE_UPLINK)
			return PASS;
	}
	if (out->short_cut == SHORT_CUT_BLOCKED)
		return PASS;
	if (flow->snat && !m->reply) {
		int event = bind_source(flow, &m->inner, out, p->now);

		if (event != TRACKED)
			return drop(event);
	}
	leaves_as(&to, flow, m);

	bool routed = flow->translated || !in->bridged || !out->bridged;

	if (rewrite(skb, p, &to) || (routed && lower_ttl(skb, p)))
		return drop(DROP_MALFORMED);
	return out->role == ROLE_POD ? to_pod(skb, p->ip.l3, out, hop.ifindex)
				     : to_neighbour(skb, p->ip.l3, &hop, out);
}

VERIFIED_ONCE int arrive(struct __sk_buff *skb, struct packet *p, struct flow *flow,
			 const struct match *m, const struct device *device)
{
	if (!p || !flow || !m || !device)
		return TC_ACT_SHOT;
	track(flow, p, m);
	if (flow->short_cut) {
		int action = cut_short(skb, p, flow, m, device);

		if (action != PASS)
			return action;
		/* Netfilter is about to pick its source, and so must see the rest. */
		if (flow->snat)
			flow->short_cut = false;
		/* Netfilter holds each fragment until it has them all. */
		p->through_stack = true;
		if (p->ip.piece == FIRST_FRAGMENT)
			follow_fragment(p);
	}
	if (flow->translated && flow->from_node && m->reply)
		return reply_to_node(skb, p, m);
	if (rewrite(skb, p, &m->inner))
		return drop(DROP_MALFORMED);
	if (!flow->translated)
		return PASS;
	if (!m->reply)
		instruct_netfilter(skb, flow);
	if (!m->reply && needs_owner_check(flow, p)) {
		if (!reaches_owner(skb, &m->inner, flow->listener_cgroup))
			return refuse_stranger(flow, p);
		mark_for_owner(skb, flow->listener_cgroup);
	}
	return device->bridged ? up_from_bridge(skb, device) : PASS;
}

VERIFIED_ONCE int leave(struct __sk_buff *skb, const struct packet *p, struct flow *flow,
			const struct match *m, const struct device *device)
{
	struct tuple to;

	if (!p || !flow || !m || !device)
		return TC_ACT_SHOT;
	track(flow, p, m);
	if (!m->reply && flow->from_node && flow->translated)
		return forward_from_node(skb, p, flow);
	/* Netfilter has not done as it was asked: somebody has removed the rules. */
	if (!m->reply && (flow->netfilter_dnat || (flow->snat == SNAT_ALWAYS && is_set(HAS_IPSEC))))
		return drop(DROP_NO_ROUTE);
	if (!m->reply && flow->snat) {
		int event = bind_source(flow, &m->inner, device, p->now);

		if (event != TRACKED)
			return drop(event);
	}
	leaves_as(&to, flow, m);
	return rewrite(skb, p, &to) ? drop(DROP_MALFORMED) : PASS;
}

static __always_inline struct flow *find_flow(const struct packet *p, struct match *m, bool leaving)
{
	if (!leaving)
		return flow_arriving_again(&p->ip.tuple, m);
	m->inner = p->ip.tuple;
	return flow_inside(m);
}

static __always_inline int handle(struct __sk_buff *skb, const struct device *device, bool leaving,
				  __u32 handoff)
{
	struct settings *all = lookup_number(&settings, 0);
	struct scratch *s = lookup_number(&scratch, 0);

	if (!all || !s)
		return TC_ACT_SHOT;

	struct packet *p = &s->packet;
	struct match *m = &s->match;

	__builtin_memset(p, 0, sizeof(*p));
	p->ip.l3 = device->l3_offset;
	p->leaving = leaving;
	p->admitted = leaving && handoff == admitted_to(skb->ifindex);

	int parsed = parse(skb, p);
	bool veth = device->role == ROLE_POD;

	if (parsed == MALFORMED)
		return drop(DROP_MALFORMED);
	if (parsed != PARSED)
		return veth ? conclude(skb, p, device, police_unparsed(skb, p, parsed)) : PASS;
	if (p->icmp_type && is_discovery(p))
		return PASS;
	if (all->flags & MOVING)
		adopt(&p->ip.tuple);
	if (leaving && (device->role == ROLE_LOOPBACK || device->role == ROLE_NODE)) {
		int action = take_reply_to_node(skb, s);

		if (action != PASS)
			return action;
	}

	struct flow *flow =
		veth && !leaving && is_forged_error(skb, p) ? NULL : find_flow(p, m, leaving);
	int event = flow ? TRACKED : UNTOUCHED;

	if (!flow && p->quoted_l3 && forget_quote(skb, p))
		return drop(DROP_MALFORMED);
	if (veth && (!flow || *end_at_veth(flow, p, m) != skb->ifindex)) {
		event = check_veth(skb, p, flow, m, device);
		if (event > TRACKED)
			return conclude(skb, p, device, event);
	}
	if (flow && event == TRACKED && needs_review(flow, p, m, all))
		event = review(skb, flow, p, m, client_at(skb, p, device));
	if (event != TRACKED) {
		/* An error about a flow that has just ended. */
		if (p->quoted_l3)
			return TC_ACT_SHOT;

		struct flow *carrier =
			flow && event == RETRY && is_as_dialled(flow, p, m) ? flow : NULL;

		decide(skb, s, device, carrier);
		/* A frontend has come or gone since, and the new connection must not go past it. */
		if (carrier && s->ruling.enforced == TRACKED &&
		    carrier->translated != s->draft.translated) {
			retire(&m->inner);
			event = UNTOUCHED;
		}
		event = open_flow(skb, s, device, event == RETRY);
		if (event != TRACKED)
			return conclude(skb, p, device, event);
		flow = find_flow(p, m, leaving);
	}
	return leaving ? leave(skb, p, flow, m, device) : arrive(skb, p, flow, m, device);
}

/* Only an ingress hook can tell whose socket a packet will reach, so the node's own are checked
 * here. */
VERIFIED_ONCE int hand_to_owner(struct __sk_buff *skb)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!s)
		return TC_ACT_SHOT;

	struct packet *p = &s->packet;

	__builtin_memset(p, 0, sizeof(*p));
	p->ip.l3 = ETH_HLEN;
	if (parse(skb, p) != PARSED)
		return drop(DROP_MALFORMED);
	reverse(&s->other_answer, &p->ip.tuple);

	struct flow *flow = flow_arriving(&s->other_answer, &s->match);

	if (!flow)
		return drop(DROP_NOT_THE_OWNER);
	if (!reaches_owner(skb, &p->ip.tuple, flow->listener_cgroup))
		return refuse_stranger(flow, p);

	int action = to_node(skb, ETH_HLEN);

	mark_for_owner(skb, flow->listener_cgroup);
	return action;
}

static __always_inline __u32 take_handoff(struct __sk_buff *skb)
{
	__u32 handoff = skb->tc_index;

	/* That one is for the socket, and must outlast the way through `lo`. */
	if (handoff == HANDOFF_OWNED && skb->ifindex == LOOPBACK_INDEX)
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
	bool leaving = skb->tc_classid;
	__u32 handoff = take_handoff(skb);

	skb->tc_classid = 0;
	if (leaving)
		clear_request(skb);
	if (leaving && handoff == HANDOFF_DONE)
		return PASS;

	struct device *device = lookup_number(&devices, skb->ifindex);

	if (!device || is_for_vlan(skb, device))
		return PASS;
	if (!leaving && device->role == ROLE_LOOPBACK) {
		if (handoff == HANDOFF_FRAGMENT)
			return send_fragment(skb);
		if (handoff == HANDOFF_TO_OWNER)
			return hand_to_owner(skb);
		return handoff == HANDOFF_TO_NODE ? to_node(skb, ETH_HLEN) : PASS;
	}
	/* Overheard, or meant for a macvlan device on top of this one. */
	if (!leaving && device->role == ROLE_UPLINK && !device->bridged &&
	    skb->pkt_type == PACKET_OTHERHOST)
		return PASS;
	return handle(skb, device, leaving, handoff);
}

/* The hooks only say which they are. So the path is verified once for both, and one write to
 * `packet_path` replaces it on every device at once. Those of one release lead to the path of the
 * next for a moment, and so must stay as they are. */
static __always_inline int enter_path(struct __sk_buff *skb, bool leaving)
{
	skb->tc_classid = leaving;
	bpf_tail_call(skb, &packet_path, 0);
	return PASS;
}

SEC("classifier")
int weir_ingress(struct __sk_buff *skb)
{
	return enter_path(skb, false);
}

SEC("classifier")
int weir_egress(struct __sk_buff *skb)
{
	return enter_path(skb, true);
}
