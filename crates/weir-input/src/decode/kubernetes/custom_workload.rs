//! Custom resources that run pods, told by the pod templates in them.

use weir_model::{OwnerRef, Replicas, Workload, WorkloadKind};

use super::workload::{controller, with_job_labels};
use crate::decode::context::{Context, Decoded, Result};
use crate::decode::field::Field;
use crate::decode::kinds::text;
use crate::decode::meta::Meta;
use crate::problem::{Diagnostic, printable};
use crate::syntax::Value;

/// How far below `spec` a template is looked for, and how many values are looked at on the way.
const DEEPEST: usize = 8;
const MOST_VISITED: usize = 10_000;
const MOST_TEMPLATES: usize = 100;

/// Below these keys a template is one to match, to patch with or to hand on, and not one to run.
const NOT_RUN: &[&str] = &["rules", "values", "valuesObject", "patch", "patches", "parameters"];

/// The controllers whose ways are known.
#[derive(Clone, Copy, PartialEq)]
enum Maker {
    Rollout,
    DeploymentConfig,
    Knative,
    ScaledJob,
    Kruise,
    Unknown,
}

impl Context<'_> {
    /// A manifest of a kind that has no decoder, as a workload if it has a pod template.
    pub(in crate::decode) fn custom_workload(
        &self,
        object: Value<'_>,
        list: Option<Value<'_>>,
    ) -> Decoded {
        let kind = text(object, "kind").or_else(|| text(list?, "kind")?.strip_suffix("List"));
        let version = text(object, "apiVersion").or_else(|| text(list?, "apiVersion"));
        let group = version.and_then(|it| it.split_once('/')).map_or("", |(group, _)| group);
        let Some(kind) = kind.map(printable) else { return Decoded::Nothing };
        let maker = match (group, &*kind) {
            ("argoproj.io", "Rollout") => Maker::Rollout,
            ("apps.openshift.io" | "", "DeploymentConfig") => Maker::DeploymentConfig,
            ("serving.knative.dev", "Service" | "Configuration") => Maker::Knative,
            ("keda.sh", "ScaledJob") => Maker::ScaledJob,
            ("apps.kruise.io", _) => Maker::Kruise,
            // A misspelt `Deployment` is no custom resource: their groups have a dot.
            _ if !group.contains('.') => return Decoded::Nothing,
            _ => Maker::Unknown,
        };
        // Their templates may have fields that a Pod has not, so what is odd there is no slip.
        let quiet = Context::new(self.file.clone(), self.namespace)
            .rendered(self.places, self.overrides_namespace);
        let context = if matches!(maker, Maker::Knative | Maker::Unknown) { &quiet } else { self };
        let decoded = read(context, maker, &kind, object);
        self.unresolved.borrow_mut().append(&mut quiet.unresolved.take());
        decoded.unwrap_or_else(|diagnostic| {
            let message = format!("{}, so this {kind} makes no pods", diagnostic.message);
            self.warn(|| Diagnostic { message, ..diagnostic });
            Decoded::Nothing
        })
    }
}

fn read(context: &Context<'_>, maker: Maker, kind: &str, value: Value<'_>) -> Result<Decoded> {
    let object = Field::root(context, kind, value);
    let templates = value.get("spec").map(|spec| templates(spec, maker)).unwrap_or_default();
    let (spec, reference) = (object.get("spec"), object.get("spec").get("workloadRef"));
    let borrows = maker == Maker::Rollout && reference.is_present();
    if templates.is_empty() && !borrows {
        return Ok(Decoded::Nothing);
    }
    let meta = Meta::of(object)?;
    let workload_kind = match maker {
        Maker::Knative => WorkloadKind::custom(&format!("{kind}.serving.knative.dev")),
        Maker::Kruise => WorkloadKind::named(kind),
        _ => WorkloadKind::custom(kind),
    };
    let one = |holder, template| controller(workload_kind.clone(), object, &meta, holder, template);
    let mut all = templates.into_iter().map(|(holder, template)| {
        one(Field::root(context, "spec", holder), Field::root(context, "template", template))
    });
    let mut workload = all.next().unwrap_or_else(|| one(spec, spec.get("template")))?;
    workload.other_templates = all.map(|it| Ok(it?.template)).collect::<Result<_>>()?;
    if borrows {
        let kind = reference.get("kind").name()?.map(|kind| WorkloadKind::named(&kind));
        workload.template_of = reference.get("name").name()?.map(|name| OwnerRef { kind, name });
        // This much is known of its pods even where the input lacks the template.
        workload.template.labels = spec.get("selector").get("matchLabels").labels()?;
    }
    play(maker, kind, &mut workload);
    Ok(Decoded::Workload(Box::new(workload)))
}

/// Adds what the controller does beyond the template.
fn play(maker: Maker, kind: &str, workload: &mut Workload) {
    let (name, labels) = (&*workload.template.key.name, &workload.template.labels);
    let picked = format!("{name}-made-up");
    workload.template.labels = match (maker, kind) {
        (Maker::DeploymentConfig, _) => {
            labels.with([("deploymentconfig", name), ("deployment", &picked)])
        }
        (Maker::Knative, _) => {
            let service = (kind == "Service").then_some(("serving.knative.dev/service", name));
            let app = labels.get("app").is_none().then_some(("app", &*picked));
            let always = [
                ("serving.knative.dev/configuration", name),
                ("serving.knative.dev/revision", &picked),
            ];
            labels.with(service.into_iter().chain(app).chain(always))
        }
        (Maker::ScaledJob, _) => {
            with_job_labels(labels, &picked, &picked).with([("scaledjob.keda.sh/name", name)])
        }
        (Maker::Kruise, "BroadcastJob") => return workload.replicas = Replicas::OnEachNode,
        (Maker::Rollout | Maker::Kruise | Maker::Unknown, _) => return,
    };
}

/// Each pod template below `spec`, after the map that holds it, the nearest first.
fn templates(spec: Value<'_>, maker: Maker) -> Vec<(Value<'_>, Value<'_>)> {
    let (mut found, mut level, mut budget) = (Vec::new(), vec![spec], MOST_VISITED);
    for _ in 0..DEEPEST {
        let mut below = Vec::new();
        for holder in level {
            if holder.is_list() {
                below.extend(holder.children().take(budget));
            }
            holder.for_each_entry(|entry| {
                let (key, value) = (entry.key.written().unwrap_or_default(), entry.value);
                // An object within an object is applied by someone else, under its own name.
                if NOT_RUN.contains(&key) || value.get("apiVersion").is_some() {
                    return;
                }
                if key.to_lowercase().ends_with("template") && is_pod_template(value, maker) {
                    found.push((holder, value));
                } else if value.is_map() || value.is_list() {
                    below.push(value);
                }
            });
            if below.len() >= budget {
                break;
            }
        }
        below.retain(|value| value.get("apiVersion").is_none());
        below.truncate(budget);
        budget -= below.len();
        level = below;
    }
    found.truncate(MOST_TEMPLATES);
    found
}

/// A template without an image only amends one that an operator holds, with labels unknown here.
fn is_pod_template(template: Value<'_>, maker: Maker) -> bool {
    let containers = template.get("spec").and_then(|spec| spec.get("containers"));
    let mut containers = containers.filter(|it| it.is_list()).into_iter().flat_map(Value::children);
    containers.any(|container| maker != Maker::Unknown || text(container, "image").is_some())
}
