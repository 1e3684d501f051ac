//! What the user can tell the checks.

use std::net::IpAddr;
use std::str::FromStr;

use weir_model::Key;

/// The facts about a cluster that its manifests may not show.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// `None` recognises the usual ones.
    pub dns: Option<DnsServer>,
}

/// Where pods send their DNS queries. It parses from `NAMESPACE/NAME` or an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DnsServer {
    Service(Key),
    Address(IpAddr),
}

impl FromStr for DnsServer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_label = |part: &str| {
            let is_fit = |it: u8| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-');
            !part.is_empty() && part.bytes().all(is_fit)
        };
        match (text.parse::<IpAddr>(), text.split_once('/')) {
            (Ok(address), _) => Ok(Self::Address(address.to_canonical())),
            (_, Some((namespace, name))) if is_label(namespace) && is_label(name) => {
                Ok(Self::Service(Key::new(namespace, name)))
            }
            _ => Err(format!(
                "{text:?} is no Service and no address; write it as kube-system/kube-dns or 169.254.20.10"
            )),
        }
    }
}
