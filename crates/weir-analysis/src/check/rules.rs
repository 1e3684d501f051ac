//! The names of the checks. They stand in users' annotations and pipelines, so none may change.

macro_rules! checks {
    ($($variant:ident = $name:literal: $summary:literal,)*) => {
        /// A check, by the name that findings and `weir.dev/ignore` use.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Check {
            $($variant,)*
        }

        impl Check {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub fn summary(self) -> &'static str {
                match self {
                    $(Self::$variant => $summary,)*
                }
            }
        }
    };
}

checks! {
    DnsBlocked = "dns-blocked": "Pods cannot reach cluster DNS",
    SplitPeer = "split-peer": "A stray dash makes two peers of one",
    SplitRule = "split-rule": "A stray dash parts ports from their peers",
    ServicePort = "service-port": "A rule names a Service's port, but policy sees the backend's",
    ServiceIp = "service-ip": "A rule names a cluster IP, but policy sees the backend's address",
    IngressRefuses = "ingress-refuses": "Egress is allowed to pods whose ingress refuses it",
    ServiceUnreachable = "service-unreachable": "Policy lets nobody reach a Service",
    CallerBlocked = "caller-blocked": "A webhook, a route or a monitor cannot reach its backends",
    ClientBlocked = "client-blocked": "A pod cannot reach a Service that its env names",
    ReplicasBlocked = "replicas-blocked": "A StatefulSet's replicas cannot reach each other",
    AllowAll = "allow-all": "An empty rule allows everything, and undoes other policies",
    IdlePolicy = "idle-policy": "A policy protects nothing while a workload is left open",
    UnprotectedWorkload = "unprotected-workload": "No policy isolates a workload, unlike its neighbours",
    PodRangeBlock = "pod-range-block": "An ipBlock names addresses that pass from pod to pod",
    WideInternet = "wide-internet": "A block for the internet holds private and link-local addresses",
    IgnoredRules = "ignored-rules": "Rules are ignored because policyTypes omits their direction",
    IngressShut = "ingress-shut": "A policy with only egress rules also shuts ingress",
    RedundantRule = "redundant-rule": "Another rule makes this one pointless",
    UnmatchedSelector = "unmatched-selector": "A selector matches no pod",
    UnmatchedPortName = "unmatched-port-name": "No target pod has a port of this name",
    ClaimableLabel = "claimable-label": "A rule trusts a label that any namespace can claim",
    HostNetwork = "host-network": "A selector names hostNetwork pods, which policy never selects",
    EqualPriority = "equal-priority": "Cluster-wide policies of one tier share a priority",
    UnsupportedRule = "unsupported-rule": "Weir cannot follow a rule, so it fails closed",
    ServiceSelectsNothing = "service-selects-nothing": "A Service's selector matches no pod",
    ServiceWrongPods = "service-wrong-pods": "A Service selects pods that do not serve its port",
    ServiceTargetPort = "service-target-port": "No pod of a Service has its target port",
    RangesOpenFamily = "ranges-open-family": "Source ranges leave the other address family open",
    RangesBypassed = "ranges-bypassed": "A node port or external IP leads around the source ranges",
    RangesIgnored = "ranges-ignored": "Source ranges are not enforced on the nodes",
    FrontendClash = "frontend-clash": "Two Services claim one address and port",
    RedirectRejected = "redirect-rejected": "A redirect policy is rejected, and changes no traffic",
    UnknownCheck = "unknown-check": "The annotation weir.dev/ignore names no check",
    UnknownField = "unknown-field": "A field is misspelt or misplaced, and so is ignored",
    InvalidValue = "invalid-value": "The API server would refuse this, or read it otherwise than it looks",
    Overwritten = "overwritten": "An object replaces another of the same kind and name",
    InvalidPolicy = "invalid-policy": "Cilium or Calico refuses or discards the whole policy",
    NotEnforced = "not-enforced": "A policy asks for something that Weir does not enforce",
    IneffectiveField = "ineffective-field": "The vendor ignores or overwrites what is written",
    EmptyRule = "empty-rule": "An empty rule or list in Cilium's policy does nothing",
    ImpliedTypes = "implied-types": "Without types, Calico's policy isolates otherwise than it seems",
    DenyIsolates = "deny-isolates": "A policy that only denies also drops all that it does not name",
    DenyLoses = "deny-loses": "A Deny without an order comes after a rule that allows",
    ProbesDenied = "probes-denied": "A deny rule stops the kubelet's probes",
    SelectsSystem = "selects-system": "A cluster-wide policy isolates kube-system too",
    CidrMissesCluster = "cidr-misses-cluster": "Cilium's CIDR rules match no pod and no node",
    WiderIpBlock = "wider-ip-block": "An ipBlock matches pods and nodes in Weir, and not in Cilium",
    NamesWithoutDns = "names-without-dns": "toFQDNs opens nothing without a dns rule",
    MissingReference = "missing-reference": "A policy names a tier, set, group or Service that is not there",
    MixedVendors = "mixed-vendors": "The input has both Cilium's and Calico's policies",
}
