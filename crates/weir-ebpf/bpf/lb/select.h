/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Drafts the conntrack entry of a new connection, with its backend. */
#pragma once

#include "../conntrack/snat.h"
#include "redirect.h"

static __always_inline enum client client_at(const struct __sk_buff *skb, const struct packet *p,
					     const struct device *device)
{
	/* IPv6 forgets the ingress device when it fragments a forwarded datagram again. */
	if (p->at_egress && !skb->ingress_ifindex && !p->admitted &&
	    (p->ip.fragment == NOT_FRAGMENT ||
	     (of_address(&addresses, &p->ip.tuple.src) & ADDRESS_OF_NODE)))
		return CLIENT_NODE;
	return device->role == ROLE_POD && !p->at_egress ? CLIENT_VETH : CLIENT_UPLINK;
}

static __always_inline void set_backend(struct ct_entry *ct, const struct backend *backend,
					enum snat snat)
{
	ct->translated = true;
	ct->server.dst = backend->addr;
	ct->server.dport = backend->port;
	ct->listener_cgroup = (__u64)backend->cgroup_high << 32 | backend->cgroup_low;
	/* A hairpin needs SNAT, since a pod would drop a packet from its own address. */
	ct->snat = same_addr(&ct->client.src, &backend->addr) ? SNAT_ALWAYS : snat;
}

/* Whether a TCP segment with no entry is addressed to a Service, and nothing is going to translate
 * it. What the node sends has already passed netfilter. */
VERIFIED_ONCE int is_orphaned_segment(const struct packet *p, __u32 client)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!p || !s)
		return false;
	if (reserved_host(&p->ip.tuple.dst))
		return true;
	if (!is_for_a_service(&p->ip.tuple, client) || (!p->at_egress && is_set(HAS_HELPERS)))
		return false;
	s->tuple = p->ip.tuple;
	return p->at_egress ||
	       (is_set(RESERVATIONS_COMPLETE) && !translate_as_netfilter(&s->tuple));
}

/* Fills in `s->draft`. Gives an `enum lb_result`, or a refusal. */
VERIFIED_ONCE int draft_entry(struct __sk_buff *skb, struct scratch *s, __u32 client,
			      const struct device *device)
{
	struct settings *all = lookup_number(&settings, 0);

	if (!s || !device || !all)
		return refusal(DROP_MALFORMED);

	const struct packet *p = &s->packet;
	struct ct_entry *ct = &s->draft;
	const struct tuple *t = &p->ip.tuple;
	struct choice choice = {.now = p->now,
				.client = client,
				.layer = layer_for(skb, t, client),
				.midstream = t->protocol == IPPROTO_TCP && !is_syn(p)};

	__builtin_memset(ct, 0, sizeof(*ct));
	ct->client = ct->server = *t;
	ct->opened = ct->used = p->now;
	ct->expires = p->now + DATAGRAM_OPENING_TIMEOUT;
	ct->client_isn = p->seq;
	ct->epoch = all->epoch;
	ct->generation = current_generation();
	ct->seed = bpf_get_prandom_u32();
	ct->from_node = client == CLIENT_NODE;
	ct->midstream = choice.midstream;
	ct->is_second = p->admitted;
	ct->knows_icmp = true;
	ct->icmp = p->icmp;

	/* Only netfilter may send to a stand-in, and only the programs may use the reserved
	 * source. */
	if (unlikely(reserved_host(&t->src) ||
		     reserved_host(&t->dst) != (device->role == ROLE_NODE ? RESERVED_FRONTEND : 0)))
		return refusal(DROP_RESERVED_ADDRESS);
	/* A forwarded packet was checked against the frontends at ingress, unless IPsec hid it. */
	if (p->at_egress && !ct->from_node && device->role != ROLE_NODE)
		return is_set(HAS_HELPERS) && is_for_a_service(t, CLIENT_NODE)
			       ? refusal(DROP_NO_CONNECTION)
			       : LB_UNTRANSLATED;
	s->from_local_pod = choice.local_pod = client == CLIENT_VETH && device->is_pod &&
					       of_address(&pods, &t->src) == skb->ifindex;

	int result = select_backend(t, &choice);

	/* A conntrack helper may expect it. If netfilter does not translate it, it is dropped at
	 * egress. */
	if (result == refusal(REJECT_NO_SUCH_PORT) && !p->at_egress && is_set(HAS_HELPERS))
		return LB_UNTRANSLATED;
	if (result == LB_UNTRANSLATED && ct->midstream && is_orphaned_segment(p, client))
		return refusal(REJECT_NO_CONNECTION);
	if (result != LB_SELECTED)
		return result;
	set_backend(ct, &choice.backend, choice.snat);

	struct bpf_sock *sk = skb->sk;

	if (sk && ct->from_node)
		ct->bound_device = sk->bound_dev_if;
	return LB_SELECTED;
}

/* What the socket hook selected for the packet's socket, if that belongs to a pod on this node. */
static __always_inline struct socket_dnat *socket_dnat_of(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	sk = sk ? bpf_sk_fullsock(sk) : NULL;
	return sk ? bpf_sk_storage_get(&dialled, sk, NULL, 0) : NULL;
}

static __always_inline bool goes_to(const struct tuple *t, const struct backend *to)
{
	return same_addr(&t->dst, &to->addr) && t->dport == to->port;
}

/* Stage 3: drafts the entry of a new connection, with its backend if it is to a frontend, and sets
 * `s->verdicts`. `existing` is the entry that the packet reopens, if any, whose backend it
 * keeps. */
VERIFIED_ONCE int lb_select(struct __sk_buff *skb, struct scratch *s, const struct device *device,
			    const struct ct_entry *existing)
{
	if (!s || !device)
		return 0;

	const struct packet *p = &s->packet;
	struct ct_entry *ct = &s->draft;
	struct verdicts *verdicts = &s->verdicts;

	*verdicts = (struct verdicts){ALLOW, ALLOW};

	int result = draft_entry(skb, s, client_at(skb, p, device), device);
	__u32 veth = device->role == ROLE_POD ? skb->ifindex : 0;

	ct->client_device = p->at_egress ? 0 : veth;
	if (is_refusal(result)) {
		verdicts->enforced = verdicts->audited = verdict_of(result);
		return 0;
	}
	if (ct->translated && ct->client_device) {
		struct socket_dnat *chosen = socket_dnat_of(skb);

		/* To select a second time would favour the backends that the socket hook does
		 * translate to. */
		if (chosen && goes_to(&ct->client, &chosen->frontend) &&
		    of_address(&pods, &chosen->backend.addr))
			set_backend(ct, &chosen->backend, SNAT_NONE);
	}
	if (existing && has_orig_dst(existing, p, &s->match) && existing->translated &&
	    ct->translated) {
		ct->server.dst = existing->server.dst;
		ct->server.dport = existing->server.dport;
	}
	ct->server_device =
		p->at_egress && !ct->translated ? veth : of_address(&pods, &ct->server.dst);
	if (ct->snat == SNAT_IF_REMOTE)
		ct->snat = ct->server_device ? SNAT_NONE : SNAT_ALWAYS;
	/* It may be the reply to what another proxy translated. Policy applies at the veth, after
	 * netfilter has translated it. */
	if (!veth && !ct->translated && !is_set(SERVE_PODS))
		ct->server_device = 0;
	return 0;
}
