//! The flags and numbers in the maps.

/// Names the folder of the pinned maps. A value that grows needs a new version.
pub const LAYOUT_VERSION: u32 = 2;

/// Defines the constants and, for the test that holds them to the header, a C assertion of each.
macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub fn constant_facts() -> Vec<String> {
            vec![$(format!("{} == {}ULL", stringify!($name), $name)),*]
        }
    };
}

constants! {
    SERVE_PODS: u32 = 1 << 0;
    SERVE_OTHERS: u32 = 1 << 1;
    SOCKETS_OF_PODS: u32 = 1 << 2;
    SOCKETS_OF_NODE: u32 = 1 << 3;
    MASQUERADE_ALL: u32 = 1 << 4;
    PODS_KNOWN_V4: u32 = 1 << 5;
    PODS_KNOWN_V6: u32 = 1 << 6;
    POLICY_ENABLED: u32 = 1 << 7;
    AUDIT_ONLY: u32 = 1 << 8;
    MONITORED: u32 = 1 << 9;
    HAS_REDIRECTS: u32 = 1 << 10;
    MIGRATING: u32 = 1 << 11;
    CHECKS_DELIVERY: u32 = 1 << 12;
    HAS_IPSEC: u32 = 1 << 13;
    HAS_TUNNELS: u32 = 1 << 14;
    RESERVATIONS_COMPLETE: u32 = 1 << 15;
    HAS_HELPERS: u32 = 1 << 16;

    CHECK_SOURCE: u32 = 1 << 0;
    RESTRICTS_EGRESS: u32 = 1 << 1;
    RESTRICTS_INGRESS: u32 = 1 << 2;
    HAS_RULES: u32 = 1 << 3;
    BINDS_NODE: u32 = 1 << 4;
    ALLOWED_ENFORCED: u32 = 1 << 0;
    ALLOWED_AUDITED: u32 = 1 << 1;
    RULE_SHIFT: u32 = 8;

    ROLE_POD: u8 = 1;
    ROLE_UPLINK: u8 = 2;
    ROLE_LOOPBACK: u8 = 3;
    ROLE_BRIDGE: u8 = 4;
    ROLE_NODE: u8 = 5;
    SHORT_CUT_BLOCKED: u8 = 0;
    SHORT_CUT_OPEN: u8 = 1;
    SHORT_CUT_DRAINING: u8 = 2;
    CT_NEW: u8 = 0;
    CT_ESTABLISHED: u8 = 2;
    SNAT_ALWAYS: u8 = 1;
    COUNTED_NOT_YET: u32 = 0;
    COUNTED_PROTECTED: u32 = 2;
    HOLDINGS_SKETCH: u32 = 2;
    RESOURCE_CONNECTIONS: u32 = 0;
    ACTION_DELETE: u64 = 0;
    ACTION_ABORT: u64 = 1;
    ACTION_UNPROTECT: u64 = 2;
    ACTION_RECOUNT: u64 = 3;

    RESERVED_CLIENT: u32 = 2;
    RESERVED_FRONTEND: u32 = 3;
    RESERVED_REASSEMBLY: u32 = 4;
    RESERVED_ORIGINAL: u32 = 0x100;
    RESERVED_V4: u32 = 0xa9fe_4c00;
    RESERVED_V6: u64 = 0xfd77_6569_72ff_0000;
    NODE_DEVICE_MAC: u64 = 0x0277_6569_7200;
    REQUEST_TAG_MASK: u32 = 0x7f00_0000;
    REQUEST_TAG: u32 = 0x7700_0000;
    REQUEST_MASQUERADE: u32 = 1 << 23;
    REQUEST_ZONE: u32 = 1 << 22;

    FRONTEND_CLUSTER_IP: u32 = 1 << 0;
    FRONTEND_LOCAL: u32 = 1 << 1;
    FRONTEND_HAS_SOURCE_RANGES: u32 = 1 << 2;
    FRONTEND_REDIRECT: u32 = 1 << 3;
    FRONTEND_HAS_SKIP_LIST: u32 = 1 << 4;
    FRONTEND_CHECK_LISTENER: u32 = 1 << 5;
    LAYER_SERVICES: u32 = 0;
    LAYER_REDIRECTS: u32 = 1;
    NOT_AN_ADDRESS: u64 = u64::MAX;
    SET_CLUSTER: u32 = 0;
    SET_LOCAL: u32 = 1;
    LIST_POD_RANGES: u64 = 1;
    LIST_SERVICE_RANGES: u64 = 2;
    LIST_HOST_RANGES: u64 = 3;
    LIST_NODES: u64 = 4;
    LIST_TUNNELS: u64 = 5;
    LIST_BOUND_TUNNELS: u64 = 6;

    ADDRESS_CLUSTER_IP: u32 = 1 << 0;
    ADDRESS_OF_NODE: u32 = 1 << 1;
    ADDRESS_NODE_PORTS: u32 = 1 << 2;
    ADDRESS_LOCALHOST: u32 = 1 << 3;
    ADDRESS_FOREIGN: u32 = 1 << 4;
    ADDRESS_TUNNEL_END: u32 = 1 << 5;

}

/// `flag` if `on`.
pub fn flag(on: bool, flag: u32) -> u32 {
    if on { flag } else { 0 }
}
