/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Enforces network policy at pods' veths: on new connections, on spoofed sources, and on frames
 * that cannot be parsed. */
#pragma once

#include "../conntrack/icmp.h"
#include "../conntrack/snat.h"
#include "../lb/service.h"
#include "../monitor.h"
#include "lookup.h"
#include "neighbours.h"
#include "tunnels.h"

/* The most backends that are checked for one connection that another proxy translates. */
#define MAX_CHECKED_BACKENDS 256

/* For a pod's packet with a spoofed source. Says whether to drop it, and reports it in audit
 * mode. */
VERIFIED_ONCE int drops_spoofing(struct __sk_buff *skb)
{
	if (!(veth_flags(skb->ifindex) & CHECK_SOURCE))
		return false;
	if (!is_set(AUDIT_ONLY))
		return true;
	observe_packet(skb, ALLOW, DROP_FORGED_SOURCE);
	return false;
}

/* Neighbour and multicast-listener discovery, which policy never stops. A pod must not use them to
 * carry data past its policy, so they count only where they cannot be routed any further. */
VERIFIED_ONCE int is_discovery(const struct packet *p)
{
	if (!p || !p->ip.v6 || p->ip.tuple.protocol != IPPROTO_ICMPV6 || p->quoted_l3)
		return false;

	const struct addr *to = &p->ip.tuple.dst;
	bool on_link =
		is_link_local(to) || (to->word[0] & bpf_htonl(0xff0f0000)) == bpf_htonl(0xff020000);
	__u8 type = p->icmp_type;

	if (is_mld(type))
		return p->ip.ttl == 1;
	if (type < ICMP6_ROUTER_SOLICITATION || type > ICMP6_NEIGHBOUR_ADVERTISEMENT ||
	    p->ip.ttl != 255)
		return false;
	if (p->at_egress)
		return true;
	return type != ICMP6_ROUTER_ADVERTISEMENT &&
	       (on_link || (of_address(&addresses, to) & ADDRESS_OF_NODE) || of_address(&pods, to));
}

/* The verdict on a pod's frame that can have no entry: one that is not IP, or a stray fragment. */
VERIFIED_ONCE int enforce_unparsed(struct __sk_buff *skb, struct packet *p)
{
	if (!p)
		return DROP_MALFORMED;
	if (skb->protocol == bpf_htons(ETH_P_ARP))
		return !p->at_egress && spoofs_arp(skb, p) && drops_spoofing(skb)
			       ? DROP_FORGED_SOURCE
			       : ALLOW;
	if (is_set(AUDIT_ONLY))
		return ALLOW;

	__u32 flags = veth_flags(skb->ifindex);
	/* VLAN tags can hide an IP packet, which the receiver would unwrap. */
	bool tagged =
		skb->protocol == bpf_htons(ETH_P_8021Q) || skb->protocol == bpf_htons(ETH_P_8021AD);

	if (p->at_egress)
		return flags & RESTRICTS_INGRESS ? DROP_INGRESS_POLICY : ALLOW;
	if ((flags & CHECK_SOURCE) && tagged)
		return DROP_FORGED_SOURCE;
	return flags & RESTRICTS_EGRESS ? DROP_EGRESS_POLICY : ALLOW;
}

/* Whether the pod behind `ifindex` has a TCP connection that would get `t`. */
static __always_inline bool pod_is_connected(struct __sk_buff *skb, __u32 ifindex,
					     const struct tuple *t)
{
	struct device *veth = lookup_number(&devices, ifindex);
	int state = veth ? socket_state(skb, t, veth->peer_netns) : 0;

	/* Any pod can make a socket that listens or has only sent a SYN. */
	return state && state != BPF_TCP_LISTEN && state != BPF_TCP_SYN_SENT;
}

/* A connection picked up in midstream does not show which end opened it. It is allowed if policy
 * allows the opposite direction and the pod really has the socket, since otherwise any ACK would
 * pass. */
VERIFIED_ONCE int was_opened_by_server(struct __sk_buff *skb, const struct ct_entry *ct)
{
	struct verdicts verdicts = {};
	struct tuple reply;

	if (!ct)
		return false;
	reverse(&reply, &ct->server);
	if ((ct->client_device && !pod_is_connected(skb, ct->client_device, &reply)) ||
	    (ct->server_device && !pod_is_connected(skb, ct->server_device, &ct->server)))
		return false;
	/* The node may connect to its pods. Where a rule denies that, it has no such socket. */
	if (of_address(&addresses, &reply.src) & ADDRESS_OF_NODE) {
		int state = socket_state(skb, &ct->server, BPF_F_CURRENT_NETNS);

		return state && state != BPF_TCP_LISTEN;
	}
	translate_as_netfilter(&reply);
	/* A local client is known only by its address if netfilter has translated its packet. */
	policy_lookup(&reply, ct->server_device, ct->client_device ?: of_address(&pods, &reply.dst),
		      &verdicts);
	return verdicts.enforced == ALLOW;
}

/* A function of its own, so that the copy of the key shares its stack with the caller's verdicts.
 */
static __always_inline struct backend *backend_to_check(const struct slot_key *wanted)
{
	struct slot_key slot = *wanted;

	return slot.index < MAX_CHECKED_BACKENDS ? bpf_map_lookup_elem(&backends, &slot) : NULL;
}

/* Adds to `s->verdicts` what the client's egress policy says of one backend. */
VERIFIED_ONCE int enforce_on_backend(struct scratch *s, const struct slot_key *wanted)
{
	if (!s || !wanted)
		return 0;

	struct backend *backend = backend_to_check(wanted);
	struct verdicts verdicts = {DROP_EGRESS_POLICY, DROP_EGRESS_POLICY};

	if (backend) {
		s->tuple = s->draft.client;
		s->tuple.dst = backend->addr;
		s->tuple.dport = backend->port;
		policy_lookup(&s->tuple, s->draft.client_device, 0, &verdicts);
	}
	/* The rule to report is that of an enforced denial, or else of an audited one. */
	if (verdicts.enforced != ALLOW ||
	    (verdicts.audited != ALLOW && s->verdicts.enforced == ALLOW)) {
		s->verdicts.policy_tag = verdicts.policy_tag;
		s->verdicts.rule = verdicts.rule;
	}
	if (verdicts.enforced != ALLOW && !is_set(AUDIT_ONLY))
		s->verdicts.enforced = verdicts.enforced;
	if (verdicts.audited != ALLOW)
		s->verdicts.audited = verdicts.audited;
	return 0;
}

/* Another proxy is going to select the backend of a pod's new connection, where no hook may see it.
 * So the pod's egress policy must allow every backend. False if the destination is no Service. */
VERIFIED_ONCE int enforce_on_backends(struct scratch *s)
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
	for (__u32 i = 0; i < size && i <= MAX_CHECKED_BACKENDS; i++) {
		slot.index = i;
		enforce_on_backend(s, &slot);
	}
	return size > 0;
}

/* Gives a copy of one of the entry's tuples the form that policy looks up. */
static __always_inline void put_icmp_type(struct tuple *t, const struct ct_entry *ct)
{
	if (t->protocol == IPPROTO_ICMP || t->protocol == IPPROTO_ICMPV6)
		t->dport = icmp_of(ct);
}

/* Sets `verdicts` for `t`, a copy of the tuple of `ct` after DNAT and before SNAT. */
VERIFIED_ONCE int enforce(struct __sk_buff *skb, const struct packet *p, const struct ct_entry *ct,
			  struct tuple *t, struct verdicts *verdicts)
{
	if (!p || !ct || !t || !verdicts)
		return 0;
	put_icmp_type(t, ct);
	policy_lookup(t, ct->from_node ? OWN_NODE : ct->client_device, ct->server_device, verdicts);
	if (t->protocol == IPPROTO_TCP || ct->server_device || !is_set(HAS_TUNNELS))
		return 0;
	if ((veth_flags(ct->client_device) & CHECK_SOURCE) && reaches_tunnel(skb, p, t)) {
		verdicts->audited = DROP_NODE_TUNNEL;
		if (!is_set(AUDIT_ONLY))
			verdicts->enforced = DROP_NODE_TUNNEL;
	}
	return 0;
}

/* Sets the verdict for the draft, whose server tuple still has the client's own source. */
static __always_inline void enforce_on_draft(struct __sk_buff *skb, struct scratch *s)
{
	struct ct_entry *ct = &s->draft;
	struct verdicts *verdicts = &s->verdicts;

	if (!is_set(POLICY_ENABLED))
		return;
	if (!(ct->client_device | ct->server_device)) {
		if (s->packet.at_egress || ct->client.protocol == IPPROTO_TCP ||
		    !is_set(HAS_TUNNELS))
			return;
		if (ct->translated ? reaches_tunnel(skb, &s->packet, &ct->server)
				   : bypasses_tunnel_endpoint(skb, &s->packet))
			*verdicts = (struct verdicts){is_set(AUDIT_ONLY) ? ALLOW : DROP_NODE_TUNNEL,
						      DROP_NODE_TUNNEL};
		return;
	}
	ct->client_uid_hash = pod_uid_hash_at(&ct->client.src);
	ct->server_uid_hash = pod_uid_hash_at(&ct->server.dst);
	if (s->packet.admitted)
		return;
	if (!ct->translated && !is_set(SERVE_PODS) && (veth_flags(ct->client_device) & HAS_RULES) &&
	    enforce_on_backends(s))
		return;
	s->tuple = ct->server;
	if (ct->midstream)
		translate_as_netfilter(&s->tuple);
	enforce(skb, &s->packet, ct, &s->tuple, verdicts);
	if ((verdicts->enforced != ALLOW || verdicts->audited != ALLOW) && ct->midstream &&
	    was_opened_by_server(skb, ct))
		verdicts->enforced = verdicts->audited = ALLOW;
}

/* Sets the verdict for a reply that netfilter has yet to translate for a pod of this node. That
 * pod's veth enforces its policy afterwards, so here only the server's ingress policy must allow
 * the connection. */
VERIFIED_ONCE int enforce_on_reserved_reply(struct ct_entry *ct, struct verdicts *verdicts)
{
	struct tuple original;

	if (!ct)
		return 0;
	ct->server_device = 0;
	reverse(&original, &ct->client);
	return is_set(POLICY_ENABLED) ? policy_lookup(&original, 0, ct->client_device, verdicts)
				      : 0;
}

/* Stage 4: sets `s->verdicts` to what policy says of the draft, unless that is refused already. */
VERIFIED_ONCE int policy_check(struct __sk_buff *skb, struct scratch *s)
{
	if (!s || s->verdicts.enforced != ALLOW)
		return 0;

	struct ct_entry *ct = &s->draft;

	if (ct->midstream && !s->packet.at_egress && ct->server_device &&
	    is_netfilter_reply(&ct->client))
		enforce_on_reserved_reply(ct, &s->verdicts);
	else
		enforce_on_draft(skb, s);
	return 0;
}

/* An ICMP error is looked up by the tuple that it quotes, so its own source needs a check. */
static __always_inline bool is_spoofed_error(const struct __sk_buff *skb, const struct packet *p)
{
	return unlikely(p->quoted_l3) && of_address(&pods, &p->icmp_source) != skb->ifindex &&
	       (veth_flags(skb->ifindex) & CHECK_SOURCE);
}

static __always_inline __u32 *end_at_veth(struct ct_entry *ct, const struct packet *p,
					  const struct match *m)
{
	return p->at_egress == m->reply ? &ct->client_device : &ct->server_device;
}

/* What the ingress policy at this veth says of a connection that was allowed elsewhere. */
VERIFIED_ONCE int verdict_at_veth(struct __sk_buff *skb, const struct packet *p,
				  const struct ct_entry *ct)
{
	struct scratch *s = lookup_number(&scratch, 0);

	if (!p || !ct || !s)
		return DROP_MALFORMED;
	s->tuple = p->ip.tuple;
	put_icmp_type(&s->tuple, ct);
	policy_lookup(&s->tuple, ct->from_node ? OWN_NODE : 0, skb->ifindex, &s->verdicts);
	return s->verdicts.enforced;
}

/* Checks for spoofing when a packet has no entry, or is at another veth than the one where its
 * entry was allowed. LOOKUP_HIT if it may use the entry, LOOKUP_MISS if it needs a new one, or a
 * refusal. */
VERIFIED_ONCE int check_veth(struct __sk_buff *skb, const struct packet *p, struct ct_entry *ct,
			     const struct match *m, const struct device *veth)
{
	if (!p || !m || !veth)
		return refusal(DROP_MALFORMED);

	const struct addr *own = p->at_egress ? &p->ip.tuple.dst : &p->ip.tuple.src;
	__u32 pod_veth = of_address(&pods, own);
	bool is_own = pod_veth == skb->ifindex || is_own_address(own, veth, skb->ifindex);

	/* A bridge floods a frame to every port until it has learnt the right one. */
	if (p->at_egress && veth->bridged && pod_veth && !is_own)
		return refusal(DROP_FLOODED);
	if (!p->at_egress && !is_own && drops_spoofing(skb))
		return refusal(DROP_FORGED_SOURCE);
	if (!ct)
		return LOOKUP_MISS;

	__u32 *end = end_at_veth(ct, p, m);

	/* The entry was made by an earlier pod with this address, or by one that spoofed it. */
	if (is_own && (*end || (p->at_egress && m->reply))) {
		ct_delete(&m->inner);
		return LOOKUP_MISS;
	}
	/* It has come to a pod that was not known to be its server. */
	if (p->at_egress && !m->reply && !p->admitted && is_set(POLICY_ENABLED)) {
		enum verdict verdict = verdict_at_veth(skb, p, ct);

		if (verdict != ALLOW)
			return refusal(verdict);
	}
	if (!*end && is_own)
		*end = skb->ifindex;
	return LOOKUP_HIT;
}
