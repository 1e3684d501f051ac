//! Finds where each value of kustomize's output was written: in a resource, or in a patch of it.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_model::Location;

use super::kustomization::{Layer, Plan};
use super::paths::absolute;
use crate::files::Source;
use crate::places::Places;
use crate::syntax::{Body, Doc};

/// A text that may have given a value.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    doc: &'a Doc,
    file: &'a Arc<str>,
    /// The lines of the file before the text, for a patch that is written in a kustomization.
    offset: u32,
}

impl Candidate<'_> {
    fn at(self, line: u32) -> Location {
        Location::new(self.file.clone(), line + self.offset)
    }
}

/// A patch, in the shape of the object that it changes.
struct Patch {
    doc: Doc,
    file: Arc<str>,
    offset: u32,
    kind: Option<String>,
    name: Option<String>,
}

pub(super) fn trace(
    text: &str,
    folder: &Path,
    plan: &Plan,
    sources: &BTreeMap<PathBuf, Source>,
    places: &mut Places,
) {
    let patches = Vec::from_iter(plan.layers.iter().flat_map(|it| patches(it, sources)));
    let mut parsed = HashMap::new();
    for object in Doc::objects(text) {
        let annotations = object.at("metadata.annotations");
        let origin = annotations.and_then(|it| it.get("config.kubernetes.io/origin")?.text());
        let origin = Doc::objects(origin.unwrap_or_default());
        let path = origin.first().and_then(|it| it.text_at("path")).unwrap_or_default();
        let Some(source) = sources.get(&absolute(&folder.join(path))) else { continue };
        let written = parsed.entry(&source.name).or_insert_with(|| by_identity(&source.text));
        let Some(original) = original(&object, written) else { continue };

        let names = [&object, original].map(|it| it.text_at("metadata.name").unwrap_or_default());
        let applies = |patch: &&Patch| {
            // A layer between the two may have added a prefix of its own.
            let is_named = |name: &str| {
                names[0].contains(name) && name.contains(names[1]) || name.contains(['*', '|', '('])
            };
            patch.kind.as_deref().is_none_or(|it| object.text_at("kind") == Some(it))
                && patch.name.as_deref().is_none_or(is_named)
        };
        let patches = patches.iter().rev().filter(applies);
        let patches =
            patches.map(|it| Candidate { doc: &it.doc, file: &it.file, offset: it.offset });
        let original = Candidate { doc: original, file: &source.name, offset: 0 };
        let place = original.at(original.doc.line);
        places.set(object.line, true, place.clone());
        align(&object, &Vec::from_iter(patches.chain([original])), &place, places);
    }
}

/// The objects of a text, by name.
fn by_identity(text: &str) -> HashMap<String, Vec<Doc>> {
    let mut all = HashMap::<_, Vec<_>>::new();
    for doc in Doc::objects(text) {
        all.entry(doc.text_at("metadata.name").unwrap_or_default().to_owned())
            .or_default()
            .push(doc);
    }
    all
}

/// The one of its kind with the longest name that is a part of its own, since kustomize adds
/// prefixes and suffixes. One that was renamed is taken to be the first of its kind.
fn original<'a>(object: &Doc, written: &'a HashMap<String, Vec<Doc>>) -> Option<&'a Doc> {
    let name = object.text_at("metadata.name").unwrap_or_default();
    let is_kind = |it: &&Doc| it.text_at("kind") == object.text_at("kind");
    let rank = |it: &&Doc| {
        let own = it.text_at("metadata.name").filter(|it| name.contains(it)).map(str::len);
        let is_home = it.text_at("metadata.namespace") == object.text_at("metadata.namespace");
        (own, is_home, std::cmp::Reverse(it.line))
    };
    let exact = written.get(name).and_then(|all| all.iter().filter(is_kind).max_by_key(rank));
    exact.or_else(|| written.values().flatten().filter(is_kind).max_by_key(rank))
}

/// `candidates` begin with the last patch, and end with the resource.
fn align(value: &Doc, candidates: &[Candidate<'_>], parent: &Location, places: &mut Places) {
    let same = candidates.iter().find(|it| it.doc.digest == value.digest);
    let best = same.or(candidates.last());
    let place = best.map_or(parent.clone(), |it| it.at(it.doc.line));
    places.set(value.line, value.text().is_none(), place.clone());
    let candidates = same.map_or(candidates, std::slice::from_ref);

    for (key, child) in value.entries() {
        let found =
            candidates.iter().filter_map(|it| Some(Candidate { doc: it.doc.get(key)?, ..*it }));
        let found = Vec::from_iter(found);
        let best = found.iter().find(|it| it.doc.digest == child.digest).or(found.last());
        places.set(child.key_line, false, best.map_or(place.clone(), |it| it.at(it.doc.key_line)));
        align(child, &found, &place, places);
    }

    if value.items().is_empty() {
        return;
    }
    let items = || {
        candidates.iter().rev().flat_map(|it| {
            let added = it.doc.entries().iter().map(|entry| &entry.1);
            it.doc.items().iter().chain(added).rev().map(|doc| Candidate { doc, ..*it })
        })
    };
    // Where equal items repeat, the first candidate's first is the one that stays.
    let by_digest: HashMap<_, _> = items().map(|it| (it.doc.digest, it)).collect();
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for item in items() {
        item.doc.text_at("name").inspect(|&name| by_name.entry(name).or_default().insert(0, item));
    }
    for (at, item) in value.items().iter().enumerate() {
        let nth = |it: &Candidate<'_>| it.doc.items().get(at).map(|doc| doc.digest);
        let whole = candidates.iter().find(|it| it.doc.items().len() == value.items().len());
        let in_place = candidates.iter().find(|it| nth(it) == Some(item.digest));
        let found = if let Some(it) = in_place {
            Vec::from_iter(it.doc.items().get(at).map(|doc| Candidate { doc, ..*it }))
        } else if let Some(&it) = by_digest.get(&item.digest) {
            vec![it]
        } else if let Some(all) = item.text_at("name").and_then(|name| by_name.get(name)) {
            all.clone()
        } else {
            // A list with no names is replaced whole, or changed in place by JSON patches.
            let from = whole.or(candidates.last());
            let own = from.and_then(|it| Some(Candidate { doc: it.doc.items().get(at)?, ..*it }));
            let edits = candidates.iter().flat_map(|it| {
                let doc = it.doc.get(&at.to_string()).or(it.doc.get("-").filter(|_| own.is_none()));
                doc.map(|doc| Candidate { doc, ..*it })
            });
            edits.chain(own).collect()
        };
        align(item, &found, &place, places);
    }
}

fn patches(layer: &Layer, sources: &BTreeMap<PathBuf, Source>) -> Vec<Patch> {
    let mut all = Vec::new();
    let fields = ["patchesStrategicMerge", "patches", "patchesJson6902"];
    for entry in fields.iter().flat_map(|field| layer.written.items_at(field)) {
        let given = entry.get("path").or(entry.get("patch")).unwrap_or(entry);
        let text = given.text().unwrap_or_default();
        let (text, file, offset) = match sources.get(&absolute(&layer.folder.join(text))) {
            Some(source) => (source.text.as_str(), &source.name, 0),
            None => {
                let first = text.lines().next().unwrap_or_default().trim();
                let mut lines = layer
                    .source
                    .text
                    .lines()
                    .zip(0..)
                    .skip(given.key_line.saturating_sub(1) as usize);
                let found = lines.find(|(line, _)| line.contains(first));
                (text, &layer.source.name, found.map_or(given.line.saturating_sub(1), |it| it.1))
            }
        };
        for doc in Doc::parse(text).unwrap_or_default() {
            let identity = |target, own| match entry.get("target") {
                Some(it) => it.text_at(target).map(String::from),
                None => doc.text_at(own).map(String::from),
            };
            let (kind, name) = (identity("kind", "kind"), identity("name", "metadata.name"));
            let docs = match &doc.body {
                Body::List(operations) => operations.iter().filter_map(nested).collect(),
                _ => vec![doc],
            };
            let patch = |doc| Patch {
                doc,
                file: file.clone(),
                offset,
                kind: kind.clone(),
                name: name.clone(),
            };
            all.extend(docs.into_iter().map(patch));
        }
    }
    all
}

/// The value of a JSON patch's operation, inside a map for each step of its path.
fn nested(operation: &Doc) -> Option<Doc> {
    let steps = operation.text_at("path")?.rsplit('/').filter(|it| !it.is_empty()).take(100);
    Some(steps.fold(operation.get("value")?.clone(), |inner, step| {
        let key = step.replace("~1", "/").replace("~0", "~");
        Doc::new(operation.line, Body::Map(vec![(key, inner)]))
    }))
}
