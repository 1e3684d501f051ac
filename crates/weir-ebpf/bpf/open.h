/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Enters a decided flow in the table. */
#pragma once

#include "decide.h"
#include "forward/netfilter.h"

/* Whether a new flow is of a kind for which the agent has proved the node's rules harmless: between
 * pods, to a pod of this node, or masqueraded. Weir-plan's `Traffic` lists the same three. */
static __always_inline bool is_proved_kind(const struct flow *flow)
{
	bool to_local_pod = is_local_pod(&flow->server.dst, flow->server_device);

	if (flow->translated && !flow->client_device && (to_local_pod || flow->snat))
		return true;
	if (!to_local_pod && !in_ranges(LIST_POD_RANGES, &flow->server.dst))
		return false;
	if (flow->client_device)
		return is_local_pod(&flow->client.src, flow->client_device);
	return in_ranges(LIST_POD_RANGES, &flow->client.src) &&
	       !of_address(&pods, &flow->client.src);
}

/* Whether both directions of a new flow may skip the node's stack. Conntrack could not take over an
 * open SCTP association, should the flow have to leave the short cut. */
VERIFIED_ONCE int may_cut_short(struct __sk_buff *skb, const struct packet *p,
				const struct flow *flow)
{
	if (!p || !flow || flow->midstream ||
	    (flow->client.protocol != IPPROTO_TCP && flow->client.protocol != IPPROTO_UDP) ||
	    !is_proved_kind(flow))
		return false;

	struct hop hop = {};

	/* Where the replies would go another way, let the stack and its rp_filter decide. */
	if (!flow->client_device) {
		struct tuple reply;

		reverse(&reply, &flow->server);
		find_hop(skb, p, &reply, skb->ifindex, &hop);
		if (hop.ifindex != skb->ifindex)
			return false;
	}
	hop.ifindex = flow->server_device;
	if (!hop.ifindex)
		find_hop(skb, p, &flow->server, skb->ifindex, &hop);

	struct device *out = lookup_number(&devices, hop.ifindex);

	return out && out->short_cut == SHORT_CUT_OPEN &&
	       (flow->server_device || out->role == ROLE_UPLINK) &&
	       (!flow->snat || snat_address(out, &flow->server));
}

static __always_inline struct flow *drafted(void)
{
	struct scratch *s = lookup_number(&scratch, 0);
	return s ? &s->draft : NULL;
}

/* Puts the drafted flow in the table under `inner`, unless that is taken. */
VERIFIED_ONCE int insert(const struct tuple *inner, __u64 now)
{
	struct flow *flow = drafted();
	struct tuple key;

	if (!flow || !inner)
		return RETRY;
	flow->flipped = sort_ends(&key, inner);
	if (flow->snat && !flow->netfilter_dnat && inner->protocol == IPPROTO_TCP)
		flow->seed = next_in_turn(&flow->server);
	flow->seat = take_seat(inner, now, RING_BRIEF);

	long error = bpf_map_update_elem(&flows, &key, flow, BPF_NOEXIST);

	if (error)
		return error == -EEXIST ? RETRY : DROP_TABLE_FULL;
	count(FLOW_OPENED);
	if (flow->short_cut)
		count(FLOW_SHORT_CUT);
	return TRACKED;
}

/* Whether some flow takes the packets that arrive as `t`. */
VERIFIED_ONCE int is_tracked(const struct tuple *t)
{
	struct match m = {};

	return t && flow_arriving(t, &m);
}

/* False if the answers to a drafted flow would be taken for those of another connection. */
static __always_inline bool keep_answers_apart(struct flow *flow, __u64 now)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!s)
		return false;
	reverse(&s->other_answer, &flow->server);
	if (is_set(MOVING))
		adopt(&s->other_answer);

	struct tuple *alias = bpf_map_lookup_elem(&aliases, &s->other_answer);

	if (!alias || !is_reservation(alias))
		return !alias || answers_are_free(&flow->server, now, true);
	if (flow->midstream || same_tuple(alias, &flow->client))
		return true;
	/* At a local server's veth the older one has this very tuple, and its flow would hide an
	 * alias. So that case is left to netfilter, which knows them both. */
	flow->short_cut &= flow->translated || !flow->server_device;
	return !flow->translated && flow->server_device;
}

VERIFIED_ONCE int try_inner(struct __sk_buff *skb, __u64 now)
{
	struct flow *flow = drafted();

	if (!flow)
		return RETRY;

	const struct tuple *inner = &flow->server;

	/* Such a tuple would not tell its two directions apart. */
	if (flow->translated && is_reverse(inner, inner))
		return RETRY;
	if (!inner_is_free(inner, now) || !keep_answers_apart(flow, now))
		return RETRY;
	/* A direct connection from the outside to the node is in no table but the node's own. */
	if (flow->translated && inner->protocol == IPPROTO_TCP &&
	    (of_address(&addresses, &inner->dst) & ADDRESS_OF_NODE) &&
	    socket_state(skb, inner, BPF_F_CURRENT_NETNS) == BPF_TCP_ESTABLISHED)
		return RETRY;

	int event = insert(inner, now);

	if (event != TRACKED || same_tuple(inner, &flow->client))
		return event;

	long error = bpf_map_update_elem(&aliases, &flow->client, inner, BPF_NOEXIST);

	/* Either an alias was left behind, or another CPU has just opened the same flow. */
	if (error == -EEXIST && !is_tracked(&flow->client))
		error = bpf_map_update_elem(&aliases, &flow->client, inner, BPF_ANY);
	if (error)
		retire(inner);
	return error && error != -EEXIST ? DROP_TABLE_FULL : TRACKED;
}

/* One client port may call two frontends, or a frontend and its backend, and land on the same
 * backend. The later flow then gets another port. */
VERIFIED_ONCE int insert_arriving(struct __sk_buff *skb, struct flow *flow, __u64 now)
{
	struct settings *all = lookup_number(&settings, 0);

	if (!flow || !all)
		return DROP_TABLE_FULL;
#pragma nounroll
	for (__u32 i = 0; i < PORT_TRIES; i++) {
		int event = try_inner(skb, now);

		if (event != RETRY)
			return event;
		if (is_tracked(&flow->client))
			return TRACKED;
		if (!has_ports(flow->client.protocol))
			break;
		count(PORT_COLLISION);
		flow->server.sport = candidate_port(all, flow->seed, ~i);
	}
	return DROP_NO_PORT_FREE;
}

/* For a flow whose inner tuple is the client's own. Another CPU may have just opened the same. */
static __always_inline int insert_as_dialled(const struct flow *flow, __u64 now)
{
	int event = insert(&flow->client, now);

	return event == RETRY ? TRACKED : event;
}

static __always_inline int open_arriving(struct __sk_buff *skb, const struct packet *p,
					 struct flow *flow, const struct device *device)
{
	if (!flow->translated && !flow->client_device && !flow->server_device &&
	    inner_is_free(&flow->server, p->now))
		return UNTOUCHED;
	flow->short_cut = device->short_cut == SHORT_CUT_OPEN && may_cut_short(skb, p, flow);

	/* Rules, routes and IPsec policies for outside clients go by the address that those dial.
	 */
	__u32 request = flow->translated && !flow->client_device && !flow->short_cut
				? dnat_request(flow)
				: 0;

	if (!request)
		return insert_arriving(skb, flow, p->now);
	flow->netfilter_dnat = true;
	flow->seed = request;
	return insert_as_dialled(flow, p->now);
}

/* Whether the answers to a flow that weir does not translate could be taken for something else: for
 * answers to its own SNAT, for new datagrams to a frontend, or for a new flow to a pod.
 * Masquerading picks ports of the first two kinds, and another proxy's DNAT leads to the third.
 * What the node sends in midstream is mostly its servers' answers, which a flood could draw. Its
 * own connections were either seen to begin, or have a reservation. */
static __always_inline bool must_be_noted(const struct packet *p, const struct flow *flow,
					  const struct settings *all)
{
	struct tuple answer;

	if (!has_ports(flow->client.protocol) || (flow->midstream && flow->from_node))
		return false;
	reverse(&answer, &flow->client);
	if (in_snat_range(all, flow->client.sport) ||
	    (!flow->from_node && of_address(&pods, &flow->client.src)))
		return !flow->midstream || !answers_netfilter(&answer);
	return flow->client.protocol != IPPROTO_TCP &&
	       is_frontend(&answer, CLIENT_UPLINK, LAYER_SERVICES);
}

/* The stack has already seen this tuple, so it is the inner one, and all translation is on the way
 * out. */
static __always_inline int open_leaving(struct __sk_buff *skb, const struct packet *p,
					struct flow *flow, const struct device *device,
					const struct settings *all)
{
	if (flow->translated) {
		bool to_node = of_address(&addresses, &flow->server.dst) & ADDRESS_OF_NODE;

		/* The kernel sends no reset for a packet that `to_node` brings. */
		if (to_node && is_syn(p) && !socket_state(skb, &flow->server, BPF_F_CURRENT_NETNS))
			return REJECT_NO_LISTENER;
		/* The client's port may be in use for a direct connection to the same backend. But
		 * the node's reply to another host would be encrypted before any hook saw it. */
		if (to_node)
			flow->snat = flow->from_node ? SNAT_PORT : SNAT_ALWAYS;
		else if (flow->snat == SNAT_NONE)
			flow->snat = SNAT_PORT;
		flow->from_node = true;
	} else {
		if (device->role != ROLE_POD &&
		    (device->role != ROLE_UPLINK || !must_be_noted(p, flow, all)))
			return UNTOUCHED;
		if (has_ports(flow->client.protocol) &&
		    !answers_are_free(&flow->client, p->now, true))
			flow->snat = SNAT_PORT;
	}
	return insert_as_dialled(flow, p->now);
}

/* Acts on what `decide` found. TRACKED if the packet now has a flow, UNTOUCHED if it needs none,
 * else why it is refused. With `admit_only` it has a flow already, and nothing is stored. */
VERIFIED_ONCE int open_flow(struct __sk_buff *skb, struct scratch *s, const struct device *device,
			    __u32 admit_only)
{
	struct settings *all = lookup_number(&settings, 0);

	if (!device || !s || !all)
		return DROP_TABLE_FULL;

	const struct packet *p = &s->packet;
	struct flow *flow = &s->draft;
	int event = s->ruling.enforced;

	if (event == TRACKED && admit_only)
		return TRACKED;
	if (event == TRACKED && is_icmp(&p->ip) && is_icmp_error(p->ip.v6, p->icmp_type))
		return UNTOUCHED;
	if (event == TRACKED) {
		event = p->leaving ? open_leaving(skb, p, flow, device, all)
				   : open_arriving(skb, p, flow, device);
		/* A full table need not stop what would have passed unchanged. */
		if (event == DROP_TABLE_FULL && !flow->translated && !flow->snat &&
		    same_tuple(&flow->client, &flow->server)) {
			count(FLOW_UNTRACKED);
			return UNTOUCHED;
		}
		if (event == UNTOUCHED ||
		    (event == TRACKED &&
		     !(flow->translated | flow->client_device | flow->server_device)))
			return event;
		if (event != TRACKED)
			s->ruling.enforced = s->ruling.audited = event;
	}
	if ((all->flags & MONITORED) && flow->client_device && !flow->translated) {
		struct dialled *chosen = choice_of_socket(skb);

		if (chosen && goes_to(&flow->client, &chosen->backend)) {
			flow->client.dst = chosen->frontend.addr;
			flow->client.dport = chosen->frontend.port;
		}
	}
	observe(flow, p, &s->ruling);
	return event;
}
