//! The way of kernels without tcx, on this one.

use weir_lab::Options;
use weir_model::Family;

use crate::bed::{Bed, Client, NO_SOCKETS, Want, clients, cross, eventually, key};
use crate::cases::{files, hold};
use crate::manifests::*;
use crate::updates::under_traffic;

const CLSACT: &[&str] = &["--no-tcx", "--socket-translation", "off"];

fn tc(bed: &Bed, words: &str) -> String {
    bed.node(A).run(&format!("tc {words}")).unwrap()
}

fn filters(bed: &Bed, device: &str) -> String {
    ["ingress", "egress"].map(|hook| tc(bed, &format!("filter show dev {device} {hook}"))).concat()
}

/// A filter that matches nothing.
fn add_anothers(bed: &Bed, device: &str, hook: &str, priority: u16) {
    tc(
        bed,
        &format!(
            "filter add dev {device} {hook} prio {priority} protocol ip u32 match ip src 192.0.2.1/32 flowid 1:1"
        ),
    );
}

fn expect(bed: &Bed, web: &Service, want: Want) {
    let rows = cross(clients(), Family::ALL).into_iter();
    bed.expect(rows.map(|(client, family)| (client, web.cluster_ip(family), want)));
}

fn has_short_cut(bed: &Bed, device: &str) -> bool {
    let status = bed.agent(A).status().unwrap();
    status["devices"]
        .as_array()
        .unwrap()
        .iter()
        .any(|it| it["name"] == device && it["shortCut"] == true)
}

#[test]
fn a_case_of_each_kind_holds() {
    let case =
        |(folder, name)| Vec::from_iter(files(folder).into_iter().filter(|it| it.ends_with(name)));
    let cases =
        [("policy", "source-ranges-then-policy.yaml"), ("redirect", "annotation-override.yaml")];
    hold(cases.map(case), &["--no-tcx", "--wiring", "bridge"]);
}

#[test]
fn filters_outlive_the_agent_and_are_swapped_in_place() {
    let web = Service::new(1, &[WEB_A]).external_local().ranges(&OFFICE);
    let bed = Bed::with(&Options::default(), CLSACT, &[&web]);
    let before = filters(&bed, "eth0");
    under_traffic(&bed, &web, || {
        bed.agent(A).kill().unwrap();
        bed.agent(A).start().unwrap();
    });
    let after = filters(&bed, "eth0");
    assert_eq!([&before, &after].map(|it| it.matches("name weir_").count()), [2, 2], "{after}");
    assert_ne!(before, after, "the programs have the same ids");

    tc(&bed, "qdisc del dev eth0 clsact");
    eventually("the filters to come back", || {
        filters(&bed, "eth0").matches("name weir_").count() == 2
    });
    bed.expect([(Client::Outside(cafe(1), A), web.balancer(Family::V4), Want::Drop)]);
}

#[test]
fn others_filters_stay_and_cleanup_leaves_the_node_as_it_was() {
    let web = Service::new(1, &[WEB_A]);
    let bed = Bed::without_agents(&Options::default(), &list(&PODS, &[&web]));
    let [plain, bare, later] =
        [CLIENT_A, WEB_A, WEB_A2].map(|pod| bed.lab.veth(&key(pod)).unwrap());
    for device in ["eth0", &bare] {
        tc(&bed, &format!("qdisc add dev {device} clsact"));
    }
    add_anothers(&bed, "eth0", "ingress", 1);
    let state = || {
        [tc(&bed, "qdisc show"), filters(&bed, "eth0"), filters(&bed, &bare), filters(&bed, "lo")]
    };
    let before = state();

    bed.lab.start_agents(&bed.agent_command(CLSACT)).unwrap();
    expect(&bed, &web, Want::Lands(&[WEB_A]));
    assert!([&plain, &bare, &later].iter().all(|veth| has_short_cut(&bed, veth)));
    add_anothers(&bed, &later, "egress", 7);
    eventually("the short cut to spare the filter", || !has_short_cut(&bed, &later));

    let agent = bed.agent(A);
    agent.stop().unwrap();
    let output =
        agent.weir("cleanup").unwrap().arg("--pin-dir").arg(&agent.pin_dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let left = filters(&bed, &later);
    assert!(left.contains("u32") && !left.contains("weir"), "{left}");
    tc(&bed, &format!("qdisc del dev {later} clsact"));
    assert_eq!(state(), before);
    expect(&bed, &web, Want::Untouched);
}

#[test]
fn a_pod_with_an_ingress_qdisc_is_reported_and_harms_no_other() {
    let web = Service::new(1, &[WEB_A]);
    let bed = Bed::without_agents(&Options::default(), &list(&PODS, &[&web]));
    let veth = bed.lab.veth(&key(WEB_A2)).unwrap();
    tc(&bed, &format!("qdisc add dev {veth} ingress"));
    // This waits for /healthz.
    bed.lab.start_agents(&bed.agent_command(CLSACT)).unwrap();
    let problem = format!("cannot attach to {veth}: its `ingress` qdisc");
    eventually("the problem", || bed.agent(A).log().contains(&problem));
    assert_eq!(filters(&bed, &veth), "");
    expect(&bed, &web, Want::Lands(&[WEB_A]));
}

#[test]
fn a_filter_on_a_veth_turns_the_short_cut_off_beside_tcx_too() {
    let bed = Bed::with(&Options::default(), NO_SOCKETS, &[]);
    let veth = bed.lab.veth(&key(WEB_A)).unwrap();
    assert!(has_short_cut(&bed, &veth));
    tc(&bed, &format!("qdisc replace dev {veth} clsact"));
    add_anothers(&bed, &veth, "ingress", 7);
    eventually("the short cut to spare the filter", || !has_short_cut(&bed, &veth));
}
