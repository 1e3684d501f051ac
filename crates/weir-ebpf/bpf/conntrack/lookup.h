/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Finds a packet's conntrack entry, and checks that it is still valid. */
#pragma once

#include "../lb/select.h"
#include "../policy/enforce.h"

/* Whether a packet starts a new connection, though it has the tuple of `ct`. */
static __always_inline bool is_new_connection(const struct ct_entry *ct, const struct packet *p,
					      const struct match *m)
{
	if (unlikely(is_syn(p)))
		return m->reply || ct->midstream || p->seq != ct->client_isn ||
		       ct->state == CT_ESTABLISHED || is_closed(ct);
	return unlikely(is_icmp(&p->ip)) && !icmp_belongs(ct, p, m);
}

/* A server that still has the connection replies to a SYN within it with a challenge ACK. So if the
 * same SYN is retransmitted with no other segment in between, the connection is over. */
static __always_inline bool server_is_gone(struct ct_entry *ct, const struct packet *p)
{
	if (ct->stray_syn && p->seq == ct->client_isn)
		return p->now > ct->opened + SECOND / 2;
	/* A late copy of the connection's own SYN is no sign of anything. */
	ct->stray_syn = p->seq != ct->client_isn;
	ct->opened = p->now;
	return false;
}

static __always_inline bool may_be_stale(const struct ct_entry *ct, const struct packet *p,
					 const struct match *m, __u32 epoch)
{
	return unlikely(ct->epoch != epoch) && !p->quoted_l3 && has_orig_dst(ct, p, m);
}

/* The quick test on every packet of a known connection. */
static __always_inline bool needs_revalidation(const struct ct_entry *ct, const struct packet *p,
					       const struct match *m, const struct settings *all)
{
	return ct->expires < p->now || ct->generation != (__u32)current_generation() ||
	       ct->aborted || is_new_connection(ct, p, m) || may_be_stale(ct, p, m, all->epoch);
}

/* Whether the server's veth, or the address that SNAT took, is no longer there. */
static __always_inline bool has_lost_its_path(const struct ct_entry *ct)
{
	const struct addr *source = &ct->server.src;

	if (ct->server_device && !lookup_number(&devices, ct->server_device))
		return true;
	return !same_addr(source, &ct->client.src) && !reserved_host(source) &&
	       !(of_address(&addresses, source) & ADDRESS_OF_NODE);
}

/* What policy would say of the connection if it began now. */
VERIFIED_ONCE int current_verdict(struct __sk_buff *skb, const struct packet *p,
				  const struct ct_entry *ct)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!p || !ct || !s || !is_set(POLICY_ENABLED) || p->admitted ||
	    !(ct->client_device | ct->server_device))
		return ALLOW;
	s->tuple = ct->server;
	s->tuple.src = ct->client.src;
	enforce(skb, p, ct, &s->tuple, &s->verdicts);
	return s->verdicts.enforced;
}

/* Whether the connection was allowed to a veth before its pod was known, and no process there has
 * replied. It would otherwise bypass the policy of a pod that started later. */
static __always_inline bool predates_its_pod(const struct ct_entry *ct)
{
	return ct->server_device && !ct->server_uid_hash &&
	       (ct->state == CT_NEW || !has_ports(ct->client.protocol)) &&
	       pod_uid_hash_at(&ct->server.dst);
}

/* Ends a connection whose translation can no longer work. A TCP client gets a RST, and any other
 * starts over. Gives what `ct_revalidate` does. */
VERIFIED_ONCE int ct_end(struct ct_entry *ct, const struct packet *p, const struct match *m)
{
	if (!ct || !p || !m)
		return LOOKUP_MISS;
	if (ct->client.protocol != IPPROTO_TCP || is_syn(p) || !has_orig_dst(ct, p, m)) {
		ct_delete(&m->inner);
		return LOOKUP_MISS;
	}
	ct_abort(ct, &m->inner, p->now);
	ct->expires = p->now + TCP_CLOSED_TIMEOUT;
	return refusal(REJECT_NO_CONNECTION);
}

/* Checks an entry against what has changed since it was made, and deletes it if it is no longer
 * valid. Gives an `enum lookup_result`, or a refusal. */
VERIFIED_ONCE int ct_revalidate(struct __sk_buff *skb, struct ct_entry *ct, const struct packet *p,
				const struct match *m, __u32 client)
{
	struct settings *all = lookup_number(&settings, 0);

	if (!ct || !p || !m || !all)
		return LOOKUP_MISS;

	/* Read first, so that a change during the checks causes another revalidation. */
	__u32 epoch = *(volatile __u32 *)&all->epoch, generation = current_generation();
	bool unreplied = ct->state == CT_NEW;

	if (ct->expires < p->now || address_was_reused(ct->client_uid_hash, &ct->client.src) ||
	    predates_its_pod(ct))
		goto over;
	if (address_was_reused(ct->server_uid_hash, &ct->server.dst)) {
		/* The agent may learn of the new pod late, and an untranslated connection can be
		 * picked up again in midstream. */
		if (!ct->translated)
			goto over;
		return ct_end(ct, p, m);
	}
	if (ct->aborted)
		return ct_end(ct, p, m);
	/* Only a connection that has had a reply outlasts a change of policy. */
	if (unreplied && !m->reply && ct->generation != generation &&
	    current_verdict(skb, p, ct) != ALLOW)
		goto over;
	if (!unreplied || !m->reply)
		ct->generation = generation;
	if (may_be_stale(ct, p, m, epoch)) {
		if (has_lost_its_path(ct))
			return ct_end(ct, p, m);
		/* The tunnel may be newer than the flow. */
		if (ct->client.protocol != IPPROTO_TCP && is_set(HAS_TUNNELS) &&
		    current_verdict(skb, p, ct) == DROP_NODE_TUNNEL)
			goto over;
		/* `members` lacks TCP's backends, so a retransmitted SYN simply selects again.
		 * Netfilter would keep to the first backend. */
		if (unreplied && is_syn(p) && ct->translated && !ct->netfilter_dnat)
			goto over;
		if (ct->client.protocol == IPPROTO_UDP &&
		    !udp_backend_is_valid(ct, client, layer_for(skb, &ct->client, client))) {
			count(p->ip.v6 ? STALE_UDP_V6 : STALE_UDP_V4);
			goto over;
		}
		ct->epoch = epoch;
	}
	if (!is_new_connection(ct, p, m))
		return LOOKUP_HIT;
	if (!is_syn(p))
		return LOOKUP_REOPEN;
	if (is_closed(ct) || (ct->state != CT_ESTABLISHED && (m->reply | ct->midstream)))
		goto over;
	if (!has_orig_dst(ct, p, m) || !server_is_gone(ct, p))
		return LOOKUP_REOPEN;
over:
	ct_delete(&m->inner);
	return LOOKUP_MISS;
}

/* A packet has its wire tuple at ingress, and its inner tuple at egress. */
static __always_inline struct ct_entry *ct_find(struct scratch *s, bool at_egress)
{
	if (!at_egress)
		return ct_find_by_wire_cached(s);
	s->match.inner = s->packet.ip.tuple;
	return ct_find_by_inner(&s->match);
}

/* Stage 2: finds the packet's entry, and sets `s->match`. Gives an `enum lookup_result`, or a
 * refusal. `*found` is null after a miss. */
static __always_inline int ct_lookup(struct __sk_buff *skb, struct scratch *s,
				     const struct device *device, bool at_egress,
				     const struct settings *all, struct ct_entry **found)
{
	struct packet *p = &s->packet;
	struct match *m = &s->match;
	bool veth = device->role == ROLE_POD;

	if (unlikely(all->flags & MIGRATING))
		ct_migrate(&p->ip.tuple);

	struct ct_entry *ct =
		veth && !at_egress && is_spoofed_error(skb, p) ? NULL : ct_find(s, at_egress);
	int result = ct ? LOOKUP_HIT : LOOKUP_MISS;

	if (unlikely(!ct && p->quoted_l3 && forget_quote(skb, p)))
		return refusal(DROP_MALFORMED);
	if (unlikely(veth && (!ct || *end_at_veth(ct, p, m) != skb->ifindex))) {
		result = check_veth(skb, p, ct, m, device);
		if (is_refusal(result))
			return result;
	}
	if (unlikely(ct && result == LOOKUP_HIT && needs_revalidation(ct, p, m, all)))
		result = ct_revalidate(skb, ct, p, m, client_at(skb, p, device));
	/* An ICMP error about a connection that has just ended. */
	if (unlikely(result != LOOKUP_HIT && p->quoted_l3))
		return refusal(DROP_NO_CONNECTION);
	*found = result == LOOKUP_MISS ? NULL : ct;
	return result;
}
