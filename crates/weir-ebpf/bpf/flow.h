/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* The flow table: finding a packet's flow, following its life, and making room. */
#pragma once

#include "packet.h"

#define TCP_OPENING_TIMEOUT (60 * SECOND)
#define TCP_ESTABLISHED_TIMEOUT (24 * 3600 * SECOND)
#define TCP_HALF_CLOSED_TIMEOUT (3600 * SECOND)
#define TCP_CLOSED_TIMEOUT (10 * SECOND)
#define DATAGRAM_OPENING_TIMEOUT (30 * SECOND)
#define DATAGRAM_ESTABLISHED_TIMEOUT (180 * SECOND)
#define SCTP_ESTABLISHED_TIMEOUT (3600 * SECOND)

/* Past either of these, answered datagrams are a stream and no longer a DNS lookup. */
#define STREAM_AGE (2 * SECOND)
#define STREAM_TURNS 3

#define SEAT_TRIES 4

/* How a packet stands to its flow. */
struct match {
	/* The inner tuple, in the packet's direction. */
	struct tuple inner;
	__u8 reply;
};

/* What is too big for the stack, of which a chain of calls has 512 bytes in all. */
struct scratch {
	struct packet packet;
	struct match match;
	/* A flow under construction. */
	struct flow draft;
	struct ruling ruling;
	/* Another flow that may be in the way. */
	struct match other;
	struct tuple other_answer;
	/* The alias that SNAT is about to add. */
	struct tuple outer_answer;
	struct tuple inner_answer;
};

MAP(scratch, PERCPU_ARRAY, __u32, struct scratch, 1, 0);

static __always_inline bool is_closed(const struct flow *flow)
{
	return flow->reset | (flow->client_fin & flow->server_fin);
}

/* The flow of `m->inner`. `key` is room to work in, since the stack has none to spare. */
static __always_inline struct flow *look_inside(struct match *m, struct tuple *key)
{
	bool flipped = sort_ends(key, &m->inner);
	struct flow *flow = bpf_map_lookup_elem(&flows, key);

	if (flow)
		m->reply = flipped ^ flow->flipped;
	return flow;
}

static __always_inline struct flow *flow_inside(struct match *m)
{
	struct tuple key;
	return look_inside(m, &key);
}

static __always_inline bool arrives_as(const struct flow *flow, const struct match *m,
				       const struct tuple *t)
{
	return m->reply ? is_reverse(&flow->server, t) : same_tuple(&flow->client, t);
}

/* The flow whose client or server sends `t`. */
static __always_inline struct flow *flow_arriving(const struct tuple *t, struct match *m)
{
	struct tuple key;

	m->inner = *t;

	struct flow *flow = look_inside(m, &key);

	if (flow && arrives_as(flow, m, t))
		return flow;
	key = *t;

	struct tuple *inner = bpf_map_lookup_elem(&aliases, &key);

	if (!inner)
		return NULL;
	m->inner = *inner;
	flow = look_inside(m, &key);
	return flow && arrives_as(flow, m, t) ? flow : NULL;
}

/* The inner tuple that packets of some hash had when last they arrived on this CPU. */
struct hint {
	struct tuple inner;
	__u32 hash;
};

#define HINT_BITS 8

MAP(hints, PERCPU_ARRAY, __u32, struct hint, 1 << HINT_BITS, 0);

/* The same in one lookup, where a translated flow would take three. A hint is only ever tried. */
static __always_inline struct flow *flow_arriving_again(const struct tuple *t, struct match *m)
{
	__u32 hash = ((t->src.word[3] * 0x85ebca6b) ^ t->dst.word[3] ^ ports_of(t)) * 0x9e3779b1;
	struct hint *hint = lookup_number(&hints, hash >> (32 - HINT_BITS));
	struct flow *flow;

	if (!hint)
		return NULL;
	if (hint->hash == hash && hint->inner.protocol == t->protocol) {
		m->inner = hint->inner;
		flow = flow_inside(m);
		if (flow && arrives_as(flow, m, t))
			return flow;
	}
	flow = flow_arriving(t, m);
	if (flow && flow->translated) {
		hint->inner = m->inner;
		hint->hash = hash;
	}
	return flow;
}

static __always_inline void adopt_flow(const struct tuple *inner, struct tuple *key)
{
	sort_ends(key, inner);

	struct flow *flow = bpf_map_lookup_elem(&former_flows, key);

	if (flow)
		bpf_map_update_elem(&flows, key, flow, BPF_NOEXIST);
}

/* Fetches what the former maps know of `t`, so that no packet need wait for the agent to. */
VERIFIED_ONCE int adopt(const struct tuple *t)
{
	struct tuple key;

	if (!t)
		return 0;
	adopt_flow(t, &key);
	key = *t;

	struct tuple *inner = bpf_map_lookup_elem(&former_aliases, &key);

	if (!inner)
		return 0;
	bpf_map_update_elem(&aliases, &key, inner, BPF_NOEXIST);
	adopt_flow(inner, &key);
	return 0;
}

/* The tuple that a packet of the flow leaves the node with. */
static __always_inline void leaves_as(struct tuple *t, const struct flow *flow,
				      const struct match *m)
{
	if (m->reply)
		reverse(t, &flow->client);
	else
		*t = flow->server;
}

/* Deletes an alias of the flow of `inner`, unless another flow has taken it over. */
static __always_inline void forget_alias(void *map, const struct tuple *outer,
					 const struct tuple *inner)
{
	struct tuple *its = bpf_map_lookup_elem(map, outer);

	if (its && (same_tuple(its, inner) || is_reverse(its, inner)))
		bpf_map_delete_elem(map, outer);
}

/* Deletes the flow that has this inner tuple, in either direction. */
VERIFIED_ONCE int retire(const struct tuple *inner)
{
	bool moving = is_set(MOVING);
	struct tuple key;

	if (!inner)
		return 0;
	sort_ends(&key, inner);

	struct flow *flow = bpf_map_lookup_elem(&flows, &key);

	if (!flow)
		return 0;
	if (flow->translated || !same_tuple(&flow->client, &flow->server)) {
		reverse(&key, &flow->server);
		if (moving) {
			forget_alias(&former_aliases, &flow->client, inner);
			forget_alias(&former_aliases, &key, inner);
		}
		forget_alias(&aliases, &flow->client, inner);
		forget_alias(&aliases, &key, inner);
		sort_ends(&key, inner);
	}
	if (moving)
		bpf_map_delete_elem(&former_flows, &key);
	return bpf_map_delete_elem(&flows, &key);
}

enum ring {
	/* Flows that are not established, or are closed: a quarter of the table. */
	RING_BRIEF,
	/* Established flows other than TCP's, which a forged source can make too: half of it. */
	RING_STREAMS,
};

/* Every flow but an established TCP connection holds a seat in one of two fixed rings, and goes
 * when its seat is needed. So a flood pushes out only its own kind, and short connections are
 * cleared away with no help from the agent. Gives the value for `flow->seat`. */
VERIFIED_ONCE __u32 take_seat(const struct tuple *inner, __u64 now, __u32 ring)
{
	struct settings *all = lookup_number(&settings, 0);
	__u32 *next = lookup_number(&next_seat, ring);

	if (!inner || !all || !next)
		return 0;
#pragma nounroll
	for (int left = SEAT_TRIES - 1; left >= 0; left--) {
		__u32 index = ring * all->seats +
			      __sync_fetch_and_add(next, 1) % ((1 + ring) * all->seats);
		struct tuple *seat = lookup_number(&seats, index);

		if (!seat)
			return 0;

		struct flow *holder = bpf_map_lookup_elem(&flows, seat);

		if (holder && holder->seat == index + 1) {
			if (holder->expires < now || is_closed(holder)) {
				retire(seat);
			} else if (ring == RING_STREAMS || holder->stage != STAGE_ESTABLISHED) {
				if (left)
					continue;
				count(FLOW_EVICTED);
				retire(seat);
			}
		}
		sort_ends(seat, inner);
		return index + 1;
	}
	return 0;
}

static __always_inline __u64 track_tcp(struct flow *flow, const struct packet *p,
				       const struct match *m)
{
	__u8 flags = p->tcp_flags;
	bool was_closed = is_closed(flow);

	if (flow->doubted && m->reply)
		flow->doubted = false;
	if (flags & TCP_RST) {
		flow->reset = true;
	} else {
		/* Sequence numbers are not followed, so a reset is believed only until the next
		 * segment. */
		if (flow->reset)
			flow->reset = false;
		if (flags & TCP_FIN)
			*(m->reply ? &flow->server_fin : &flow->client_fin) = true;
		if (flow->stage == STAGE_OPENING && m->reply) {
			flow->server_isn = p->seq;
			flow->stage = STAGE_ANSWERED;
		} else if (flow->stage == STAGE_ANSWERED && !m->reply && (flags & TCP_ACK)) {
			/* A forged source never sees the SYN-ACK, so it cannot acknowledge it. */
			if (flow->midstream || p->ack - flow->server_isn - 1 <= 0xffff)
				flow->stage = STAGE_ESTABLISHED;
		} else if (flow->stage == STAGE_ANSWERED && m->reply && (flags & TCP_SYN)) {
			flow->server_isn = p->seq;
		}
	}

	if (is_closed(flow)) {
		if (!was_closed) {
			/* Or the search might come to its old seat, and delete it under us. */
			flow->seat = 0;
			flow->seat = take_seat(&m->inner, p->now, RING_BRIEF);
		}
		return TCP_CLOSED_TIMEOUT;
	}
	if (flow->stage != STAGE_ESTABLISHED)
		return TCP_OPENING_TIMEOUT;
	return flow->client_fin | flow->server_fin ? TCP_HALF_CLOSED_TIMEOUT
						   : TCP_ESTABLISHED_TIMEOUT;
}

static __always_inline __u64 track_datagram(struct flow *flow, const struct packet *p,
					    const struct match *m)
{
	if (flow->stage != STAGE_ESTABLISHED) {
		flow->turns += flow->server_spoke_last && !m->reply;
		flow->server_spoke_last = m->reply;
		if (m->reply)
			flow->stage = STAGE_ANSWERED;
		if (flow->stage == STAGE_OPENING ||
		    (flow->turns < STREAM_TURNS && p->now - flow->opened < STREAM_AGE))
			return DATAGRAM_OPENING_TIMEOUT;
		flow->stage = STAGE_ESTABLISHED;
		flow->seat = take_seat(&m->inner, p->now, RING_STREAMS);
	}
	return flow->client.protocol == IPPROTO_SCTP ? SCTP_ESTABLISHED_TIMEOUT
						     : DATAGRAM_ESTABLISHED_TIMEOUT;
}

VERIFIED_ONCE int advance(struct flow *flow, const struct packet *p, const struct match *m)
{
	if (!flow || !p || !m || p->quoted_l3 || p->ip.piece == LATER_FRAGMENT)
		return 0;

	__u64 expires =
		p->now + (flow->client.protocol == IPPROTO_TCP ? track_tcp(flow, p, m)
							       : track_datagram(flow, p, m));

	/* The clock is coarse, so most packets write nothing. */
	if (flow->expires != expires)
		flow->expires = expires;
	return 0;
}

/* Notes a packet in its flow. Noting one twice, as it comes and as it goes, is harmless. */
static __always_inline void track(struct flow *flow, const struct packet *p, const struct match *m)
{
	__u64 fresh =
		p->now + (flow->client.protocol == IPPROTO_TCP ? TCP_ESTABLISHED_TIMEOUT
							       : DATAGRAM_ESTABLISHED_TIMEOUT);

	/* Established TCP or UDP that was noted within this tick of the clock has that time. */
	if ((flow->expires ^ fresh) | (p->tcp_flags & (TCP_FIN | TCP_RST)) | flow->doubted)
		advance(flow, p, m);
}
