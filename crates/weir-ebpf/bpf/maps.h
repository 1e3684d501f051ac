/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* The maps. src/load/limits.rs says which are pinned, and sets the sizes that can be chosen. A
 * pinned map's name is public, and never changes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/in.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "abi.h"

#define SECOND 1000000000ULL

/* Marks a global function. The verifier checks it once, by itself, which keeps loading quick. In
 * return it may get null for any pointer, and can return only a number. */
#define VERIFIED_ONCE __attribute__((noinline))

/* Puts a branch out of line. The kernel's own code pushes these programs out of the CPU's caches
 * between two packets, so the usual path's cost follows its length. */
#ifndef unlikely
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#endif

#define MAP(name, kind, key_type, value_type, size, flags)                                         \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_##kind);                                                 \
		__type(key, key_type);                                                             \
		__type(value, value_type);                                                         \
		__uint(max_entries, size);                                                         \
		__uint(map_flags, flags);                                                          \
	} name SEC(".maps")

struct fragment_key {
	struct addr src;
	struct addr dst;
	__u32 id;
	__u16 protocol;
	__u16 at_egress;
};

struct fragment {
	__u64 expires;
	__be16 sport;
	__be16 dport;
	__be16 icmp;
	__u8 protocol;
	__u8 through_stack : 1;
	/* A later fragment came before the first, so there are no ports here. */
	__u8 out_of_order : 1;
};

/* An entry of `holdings`. */
struct usage {
	__s32 flows;
	__s32 protected;
};

/* Each an `enum verdict`: the one to apply, and the one if audited policies were enforced too. */
struct verdicts {
	__u8 enforced;
	__u8 audited;
	/* The low 16 bits of the id of the endpoint policy that decided, and the number of its
	 * rule. Zero if no rule is known. */
	__u16 policy_tag;
	__u32 rule;
};

struct allowance {
	__u64 renewed;
	__u64 used;
};

/* Set by the loader, so the verifier takes them for constants. */
const volatile __u32 max_flows = 1;
const volatile __u32 former_flow_size = sizeof(struct ct_entry);

/* Written by the agent. */
MAP(settings, ARRAY, __u32, struct settings, 1, 0);
MAP(devices, HASH, __u32, struct device, 16384, BPF_F_NO_PREALLOC);
/* The veth of each local pod's address. */
MAP(pods, HASH, struct addr, __u32, 16384, BPF_F_NO_PREALLOC);
/* The addresses that some pod has on another of its interfaces, such as `lo`. */
MAP(held_by_pods, HASH, struct addr, __u32, 16384, BPF_F_NO_PREALLOC);
MAP(claims, HASH, struct claim_key, __u32, 16384, BPF_F_NO_PREALLOC);
/* Services and redirects. */
MAP(addresses, HASH, struct addr, __u32, 1, BPF_F_NO_PREALLOC);
MAP(frontends, HASH, struct frontend_key, struct frontend, 1, BPF_F_NO_PREALLOC);
MAP(backends, HASH, struct slot_key, struct backend, 1, BPF_F_NO_PREALLOC);
MAP(members, HASH, struct member_key, __u32, 1, BPF_F_NO_PREALLOC);
MAP(ranges, LPM_TRIE, struct range_key, __u32, 1, BPF_F_NO_PREALLOC);
/* Policy: its generation, each veth's endpoint policies, the identities of pods and of CIDRs, and
 * the rules. */
MAP(generation, ARRAY, __u32, __u64, 1, 0);
MAP(subjects, HASH, __u32, struct endpoint_versions, 16384, BPF_F_NO_PREALLOC);
MAP(peers, HASH, struct addr, struct peer_versions, 1, BPF_F_NO_PREALLOC);
MAP(regions, LPM_TRIE, struct range_key, struct cidr_versions, 1, BPF_F_NO_PREALLOC);
MAP(rules, LPM_TRIE, struct rule_key, struct rule_value, 1, BPF_F_NO_PREALLOC);
/* The backends that netfilter's map has too, with their numbers there. */
MAP(backend_numbers, HASH, struct backend, __u32, 1, BPF_F_NO_PREALLOC);
/* What each port of RESERVED_FRONTEND stands for. */
MAP(stand_ins, HASH, __u32, struct frontend_key, 65536, BPF_F_NO_PREALLOC);
MAP(node_device, ARRAY, __u32, __u32, 1, 0);
MAP(packet_path, PROG_ARRAY, __u32, __u32, 1, 0);

/* Written by the programs. The first is the conntrack table, by sorted inner tuple. */
MAP(flows, HASH, struct tuple, struct ct_entry, 1, BPF_F_NO_PREALLOC);
/* The NAT index: from a tuple at ingress to its entry's inner tuple in the same direction, where
 * the two differ. The agent adds reservations: see conntrack/snat.h. */
MAP(aliases, HASH, struct tuple, struct tuple, 1, BPF_F_NO_PREALLOC);
/* While MIGRATING, the earlier agent's maps that those two replace. */
MAP(former_flows, HASH, struct tuple, struct ct_entry, 1, BPF_F_NO_PREALLOC);
MAP(former_aliases, HASH, struct tuple, struct tuple, 1, BPF_F_NO_PREALLOC);
MAP(eviction_slots, ARRAY, __u32, struct tuple, 1, 0);
MAP(next_slot, ARRAY, __u32, __u32, 2, 0);
MAP(holdings, ARRAY, __u32, struct usage, 1, 0);
MAP(pressure, ARRAY, __u32, struct pressure, 64, 0);
MAP(next_port, ARRAY, __u32, __u32, 4096, 0);
MAP(affinity, LRU_HASH, struct affinity_key, struct affinity, 1, 0);
MAP(fragments, LRU_HASH, struct fragment_key, struct fragment, 8192, 0);
/* The original destination of each socket that was translated at `connect`. */
MAP(dialled, SK_STORAGE, int, struct socket_dnat, 0, BPF_F_NO_PREALLOC);
/* The counters, by `enum verdict` and `enum counter`. */
MAP(events, PERCPU_ARRAY, __u32, __u64, 64, 0);
MAP(icmp_allowance, PERCPU_ARRAY, __u32, struct allowance, 1, 0);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 * 1024);
} observations SEC(".maps");

/* How often a lookup is tried while the agent keeps changing what it reads. */
#define UPDATE_RACES 4

static __always_inline void *lookup_number(void *map, __u32 key)
{
	return bpf_map_lookup_elem(map, &key);
}

static __always_inline __u32 value_or_zero(void *map, const void *key)
{
	__u32 *value = bpf_map_lookup_elem(map, key);
	return value ? *value : 0;
}

/* Linux 6.1 takes no function's argument for a map's key or value, but does take a copy. */
static __always_inline void *lookup_address(void *map, const struct addr *addr)
{
	struct addr key = *addr;
	return bpf_map_lookup_elem(map, &key);
}

static __always_inline __u32 of_address(void *map, const struct addr *addr)
{
	__u32 *value = lookup_address(map, addr);
	return value ? *value : 0;
}

/* An entry has the ifindex zero for an end that is not behind a veth. */
static __always_inline struct device *veth_of(__u32 ifindex)
{
	return ifindex ? lookup_number(&devices, ifindex) : NULL;
}

static __always_inline bool is_set(enum setting flag)
{
	struct settings *all = lookup_number(&settings, 0);
	return all && (all->flags & flag);
}

/* Scales a hash to below `size`. */
static __always_inline __u32 below(__u32 hash, __u32 size)
{
	return (__u64)hash * size >> 32;
}

static __always_inline void increment(__u32 index)
{
	__u64 *counter = lookup_number(&events, index);

	if (counter)
		++*counter;
}

static __always_inline void count(enum counter counter)
{
	increment(counter);
}

static __always_inline void count_refusal(enum verdict verdict)
{
	increment(verdict);
}
