//! The watcher sees changes to rules, and nothing else.

use std::net::UdpSocket;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::*;
use crate::Watcher;

#[test]
fn each_change_is_seen_once_and_counting_is_none() {
    for tool in IPTABLES {
        sealed(|| {
            let mut watcher = Watcher::new().unwrap();
            assert!(!watcher.has_changed());
            for change in [
                "-A OUTPUT -p udp -j ACCEPT",
                "-A FORWARD -j ACCEPT",
                "-R FORWARD 1 -j DROP",
                "-P FORWARD DROP",
            ] {
                tool.load(change);
                let readable =
                    poll(&mut [PollFd::new(watcher.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
                assert_eq!(readable == Ok(1), tool.0.ends_with("nft"), "{change}, by {tool:?}");
                assert_eq!(
                    [watcher.has_changed(), watcher.has_changed()],
                    [true, false],
                    "{change}, by {tool:?}"
                );
            }

            run("ip", &["link", "set", "lo", "up"], "");
            let socket = UdpSocket::bind((tool.spell("$LOOPBACK"), 0)).unwrap();
            socket.send_to(b"", socket.local_addr().unwrap()).unwrap();
            assert!(tool.save().contains("[1:"), "{}", tool.save());
            assert!(!watcher.has_changed(), "{tool:?}");
        });
    }
}

#[test]
fn a_change_of_equal_size_in_a_large_legacy_table_is_seen_within_a_few_calls() {
    sealed(|| {
        IPTABLES[2].load(&"-A FORWARD -j ACCEPT\n".repeat(3000));
        let mut watcher = Watcher::new().unwrap();
        IPTABLES[2].load("-R FORWARD 1 -j DROP");
        assert_eq!((0..4).filter(|_| watcher.has_changed()).count(), 1);
    });
}

#[test]
fn an_element_is_a_change_in_any_table_but_weirs() {
    sealed(|| {
        let nft = |script: String| run("nft", &["-f", "-"], &script);
        for (table, is_seen) in [("weir", false), ("other", true)] {
            nft(format!("table inet {table} {{ set s {{ type inet_service; }}; }}"));
            let mut watcher = Watcher::new().unwrap();
            for verb in ["add", "delete"] {
                nft(format!("{verb} element inet {table} s {{ 80 }}"));
                assert_eq!(watcher.has_changed(), is_seen, "{verb} in {table}");
            }
        }
    });
}
