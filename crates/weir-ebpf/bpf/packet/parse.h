/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Parses a packet once, into one description for both families. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "tuple.h"

#define MAX_EXTENSION_HEADERS 8
#define FRAGMENT_TIMEOUT (30 * SECOND)

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

#define TCP_OPTION_END 0
#define TCP_OPTION_NOP 1
#define TCP_OPTION_WINDOW_SCALE 3
/* In bytes. */
#define MAX_TCP_OPTIONS 40
#define MAX_WINDOW_SCALE 14

#define ICMP4_ECHO_REPLY 0
#define ICMP4_UNREACHABLE 3
#define ICMP4_REDIRECT 5
#define ICMP4_ECHO 8
#define ICMP4_TIME_EXCEEDED 11
#define ICMP4_BAD_PARAMETER 12
#define ICMP6_UNREACHABLE 1
#define ICMP6_TOO_BIG 2
#define ICMP6_BAD_PARAMETER 4
#define ICMP6_ECHO 128
#define ICMP6_ECHO_REPLY 129

struct tcp_header {
	__be16 sport;
	__be16 dport;
	__be32 seq;
	__be32 ack;
	__u8 words;
	__u8 flags;
	__be16 window;
	__u16 check;
	__be16 urgent;
};

struct icmp_header {
	__u8 type;
	__u8 code;
	__u16 check;
	__be16 id;
	__be16 rest;
};

enum fragment_kind {
	NOT_FRAGMENT,
	FIRST_FRAGMENT,
	LATER_FRAGMENT,
};

/* An IP header with its options or extension headers. */
struct header {
	struct tuple tuple;
	__u32 fragment_id;
	__u16 l3;
	__u16 l4;
	/* Of the packet from `l3` on, as the header states it. */
	__u16 size;
	__u8 fragment;
	__u8 ttl;
	__u8 v6;
};

/* Where a route leads. */
struct hop {
	struct bpf_redir_neigh neighbour;
	__u32 ifindex;
};

/* A parsed packet. */
struct packet {
	/* For an ICMP error, the tuple is the reverse of the quoted one. The error then finds its
	 * conntrack entry and is translated like a reply to the quoted packet. */
	struct header ip;
	/* The true source of an ICMP error. */
	struct addr icmp_source;
	__u64 now;
	__u32 seq;
	__u32 ack;
	/* The bytes of a TCP segment's data. */
	__u32 data;
	__u16 window;
	/* Where an ICMP error's quoted headers start, else zero. */
	__u16 quoted_l3;
	__u16 quoted_l4;
	/* Its ICMP type and code, as on the wire. A later fragment has those of its first. */
	__be16 icmp;
	__u8 tcp_flags;
	__u8 l4_size;
	__u8 icmp_type;
	/* Seen at a device's egress. */
	__u8 at_egress;
	/* A later fragment whose first did not take the short cut. */
	__u8 through_stack;
	/* Policy allowed it into this veth at its ingress hook, where it had its true source. */
	__u8 admitted;
	/* It starts with a `struct plain`. */
	__u8 plain;
	/* The window scale option of a SYN or SYN-ACK plus one, or zero. */
	__u8 window_scale;
	/* A fragment of a datagram whose first was not the first to come. */
	__u8 out_of_order;
	/* The stack has put its datagram's fragments in order. */
	__u8 reordered;
	/* `weir monitor` has been told that it is refused. */
	__u8 observed;
	/* It has created its entry, and `first_hop` in the scratch space has its route. */
	__u8 is_routed;
};

/* What nearly every packet has after its Ethernet header: IPv4 with no options, then TCP or UDP. It
 * is read and written by direct packet access, since one helper call costs more than all of
 * that. */
struct plain {
	struct iphdr ip;
	struct tcp_header l4;
};

enum parsed {
	PARSED,
	NOT_IP,
	/* A later fragment that came before its first, or without one. */
	ORPHAN,
	MALFORMED,
};

static __always_inline bool is_syn(const struct packet *p)
{
	return (p->tcp_flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_SYN;
}

/* The bytes from `at` on, if `size` of them lie in the packet's linear data. */
static __always_inline void *direct_access(const struct __sk_buff *skb, __u32 at, __u32 size)
{
	void *start = (void *)(long)skb->data + at;
	return start + size <= (void *)(long)skb->data_end ? start : NULL;
}

static __always_inline struct plain *plain_headers(const struct __sk_buff *skb)
{
	return direct_access(skb, ETH_HLEN, sizeof(struct plain));
}

static __always_inline void take_v4(struct header *h, const struct iphdr *ip)
{
	set_v4(&h->tuple.src, ip->saddr);
	set_v4(&h->tuple.dst, ip->daddr);
	h->tuple.protocol = ip->protocol;
	h->l4 = h->l3 + 4 * ip->ihl;
	h->size = bpf_ntohs(ip->tot_len);
	h->ttl = ip->ttl;
	h->fragment_id = ip->id;
}

static __always_inline enum parsed parse_v4(struct __sk_buff *skb, struct header *h)
{
	struct iphdr ip;

	if (bpf_skb_load_bytes(skb, h->l3, &ip, sizeof(ip)) || ip.ihl < 5)
		return MALFORMED;
	take_v4(h, &ip);
	if (ip.frag_off & bpf_htons(0x3fff))
		h->fragment = ip.frag_off & bpf_htons(0x1fff) ? LATER_FRAGMENT : FIRST_FRAGMENT;
	return PARSED;
}

static __always_inline enum parsed parse_v6(struct __sk_buff *skb, struct header *h)
{
	struct {
		__u8 next;
		__u8 length;
		/* Of a fragment header. A routing header has its segments left in the low byte. */
		__be16 offset;
		__u32 id;
	} extension;
	struct {
		__be32 label;
		__be16 payload;
		__u8 next;
		__u8 ttl;
	} ip;

	if (bpf_skb_load_bytes(skb, h->l3, &ip, sizeof(ip)) ||
	    bpf_skb_load_bytes(skb, h->l3 + sizeof(ip), &h->tuple, 2 * sizeof(struct addr)))
		return MALFORMED;
	/* A v4-mapped address on the wire could match an IPv4 source's policy and entries. */
	if (is_v4(&h->tuple.src) || is_v4(&h->tuple.dst))
		return MALFORMED;
	h->tuple.protocol = ip.next;
	h->l4 = h->l3 + sizeof(struct ipv6hdr);
	/* The very largest packets count as a few bytes less, which is still over any MTU. */
	__u32 size = bpf_ntohs(ip.payload) + sizeof(struct ipv6hdr);

	h->size = size > 0xffff ? 0xffff : size;
	h->ttl = ip.ttl;

	for (int i = 0; i <= MAX_EXTENSION_HEADERS; i++) {
		__u32 kind = h->tuple.protocol;

		if (kind != IPPROTO_HOPOPTS && kind != IPPROTO_ROUTING && kind != IPPROTO_DSTOPTS &&
		    kind != IPPROTO_FRAGMENT)
			return PARSED;
		if (bpf_skb_load_bytes(skb, h->l4, &extension, sizeof(extension)))
			return MALFORMED;
		/* The destination is only a waypoint, so the ports are not its ports. */
		if (kind == IPPROTO_ROUTING && (extension.offset & bpf_htons(0xff)))
			return PARSED;
		h->tuple.protocol = extension.next;
		h->l4 += 8;
		if (kind != IPPROTO_FRAGMENT) {
			h->l4 += 8 * extension.length;
			continue;
		}
		h->fragment_id = extension.id;
		if (extension.offset & bpf_htons(0xfff8)) {
			h->fragment = LATER_FRAGMENT;
			return PARSED;
		}
		if (extension.offset & bpf_htons(1))
			h->fragment = FIRST_FRAGMENT;
	}
	return MALFORMED;
}

/* Parses an IP header, but not the ports. The caller sets `l3` and `v6`. */
VERIFIED_ONCE int parse_header(struct __sk_buff *skb, struct header *h)
{
	if (!h)
		return MALFORMED;
	return h->v6 ? parse_v6(skb, h) : parse_v4(skb, h);
}

/* Whether the packet reaches up to `end`. A frame may go on past it, with padding. */
static __always_inline bool reaches(const struct header *h, __u32 end)
{
	return end <= h->l3 + h->size;
}

static __always_inline bool is_icmp(const struct header *h)
{
	return h->tuple.protocol == (h->v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
}

static __always_inline bool is_icmp_error(bool v6, __u8 type)
{
	if (v6)
		return type >= ICMP6_UNREACHABLE && type <= ICMP6_BAD_PARAMETER;
	return type == ICMP4_UNREACHABLE || type == ICMP4_REDIRECT || type == ICMP4_TIME_EXCEEDED ||
	       type == ICMP4_BAD_PARAMETER;
}

static __always_inline void take_echo_id(struct header *h, const struct icmp_header *icmp)
{
	__u8 echo = h->v6 ? ICMP6_ECHO : ICMP4_ECHO;
	__u8 reply = h->v6 ? ICMP6_ECHO_REPLY : ICMP4_ECHO_REPLY;

	if (icmp->type == echo || icmp->type == reply)
		h->tuple.sport = h->tuple.dport = icmp->id;
}

/* An ICMP error whose quote cannot be parsed stays a plain ICMP packet, related to no
 * connection. */
VERIFIED_ONCE int parse_icmp(struct __sk_buff *skb, struct packet *p)
{
	struct header quoted = {};
	struct icmp_header icmp;

	if (!p || bpf_skb_load_bytes(skb, p->ip.l4, &icmp, sizeof(icmp)))
		return MALFORMED;
	p->icmp_type = icmp.type;
	p->icmp = bpf_htons(icmp.type << 8 | icmp.code);
	take_echo_id(&p->ip, &icmp);
	if (!is_icmp_error(p->ip.v6, icmp.type) || p->ip.fragment != NOT_FRAGMENT)
		return PARSED;

	quoted.l3 = p->ip.l4 + sizeof(icmp);
	quoted.v6 = p->ip.v6;
	if (parse_header(skb, &quoted) != PARSED || quoted.fragment == LATER_FRAGMENT ||
	    !same_addr(&quoted.tuple.src, &p->ip.tuple.dst) ||
	    !reaches(&p->ip, quoted.l4 + sizeof(icmp)) ||
	    bpf_skb_load_bytes(skb, quoted.l4, &icmp, sizeof(icmp)))
		return PARSED;
	if (has_ports(quoted.tuple.protocol))
		__builtin_memcpy(&quoted.tuple.sport, &icmp, 2 * sizeof(__be16));
	else if (is_icmp(&quoted))
		take_echo_id(&quoted, &icmp);
	p->icmp_source = p->ip.tuple.src;
	reverse(&p->ip.tuple, &quoted.tuple);
	p->quoted_l3 = quoted.l3;
	p->quoted_l4 = quoted.l4;
	return PARSED;
}

/* Makes an error about no known connection an ICMP packet like any other. Zero on success. */
static __always_inline int forget_quote(struct __sk_buff *skb, struct packet *p)
{
	p->quoted_l3 = p->ip.tuple.sport = p->ip.tuple.dport = 0;
	return parse_header(skb, &p->ip) != PARSED;
}

/* Tracks fragments. Only the first has ports, so it stores them in `fragments` for the later
 * ones. */
VERIFIED_ONCE int follow_fragment(struct packet *p)
{
	if (!p)
		return MALFORMED;

	struct tuple *t = &p->ip.tuple;
	/* IPv6 leaves the protocol out of a datagram's identity, as later fragments may not show
	 * it. */
	struct fragment_key key = {t->src, t->dst, p->ip.fragment_id, p->ip.v6 ? 0 : t->protocol,
				   p->at_egress};

	bool is_first = p->ip.fragment == FIRST_FRAGMENT;
	struct fragment own = {
		.expires = p->now + FRAGMENT_TIMEOUT,
		.sport = t->sport,
		.dport = t->dport,
		.icmp = p->icmp,
		.protocol = t->protocol,
		.through_stack = p->through_stack,
		.out_of_order = !is_first,
	};
	struct fragment *first = bpf_map_lookup_elem(&fragments, &key);

	/* Of two CPUs with the first and a later one, only one adds the entry. */
	if (!first && bpf_map_update_elem(&fragments, &key, &own, BPF_NOEXIST))
		first = bpf_map_lookup_elem(&fragments, &key);

	bool is_known = first && first->expires >= p->now;

	p->out_of_order = is_known ? first->out_of_order : !is_first;
	if (first && (!is_known || (is_first && (p->reordered || !p->out_of_order))))
		bpf_map_update_elem(&fragments, &key, &own, BPF_ANY);
	if (is_first)
		return PARSED;
	if (!is_known || p->out_of_order)
		return ORPHAN;
	t->sport = first->sport;
	t->dport = first->dport;
	t->protocol = first->protocol;
	p->icmp = first->icmp;
	p->through_stack = first->through_stack;
	return PARSED;
}

/* One more than the scale that a SYN's options offer, or zero. */
VERIFIED_ONCE int parse_window_scale(struct __sk_buff *skb, __u32 at, __u32 end)
{
	/* The last option may be cut short. */
	__u8 options[MAX_TCP_OPTIONS + 8] = {};
	__u64 size = end - at;

	/* The verifier must see the bounds on the very register that is used. */
	asm volatile("" : "+r"(size));
	if (size < 3 || size > MAX_TCP_OPTIONS || bpf_skb_load_bytes(skb, at, options, size))
		return 0;

	__u64 next = 0;

#pragma nounroll
	for (int i = 0; i < MAX_TCP_OPTIONS; i++) {
		asm volatile("" : "+r"(next));
		if (next >= MAX_TCP_OPTIONS)
			return 0;

		const __u8 *option = &options[next];

		if (option[0] == TCP_OPTION_END)
			return 0;
		if (option[0] == TCP_OPTION_WINDOW_SCALE)
			return (option[2] < MAX_WINDOW_SCALE ? option[2] : MAX_WINDOW_SCALE) + 1;
		next += option[0] == TCP_OPTION_NOP ? 1 : option[1];
	}
	return MAX_WINDOW_SCALE + 1;
}

/* Of anything but TCP, only the ports are read. */
static __always_inline void take_transport(struct __sk_buff *skb, struct packet *p,
					   const struct tcp_header *l4, bool tcp)
{
	p->ip.tuple.sport = l4->sport;
	p->ip.tuple.dport = l4->dport;
	p->l4_size = 8;
	if (!tcp)
		return;
	p->seq = bpf_ntohl(l4->seq);
	p->ack = bpf_ntohl(l4->ack);
	p->window = bpf_ntohs(l4->window);
	p->tcp_flags = l4->flags;
	p->l4_size = 4 * (l4->words >> 4);

	/* The IP header of a GSO packet may be too small for its length. */
	__u32 start = p->ip.l4 + p->l4_size, end = skb->gso_size ? skb->len : p->ip.l3 + p->ip.size;

	p->data = end > start ? end - start : 0;
	if (unlikely(p->tcp_flags & TCP_SYN))
		p->window_scale = parse_window_scale(skb, p->ip.l4 + sizeof(*l4), start);
}

static __always_inline enum parsed parse_transport(struct __sk_buff *skb, struct packet *p)
{
	struct tcp_header l4 = {};
	bool tcp = p->ip.tuple.protocol == IPPROTO_TCP;

	if (!has_ports(p->ip.tuple.protocol))
		return is_icmp(&p->ip) ? parse_icmp(skb, p) : PARSED;
	if (bpf_skb_load_bytes(skb, p->ip.l4, &l4, tcp ? sizeof(l4) : 8))
		return MALFORMED;
	take_transport(skb, p, &l4, tcp);
	return PARSED;
}

static __always_inline bool is_plain(const struct __sk_buff *skb, const struct plain *h, __u32 l3)
{
	return skb->protocol == bpf_htons(ETH_P_IP) && l3 == ETH_HLEN && h->ip.ihl == 5 &&
	       !(h->ip.frag_off & bpf_htons(0x3fff)) &&
	       (h->ip.protocol == IPPROTO_TCP || h->ip.protocol == IPPROTO_UDP);
}

static __always_inline bool parse_plain(struct __sk_buff *skb, struct packet *p)
{
	struct plain *h = plain_headers(skb);

	if (unlikely(!h || !is_plain(skb, h, p->ip.l3)))
		return false;
	take_v4(&p->ip, &h->ip);
	take_transport(skb, p, &h->l4, h->ip.protocol == IPPROTO_TCP);
	return p->plain = true;
}

VERIFIED_ONCE int parse_any(struct __sk_buff *skb, struct packet *p)
{
	if (!p)
		return MALFORMED;
	p->ip.v6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	if (!p->ip.v6 && skb->protocol != bpf_htons(ETH_P_IP))
		return NOT_IP;
	if (parse_header(skb, &p->ip) != PARSED)
		return MALFORMED;
	/* Else the flags could be read from the frame's padding, and the true ones follow later. */
	if (p->ip.fragment == FIRST_FRAGMENT &&
	    !reaches(&p->ip,
		     p->ip.l4 +
			     (p->ip.tuple.protocol == IPPROTO_TCP ? sizeof(struct tcp_header) : 8)))
		return MALFORMED;
	if (p->ip.fragment != LATER_FRAGMENT && parse_transport(skb, p) != PARSED)
		return MALFORMED;
	return p->ip.fragment == NOT_FRAGMENT ? PARSED : follow_fragment(p);
}

struct clock {
	__u64 jiffies;
	__u64 now;
};

MAP(clock, PERCPU_ARRAY, __u32, struct clock, 1, 0);

/* The time. The coarse clock moves only at a tick, and reading `jiffies` needs no call, so the
 * clock is read once a tick. Two CPUs may be one tick apart. */
static __always_inline __u64 coarse_time(void)
{
	struct clock *last = lookup_number(&clock, 0);
	__u64 jiffies = bpf_jiffies64();

	if (!last)
		return 0;
	if (unlikely(last->jiffies != jiffies))
		*last = (struct clock){jiffies, bpf_ktime_get_coarse_ns()};
	return last->now;
}

/* Fills in a packet of which `ip.l3` and `at_egress` are set. */
static __always_inline enum parsed parse_packet(struct __sk_buff *skb, struct packet *p)
{
	p->now = coarse_time();
	return parse_plain(skb, p) ? PARSED : parse_any(skb, p);
}
