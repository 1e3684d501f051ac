//! Rules are written by the real tools, each time in a new network namespace. That needs root.

mod accepts;
mod damage;
mod obstacles;
mod translation;
mod watching;

use std::io::Write;
use std::process::{Command, Output, Stdio};

use nix::sched::{CloneFlags, unshare};
use weir_model::Family;
use weir_plan::netfilter::{Ruleset, Traffic};

/// The words that rules use for addresses, and what they stand for in each family.
const WORDS: [(&str, [&str; 2]); 9] = [
    ("$PODS", ["10.244.0.0/16", "fd00:10:244::/56"]),
    ("$HERE", ["10.244.1.0/24", "fd00:10:244:1::/64"]),
    ("$THERE", ["10.244.2.0/24", "fd00:10:244:2::/64"]),
    ("$POD", ["10.244.1.5", "fd00:10:244:1::5"]),
    ("$NODE", ["192.168.0.1", "fd00:1::1"]),
    ("$DNS", ["10.96.0.10", "fd00:10:96::a"]),
    ("$MULTICAST", ["224.0.0.0/4", "ff00::/8"]),
    ("$LOOPBACK", ["127.0.0.1", "::1"]),
    ("$IP", ["ip", "ip6"]),
];

/// A program that writes rules, and the family that it is used for.
#[derive(Clone, Copy, Debug)]
struct Tool(&'static str, Family);

const IPTABLES: [Tool; 4] = [
    Tool("iptables-nft", Family::V4),
    Tool("ip6tables-nft", Family::V6),
    Tool("iptables-legacy", Family::V4),
    Tool("ip6tables-legacy", Family::V6),
];
const NFT: [Tool; 2] = [Tool("nft", Family::V4), Tool("nft", Family::V6)];

impl Tool {
    fn spell(self, text: &str) -> String {
        let replace = |text: String, (word, meanings): &(&str, [&str; 2])| {
            text.replace(word, meanings[self.1 as usize])
        };
        WORDS.iter().fold(text.to_owned(), replace)
    }

    /// For iptables, a line is a command, or `*TABLE` to leave the filter table for another.
    fn load(self, rules: &str) {
        let rules = self.spell(rules);
        if self.0 == "nft" {
            run("nft", &["-f", "-"], &rules);
            return;
        }
        let lines = Vec::from_iter(rules.lines().map(str::trim));
        let script = format!("*filter\n{}\nCOMMIT\n", lines.join("\n").replace('*', "COMMIT\n*"));
        run(&format!("{}-restore", self.0), &["--noflush", "--counters"], &script);
    }

    /// What Weir reads in a namespace that has only these rules.
    fn read(self, rules: &str) -> Ruleset {
        sealed(|| {
            self.load(rules);
            crate::read().unwrap()
        })
    }

    /// All its rules, with their counters.
    fn save(self) -> String {
        let output = match self.0 {
            "nft" => run("nft", &["list", "ruleset"], ""),
            name => run(&format!("{name}-save"), &["--counters"], ""),
        };
        let text = String::from_utf8(output.stdout).unwrap();
        let is_time =
            |line: &&str| line.starts_with("# Generated") || line.starts_with("# Completed");
        text.lines().filter(|line| !is_time(line)).map(|line| format!("{line}\n")).collect()
    }
}

/// Runs `work` on a thread in a new network namespace.
fn sealed<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let thread = || {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        work()
    };
    std::thread::scope(|scope| scope.spawn(thread).join())
        .unwrap_or_else(|it| std::panic::resume_unwind(it))
}

fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run(program: &str, arguments: &[&str], input: &str) -> Output {
    // The machine's own lock would make the tests wait for each other.
    let lock = tempfile::NamedTempFile::new().unwrap();
    let mut child =
        command(program).args(arguments).env("XTABLES_LOCKFILE", lock.path()).spawn().unwrap();
    // If it stops reading, its exit status says why.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "{program}: {}\n{input}",
        String::from_utf8_lossy(&output.stderr)
    );
    output
}

/// What the words in `text` stand for, in both families.
fn both<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> Vec<T> {
    let spelt = NFT.map(|tool| tool.spell(text)).join(" ");
    spelt.split(' ').map(|word| word.parse().unwrap()).collect()
}

fn traffic() -> Traffic {
    Traffic {
        pod_ranges: both("$PODS"),
        local_pods: both("$HERE"),
        local_addresses: both("$NODE $DNS"),
    }
}

/// An inet table with one base chain, called `c`.
fn inet(base: &str, rules: &str) -> String {
    format!("table inet t {{\nchain c {{\ntype {base}\n{rules}\n}}\n}}\n")
}

const FLANNEL: &str = "
    -N FLANNEL-FWD
    -A FORWARD -m comment --comment flanneld -j FLANNEL-FWD
    -A FLANNEL-FWD -s $PODS -j ACCEPT
    -A FLANNEL-FWD -d $PODS -j ACCEPT
    *nat
    -N FLANNEL-POSTRTG
    -A POSTROUTING -m comment --comment flanneld -j FLANNEL-POSTRTG
    -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
    -A FLANNEL-POSTRTG -s $HERE -d $PODS -j RETURN
    -A FLANNEL-POSTRTG -s $PODS -d $HERE -j RETURN
    -A FLANNEL-POSTRTG ! -s $PODS -d $HERE -j RETURN
    -A FLANNEL-POSTRTG -s $PODS ! -d $MULTICAST -j MASQUERADE --random-fully
    -A FLANNEL-POSTRTG ! -s $PODS -d $PODS -j MASQUERADE --random-fully
    *filter";

const FLANNEL_NFT: &str = "
    table $IP flannel {
        chain forward {
            type filter hook forward priority filter
            $IP saddr $PODS accept
            $IP daddr $PODS accept
        }
        chain postrtg {
            type nat hook postrouting priority srcnat
            meta mark 0x4000 return
            $IP saddr $HERE $IP daddr $PODS return
            $IP saddr $PODS $IP daddr $HERE return
            $IP saddr != $HERE $IP daddr $PODS return
            $IP saddr $PODS $IP daddr != $MULTICAST masquerade fully-random
            $IP saddr != $PODS $IP daddr $PODS masquerade fully-random
        }
    }";

/// ip-masq-agent's differ only in their names.
const KINDNET: &str = "
    *nat
    -N KIND-MASQ-AGENT
    -A POSTROUTING -m addrtype ! --dst-type LOCAL -j KIND-MASQ-AGENT
    -A KIND-MASQ-AGENT -d $PODS -j RETURN
    -A KIND-MASQ-AGENT -j MASQUERADE";

const PORTMAP: &str = "
    *nat
    -N CNI-HOSTPORT-DNAT
    -N CNI-HOSTPORT-MASQ
    -N CNI-HOSTPORT-SETMARK
    -N CNI-DN-1
    -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
    -A OUTPUT -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
    -A POSTROUTING -j CNI-HOSTPORT-MASQ
    -A CNI-HOSTPORT-DNAT -p tcp -m multiport --dports 8080,9000:9010 -j CNI-DN-1
    -A CNI-DN-1 -s $HERE -p tcp --dport 8080 -j CNI-HOSTPORT-SETMARK
    -A CNI-DN-1 -p tcp --dport 8080 -j DNAT --to-destination $POD
    -A CNI-HOSTPORT-SETMARK -j MARK --set-xmark 0x2000/0x2000
    -A CNI-HOSTPORT-MASQ -m mark --mark 0x2000/0x2000 -j MASQUERADE";

const KUBELET: &str = "
    -N KUBE-FIREWALL
    -N KUBE-KUBELET-CANARY
    -A INPUT -j KUBE-FIREWALL
    -A OUTPUT -j KUBE-FIREWALL
    -A KUBE-FIREWALL ! -s $LOOPBACK -d $LOOPBACK -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
    *mangle
    -N KUBE-IPTABLES-HINT
    -N KUBE-KUBELET-CANARY";

/// The bridge and ptp plugins' `ipMasq`.
const IP_MASQ: &str = "
    *nat
    -N CNI-1
    -A POSTROUTING -s $POD -m comment --comment pod -j CNI-1
    -A CNI-1 -d $HERE -j ACCEPT
    -A CNI-1 ! -d $MULTICAST -j MASQUERADE";

const IP_MASQ_NFT: &str = "
    table inet cni_plugins_masquerade {
        chain masq_checks {
            $IP saddr == $POD $IP daddr != $HERE masquerade
        }
        chain postrouting {
            type nat hook postrouting priority srcnat
            $IP daddr == $MULTICAST return
            goto masq_checks
        }
    }";

const NODE_LOCAL_DNS: &str = "
    -A INPUT -d $DNS -p udp --dport 53 -j ACCEPT
    *raw
    -A PREROUTING -d $DNS -p udp --dport 53 -j NOTRACK
    -A PREROUTING -d $DNS -p tcp --dport 53 -j CT --notrack
    -A OUTPUT -d $DNS -p udp --dport 53 -j NOTRACK
    -A OUTPUT -d $DNS -p tcp --dport 8080 -j NOTRACK
    -A OUTPUT -s $DNS -p udp --sport 53 -j NOTRACK";

/// Calico's, with `cpu` in place of its sets: Weir can decide neither.
const CALICO: &str = "
    *raw
    -N cali-PREROUTING
    -I PREROUTING -j cali-PREROUTING
    -A cali-PREROUTING -j MARK --set-xmark 0x0/0xf0000
    -A cali-PREROUTING -i cali+ -j MARK --set-xmark 0x40000/0x40000
    -A cali-PREROUTING -m mark --mark 0x40000/0x40000 -m rpfilter --validmark --invert -j DROP
    -A cali-PREROUTING -m mark --mark 0x10000/0x10000 -j ACCEPT
    *nat
    -N cali-nat-outgoing
    -A POSTROUTING -j cali-nat-outgoing
    -A cali-nat-outgoing -m cpu --cpu 0 -j MASQUERADE";
