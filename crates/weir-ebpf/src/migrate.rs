//! What an agent takes over from the maps that an earlier one pinned, in its layout or an older one.
//!
//! A map whose form and size are right is used as it is. Of any other, the programs' own entries are
//! carried over, and the agent's are written anew. Old maps stay pinned until that is done, so an agent
//! that is killed at any point leaves the next all that it needs.

use std::io;
use std::path::{Path, PathBuf};

use aya::maps::MapData;

use crate::error::{Doing, Error};
use crate::layout::Flow;
use crate::pins::entries;
use crate::sys::RawMap;

/// The maps whose entries no plan can give again.
pub const CARRIED: [&str; 3] = ["flows", "aliases", "affinity"];

/// In a pin's name, between that of its map and an id.
const FORMER: &str = "-former-";

/// Rewrites a key and a value in place.
pub type Conversion = fn(&mut Vec<u8>, &mut Vec<u8>);

/// A map whose entries have another form from `layout` on.
pub struct Change {
    pub layout: u32,
    pub map: &'static str,
    /// Never called unless the map is [`CARRIED`].
    pub convert: Conversion,
}

/// A pinned map.
pub struct Found {
    pub map: RawMap,
    pub path: PathBuf,
    /// Oldest first.
    conversions: Vec<Conversion>,
}

/// Every pin of the map `name`, the newest first. `folders` are by layout, the newest first.
pub fn find(
    name: &str,
    folders: &[(u32, PathBuf)],
    changes: &[Change],
) -> Result<Vec<Found>, Error> {
    let mut found = Vec::new();
    for (layout, folder) in folders {
        let mut paths = entries(folder)?;
        paths.retain(|path| file_name(path).split(FORMER).next() == Some(name));
        paths.sort();
        for path in paths {
            let open = || RawMap::new(MapData::from_pin(&path).map_err(io::Error::other)?);
            let map = open().doing(|| format!("open {}", path.display()))?;
            let since = changes.iter().filter(|it| it.map == name && it.layout > *layout);
            found.push(Found { map, path, conversions: since.map(|it| it.convert).collect() });
        }
    }
    Ok(found)
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

impl Found {
    /// Whether today's programs can read it.
    pub fn has_our_form(&self) -> bool {
        self.conversions.is_empty()
    }

    /// Whether it was on its way out already.
    pub fn is_former(&self) -> bool {
        file_name(&self.path).contains(FORMER)
    }

    /// Gives it a second pin, so that its own can go to the map that replaces it.
    pub fn step_aside(&mut self) -> io::Result<()> {
        if !self.is_former() {
            let name = format!("{}{FORMER}{}", file_name(&self.path), self.map.id);
            let aside = self.path.with_file_name(name);
            if !aside.exists() {
                crate::sys::pin(self.map.fd(), &aside)?;
            }
            self.path = aside;
        }
        Ok(())
    }

    /// A program that has looked in it holds on to it, and so would to its entries.
    pub fn empty(&self) -> io::Result<()> {
        // An entry that cannot be deleted has gone already.
        self.map.read_all(|key, _| drop(self.map.change(key, None)))
    }

    /// Adds the entries that `to`, the map `name`, lacks or has an earlier state of. Some may not fit.
    pub fn carry(&self, name: &str, to: &RawMap) -> io::Result<()> {
        let mut outcome = Ok(());
        self.map.read_all(|key, value| {
            let (mut key, mut value) = (key.to_vec(), value.to_vec());
            self.conversions.iter().for_each(|convert| convert(&mut key, &mut value));
            let replace = name == "flows"
                && to.get(&key).is_ok_and(|ours| ours.is_some_and(|ours| is_behind(&ours, &value)));
            if let Err(error) = to.put(&key, &value, replace)
                && !matches!(error.raw_os_error(), Some(libc::EEXIST | libc::E2BIG))
            {
                outcome = Err(error);
            }
        })?;
        outcome
    }
}

/// Whether a flow has gone on in the former map since it was copied.
fn is_behind(copy: &[u8], original: &[u8]) -> bool {
    let [Ok(copy), Ok(original)] = [copy, original].map(bytemuck::try_pod_read_unaligned::<Flow>)
    else {
        return false;
    };
    (copy.opened, copy.stage, copy.expires) < (original.opened, original.stage, original.expires)
        && copy.client_fin | copy.server_fin | copy.reset == 0
}
