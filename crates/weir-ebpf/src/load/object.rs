//! Puts the compiled object into the kernel.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use aya::maps::{Map, MapData};
use aya::programs::{self, ProgramError};
use aya::{EbpfLoader, VerifierLogLevel};
use aya_obj::Object;

use crate::sys::Hook;

pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/weir.o"));

/// An error from aya or the kernel while loading.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The kernel's refusal of one program.
#[derive(Debug, thiserror::Error)]
#[error("{program}")]
struct Refused {
    program: &'static str,
    source: ProgramError,
}

/// The object's maps and programs, once they are in the kernel.
pub struct Loaded {
    pub maps: BTreeMap<String, MapData>,
    pub programs: BTreeMap<Program, OwnedFd>,
}

/// One of the object's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    At(Hook),
    /// The devices' hooks lead to it.
    PacketPath,
    /// The agent runs it to change a flow.
    Task,
}

impl Program {
    fn name(self) -> &'static str {
        match self {
            Self::PacketPath => "weir_packet",
            Self::Task => "weir_task",
            Self::At(Hook::Deliver) => "weir_deliver",
            Self::At(Hook::Connect4) => "weir_connect4",
            Self::At(Hook::Connect6) => "weir_connect6",
            Self::At(Hook::PeerName4) => "weir_peer4",
            Self::At(Hook::PeerName6) => "weir_peer6",
            Self::At(Hook::Ingress) => "weir_ingress",
            Self::At(Hook::Egress) => "weir_egress",
        }
    }
}

pub fn parse() -> Result<Object, Failure> {
    Ok(Object::parse(OBJECT)?)
}

/// Loads the programs for `hooks`, and makes the maps that are not `pinned`, as large as in `sized`.
pub fn load(
    sized: &Object,
    hooks: &[Hook],
    pinned: &BTreeMap<String, PathBuf>,
) -> Result<Loaded, Failure> {
    let max_flows = sized.maps.get("flows").ok_or("a map is missing")?.max_entries();
    let former = pinned.get("former_flows").map(|path| MapData::from_pin(path)?.info());
    let former_size = former.transpose()?.map(|info| info.value_size());
    let mut loader = EbpfLoader::new();
    // The programs use none of the kernel's types. The verifier's reason is logged at any level.
    loader.btf(None).verifier_log_level(VerifierLogLevel::STATS);
    loader.override_global("max_flows", &max_flows, true);
    if let Some(size) = &former_size {
        loader.override_global("former_flow_size", size, true);
    }
    for (name, map) in &sized.maps {
        loader.map_max_entries(name, map.max_entries());
    }
    for (name, path) in pinned {
        loader.map_pin_path(name, path);
    }
    let mut object = loader.load(OBJECT)?;

    let wanted = hooks.iter().copied().map(Program::At).chain([Program::PacketPath, Program::Task]);
    let wanted = BTreeMap::from_iter(wanted.map(|which| (which.name(), which)));
    // Verifying the programs is most of an agent's start, so each has a thread.
    let programs = std::thread::scope(|scope| {
        let start = |(name, program)| {
            let which = *wanted.get(name)?;
            Some((
                which,
                std::thread::Builder::new().spawn_scoped(scope, move || verify(which, program)),
            ))
        };
        let threads = Vec::from_iter(object.programs_mut().filter_map(start));
        let results = threads
            .into_iter()
            .map(|(which, thread)| Ok((which, thread?.join().map_err(|_| "a thread failed")??)));
        results.collect::<Result<_, Failure>>()
    })?;
    let maps =
        sized.maps.keys().filter_map(|name| Some((name.clone(), data(object.take_map(name)?)?)));
    Ok(Loaded { maps: maps.collect(), programs })
}

fn verify(which: Program, program: &mut programs::Program) -> Result<OwnedFd, Failure> {
    let attempt = || match program {
        programs::Program::SchedClassifier(program) => program.load(),
        programs::Program::CgroupSkb(program) => program.load(),
        programs::Program::CgroupSockAddr(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    let outcome = std::iter::repeat_with(attempt).take(5).find(|it| !is_interrupted(it));
    let outcome = outcome.ok_or("signals kept interrupting the verifier")?;
    outcome.map_err(|source| Refused { program: which.name(), source })?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

/// A signal, or a freeze of the cgroup, makes the verifier give up with EAGAIN.
fn is_interrupted(outcome: &Result<(), ProgramError>) -> bool {
    let Err(ProgramError::LoadError { io_error, .. }) = outcome else { return false };
    io_error.kind() == io::ErrorKind::WouldBlock
}

/// A map of any type that the object has.
fn data(map: Map) -> Option<MapData> {
    match map {
        Map::Array(data)
        | Map::HashMap(data)
        | Map::LpmTrie(data)
        | Map::LruHashMap(data)
        | Map::PerCpuArray(data)
        | Map::ProgramArray(data)
        | Map::RingBuf(data)
        | Map::SkStorage(data) => Some(data),
        _ => None,
    }
}
