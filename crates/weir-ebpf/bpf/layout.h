/* SPDX-License-Identifier: Apache-2.0 OR BSD-2-Clause OR GPL-2.0-only */
/* The keys and values of the maps. src/layout.rs mirrors them, and a test holds the two together.
 * Pinned maps outlive the program, so any change here needs a new LAYOUT_VERSION there. */
#pragma once

#include <linux/types.h>

/* IPv4 is stored v4-mapped, so that one set of functions serves both families. */
struct addr {
	union {
		__be32 word[4];
		__u64 half[2];
	};
};

/* An ICMP echo has its identifier for both ports, and other protocols without ports have zero. */
struct tuple {
	struct addr src;
	struct addr dst;
	__be16 sport;
	__be16 dport;
	__u32 protocol;
};

/* A hash of what a thing is, so it is the same after any history and any restart. */
struct id {
	__u64 half[2];
};

enum setting {
	SERVE_PODS = 1 << 0,
	SERVE_OTHERS = 1 << 1,
	SOCKETS_OF_PODS = 1 << 2,
	SOCKETS_OF_NODE = 1 << 3,
	MASQUERADE_ALL = 1 << 4,
	PODS_KNOWN_V4 = 1 << 5,
	PODS_KNOWN_V6 = 1 << 6,
	POLICED = 1 << 7,
	AUDIT_ONLY = 1 << 8,
	MONITORED = 1 << 9,
	HAS_REDIRECTS = 1 << 10,
	/* The agent has yet to carry some flows over from the maps of an earlier one. */
	MOVING = 1 << 11,
	/* `weir_deliver` is attached. */
	CHECKS_DELIVERY = 1 << 12,
	HAS_IPSEC = 1 << 13,
};

struct settings {
	__u64 node_cookie;
	__u32 flags;
	/* Rises when a UDP flow may have gone stale. Each checks itself at its next datagram. */
	__u32 epoch;
	__u32 seats;
	__u16 first_snat_port;
	__u16 snat_ports;
};

enum role {
	ROLE_POD = 1,
	ROLE_UPLINK,
	ROLE_LOOPBACK,
	/* Has no program, since its ports have. It is listed for the addresses that SNAT takes. */
	ROLE_BRIDGE,
	/* Weir's own veth, by which the node's packets enter the stack again: see forward/node.h.
	 */
	ROLE_NODE,
};

enum short_cut {
	SHORT_CUT_BLOCKED,
	SHORT_CUT_OPEN,
	/* No new flow takes it, and the agent is handing the open ones over to conntrack. */
	SHORT_CUT_DRAINING,
};

/* The last byte of Weir's own addresses, in 169.254.76.0/29 and fd77:6569:72ff::/125. */
enum reserved {
	/* The source of the node's packets behind the node device. */
	RESERVED_CLIENT = 2,
	/* Each of its ports stands for a frontend whose packets no hook would see as they are. */
	RESERVED_FRONTEND,
};

#define RESERVED_V4 0xa9fe4c00
#define RESERVED_V6 0xfd77656972ff0000
#define NODE_DEVICE_MAC 0x027765697200

/* What forward/netfilter.h asks for. The lower bits are a number in `backend_numbers`, or zero. */
enum request {
	REQUEST_TAG_MASK = 0x7f000000,
	REQUEST_TAG = 0x77000000,
	REQUEST_MASQUERADE = 1 << 23,
	/* Track it in a conntrack zone that depends on the backend. */
	REQUEST_ZONE = 1 << 22,
};

struct device {
	/* What MASQUERADE would take, or zero if only netfilter can tell. */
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
};

enum layer {
	LAYER_SERVICES,
	LAYER_REDIRECTS,
};

/* A node port has the family's unspecified address. */
struct frontend_key {
	struct addr addr;
	__be16 port;
	__u16 protocol;
	__u32 layer;
};

enum frontend_flag {
	FRONTEND_CLUSTER_IP = 1 << 0,
	FRONTEND_LOCAL = 1 << 1,
	/* `sources` lists who may use it. */
	FRONTEND_GUARDED = 1 << 2,
	FRONTEND_REDIRECT = 1 << 3,
	/* `sources` lists who is not redirected. */
	FRONTEND_SPARES = 1 << 4,
	/* Some backend has a cgroup that its listener must be in. */
	FRONTEND_OWNED = 1 << 5,
};

enum set {
	SET_CLUSTER,
	SET_LOCAL,
};

/* Writing this value is what switches a frontend from its old state to its new one. */
struct frontend {
	struct id port;
	struct id sources;
	__u32 backends[2];
	__u32 affinity_seconds;
	__u32 flags;
};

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

/* The value has bit `1 << set` for each set that the backend is in. One in none is draining. */
struct member_key {
	struct id port;
	struct backend backend;
};

/* The lists that are no Service's source ranges. Their id is this number and the family. */
enum list {
	LIST_POD_RANGES = 1,
	LIST_SERVICE_RANGES,
	/* The parts of the ServiceCIDRs in which there are real hosts. */
	LIST_HOST_RANGES,
};

/* In a list, a cgroup's id follows this in place of an address, which makes it a multicast one. */
#define CGROUP_PREFIX 0xffffffffffffffff

struct range_key {
	__u32 prefix_length;
	__u32 list[4];
	__be32 addr[4];
};

enum address_flag {
	ADDRESS_CLUSTER_IP = 1 << 0,
	ADDRESS_OF_NODE = 1 << 1,
	ADDRESS_NODE_PORTS = 1 << 2,
	/* Node ports for the node's own TCP alone. */
	ADDRESS_LOCALHOST = 1 << 3,
	/* A cluster IP that another proxy serves. */
	ADDRESS_FOREIGN = 1 << 4,
};

struct affinity_key {
	struct id port;
	struct addr client;
};

struct affinity {
	struct backend backend;
	__u64 used;
	/* Of the client's address, as in `struct peer`. */
	__u64 owner;
};

/* Kept with a socket whose backend was chosen at `connect`. */
struct dialled {
	struct backend frontend;
	struct backend backend;
};

/* weir-plan's `policy::tables` explains subjects, classes and regions. A zero id is none. */
struct peer {
	struct id class;
	__u64 owner;
};

enum veth_flag {
	CHECK_SOURCE = 1 << 0,
	RESTRICTS_EGRESS = 1 << 1,
	RESTRICTS_INGRESS = 1 << 2,
	/* It has a subject in some direction, be that only for audit. */
	HAS_RULES = 1 << 3,
};

struct subjects {
	struct id egress;
	struct id ingress;
	__u64 flags;
};

#define VERSIONS(name, type)                                                                       \
	struct name {                                                                              \
		struct type before;                                                                \
		struct type after;                                                                 \
		__u64 since;                                                                       \
	}

VERSIONS(peer_versions, peer);
VERSIONS(region_versions, id);
VERSIONS(subject_versions, subjects);

/* A prefix of it covers a range of ports, or every protocol. */
struct rule_key {
	__u32 prefix_length;
	__u32 subject[4];
	__u32 class[4];
	__u8 protocol;
	__u8 pad;
	__be16 port;
};

enum allowed {
	ALLOWED_ENFORCED = 1 << 0,
	ALLOWED_AUDITED = 1 << 1,
};

struct observation {
	struct tuple client;
	struct tuple server;
	__u32 client_device;
	__u32 server_device;
	/* Events: what was done, and what would have been with the audited policies. */
	__u32 enforced;
	__u32 audited;
};

enum stage {
	STAGE_OPENING,
	STAGE_ANSWERED,
	STAGE_ESTABLISHED,
};

enum snat {
	SNAT_NONE,
	SNAT_ALWAYS,
	/* Unless the backend is a pod of this node. It is settled before the flow is stored. */
	SNAT_IF_LEAVING,
	/* A new port on the same address. */
	SNAT_PORT,
};

/* A flow has three tuples: the client's, the server's, and the inner one that the node's stack and
 * netfilter see in both directions. The inner one, with its ends sorted, is the key. It is the
 * client's own for the node's flows, and for those that netfilter DNATs. */
struct flow {
	struct tuple client;
	struct tuple server;
	__u64 opened;
	__u64 expires;
	/* As its backend has it. */
	__u64 listener_cgroup;
	/* The veths of the ends that are pods of this node. */
	__u32 client_device;
	__u32 server_device;
	__u32 client_isn;
	__u32 server_isn;
	__u32 epoch;
	/* Picks its SNAT port. With `netfilter_dnat` it is the request instead. */
	__u32 seed;
	/* The pods that had the two addresses, as of a generation of policy. */
	__u32 client_owner;
	__u32 server_owner;
	__u32 generation;
	/* A SYN came within the connection at `opened`, and the server has been silent since. */
	__u8 doubted;
	/* The programs leave its packets as they are. */
	__u8 netfilter_dnat;
	__u16 pad;
	/* Its index in `seats` plus one, or zero. */
	__u32 seat;
	/* Whether sorting put the server first in the key. */
	__u8 flipped;
	__u8 translated;
	/* The stack saw the client's packets before any hook did. */
	__u8 from_node;
	__u8 midstream;
	__u8 short_cut;
	/* What is still to be done to `server`. It stays so where netfilter masquerades. */
	__u8 snat;
	/* Bytes, not bits, since the two directions write them from different CPUs. */
	__u8 stage;
	__u8 client_fin;
	__u8 server_fin;
	__u8 reset;
	__u8 turns;
	__u8 server_spoke_last;
};

/* What became of a packet or a flow. Those from REJECT_NO_ENDPOINTS on are counted. */
enum event {
	UNTOUCHED,
	TRACKED,
	RETRY,
	FLOODED,
	REJECT_NO_ENDPOINTS,
	REJECT_NO_SUCH_PORT,
	REJECT_NO_LISTENER,
	DROP_SOURCE_RANGE,
	DROP_NO_LOCAL_ENDPOINTS,
	DROP_NO_SUCH_SERVICE,
	DROP_MALFORMED,
	DROP_NO_ROUTE,
	DROP_TABLE_FULL,
	DROP_NO_PORT_FREE,
	DROP_EGRESS_POLICY,
	DROP_INGRESS_POLICY,
	DROP_FORGED_SOURCE,
	DROP_NOT_THE_OWNER,
	FLOW_OPENED,
	FLOW_SHORT_CUT,
	FLOW_EVICTED,
	FLOW_UNTRACKED,
	PORT_COLLISION,
	STALE_UDP_V4,
	STALE_UDP_V6,
	SOCKET_TRANSLATED,
	WOULD_DROP,
	WOULD_ALLOW,
	OBSERVATION_LOST,
};
