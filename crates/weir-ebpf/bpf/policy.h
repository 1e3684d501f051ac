/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Looks up what policy says of a new flow. The planner has flattened tiers and rules, so that takes
 * at most eight lookups in `rules`, however many pods and rules there are. */
#pragma once

#include "tuple.h"

enum direction {
	EGRESS,
	INGRESS,
};

#define ALLOWED_BOTH (ALLOWED_ENFORCED | ALLOWED_AUDITED)
/* The agent changed an entry while it was being read. */
#define RACED -1

/* An entry holds its value before and after a generation, so that one write of `generation` puts a
 * change to any number of entries into force at once. */
#define IN_FORCE(entry, now) ((entry)->since <= (now) ? &(entry)->after : &(entry)->before)

static __always_inline __u64 current_generation(void)
{
	volatile __u64 *now = lookup_number(&generation, 0);
	return now ? *now : 0;
}

static __always_inline bool is_zero(const struct id *id)
{
	return !(id->half[0] | id->half[1]);
}

/* What tells the pod at an address from its successors, or zero. */
VERIFIED_ONCE __u32 owner_of(const struct addr *addr)
{
	struct peer_versions *peer = addr ? lookup_address(&peers, addr) : NULL;
	__u32 owner = peer ? IN_FORCE(peer, current_generation())->owner : 0;

	/* The kernel reuses a replaced value's memory at once. */
	return peer && lookup_address(&peers, addr) == peer ? owner : 0;
}

static __always_inline bool changed_hands(__u32 before, const struct addr *addr)
{
	__u32 now = before ? owner_of(addr) : 0;
	return now && now != before;
}

VERIFIED_ONCE __u32 veth_flags(__u32 ifindex)
{
	struct subject_versions *veth = lookup_number(&subjects, ifindex);
	return veth ? IN_FORCE(veth, current_generation())->flags : 0;
}

/* The entry for the port, in the port table of `subject` and the class in `key`. */
static __always_inline struct rule *lookup_rule(struct rule_key *key, const struct id *subject)
{
	__builtin_memcpy(key->subject, subject, sizeof(*subject));

	struct rule *rule = bpf_map_lookup_elem(&rules, key);

	if (!rule)
		return NULL;
	__builtin_memcpy(key->subject, rule->port_table, sizeof(key->subject));
	__builtin_memset(key->class, 0, sizeof(key->class));
	return bpf_map_lookup_elem(&rules, key);
}

/* Fills in the peer's class in `key`, from the narrowest to the widest, until there is a rule. */
static __always_inline int find_rule(struct rule_key *key, const struct id *subject,
				     const struct addr *addr, __u64 now)
{
	struct id family = {{is_v4(addr) ? 4 : 6}};
	struct peer_versions *peer = lookup_address(&peers, addr);
	bool pod = false;
	struct rule *rule;

	if (peer) {
		const struct id *class = &IN_FORCE(peer, now)->class;

		pod = !is_zero(class);
		__builtin_memcpy(key->class, class, sizeof(*class));
		if (lookup_address(&peers, addr) != peer)
			return RACED;
		if (pod && (rule = lookup_rule(key, subject)))
			return rule->allowed & ALLOWED_BOTH;
	}

	struct range_key where = {8 * (sizeof(where.list) + sizeof(where.addr)), {family.half[0]}};

	__builtin_memcpy(where.addr, addr, sizeof(where.addr));

	struct region_versions *region = bpf_map_lookup_elem(&regions, &where);
	const struct id *class = region ? IN_FORCE(region, now) : &family;

	if (is_zero(class))
		class = &family;
	if (pod) {
		/* Any pod of the region. */
		__builtin_memcpy(key->class, class, sizeof(*class));
		key->class[0] ^= 1;
		if ((rule = lookup_rule(key, subject)))
			return rule->allowed & ALLOWED_BOTH;
	}
	__builtin_memcpy(key->class, class, sizeof(*class));
	if (!region || !(rule = lookup_rule(key, subject))) {
		__builtin_memcpy(key->class, &family, sizeof(family));
		rule = lookup_rule(key, subject);
	}
	return rule ? rule->allowed & ALLOWED_BOTH : 0;
}

/* The ALLOWED bits of one pod's rules for `t`, or RACED. */
VERIFIED_ONCE int ask_subject(__u32 ifindex, __u32 direction, const struct tuple *t, __u64 now)
{
	struct subject_versions *veth = lookup_number(&subjects, ifindex);

	if (!veth || !t)
		return ALLOWED_BOTH;

	const struct subjects *both = IN_FORCE(veth, now);
	struct id subject = direction == EGRESS ? both->egress : both->ingress;
	struct rule_key key = {
		.prefix_length = 8 * (sizeof(key) - sizeof(key.prefix_length)),
		.protocol = t->protocol,
		.port = t->dport,
	};

	if (lookup_number(&subjects, ifindex) != veth)
		return RACED;
	if (is_zero(&subject))
		return ALLOWED_BOTH;
	return find_rule(&key, &subject, direction == EGRESS ? &t->dst : &t->src, now);
}

static __always_inline __u8 event_of(int egress, int ingress, enum allowed bit)
{
	if (!(egress & bit))
		return DROP_EGRESS_POLICY;
	return ingress & bit ? TRACKED : DROP_INGRESS_POLICY;
}

/* Judges `t`, which goes from one veth to another. Either is zero where that end is no local pod.
 */
VERIFIED_ONCE int rule_on(const struct tuple *t, __u32 from, __u32 to, struct ruling *ruling)
{
	if (!ruling)
		return 0;
	*ruling = (struct ruling){DROP_UPDATE_RACE, DROP_UPDATE_RACE};
#pragma nounroll
	for (int i = 0; i < UPDATE_RACES; i++) {
		__u64 now = current_generation();
		int egress = from ? ask_subject(from, EGRESS, t, now) : ALLOWED_BOTH;
		int ingress = to ? ask_subject(to, INGRESS, t, now) : ALLOWED_BOTH;

		if ((egress | ingress) < 0 || current_generation() != now)
			continue;
		ruling->enforced =
			is_set(AUDIT_ONLY) ? TRACKED : event_of(egress, ingress, ALLOWED_ENFORCED);
		ruling->audited = event_of(egress, ingress, ALLOWED_AUDITED);
		break;
	}
	return 0;
}
