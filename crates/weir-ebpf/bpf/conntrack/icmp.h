/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Says which ICMP messages belong to a conntrack entry.
 *
 * A tuple has no room for a type, so all messages between two hosts share an entry, but for echoes
 * with their identifiers. Policy may tell types apart. So an entry stands only for its first
 * packet's type and code, and for the replies to requests that were allowed. Any other message must
 * pass policy as a new connection does. */
#pragma once

#include "table.h"

#define ICMP4_TIMESTAMP 13
#define ICMP4_INFORMATION 15
#define ICMP4_ADDRESS_MASK 17
#define ICMP4_EXTENDED_ECHO 42
#define ICMP6_NODE_INFORMATION 139
#define ICMP6_EXTENDED_ECHO 160

/* In `icmp_requests`, the client's bits are the low ones, and the server's start here. */
#define SERVER_REQUESTS 8

/* The bit that stands for a type of request, or zero if it is none. */
static __always_inline __u32 request_bit(bool v6, __u8 type)
{
	if (v6)
		return (type == ICMP6_ECHO) | (type == ICMP6_NODE_INFORMATION) << 1 |
		       (type == ICMP6_EXTENDED_ECHO) << 2;
	return (type == ICMP4_ECHO) | (type == ICMP4_TIMESTAMP) << 1 |
	       (type == ICMP4_EXTENDED_ECHO) << 2 | (type == ICMP4_INFORMATION) << 3 |
	       (type == ICMP4_ADDRESS_MASK) << 4;
}

/* The type and code that policy judges an entry by. Nearly all that older programs made are
 * pings. */
static __always_inline __be16 icmp_of(const struct ct_entry *ct)
{
	if (ct->knows_icmp)
		return ct->icmp;
	return bpf_htons((ct->client.protocol == IPPROTO_ICMP ? ICMP4_ECHO : ICMP6_ECHO) << 8);
}

/* Whether the entry that an ICMP packet has found stands for it. */
VERIFIED_ONCE int icmp_belongs(const struct ct_entry *ct, const struct packet *p,
			       const struct match *m)
{
	if (!ct || !p || !m)
		return false;
	if (p->quoted_l3 || (!m->reply && p->icmp == icmp_of(ct)))
		return true;

	__u8 type = bpf_ntohs(p->icmp) >> 8;
	/* Every other reply has the type after that of its request. */
	__u8 request = !p->ip.v6 && type == ICMP4_ECHO_REPLY ? ICMP4_ECHO : type - 1;
	__u32 allowed = ct->knows_icmp ? ct->icmp_requests : (1 << SERVER_REQUESTS) - 1;

	if (!p->ip.v6 && type == ICMP4_ECHO + 1)
		return false;
	return (allowed >> (m->reply ? 0 : SERVER_REQUESTS)) & request_bit(p->ip.v6, request);
}

/* Lets the replies to a packet pass, if it is a request. Policy has just allowed it. */
VERIFIED_ONCE int expect_icmp_replies(struct ct_entry *ct, const struct packet *p,
				      const struct match *m)
{
	if (!ct || !p || !m)
		return 0;

	__u32 bit = request_bit(p->ip.v6, bpf_ntohs(p->icmp) >> 8);

	if (!ct->knows_icmp) {
		ct->icmp = icmp_of(ct);
		ct->icmp_requests = (1 << SERVER_REQUESTS) - 1;
		ct->knows_icmp = true;
	}
	__sync_fetch_and_or(&ct->icmp_requests, m->reply ? bit << SERVER_REQUESTS : bit);
	return 0;
}
