//! The names by which other proxies and policy engines show on a node.

use std::collections::BTreeSet;
use std::io;

use weir_netlink::Netlink;

const NFT_GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;

/// Of its links, and of the tables and chains of nftables, which are also those of iptables-nft.
pub fn marks() -> io::Result<BTreeSet<String>> {
    let links = super::scan()?.links.into_values().map(|link| link.name);
    let chains = Netlink::open(libc::NETLINK_NETFILTER)
        .and_then(|netlink| netlink.list(NFT_GET_CHAINS, &[0; 4], &[]));
    let chains = match chains {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
        // Any other failure is a kernel without nftables.
        chains => chains.unwrap_or_default(),
    };
    let names = chains.iter().flat_map(|chain| {
        [NFTA_CHAIN_TABLE, NFTA_CHAIN_NAME].map(|kind| chain.attributes().text(kind))
    });
    Ok(links.chain(names).collect())
}
