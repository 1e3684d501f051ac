/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* Looks up the policy verdict for a new connection. The planner has flattened tiers and rules into
 * an endpoint policy for each pod and direction, so that takes at most eight lookups in `rules`,
 * however many pods and rules there are. */
#pragma once

#include "../packet/tuple.h"

enum direction {
	EGRESS,
	INGRESS,
	INGRESS_FROM_NODE,
};

/* In place of the client's veth, it says that the node itself is the client. */
#define OWN_NODE 0xffffffff

#define ALLOWED_BOTH (ALLOWED_ENFORCED | ALLOWED_AUDITED)
/* The agent changed an entry while it was being read. */
#define RACED -1
#define NO_RULE -2
/* In a result, the low 32 bits are the decision, and the endpoint policy's tag follows them. */
#define TAG_SHIFT 32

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

/* The hash of the UID of the pod at an address, or zero. It tells the pod from a later one
 * there. */
VERIFIED_ONCE __u32 pod_uid_hash_at(const struct addr *addr)
{
	struct peer_versions *peer = addr ? lookup_address(&peers, addr) : NULL;
	__u32 pod_uid_hash = peer ? IN_FORCE(peer, current_generation())->pod_uid_hash : 0;

	/* The kernel reuses a replaced value's memory at once. */
	return peer && lookup_address(&peers, addr) == peer ? pod_uid_hash : 0;
}

static __always_inline bool address_was_reused(__u32 before, const struct addr *addr)
{
	__u32 now = before ? pod_uid_hash_at(addr) : 0;
	return now && now != before;
}

VERIFIED_ONCE __u32 veth_flags(__u32 ifindex)
{
	struct endpoint_versions *veth = lookup_number(&subjects, ifindex);
	return veth ? IN_FORCE(veth, current_generation())->flags : 0;
}

/* The decision for the port in `key`, from the port table of `policy` and the identity in `key`, or
 * NO_RULE. */
static __always_inline int lookup_rule(struct rule_key *key, const struct id *policy)
{
	__builtin_memcpy(key->policy, policy, sizeof(*policy));

	struct rule_value *rule = bpf_map_lookup_elem(&rules, key);

	if (!rule)
		return NO_RULE;

	__u32 base = rule->decision;

	__builtin_memcpy(key->policy, rule->port_table, sizeof(key->policy));
	__builtin_memset(key->identity, 0, sizeof(key->identity));
	rule = bpf_map_lookup_elem(&rules, key);
	return rule ? base + rule->decision : NO_RULE;
}

/* Tries the peer's identities from the narrowest to the widest until one has a rule: its own as a
 * pod, that of any pod in its CIDR, its CIDR's, and its address family's. */
static __always_inline int find_rule(struct rule_key *key, const struct id *policy,
				     const struct addr *addr, __u64 now)
{
	struct id family = {{is_v4(addr) ? 4 : 6}};
	struct peer_versions *peer = lookup_address(&peers, addr);
	bool pod = false;
	int decision;

	if (peer) {
		const struct id *identity = &IN_FORCE(peer, now)->identity;

		pod = !is_zero(identity);
		__builtin_memcpy(key->identity, identity, sizeof(*identity));
		if (lookup_address(&peers, addr) != peer)
			return RACED;
		if (pod && (decision = lookup_rule(key, policy)) != NO_RULE)
			return decision;
	}

	struct range_key where = {8 * (sizeof(where.list) + sizeof(where.addr)), {family.half[0]}};

	__builtin_memcpy(where.addr, addr, sizeof(where.addr));

	struct cidr_versions *cidr = bpf_map_lookup_elem(&regions, &where);
	const struct id *identity = cidr ? IN_FORCE(cidr, now) : &family;

	if (is_zero(identity))
		identity = &family;
	if (pod) {
		/* Any pod in the CIDR. */
		__builtin_memcpy(key->identity, identity, sizeof(*identity));
		key->identity[0] ^= 1;
		if ((decision = lookup_rule(key, policy)) != NO_RULE)
			return decision;
	}
	__builtin_memcpy(key->identity, identity, sizeof(*identity));
	if (!cidr || (decision = lookup_rule(key, policy)) == NO_RULE) {
		__builtin_memcpy(key->identity, &family, sizeof(family));
		decision = lookup_rule(key, policy);
	}
	return decision == NO_RULE ? 0 : decision;
}

/* The same for the node's own connection, whatever its source address is. */
static __always_inline int find_rule_for_node(struct rule_key *key, const struct id *policy)
{
	key->identity[0] = OWN_NODE_IDENTITY;

	int decision = lookup_rule(key, policy);

	return decision == NO_RULE ? 0 : decision;
}

/* The decision of one pod's endpoint policy for `t`, with its tag at TAG_SHIFT, or RACED. For ICMP,
 * `t` has the type and code as its destination port. */
VERIFIED_ONCE __s64 endpoint_decision(__u32 ifindex, __u32 direction, const struct tuple *t,
				      __u64 now)
{
	struct endpoint_versions *veth = lookup_number(&subjects, ifindex);

	if (!veth || !t)
		return ALLOWED_BOTH;

	const struct endpoint_policies *both = IN_FORCE(veth, now);
	struct id policy = direction == EGRESS ? both->egress : both->ingress;
	bool is_exempt = direction == INGRESS_FROM_NODE && !(both->flags & BINDS_NODE);
	struct rule_key key = {
		.prefix_length = 8 * (sizeof(key) - sizeof(key.prefix_length)),
		.protocol = t->protocol,
		.has_type = t->protocol == IPPROTO_ICMP || t->protocol == IPPROTO_ICMPV6,
		.port = t->dport,
	};

	if (lookup_number(&subjects, ifindex) != veth)
		return RACED;
	if (is_zero(&policy) || is_exempt)
		return ALLOWED_BOTH;

	__s64 decision =
		direction == INGRESS_FROM_NODE
			? find_rule_for_node(&key, &policy)
			: find_rule(&key, &policy, direction == EGRESS ? &t->dst : &t->src, now);

	/* RACED has every bit set, so it stays as it is. */
	return decision | (policy.half[0] & 0xffff) << TAG_SHIFT;
}

static __always_inline enum verdict verdict_for(int egress, int ingress, enum allowed bit)
{
	if (!(egress & bit))
		return DROP_EGRESS_POLICY;
	return ingress & bit ? ALLOW : DROP_INGRESS_POLICY;
}

/* Sets `verdicts` for `t`, which goes from the veth `from` to the veth `to`. Either is zero where
 * that end is no local pod, and `from` may be OWN_NODE. */
VERIFIED_ONCE int policy_lookup(const struct tuple *t, __u32 from, __u32 to,
				struct verdicts *verdicts)
{
	if (!verdicts)
		return 0;
	*verdicts = (struct verdicts){DROP_UPDATE_RACE, DROP_UPDATE_RACE};
#pragma nounroll
	for (int i = 0; i < UPDATE_RACES; i++) {
		__u64 now = current_generation();
		enum direction inward = from == OWN_NODE ? INGRESS_FROM_NODE : INGRESS;
		__s64 egress = from && from != OWN_NODE ? endpoint_decision(from, EGRESS, t, now)
							: ALLOWED_BOTH;
		__s64 ingress = to ? endpoint_decision(to, inward, t, now) : ALLOWED_BOTH;

		if ((egress | ingress) < 0 || current_generation() != now)
			continue;
		verdicts->enforced =
			is_set(AUDIT_ONLY) ? ALLOW : verdict_for(egress, ingress, ALLOWED_ENFORCED);
		verdicts->audited = verdict_for(egress, ingress, ALLOWED_AUDITED);

		__u8 reported =
			verdicts->enforced != ALLOW ? verdicts->enforced : verdicts->audited;
		__u64 decision = reported == DROP_EGRESS_POLICY ? egress : ingress;

		verdicts->policy_tag = decision >> TAG_SHIFT;
		verdicts->rule = (__u32)decision >> RULE_SHIFT;
		break;
	}
	return 0;
}
