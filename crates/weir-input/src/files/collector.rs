//! Takes each object of a text from the parser, and decodes it or notes what is lost.

use std::sync::Arc;

use serde_json::json;
use weir_model::Name;

use super::contents::{Contents, MAX_ERRORS, Settings};
use super::source::Source;
use crate::decode::{self, Context, Decoded, unread};
use crate::omission::{Cause, Omission, Scope};
use crate::problem::{Culprit, Diagnostic, printable, quoted};
use crate::syntax::{Doc, Rewritten, Sink, Value};
use crate::variables::substitute;

const NO_SUBSTITUTION: &str = "kustomize.toolkit.fluxcd.io/substitute";

pub(super) struct Collector<'a> {
    source: &'a Source,
    settings: &'a Settings,
    context: Context<'a>,
    has_variables: bool,
    pub contents: Contents,
}

impl<'a> Collector<'a> {
    pub fn new(source: &'a Source, settings: &'a Settings) -> Self {
        let context = Context::new(Some(source.name.clone()), &settings.namespace)
            .rendered(source.places.as_deref(), settings.overrides_namespace);
        let has_variables = source.text.contains("${");
        Self { source, settings, context, has_variables, contents: Contents::default() }
    }

    /// Takes an object, or each of a list's. As in kubectl, whatever has `items` is a list.
    fn take(&mut self, value: Value<'_>, list: Option<Value<'_>>) {
        let mut stack = vec![(value, list)];
        while let Some((value, list)) = stack.pop() {
            let (items, list) = match value.get("items") {
                _ if self.contents.errors.len() >= MAX_ERRORS => return,
                Some(items) if items.is_list() => (items, Some(value)),
                _ if value.is_list() => (value, list),
                _ if self.has_variables && allows_substitution(value) => {
                    let rewrite = |text: &str| substitute(text, &self.settings.variables);
                    self.object(Rewritten::of(value, &rewrite).root(), list);
                    continue;
                }
                _ => {
                    self.object(value, list);
                    continue;
                }
            };
            let first = stack.len();
            stack.extend(items.children().map(|item| (item, list)));
            stack[first..].reverse();
        }
    }

    fn object(&mut self, object: Value<'_>, list: Option<Value<'_>>) {
        let (version, kind) = decode::type_of(object, list);
        let (group, kind) = (unread::group(version.unwrap_or_default()), kind.unwrap_or_default());
        let metadata = |key| decode::text(object.get("metadata")?, key);
        let namespace = metadata("namespace").filter(|_| !self.settings.overrides_namespace);
        let namespace = namespace.unwrap_or(&self.settings.namespace);
        let subject = || decode::subject(kind, namespace, metadata("name").unwrap_or_default());
        let location = || self.context.locate(object.mark(), true);
        let digest = || unread::content_digest(&Doc::of(object));
        let scope = || match decode::is_cluster_scoped(kind) {
            true if kind == "Namespace" => Scope::namespace(metadata("name").unwrap_or_default()),
            true => Scope::Everywhere,
            false => Scope::namespace(namespace),
        };
        let contents = &mut self.contents;
        contents.count += usize::from(!kind.is_empty() && object.get("metadata").is_some());

        contents.declarations.extend(self.context.declaration(object, list));
        // No verdict depends on a declaration, so a variable in one is no loss.
        let (odd, _) = self.context.drain();
        let decoded = self.context.manifest(object, list);
        let (mut warnings, unresolved) = self.context.drain();
        warnings.extend(odd);
        let is_read = !matches!(decoded, Ok(Decoded::Nothing));
        // Where even the kind is encrypted, the keys still give a Secret away.
        let is_secret = || object.get("data").or(object.get("stringData")).is_some();
        if (is_read || kind.starts_with("ENC[") && !is_secret()) && is_encrypted(object) {
            let help = "decrypt it, as in `sops -d FILE | weir check -f -`";
            let name = if is_read { subject() } else { self.source.name.to_string() };
            let omission = Omission::new(Cause::Encrypted, &name, "it is encrypted", help);
            return contents.left_out.push(omission.at(location(), digest()));
        }
        if let Some((mark, text)) = unresolved.first().filter(|_| is_read) {
            let message = format!("{} has no value", quoted(text));
            let help = "give it one with --var NAME=VALUE, or a default, as in ${NAME:=VALUE}";
            let omission = Omission::new(Cause::Variable, &subject(), &message, help);
            let place = self.context.locate(*mark, false);
            contents.left_out.push(omission.within(scope()).at(place, digest()));
        }
        let is_unresolved = |it: &Diagnostic| unresolved.iter().any(|(mark, _)| *mark == it.mark);
        warnings.retain(|it| !is_unresolved(it));
        match decoded {
            Ok(Decoded::Nothing) => {
                if let Some(name) = metadata("name").filter(|_| unread::feeds_releases(group, kind))
                {
                    contents.inputs.push((name.into(), digest()));
                }
                if object.get("metadata").is_some()
                    && let Some(it) =
                        unread::omission((group, kind), &subject(), Some(namespace), object)
                {
                    contents.left_out.push(Omission { location: location(), ..it });
                }
            }
            Ok(decoded) => {
                if self.settings.keeps_json {
                    let mut json = Doc::of(object).json();
                    (json["apiVersion"], json["kind"]) = (json!(version), json!(kind));
                    if json["metadata"].is_object() && !decode::is_cluster_scoped(kind) {
                        json["metadata"]["namespace"] = json!(namespace);
                    }
                    contents.json.push(json.to_string());
                }
                if self.source.places.is_some() && !matches!(decoded, Decoded::Test(_)) {
                    // Many overlays bring the same Namespace, and are applied side by side.
                    let labels = object.get("metadata").and_then(|it| it.get("labels"));
                    let labels = || labels.map_or(0, |it| Doc::of(it).digest);
                    contents.defined.push((subject(), (kind == "Namespace").then(labels)));
                }
                contents.decoded.push(decoded);
            }
            Err(error) if is_unresolved(&error) => {}
            Err(error) => contents.errors.push(self.source.problem(error)),
        }
        if !warnings.is_empty() {
            let culprit =
                Arc::new(Culprit { object: printable(&subject()), silenced: silenced(object) });
            let problems = warnings.into_iter().map(|it| self.source.problem(it).about(&culprit));
            contents.warnings.extend(problems);
        }
    }
}

fn mark<'t>(object: Value<'t>, map: &str, key: &str) -> Option<&'t str> {
    decode::text(object.get("metadata")?.get(map)?, key)
}

fn allows_substitution(object: Value<'_>) -> bool {
    ["labels", "annotations"]
        .iter()
        .all(|map| mark(object, map, NO_SUBSTITUTION) != Some("disabled"))
}

fn silenced(object: Value<'_>) -> Vec<Name> {
    let names = mark(object, "annotations", "weir.dev/ignore").unwrap_or_default();
    names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Name::new).collect()
}

fn is_encrypted(object: Value<'_>) -> bool {
    object.get("sops").is_some_and(|sops| sops.get("mac").is_some())
}

impl Sink for Collector<'_> {
    fn item(&mut self, item: Value<'_>, list: Option<Value<'_>>) -> bool {
        let identified = decode::is_identified(item, list);
        if identified {
            self.take(item, list);
        }
        identified
    }

    fn document(&mut self, root: Value<'_>) {
        self.take(root, None);
    }
}
