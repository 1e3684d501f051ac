/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* The ABI between the programs and the agent: the maps' keys and values. src/abi/ mirrors it, and a
 * test checks that the two agree.
 *
 * Pinned maps outlive the programs. So a value only ever grows at its end, where zero must mean
 * "absent", and growing one raises LAYOUT_VERSION in src/abi/. */
#pragma once

#include <linux/types.h>

/* IPv4 is stored v4-mapped, so that one set of functions serves both families. */
struct addr {
	union {
		__be32 word[4];
		__u64 half[2];
	};
};

/* A 5-tuple. An ICMP echo has its identifier for both ports, and other protocols without ports have
 * zero. */
struct tuple {
	struct addr src;
	struct addr dst;
	__be16 sport;
	__be16 dport;
	__u32 protocol;
};

/* A hash of an object's name or content, so it is the same after any history and any restart. */
struct id {
	__u64 half[2];
};

/* The flags of `struct settings`. */
enum setting {
	SERVE_PODS = 1 << 0,
	SERVE_OTHERS = 1 << 1,
	SOCKETS_OF_PODS = 1 << 2,
	SOCKETS_OF_NODE = 1 << 3,
	MASQUERADE_ALL = 1 << 4,
	PODS_KNOWN_V4 = 1 << 5,
	PODS_KNOWN_V6 = 1 << 6,
	POLICY_ENABLED = 1 << 7,
	AUDIT_ONLY = 1 << 8,
	MONITORED = 1 << 9,
	HAS_REDIRECTS = 1 << 10,
	/* Some conntrack entries are still only in `former_flows`, which an earlier agent
	 * pinned. */
	MIGRATING = 1 << 11,
	/* `weir_deliver` is attached. */
	CHECKS_DELIVERY = 1 << 12,
	HAS_IPSEC = 1 << 13,
	HAS_TUNNELS = 1 << 14,
	/* Every TCP connection that netfilter translated before Weir started has a reservation in
	 * the NAT index: see conntrack/snat.h. */
	RESERVATIONS_COMPLETE = 1 << 15,
	/* Netfilter gives some connections a conntrack helper, such as FTP's. */
	HAS_HELPERS = 1 << 16,
};

/* The one entry of `settings`. */
struct settings {
	__u64 node_cookie;
	__u32 flags;
	/* Rises when Services or devices change. A connection of an older epoch has its translation
	 * checked again at its client's next packet. */
	__u32 epoch;
	__u32 unused;
	__u16 first_snat_port;
	__u16 snat_ports;
};

/* What a device is to Weir. */
enum role {
	ROLE_POD = 1,
	ROLE_UPLINK,
	ROLE_LOOPBACK,
	/* Has no program, since its ports do. It is listed for its SNAT addresses. */
	ROLE_BRIDGE,
	/* Weir's own veth, by which the node's packets enter the stack again: see forward/node.h.
	 */
	ROLE_NODE,
};

/* Whether packets may take the short cut at a device: a redirect past the node's stack. */
enum short_cut {
	SHORT_CUT_BLOCKED,
	SHORT_CUT_OPEN,
	/* No new connection takes the short cut, and the agent is handing the open ones over to
	 * netfilter's conntrack. */
	SHORT_CUT_DRAINING,
};

/* The last byte of Weir's own addresses, in 169.254.76.0/29 and fd77:6569:72ff::/125. */
enum reserved {
	/* The source address of the node's own packets when they enter the node device. */
	RESERVED_CLIENT = 2,
	/* Each of its ports is a stand-in for a frontend whose packets would otherwise meet no
	 * hook. Netfilter DNATs the frontend to it. */
	RESERVED_FRONTEND,
	/* The destination of fragments while the stack puts them in order. */
	RESERVED_REASSEMBLY,
};

/* A flag in the protocol of a reservation's key. Such a key is the connection's original tuple, and
 * the value is its reply tuple. */
#define RESERVED_ORIGINAL 0x100

#define RESERVED_V4 0xa9fe4c00
#define RESERVED_V6 0xfd77656972ff0000
#define NODE_DEVICE_MAC 0x027765697200

/* A request to netfilter, in a packet's `priority`: see forward/netfilter.h. The low bits are a
 * number in `backend_numbers` to DNAT to, or zero. The tag alone asks for `notrack`. */
enum request {
	REQUEST_TAG_MASK = 0x7f000000,
	REQUEST_TAG = 0x77000000,
	REQUEST_MASQUERADE = 1 << 23,
	/* Track it in a conntrack zone that depends on the backend. */
	REQUEST_ZONE = 1 << 22,
};

/* A network device of the node. */
struct device {
	/* The source that MASQUERADE would pick, or zero if only netfilter can tell. */
	struct addr snat_v4;
	struct addr snat_v6;
	__u8 peer_mac[6];
	__u8 mac[6];
	__u8 role;
	/* The length of its link-layer header. */
	__u8 l3_offset;
	__u8 bridged;
	__u8 short_cut;
	/* The id that the node has for a pod's network namespace. */
	__u32 peer_netns;
	/* Not every veth leads to a pod of the cluster. */
	__u32 is_pod;
	/* The index of the bridge that it is a port of. */
	__u32 bridge;
	__u32 pad;
};

/* A MAC or link-local address on a bridge. The value is the ifindex of the device that has it. */
struct claim_key {
	/* A MAC address fills the first six bytes. */
	struct addr addr;
	__u32 bridge;
	__u32 is_mac;
};

/* Redirects are frontends too, and are looked up before Services. */
enum layer {
	LAYER_SERVICES,
	LAYER_REDIRECTS,
};

/* The address, port and protocol of a frontend. A node port has its family's unspecified
 * address. */
struct frontend_key {
	struct addr addr;
	__be16 port;
	__u16 protocol;
	__u32 layer;
};

enum frontend_flag {
	FRONTEND_CLUSTER_IP = 1 << 0,
	FRONTEND_LOCAL = 1 << 1,
	/* `sources` names the list of its loadBalancerSourceRanges. */
	FRONTEND_HAS_SOURCE_RANGES = 1 << 2,
	FRONTEND_REDIRECT = 1 << 3,
	/* `sources` names the list of clients that skip the redirect. */
	FRONTEND_HAS_SKIP_LIST = 1 << 4,
	/* Some backend's listening socket must be in a given cgroup. */
	FRONTEND_CHECK_LISTENER = 1 << 5,
};

/* A Service port's two sets of backends: for the traffic policies Cluster and Local. */
enum set {
	SET_CLUSTER,
	SET_LOCAL,
};

/* What a frontend leads to. One write of this value switches it from its old state to its new
 * one. */
struct frontend {
	struct id port;
	struct id sources;
	__u32 backends[2];
	__u32 affinity_seconds;
	__u32 flags;
};

/* The key of one backend in a Service port's set. The indexes count up from zero. */
struct slot_key {
	struct id port;
	__u32 set;
	__u32 index;
};

struct backend {
	struct addr addr;
	__be16 port;
	/* The cgroup that its listener must be in, or zero. The ids count up from 1, and so fit. */
	__u16 cgroup_high;
	__u32 cgroup_low;
};

/* The key for whether a backend belongs to a Service port. The value has bit `1 << set` for each
 * set that it is in. A backend in no set is draining. */
struct member_key {
	struct id port;
	struct backend backend;
};

/* The lists in `ranges` that belong to the node, and not to a Service. The id of each is this
 * number and the address family. */
enum list {
	LIST_POD_RANGES = 1,
	LIST_SERVICE_RANGES,
	/* The parts of the ServiceCIDRs in which there are real hosts. */
	LIST_HOST_RANGES,
	/* The addresses at which other nodes' tunnels can be reached. */
	LIST_NODES,
	/* These two hold a protocol and a port after NOT_AN_ADDRESS, under IPv6. The second has the
	 * tunnels of this node that name their local address. */
	LIST_TUNNELS,
	LIST_BOUND_TUNNELS,
};

/* A list can hold a number, such as a cgroup's id. It follows this prefix, which makes it a
 * multicast address that no client has. */
#define NOT_AN_ADDRESS 0xffffffffffffffff

/* A CIDR in one of the lists of a prefix trie. */
struct range_key {
	__u32 prefix_length;
	__u32 list[4];
	__be32 addr[4];
};

/* What an address in `addresses` is. */
enum address_flag {
	ADDRESS_CLUSTER_IP = 1 << 0,
	ADDRESS_OF_NODE = 1 << 1,
	ADDRESS_NODE_PORTS = 1 << 2,
	/* It serves node ports only to the node's own TCP connections. */
	ADDRESS_LOCALHOST = 1 << 3,
	/* A cluster IP that another proxy serves. */
	ADDRESS_FOREIGN = 1 << 4,
	/* Other nodes send their tunnels' packets to it. */
	ADDRESS_TUNNEL_END = 1 << 5,
};

struct affinity_key {
	struct id port;
	struct addr client;
};

/* The backend to which session affinity ties a client. */
struct affinity {
	struct backend backend;
	__u64 used;
	/* Of the pod that had the client's address, as in `struct peer`. */
	__u64 pod_uid_hash;
};

/* The original destination and the backend of a socket that was translated at `connect`. */
struct socket_dnat {
	struct backend frontend;
	struct backend backend;
};

/* What policy knows of a pod's address. An identity stands for all the peers that the rules cannot
 * tell apart: see weir-plan's `policy::tables`. A zero id is none. */
struct peer {
	struct id identity;
	__u64 pod_uid_hash;
};

/* The flags of `struct endpoint_policies`. */
enum veth_flag {
	CHECK_SOURCE = 1 << 0,
	RESTRICTS_EGRESS = 1 << 1,
	RESTRICTS_INGRESS = 1 << 2,
	/* It has an endpoint policy in some direction, even if only an audited one. */
	HAS_RULES = 1 << 3,
	/* Its ingress policy has a say in the node's own connections, under OWN_NODE_IDENTITY. */
	BINDS_NODE = 1 << 4,
};

/* The ids of a local pod's endpoint policy in each direction. */
struct endpoint_policies {
	struct id egress;
	struct id ingress;
	__u64 flags;
};

/* A value before and after the policy generation `since`: see IN_FORCE in policy/lookup.h. */
#define VERSIONS(name, type)                                                                       \
	struct name {                                                                              \
		struct type before;                                                                \
		struct type after;                                                                 \
		__u64 since;                                                                       \
	}

VERSIONS(peer_versions, peer);
VERSIONS(cidr_versions, id);
VERSIONS(endpoint_versions, endpoint_policies);

/* The key of a rule. A prefix of it covers a range of ports, of ICMP types or of protocols. */
struct rule_key {
	__u32 prefix_length;
	__u32 policy[4];
	__u32 identity[4];
	__u8 protocol;
	/* Set for ICMP and ICMPv6, where `port` is the type and the code. During an upgrade older
	 * programs read the new rules, and put an echo's identifier there. */
	__u8 has_type;
	__be16 port;
};

/* A rule takes two lookups. The entry for an endpoint policy and an identity names a port table.
 * That table's entries have its id for `policy` and a zero identity. */
struct rule_value {
	/* The sum of both entries' words has the ALLOWED bits, and from RULE_SHIFT up the number of
	 * the deciding rule in the endpoint policy, or zero. A word more would move each node of
	 * the trie from 96 bytes into the next size of allocation. */
	__u32 decision;
	__u32 port_table[4];
};

/* Whether a rule allows: as enforced, and if audited policies were enforced too. */
enum allowed {
	ALLOWED_ENFORCED = 1 << 0,
	ALLOWED_AUDITED = 1 << 1,
};

enum {
	RULE_SHIFT = 8,
	OWN_NODE_IDENTITY = 8,
};

/* A flow event for `weir monitor`. */
struct observation {
	struct tuple client;
	struct tuple server;
	__u32 client_device;
	__u32 server_device;
	/* Each an `enum verdict`: the one applied, and the one if audited policies were enforced
	 * too. */
	__u32 enforced;
	__u16 audited;
	/* As in `struct ct_entry`. */
	__u16 from_node;
	/* As in `struct verdicts`. */
	__u16 policy_tag;
	/* The ICMP type and code. */
	__be16 icmp;
	__u32 rule;
};

/* How far a connection has come. */
enum ct_state {
	CT_NEW,
	CT_REPLIED,
	CT_ESTABLISHED,
};

/* The SNAT that a connection needs. */
enum snat {
	SNAT_NONE,
	SNAT_ALWAYS,
	/* SNAT unless the backend is a pod of this node. It is resolved before the entry is
	 * stored. */
	SNAT_IF_REMOTE,
	/* A new port on the same address. */
	SNAT_PORT,
};

/* What one end of a TCP connection has sent, and may send. All are sequence numbers. */
struct tcp_sender {
	/* Just past the last byte that it has sent, and that the other end has acknowledged. */
	__u32 end;
	__u32 acked;
	/* The right edge of the other end's window. */
	__u32 limit;
	/* Its window scale plus one. */
	__u16 scale;
	__u16 known;
};

/* How an entry is counted in `holdings`: see conntrack/share.h. */
enum counted {
	COUNTED_NOT_YET,
	COUNTED_EVICTABLE,
	COUNTED_PROTECTED,
	COUNTED_NO_MORE,
};

/* The first entries of `holdings`. The count-min sketch follows, with `max_flows` entries. */
enum holdings_index {
	HOLDINGS_TOTAL,
	/* Its `flows` seeds the hash, so that a client cannot choose to collide with another. */
	HOLDINGS_SEED,
	HOLDINGS_SKETCH,
};

/* The conntrack entry of one connection, or flow.
 *
 * It has three tuples, all in the client's direction: `client` as the client sends it, `server` as
 * the server gets it after DNAT and SNAT, and the inner one that the node's stack and netfilter
 * see. The inner one, with its ends sorted, is the key. It equals `client` for the node's own
 * connections, and for those that netfilter DNATs. */
struct ct_entry {
	struct tuple client;
	struct tuple server;
	__u64 opened;
	__u64 expires;
	/* The cgroup that the backend's listener must be in, or zero. */
	__u64 listener_cgroup;
	/* The veths of the ends that are pods of this node. */
	__u32 client_device;
	__u32 server_device;
	/* The initial sequence numbers of the latest SYN, and of the SYN-ACK. */
	__u32 client_isn;
	__u32 server_isn;
	__u32 epoch;
	/* Picks its SNAT port. With `netfilter_dnat` it holds the `enum request` instead. */
	__u32 seed;
	/* The pods that had the two addresses, and the policy generation at which that was
	 * checked. */
	__u32 client_uid_hash;
	__u32 server_uid_hash;
	__u32 generation;
	/* A SYN came within the open connection, at `opened`, and both ends have been silent
	 * since. */
	__u8 stray_syn;
	/* Netfilter does the DNAT, so the programs do not rewrite its packets. */
	__u8 netfilter_dnat;
	/* It is a connection's second entry, made at the server's veth after netfilter's NAT. */
	__u8 is_second;
	/* `icmp` and `icmp_requests` are valid. In an older program's entry they are not. */
	__u8 knows_icmp;
	/* The kinds of ICMP request that each end has been allowed: see conntrack/icmp.h. */
	__u32 icmp_requests;
	/* Whether sorting put the server first in the key. */
	__u8 flipped;
	__u8 translated;
	/* The stack saw the client's packets before any hook did. */
	__u8 from_node;
	__u8 midstream;
	__u8 short_cut;
	/* The `enum snat` still to be applied to `server`. It stays set where netfilter
	 * masquerades. */
	__u8 snat;
	/* Bytes, not bits, since the two directions write them from different CPUs. */
	__u8 state;
	__u8 client_fin;
	__u8 server_fin;
	/* Which end has sent a RST: 1 for the client, 2 for the server. */
	__u8 reset;
	__u8 turns;
	__u8 last_was_reply;
	/* The time of its last packet, not counting retransmissions to a silent peer. */
	__u64 used;
	/* The client, then the server. */
	struct tcp_sender tcp[2];
	/* What it counts under in `holdings`: its client, and the pool of SNAT ports towards its
	 * backend. */
	__u32 client_hash;
	__u32 pool_hash;
	__u32 counted;
	/* Its SNAT port. Of CPUs that allocate one at once, the first to write this wins. */
	__u32 snat_port;
	/* The device whose address is its SNAT source. */
	__u32 snat_device;
	/* The device to which the node's socket is bound. */
	__u32 bound_device;
	/* Which end waits for an ACK, and which sent the latest SYN, numbered as in `reset`. */
	__u8 awaiting;
	__u8 syn_from;
	/* That SYN's window scale plus one. */
	__u8 syn_scale;
	/* How many more datagrams the client has sent than the server. */
	__u8 unreplied;
	/* Both FINs have been acknowledged. */
	__u8 finished;
	/* Its server or its SNAT address is gone. The entry stays only so that the client gets a
	 * RST. */
	__u8 aborted;
	/* The ICMP type and code of its first packet. */
	__be16 icmp;
};

enum resource {
	RESOURCE_CONNECTIONS,
	RESOURCE_SNAT_PORTS,
};

/* A client that has lately reached its quota of a resource. */
struct pressure {
	struct addr client;
	__u64 when;
	__u32 client_device;
	__u32 resource;
	__u32 held;
	/* As in `struct ct_entry`. */
	__u32 pool_hash;
};

enum action {
	/* Delete the entry, unless it has been used since the agent read it. */
	ACTION_DELETE,
	ACTION_ABORT,
	ACTION_UNPROTECT,
	/* Bring its count up to date. */
	ACTION_RECOUNT,
};

/* What the agent asks `weir_task` to do to one conntrack entry. */
struct task {
	/* The kernel takes this for a frame's header. */
	__u64 ethernet[2];
	struct tuple key;
	__u64 expires;
	__u64 action;
};

/* What becomes of a packet, and why. A drop is silent, and a rejection sends a TCP reset or an ICMP
 * error.
 *
 * A refusal is counted in the pinned map `events` under its number, as is an `enum counter`. So the
 * numbers never change, and a new one comes after the highest of both enums. src/abi/verdicts.rs
 * has the name by which each is reported. */
enum verdict {
	ALLOW = 1,
	/* A copy that a bridge floods to the wrong pod. It is neither counted nor reported. */
	DROP_FLOODED = 3,
	REJECT_NO_ENDPOINTS = 4,
	REJECT_NO_SUCH_PORT = 5,
	REJECT_NO_LISTENER = 6,
	DROP_SOURCE_RANGE = 7,
	DROP_NO_LOCAL_ENDPOINTS = 8,
	DROP_NO_SUCH_SERVICE = 9,
	DROP_MALFORMED = 10,
	DROP_NO_ROUTE = 11,
	DROP_TABLE_FULL = 12,
	DROP_NO_PORT_FREE = 13,
	DROP_EGRESS_POLICY = 14,
	DROP_INGRESS_POLICY = 15,
	DROP_FORGED_SOURCE = 16,
	DROP_NOT_THE_OWNER = 17,
	REJECT_NO_CONNECTION = 29,
	DROP_NO_CONNECTION = 30,
	DROP_UPDATE_RACE = 31,
	DROP_NO_MEMORY = 32,
	DROP_ICMP_REDIRECT = 33,
	DROP_SCTP_FRAGMENT = 34,
	DROP_NODE_TUNNEL = 35,
	DROP_RESERVED_ADDRESS = 36,
	DROP_NO_NAT_RULES = 37,
};

/* What else is counted in `events`. */
enum counter {
	FLOW_OPENED = 18,
	FLOW_SHORT_CUT = 19,
	FLOW_EVICTED = 20,
	FLOW_UNTRACKED = 21,
	PORT_COLLISION = 22,
	STALE_UDP_V4 = 23,
	STALE_UDP_V6 = 24,
	SOCKET_TRANSLATED = 25,
	WOULD_DROP = 26,
	WOULD_ALLOW = 27,
	OBSERVATION_LOST = 28,
	/* A UDP flow that netfilter may masquerade. */
	NETFILTER_PORT_TAKEN = 38,
};
