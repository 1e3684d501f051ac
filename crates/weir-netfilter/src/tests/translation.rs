//! What rules say about tracking, masquerading and the original destination.

use std::net::SocketAddr;

use weir_model::Protocol::{Tcp, Udp};

use super::*;

#[test]
fn a_destination_is_untracked_only_if_it_is_so_for_every_client() {
    let raw = |rules| format!("*raw\n{rules}");
    let rows = [
        ("NodeLocal DNSCache", NODE_LOCAL_DNS.to_owned(), &[Tcp, Udp][..]),
        ("behind Calico's chain", format!("{NODE_LOCAL_DNS}\n{CALICO}"), &[Tcp, Udp]),
        (
            "behind an accept",
            format!("{NODE_LOCAL_DNS}\n-I PREROUTING -p tcp -i eth0 -j ACCEPT"),
            &[Udp],
        ),
        ("from some", raw("-A PREROUTING -s $PODS -d $DNS -p udp --dport 53 -j NOTRACK"), &[]),
        ("on one device", raw("-A PREROUTING -i eth0 -d $DNS -p udp --dport 53 -j NOTRACK"), &[]),
        ("another zone", raw("-A PREROUTING -d $DNS -p udp --dport 53 -j CT --zone 1"), &[]),
    ];
    let check = |tool: Tool, case, rules: &str, protocols: &[_]| {
        let frontend = SocketAddr::new(tool.spell("$DNS").parse().unwrap(), 53);
        let want = Vec::from_iter(protocols.iter().map(|&protocol| (frontend, protocol)));
        assert_eq!(tool.read(rules).untracked(), want, "{case}, by {tool:?}");
    };
    for (case, rules, protocols) in rows {
        IPTABLES.into_iter().for_each(|tool| check(tool, case, &rules, protocols));
    }
    let rule = "$IP daddr $DNS meta l4proto { tcp, udp } th dport 53 counter notrack";
    for tool in NFT {
        check(tool, "raw", &inet("filter hook prerouting priority raw", rule), &[Tcp, Udp]);
        check(tool, "too late", &inet("filter hook prerouting priority mangle", rule), &[]);
    }
}

#[test]
fn masquerading_between_pods_is_reported_only_if_it_is_certain() {
    let kube_proxy = "*nat\n-N KUBE-POSTROUTING\n-A POSTROUTING -j KUBE-POSTROUTING
        -A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN\n-A KUBE-POSTROUTING -j MASQUERADE";
    let among_others = [kube_proxy, PORTMAP, "*filter", FLANNEL, IP_MASQ].join("\n");
    let unless_marked =
        "*nat\n-A POSTROUTING -m mark --mark 1 -j RETURN\n-A POSTROUTING -j MASQUERADE";
    for (case, tools, rules, want) in [
        ("ipMasq", &IPTABLES[..], IP_MASQ, Some("CNI-1")),
        ("among others", &IPTABLES, &among_others, Some("CNI-1")),
        ("ipMasq", &NFT, IP_MASQ_NFT, Some("masq_checks")),
        ("flannel", &IPTABLES, FLANNEL, None),
        ("flannel", &NFT, FLANNEL_NFT, None),
        ("kindnet", &IPTABLES, KINDNET, None),
        ("Calico", &IPTABLES, CALICO, None),
        ("unless marked", &IPTABLES, unless_marked, None),
    ] {
        for tool in tools {
            let found = tool.read(rules).masquerades_between_pods(&both("$POD"), &both("$THERE"));
            let found = found.map(|it| it.to_string());
            let chain = found
                .as_ref()
                .map(|it| it.strip_suffix(" masquerades traffic between pods").unwrap());
            assert_eq!(
                chain.and_then(|it| it.rsplit([' ', '/']).next()),
                want,
                "{case}, by {tool:?}"
            );
        }
    }
}

#[test]
fn chains_are_listed_by_name_whether_or_not_anything_leads_to_them() {
    for tool in IPTABLES {
        let names = sealed(|| {
            tool.load("*nat\n-N KUBE-SERVICES");
            crate::names().unwrap()
        });
        assert!(names.contains("KUBE-SERVICES"), "{tool:?}: {names:?}");
    }
}
