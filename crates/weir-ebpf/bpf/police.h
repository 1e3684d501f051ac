/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Applies policy at pods' veths: to new flows, to forged sources, and to what cannot be judged. */
#pragma once

#include "policy.h"
#include "ports.h"
#include "service.h"

#define ICMP6_MLD_QUERY 130
#define ICMP6_MLD_DONE 132
#define ICMP6_ROUTER_SOLICITATION 133
#define ICMP6_ROUTER_ADVERTISEMENT 134
#define ICMP6_NEIGHBOUR_ADVERTISEMENT 136
#define ICMP6_MLD2_REPORT 143

/* The most backends that are judged for one flow that another proxy translates. */
#define MAX_JUDGED_BACKENDS 256

/* Tells `weir monitor`, if anybody is watching. */
VERIFIED_ONCE int observe(const struct flow *flow, const struct packet *p,
			  const struct ruling *ruling)
{
	if (!flow || !p || !ruling || p->ip.piece == LATER_FRAGMENT || p->admitted)
		return 0;
	if ((ruling->enforced == TRACKED) != (ruling->audited == TRACKED))
		count(ruling->enforced == TRACKED ? WOULD_DROP : WOULD_ALLOW);
	if (!is_set(MONITORED))
		return 0;

	struct observation *seen = bpf_ringbuf_reserve(&observations, sizeof(*seen), 0);

	if (!seen) {
		count(OBSERVATION_LOST);
		return 0;
	}

	struct frontend_key dialled;

	original_destination(&dialled, &flow->client, LAYER_SERVICES);
	seen->client = flow->client;
	seen->client.dst = dialled.addr;
	seen->client.dport = dialled.port;
	seen->server = flow->server;
	seen->client_device = flow->client_device;
	seen->server_device = flow->server_device;
	seen->enforced = ruling->enforced;
	seen->audited = ruling->audited;
	/* The agent polls. */
	bpf_ringbuf_submit(seen, BPF_RB_NO_WAKEUP);
	return 0;
}

static __always_inline bool is_link_local(const struct addr *addr)
{
	return (addr->word[0] & bpf_htonl(0xffc00000)) == bpf_htonl(0xfe800000);
}

/* Neighbour and multicast-listener discovery, which always pass. A pod must not use them to carry
 * data past its policy, so they count only where they cannot be routed any further. */
VERIFIED_ONCE int is_discovery(const struct packet *p)
{
	if (!p || !p->ip.v6 || p->ip.tuple.protocol != IPPROTO_ICMPV6 || p->quoted_l3)
		return false;

	const struct addr *to = &p->ip.tuple.dst;
	bool on_link =
		is_link_local(to) || (to->word[0] & bpf_htonl(0xff0f0000)) == bpf_htonl(0xff020000);
	__u8 type = p->icmp_type;

	if ((type >= ICMP6_MLD_QUERY && type <= ICMP6_MLD_DONE) || type == ICMP6_MLD2_REPORT)
		return p->ip.ttl == 1;
	if (type < ICMP6_ROUTER_SOLICITATION || type > ICMP6_NEIGHBOUR_ADVERTISEMENT ||
	    p->ip.ttl != 255)
		return false;
	if (p->leaving)
		return true;
	return type != ICMP6_ROUTER_ADVERTISEMENT &&
	       (on_link || (of_address(&addresses, to) & ADDRESS_OF_NODE) || of_address(&pods, to));
}

/* Whether a pod may send or get a frame that has no flow: one that is not IP, or a stray fragment.
 */
VERIFIED_ONCE int police_unparsed(struct __sk_buff *skb, const struct packet *p, __u32 parsed)
{
	if (!p || skb->protocol == bpf_htons(ETH_P_ARP) || is_set(AUDIT_ONLY))
		return UNTOUCHED;

	__u32 flags = veth_flags(skb->ifindex);
	/* Tags can hide an IP packet, which the receiver would unwrap. */
	bool tagged =
		skb->protocol == bpf_htons(ETH_P_8021Q) || skb->protocol == bpf_htons(ETH_P_8021AD);

	if (p->leaving)
		return flags & RESTRICTS_INGRESS ? DROP_INGRESS_POLICY : UNTOUCHED;
	if ((flags & CHECK_SOURCE) &&
	    (tagged || (parsed == ORPHAN && of_address(&pods, &p->ip.tuple.src) != skb->ifindex)))
		return DROP_FORGED_SOURCE;
	return flags & RESTRICTS_EGRESS ? DROP_EGRESS_POLICY : UNTOUCHED;
}

/* Whether the pod behind `ifindex` has a TCP connection that would get `t`. */
static __always_inline bool pod_is_connected(struct __sk_buff *skb, __u32 ifindex,
					     const struct tuple *t)
{
	struct device *veth = lookup_number(&devices, ifindex);
	int state = veth ? socket_state(skb, t, veth->peer_netns) : 0;

	/* Any pod can have a socket that is only trying. */
	return state && state != BPF_TCP_LISTEN && state != BPF_TCP_SYN_SENT;
}

/* A connection that began before weir saw it shows no direction. It is let through if policy allows
 * it the other way round and the pod really has it, since else any ACK would do. */
VERIFIED_ONCE int was_opened_by_server(struct __sk_buff *skb, const struct flow *flow)
{
	struct ruling ruling = {};
	struct tuple answer;

	if (!flow)
		return false;
	reverse(&answer, &flow->server);
	if ((flow->client_device && !pod_is_connected(skb, flow->client_device, &answer)) ||
	    (flow->server_device && !pod_is_connected(skb, flow->server_device, &flow->server)))
		return false;
	/* The node may always call its pods. */
	if (of_address(&addresses, &answer.src) & ADDRESS_OF_NODE) {
		int state = socket_state(skb, &flow->server, BPF_F_CURRENT_NETNS);

		return state && state != BPF_TCP_LISTEN;
	}
	/* A local client is known only by its address if netfilter has translated its packet. */
	rule_on(&answer, flow->server_device, flow->client_device ?: of_address(&pods, &answer.dst),
		&ruling);
	return ruling.enforced == TRACKED;
}

/* Adds to `s->ruling` what the client's egress policy says of one backend. */
VERIFIED_ONCE int judge_backend(struct scratch *s, const struct slot_key *wanted)
{
	struct ruling ruling = {DROP_EGRESS_POLICY, DROP_EGRESS_POLICY};

	if (!s || !wanted)
		return 0;

	struct slot_key slot = *wanted;
	struct backend *backend = bpf_map_lookup_elem(&backends, &slot);

	if (backend && slot.index < MAX_JUDGED_BACKENDS) {
		s->other_answer = s->draft.client;
		s->other_answer.dst = backend->addr;
		s->other_answer.dport = backend->port;
		rule_on(&s->other_answer, s->draft.client_device, 0, &ruling);
	}
	if (ruling.enforced != TRACKED && !is_set(AUDIT_ONLY))
		s->ruling.enforced = ruling.enforced;
	if (ruling.audited != TRACKED)
		s->ruling.audited = ruling.audited;
	return 0;
}

/* Another proxy is going to pick the backend of a pod's drafted flow, where no hook need see it. So
 * the pod's policy must allow them all. False if the flow is to no Service. */
VERIFIED_ONCE int judge_backends(struct scratch *s)
{
	if (!s)
		return false;

	const struct tuple *t = &s->draft.client;
	struct frontend_key key = {t->dst, t->dport, t->protocol, LAYER_SERVICES};
	struct frontend *frontend = find_service(&key, CLIENT_VETH);

	if (!frontend)
		return false;

	bool local = !(~frontend->flags & (FRONTEND_CLUSTER_IP | FRONTEND_LOCAL));
	__u32 size = local ? frontend->backends[SET_LOCAL] : frontend->backends[SET_CLUSTER];
	struct slot_key slot = {frontend->port, local ? SET_LOCAL : SET_CLUSTER};

#pragma nounroll
	for (__u32 i = 0; i < size && i <= MAX_JUDGED_BACKENDS; i++) {
		slot.index = i;
		judge_backend(s, &slot);
	}
	return size > 0;
}

/* Rules on the drafted flow, whose server tuple still has the client's own source. */
static __always_inline void admit(struct __sk_buff *skb, struct scratch *s)
{
	struct flow *flow = &s->draft;
	struct ruling *ruling = &s->ruling;

	if (!is_set(POLICED) || !(flow->client_device | flow->server_device))
		return;
	flow->client_owner = owner_of(&flow->client.src);
	flow->server_owner = owner_of(&flow->server.dst);
	if (flow->from_node || s->packet.admitted)
		return;
	if (!flow->translated && !is_set(SERVE_PODS) &&
	    (veth_flags(flow->client_device) & HAS_RULES) && judge_backends(s))
		return;
	rule_on(&flow->server, flow->client_device, flow->server_device, ruling);
	if ((ruling->enforced != TRACKED || ruling->audited != TRACKED) && flow->midstream &&
	    was_opened_by_server(skb, flow))
		ruling->enforced = ruling->audited = TRACKED;
}

/* Rules on an answer that netfilter has yet to translate for a pod of this node. That pod's veth
 * judges what comes of it, and here the connection need only be one that its server may take. */
VERIFIED_ONCE int admit_old_answer(struct flow *flow, struct ruling *ruling)
{
	struct tuple call;

	if (!flow)
		return 0;
	flow->server_device = 0;
	reverse(&call, &flow->client);
	return is_set(POLICED) ? rule_on(&call, 0, flow->client_device, ruling) : 0;
}

/* An ICMP error goes by the tuple that it quotes, which says nothing of its own source. */
static __always_inline bool is_forged_error(const struct __sk_buff *skb, const struct packet *p)
{
	return p->quoted_l3 && of_address(&pods, &p->reporter) != skb->ifindex &&
	       (veth_flags(skb->ifindex) & CHECK_SOURCE);
}

static __always_inline __u32 *end_at_veth(struct flow *flow, const struct packet *p,
					  const struct match *m)
{
	return p->leaving == m->reply ? &flow->client_device : &flow->server_device;
}

/* For a packet at a veth that is not the one where its flow, if it has any, was admitted. TRACKED
 * if it may go on with that flow, UNTOUCHED if it must open one, else why it is dropped. */
VERIFIED_ONCE int check_veth(struct __sk_buff *skb, const struct packet *p, struct flow *flow,
			     const struct match *m, const struct device *veth)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!p || !m || !veth || !s)
		return DROP_MALFORMED;

	const struct addr *own = p->leaving ? &p->ip.tuple.dst : &p->ip.tuple.src;
	__u32 holder = of_address(&pods, own);
	bool owns = holder == skb->ifindex || is_link_local(own);
	struct ruling ruling = {TRACKED, DROP_FORGED_SOURCE};

	/* A bridge floods a frame to every port until it has learnt the right one. */
	if (p->leaving && veth->bridged && holder && !owns)
		return FLOODED;
	if (!p->leaving && !owns && (veth_flags(skb->ifindex) & CHECK_SOURCE)) {
		if (!is_set(AUDIT_ONLY))
			ruling.enforced = DROP_FORGED_SOURCE;
		s->draft.client = s->draft.server = p->ip.tuple;
		s->draft.client_device = skb->ifindex;
		s->draft.server_device = 0;
		observe(&s->draft, p, &ruling);
		if (ruling.enforced != TRACKED)
			return ruling.enforced;
	}
	if (!flow)
		return UNTOUCHED;

	__u32 *end = end_at_veth(flow, p, m);

	/* The flow was that of an earlier holder of the address, or of one who forged it. */
	if (owns && (*end || (p->leaving && m->reply))) {
		retire(&m->inner);
		return UNTOUCHED;
	}
	/* It has come to a pod that was not known to be its server. */
	if (p->leaving && !m->reply && !flow->from_node && !p->admitted && is_set(POLICED)) {
		rule_on(&p->ip.tuple, 0, skb->ifindex, &ruling);
		if (ruling.enforced != TRACKED)
			return ruling.enforced;
	}
	if (!*end && owns)
		*end = skb->ifindex;
	return TRACKED;
}
