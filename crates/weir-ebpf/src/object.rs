//! Puts the compiled object into the kernel.
//!
//! Aya's own loader would first read all the kernel's types and try out a dozen features. The programs
//! need none of that, and it would take as long as verifying them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya::maps::MapData;
use aya_obj::Object;
use aya_obj::btf::BtfFeatures;

use crate::sys::{self, Hook};

pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/weir.o"));

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Loaded {
    pub maps: BTreeMap<String, MapData>,
    /// The one for no hook is the packet path, to which the devices' hooks lead.
    pub programs: BTreeMap<Option<Hook>, OwnedFd>,
}

fn program_name(hook: Option<Hook>) -> &'static str {
    match hook {
        None => "weir_packet",
        Some(Hook::Deliver) => "weir_deliver",
        Some(Hook::Connect4) => "weir_connect4",
        Some(Hook::Connect6) => "weir_connect6",
        Some(Hook::PeerName4) => "weir_peer4",
        Some(Hook::PeerName6) => "weir_peer6",
        Some(Hook::Ingress) => "weir_ingress",
        Some(Hook::Egress) => "weir_egress",
    }
}

/// Loads the programs for `hooks`. The maps that are not `given` are made, some with chosen `sizes`.
pub fn load(
    hooks: &[Hook],
    given: BTreeMap<String, MapData>,
    sizes: &BTreeMap<&str, u32>,
) -> Result<Loaded, Failure> {
    let mut object = Object::parse(OBJECT)?;
    // Linux 6.1 knows every kind of type.
    let all = BtfFeatures::new(true, true, true, true, true, true, true, true);
    let btf = object.fixup_and_sanitize_btf(&all)?.ok_or("the object has no types")?;
    let btf = sys::load_btf(&btf.to_bytes())?;

    let definitions = std::mem::take(&mut object.maps);
    let missing = definitions.iter().filter(|(name, _)| !given.contains_key(*name));
    let mut maps = side_by_side(missing, |(name, definition)| {
        let mut definition = definition.clone();
        if let Some(&size) = sizes.get(name.as_str()) {
            definition.set_max_entries(size);
        }
        Ok((name.clone(), MapData::create(definition, name, Some(btf.as_fd()))?))
    })?;
    maps.extend(given);

    let code = object.functions.keys().map(|(section, _)| *section).collect();
    let numbered = definitions.iter().filter_map(|(name, definition)| {
        Some((name.as_str(), maps.get(name)?.fd().as_fd().as_raw_fd(), definition))
    });
    object.relocate_maps(numbered, &code)?;
    object.relocate_calls(&code)?;

    let path = hooks.contains(&Hook::Ingress).then_some(None);
    let programs = side_by_side(path.into_iter().chain(hooks.iter().copied().map(Some)), |hook| {
        let program = object.programs.get(program_name(hook)).ok_or("a program is missing")?;
        let code = object.functions.get(&program.function_key()).ok_or("a program is empty")?;
        Ok((hook, sys::load_program(code, &program.license, btf.as_fd(), hook)?))
    })?;
    Ok(Loaded { maps, programs })
}

/// Clearing the maps' memory and verifying the programs are most of an agent's start.
fn side_by_side<T: Send, K: Ord + Send, V: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<(K, V), Failure> + Sync,
) -> Result<BTreeMap<K, V>, Failure> {
    std::thread::scope(|scope| {
        let start = |item| std::thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads = Vec::from_iter(items.map(start));
        threads.into_iter().map(|thread| thread?.join().map_err(|_| "a thread failed")?).collect()
    })
}
