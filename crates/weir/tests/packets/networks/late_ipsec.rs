//! IPsec comes to nodes whose connections are on the short cut.

use std::io::{Read, Write};
use std::time::Duration;

use weir_lab::{Preset, wait_for};
use weir_model::Key;

use crate::suite::cluster::{CLIENT_A, Cluster, Node, REMOTE};
use crate::suite::proxy::{Proxy, Running};

const CIPHER: &str = "aead rfc4106(gcm(aes)) 0x7777777777777777777777777777777777777777 128";

#[test]
fn open_connections_go_on_and_are_encrypted() {
    let cluster = Cluster::of(Preset::named("kindnet").unwrap());
    let running = Running::start(&cluster, Proxy::WeirAlways);
    let lab = &running.lab;
    let pod = lab.pod(&Key::new("default", CLIENT_A.name)).unwrap();
    let open = cluster.stacks.iter().map(|it| pod.connect(it.cluster_ip(REMOTE)).unwrap());
    let open = Vec::from_iter(open);
    let readable = |word: &[u8; 8]| {
        let tap = lab.tap_uplink(Node::A.name()).unwrap();
        for connection in &open {
            let mut echo = [0; 8];
            (&connection.stream).write_all(word).unwrap();
            (&connection.stream).read_exact(&mut echo).unwrap();
            assert_eq!(echo, *word);
        }
        tap.find(Duration::ZERO, |packet| packet.ends_with(word).then_some(())).unwrap().is_some()
    };
    assert!(readable(b"in clear"));

    for agent in lab.agents() {
        assert_ne!(agent.status().unwrap()["counters"]["flowsShortCut"], 0);
        for stack in &cluster.stacks {
            for (spi, [from, to]) in [(256, [Node::A, Node::B]), (257, [Node::B, Node::A])] {
                let ends = format!("src {} dst {} proto esp", stack.node(from), stack.node(to));
                let xfrm = |words: String| agent.host.run(&format!("ip xfrm {words}")).unwrap();
                xfrm(format!("state add {ends} spi {spi} mode tunnel {CIPHER}"));
                let direction = if from.name() == &*agent.node { "out" } else { "fwd" };
                let pool = stack.pool();
                let ports = if from == Node::A { "dport 8080" } else { "sport 8080" };
                xfrm(format!(
                    "policy add src {pool} dst {pool} proto tcp {ports} dir {direction} tmpl {ends} mode tunnel"
                ));
            }
        }
    }
    for agent in lab.agents() {
        let is_blocked =
            || Ok(agent.status()?["devices"].to_string().contains("IPsec").then_some(()));
        wait_for("the agent to notice", is_blocked).unwrap();
    }
    assert!(!readable(b"a secret"));
}
