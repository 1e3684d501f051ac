/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Keeps flows apart on the wire and inside the node, by giving them other source ports. */
#pragma once

#include "flow.h"

#define PORT_TRIES 32
/* Until this many tries have failed, a closed flow keeps its port for its last packets. */
#define POLITE_TRIES 4

/* A backend remembers a closed connection for a minute, and stalls a new one from the same port. So
 * TCP takes the ports towards each backend in turn, which puts off their reuse for longest. */
static __always_inline __u32 next_in_turn(const struct tuple *t)
{
	__u32 *next = lookup_number(
		&next_port, (t->dst.word[3] ^ t->dst.word[1] ^ t->dport) * 0x9e3779b1 >> 20);

	return next ? __sync_fetch_and_add(next, 1) : 0;
}

/* The sequence depends on the flow alone, so two CPUs that race on one flow pick the same port.
 * After the first it is scattered, since ports that were taken in turn are busy in long runs. */
static __always_inline __be16 candidate_port(const struct settings *all, __u32 seed, __u32 attempt)
{
	__u32 mixed = (seed + attempt) * 0x9e3779b1;

	if (!attempt)
		return bpf_htons(all->first_snat_port + seed % all->snat_ports);
	mixed = (mixed ^ mixed >> 15) * 0x85ebca6b;
	return bpf_htons(all->first_snat_port + ((__u64)mixed * all->snat_ports >> 32));
}

static __always_inline bool in_snat_range(const struct settings *all, __be16 port)
{
	return (__u16)(bpf_ntohs(port) - all->first_snat_port) < all->snat_ports;
}

/* Whether a flow is out of the way, if need be because it is over and has now been deleted. */
static __always_inline bool gives_way(const struct flow *flow, const struct match *m, __u64 now,
				      bool closed_too)
{
	if (!flow)
		return true;
	if (flow->expires >= now && !(closed_too && is_closed(flow)))
		return false;
	retire(&m->inner);
	return true;
}

/* The agent gives such an alias to the answers of a connection that is older than the programs. It
 * is the tuple that the client sends, and leads to no flow. */
static __always_inline bool is_reservation(const struct tuple *alias)
{
	return !alias->protocol;
}

/* Whether `t` answers such a connection, and netfilter is going to give it another tuple. */
VERIFIED_ONCE int answers_netfilter(const struct tuple *t)
{
	if (!t)
		return false;

	struct tuple key = *t;
	struct tuple *alias = bpf_map_lookup_elem(&aliases, &key);

	return alias && is_reservation(alias) && !is_reverse(alias, t);
}

/* Whether no flow would take the answers to `t` for its own. */
VERIFIED_ONCE int answers_are_free(const struct tuple *t, __u64 now, __u32 closed_too)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!t || !s)
		return false;
	reverse(&s->other_answer, t);
	if (is_set(MOVING))
		adopt(&s->other_answer);
	return gives_way(flow_arriving(&s->other_answer, &s->other), &s->other, now, closed_too);
}

VERIFIED_ONCE int inner_is_free(const struct tuple *t, __u64 now)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!t || !s)
		return false;
	if (is_set(MOVING))
		adopt(t);
	s->other.inner = *t;
	return gives_way(flow_inside(&s->other), &s->other, now, true);
}

/* The state of the TCP socket in a network namespace that would get `t`, or zero. */
VERIFIED_ONCE int socket_state(struct __sk_buff *skb, const struct tuple *t, __s64 netns)
{
	struct bpf_sock_tuple key = {};
	struct bpf_sock *socket =
		t ? bpf_skc_lookup_tcp(skb, &key, socket_key(&key, t), netns, 0) : NULL;

	if (!socket)
		return 0;

	int state = socket->state;

	bpf_sk_release(socket);
	return state;
}

VERIFIED_ONCE int claim_source(struct flow *flow, const struct tuple *inner,
			       const struct tuple *wanted, __u64 now, __u32 closed_too)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!flow || !inner || !wanted || !s)
		return RETRY;
	reverse(&s->outer_answer, wanted);
	reverse(&s->inner_answer, inner);

	struct tuple *claimed = bpf_map_lookup_elem(&aliases, &s->outer_answer);
	bool ours = claimed && same_tuple(claimed, &s->inner_answer);

	if (claimed && is_reservation(claimed))
		return RETRY;
	if (!ours && !answers_are_free(wanted, now, closed_too))
		return RETRY;
	/* First the flow, or another would take the new alias for one that was left behind. */
	flow->server = *wanted;
	if (ours)
		return TRACKED;

	long error = bpf_map_update_elem(&aliases, &s->outer_answer, &s->inner_answer,
					 claimed ? BPF_ANY : BPF_NOEXIST);

	if (!error)
		return TRACKED;
	claimed = bpf_map_lookup_elem(&aliases, &s->outer_answer);
	if (claimed && same_tuple(claimed, &s->inner_answer))
		return TRACKED;
	return error == -EEXIST ? RETRY : DROP_TABLE_FULL;
}

/* The address that SNAT gives to `t` at `device`, if the agent knows it. */
static __always_inline const struct addr *snat_address(const struct device *device,
						       const struct tuple *t)
{
	const struct addr *addr = is_v4(&t->dst) ? &device->snat_v4 : &device->snat_v6;

	return addr->half[0] | addr->half[1] ? addr : NULL;
}

/* Carries out `flow->snat` for a flow that leaves by `device`. TRACKED, or why it failed. */
VERIFIED_ONCE int bind_source(struct flow *flow, const struct tuple *inner,
			      const struct device *device, __u64 now)
{
	struct settings *all = lookup_number(&settings, 0);

	if (!flow || !inner || !device || !all)
		return DROP_NO_PORT_FREE;

	struct tuple wanted = flow->server;

	if (flow->snat != SNAT_PORT) {
		const struct addr *source = snat_address(device, &wanted);

		if (!source)
			return DROP_NO_ROUTE;
		wanted.src = *source;
	}
#pragma nounroll
	for (__u32 i = 0; i < PORT_TRIES; i++) {
		wanted.sport = candidate_port(all, flow->seed, i);

		int event = claim_source(flow, inner, &wanted, now, i >= POLITE_TRIES);

		if (event == TRACKED)
			flow->snat = SNAT_NONE;
		if (event != RETRY)
			return event;
		count(PORT_COLLISION);
	}
	return DROP_NO_PORT_FREE;
}
