//! Loads the programs over the maps that an earlier agent pinned, or over new ones.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use aya::maps::{Map, MapData, RingBuf};
use aya::programs::{Program, ProgramError};
use aya::{EbpfLoader, VerifierLogLevel};
use bytemuck::Pod;

use crate::error::{Doing, Error};
use crate::options::Limits;
use crate::sys::{self, Hook, RawMap};
use crate::table::Table;

pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/weir.o"));

/// The maps that outlive the agent, and the size of each whose size can be chosen.
fn pinned(limits: &Limits) -> [(&'static str, Option<u32>); 21] {
    [
        ("settings", None),
        ("devices", None),
        ("pods", None),
        ("addresses", Some(limits.frontends)),
        ("frontends", Some(limits.frontends)),
        ("backends", Some(limits.backends)),
        ("members", Some(limits.backends)),
        ("ranges", Some(limits.ranges)),
        ("generation", None),
        ("subjects", None),
        ("peers", Some(limits.policy_peers)),
        ("regions", Some(limits.policy_peers)),
        ("rules", Some(limits.policy_rules)),
        ("flows", Some(limits.flows)),
        ("aliases", Some(limits.flows.saturating_mul(2))),
        ("seats", Some(3 * limits.seats())),
        ("next_seat", None),
        ("next_port", None),
        ("affinity", Some(limits.seats().max(1024))),
        ("dialled", None),
        ("events", None),
    ]
}

/// Maps whose entries name each other's. If one of a group is made anew then all are, so that the old
/// programs go on with a whole set until they are replaced.
const GROUPS: [&[&str]; 2] = [
    &["addresses", "frontends", "backends", "members", "ranges"],
    &["generation", "subjects", "peers", "regions", "rules"],
];

fn program_name(hook: Hook) -> &'static str {
    match hook {
        Hook::Deliver => "weir_deliver",
        Hook::Connect4 => "weir_connect4",
        Hook::Connect6 => "weir_connect6",
        Hook::PeerName4 => "weir_peer4",
        Hook::PeerName6 => "weir_peer6",
        Hook::Ingress => "weir_ingress",
        Hook::Egress => "weir_egress",
    }
}

fn verify(program: &mut Program) -> Result<(), ProgramError> {
    match program {
        Program::SchedClassifier(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        Program::CgroupSkb(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

pub struct Maps {
    object: aya::Ebpf,
    dir: PathBuf,
    /// Those that are not pinned yet, each with the pinned map of another size that it replaces.
    new: BTreeMap<&'static str, Option<RawMap>>,
}

impl Maps {
    /// Changes nothing that is pinned in `dir`.
    pub fn load(dir: &Path, limits: &Limits, hooks: &[Hook]) -> Result<Self, Error> {
        let mut loader = EbpfLoader::new();
        // The programs read no kernel structures.
        loader.btf(None).verifier_log_level(VerifierLogLevel::STATS);
        let (mut kept, mut new) = (Vec::new(), BTreeMap::new());
        for (name, size) in pinned(limits) {
            if let Some(size) = size {
                loader.map_max_entries(name, size);
            }
            let path = dir.join(name);
            let open = || RawMap::new(MapData::from_pin(&path).map_err(io::Error::other)?);
            match path
                .exists()
                .then(open)
                .transpose()
                .doing(|| format!("open {}", path.display()))?
            {
                Some(old) if size.is_none_or(|size| size == old.limit) => kept.push(name),
                old => new.extend([(name, old)]),
            }
        }
        for name in kept {
            let group = GROUPS.into_iter().filter(|group| group.contains(&name));
            if group.flatten().any(|other| new.contains_key(other)) {
                new.insert(name, None);
            } else {
                loader.map_pin_path(name, dir.join(name));
            }
        }

        let mut object = loader.load(OBJECT).map_err(|error| Error::Load(error.into()))?;
        // Verifying takes most of the start, so the programs go side by side.
        let wanted = object
            .programs_mut()
            .filter(|(name, _)| hooks.iter().any(|&hook| program_name(hook) == *name));
        std::thread::scope(|scope| {
            let loads: Vec<_> =
                wanted.map(|(_, program)| scope.spawn(|| verify(program))).collect();
            loads
                .into_iter()
                .try_for_each(|load| load.join().unwrap_or(Err(ProgramError::NotLoaded)))
        })
        .map_err(|error| Error::Load(error.into()))?;
        Ok(Self { object, dir: dir.into(), new })
    }

    pub fn program(&self, hook: Hook) -> io::Result<BorrowedFd<'_>> {
        let program = self.object.program(program_name(hook)).ok_or(io::ErrorKind::NotFound)?;
        Ok(program.fd().map_err(io::Error::other)?.as_fd())
    }

    pub fn raw(&self, name: &str) -> Result<RawMap, Error> {
        let open = || match self.object.map(name) {
            Some(
                Map::Array(map)
                | Map::PerCpuArray(map)
                | Map::HashMap(map)
                | Map::LruHashMap(map)
                | Map::LpmTrie(map)
                | Map::SkStorage(map),
            ) => RawMap::new(
                MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)
                    .map_err(io::Error::other)?,
            ),
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        open().doing(|| format!("open the map `{name}`"))
    }

    pub fn take_observations(&mut self) -> Result<RingBuf<MapData>, Error> {
        let map =
            self.object.take_map("observations").ok_or(io::Error::from(io::ErrorKind::NotFound));
        map.and_then(|map| RingBuf::try_from(map).map_err(io::Error::other))
            .doing(|| "open the map `observations`".into())
    }

    pub fn table<K: Pod + Eq + Hash, V: Pod + PartialEq>(
        &self,
        name: &'static str,
    ) -> Result<Table<K, V>, Error> {
        Table::new(name, self.raw(name)?)
    }

    /// Pins the new maps. One that replaces a map of another size first takes what fits of its flows.
    pub fn pin(&mut self) -> Result<(), Error> {
        while let Some((&name, old)) = self.new.first_key_value() {
            let map = self.raw(name)?;
            let (path, beside) = (self.dir.join(name), self.dir.join(format!("{name}-new")));
            let pin = || {
                std::fs::create_dir_all(&self.dir)?;
                if let Some(old) =
                    old.as_ref().filter(|_| ["flows", "aliases", "affinity"].contains(&name))
                {
                    old.read_all(|key, value| drop(map.change(key, Some(value))))?;
                }
                // Left by an agent that was killed between the next two steps, if at all.
                let _ = std::fs::remove_file(&beside);
                sys::pin(map.fd(), &beside)?;
                std::fs::rename(&beside, &path)
            };
            pin().doing(|| format!("pin {}", path.display()))?;
            self.new.remove(name);
        }
        Ok(())
    }
}
