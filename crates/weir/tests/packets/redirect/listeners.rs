//! An override holds only while the selected pod listens on an address of the node.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::*;

#[test]
fn an_override_follows_its_listener_and_its_address() {
    scenarios(&with_no_listener(&Options::default(), &[]));
}

#[test]
fn an_override_follows_them_on_a_bridge_under_systemd() {
    // The world answers an outside client directly, so to the node that flow would look invalid.
    let bed = with_no_listener(&Options { drop_invalid: false, ..unusual() }, SLOW);
    let cgroup = bed.pod(HOST_A).run("cat /proc/self/cgroup").unwrap();
    assert!(cgroup.contains("/kubepods.slice/"), "{cgroup}");
    scenarios(&bed);
}

fn scenarios(bed: &Bed) {
    let listeners = a_backend_that_listens_late_begins_to_receive(bed);
    only_flows_that_start_on_the_node_are_redirected(bed);
    the_redirect_goes_and_comes_with_the_address(bed);
    a_dummy_that_names_anothers_listener_gets_no_redirect(bed);
    close(bed, listeners);
    a_wildcard_counts_if_the_kernel_would_pick_it(bed);
}

fn a_backend_that_listens_late_begins_to_receive(bed: &Bed) -> Vec<Listener> {
    lands(bed, &LOCALS, front(), &[untouched(front())]);
    says(bed, "nothing listens on 169.254.77.252:988");
    let listeners = listen(bed, HOST_A, &at_back(), false);
    soon_lands(bed, &LOCALS, front(), &[by(HOST_A, back())]);
    for (client, family) in cross(LOCALS, Family::ALL) {
        let (target, host) = (front().at(family), bed.host(client, front().at(family)));
        let connection = host.connect(target).unwrap();
        connection.echo(1 << 20).unwrap();
        // A metadata server tells its callers apart by their addresses.
        assert_eq!(connection.report.peer.ip(), host.address(family).unwrap());
        assert_eq!(connection.stream.peer_addr().unwrap(), target);
        let report = host.udp(target).unwrap().echo(5000, weir_lab::PATIENCE).unwrap();
        assert_eq!(report.local, back().at(family));
    }
    listeners
}

fn only_flows_that_start_on_the_node_are_redirected(bed: &Bed) {
    lands(bed, &[OTHER, HOST_A].map(Client::Pod), front(), &[by(HOST_A, back())]);
    let others = [Client::Outside(office(1), A), Client::Pod(CLIENT_B), Client::Node(B)];
    lands(bed, &others, front(), &[untouched(front())]);
}

fn the_redirect_goes_and_comes_with_the_address(bed: &Bed) {
    let change = |verb: &str| {
        for address in at_back() {
            bed.node(A).run(&format!("ip addr {verb} {} dev lo", address.ip())).unwrap();
        }
    };
    change("del");
    soon_lands(bed, &LOCALS, front(), &[untouched(front())]);
    says(bed, "169.254.77.252 is not an address of the node");
    change("add");
    soon_lands(bed, &LOCALS, front(), &[by(HOST_A, back())]);
}

fn a_dummy_that_names_anothers_listener_gets_no_redirect(bed: &Bed) {
    let (lure, honest) = (Spot(front().0, 81), scene(&[]).with(from_address(front(), "server")));
    bed.tell(&honest.with(from_address(lure, "dummy")));
    lands(bed, &LOCALS, lure, &[untouched(lure)]);
    says(bed, "does not belong to pod default/other");
    lands(bed, &LOCALS, front(), &[by(HOST_A, back())]);
    bed.tell(&honest);
}

fn a_wildcard_counts_if_the_kernel_would_pick_it(bed: &Bed) {
    let [v4, v6]: [SocketAddr; 2] =
        [(Ipv4Addr::UNSPECIFIED, OWN_PORT).into(), (Ipv6Addr::UNSPECIFIED, OWN_PORT).into()];
    soon_lands(bed, &LOCALS, front(), &[untouched(front())]);
    let dual_stack = listen(bed, HOST_A, &[v6], true);
    soon_lands(bed, &LOCALS, front(), &[by(HOST_A, back())]);

    let closer = listen(bed, OTHER, &at_back(), true);
    soon_lands(bed, &LOCALS, front(), &[untouched(front())]);
    close(bed, (dual_stack, closer));

    let _listeners = listen(bed, HOST_A, &[v4, back().at(Family::V6)], false);
    soon_lands(bed, &LOCALS, front(), &[by(HOST_A, back())]);
}
