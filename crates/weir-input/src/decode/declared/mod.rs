//! What objects declare of who calls whom, for `weir check`. None of it decides a flow, so an
//! object that cannot be read declares nothing, and is no error.

mod callers;
mod pods;
mod word;

use weir_model::{Declaration, Declared, Key, Name};

use self::word::word;
use super::context::{Context, Result};
use super::field::Field;
use super::kinds::text;
use crate::problem::is_unprintable;
use crate::syntax::Value;

/// A kind that declares something.
pub struct DeclaringKind {
    pub group: &'static str,
    /// Those that a live cluster may serve it in, the newest first.
    pub versions: &'static [&'static str],
    pub name: &'static str,
    pub plural: &'static str,
    decode: Decoder,
}

type Decoder = fn(Field<'_>, &Key) -> Result<Option<Declared>>;

const fn kind(
    (group, versions): (&'static str, &'static [&'static str]),
    name: &'static str,
    plural: &'static str,
    decode: Decoder,
) -> DeclaringKind {
    DeclaringKind { group, versions, name, plural, decode }
}

const V1: &[&str] = &["v1"];
const ADMISSION: &str = "admissionregistration.k8s.io";
const GATEWAY: (&str, &[&str]) = ("gateway.networking.k8s.io", &["v1", "v1beta1", "v1alpha2"]);
const MONITORING: (&str, &[&str]) = ("monitoring.coreos.com", V1);

/// In files, any other kind with a pod template declares what a StatefulSet does.
#[rustfmt::skip]
pub static DECLARING_KINDS: &[DeclaringKind] = &[
    kind((ADMISSION, V1), "ValidatingWebhookConfiguration", "validatingwebhookconfigurations", callers::webhooks),
    kind((ADMISSION, V1), "MutatingWebhookConfiguration", "mutatingwebhookconfigurations", callers::webhooks),
    kind(("apiextensions.k8s.io", V1), "CustomResourceDefinition", "customresourcedefinitions", callers::conversion),
    kind(("apiregistration.k8s.io", V1), "APIService", "apiservices", callers::api_service),
    kind(("networking.k8s.io", V1), "Ingress", "ingresses", callers::ingress),
    kind(GATEWAY, "HTTPRoute", "httproutes", callers::tcp_route),
    kind(GATEWAY, "GRPCRoute", "grpcroutes", callers::tcp_route),
    kind(GATEWAY, "TCPRoute", "tcproutes", callers::tcp_route),
    kind(GATEWAY, "TLSRoute", "tlsroutes", callers::tcp_route),
    kind(GATEWAY, "UDPRoute", "udproutes", callers::udp_route),
    kind(("route.openshift.io", V1), "Route", "routes", callers::openshift_route),
    kind(MONITORING, "ServiceMonitor", "servicemonitors", callers::service_monitor),
    kind(MONITORING, "PodMonitor", "podmonitors", callers::pod_monitor),
    kind(("", V1), "Pod", "pods", pods::pod),
    kind(("apps", V1), "StatefulSet", "statefulsets", pods::stateful_set),
];

const CLUSTER_SCOPED: [&str; 3] = [ADMISSION, "apiextensions.k8s.io", "apiregistration.k8s.io"];

impl Context<'_> {
    /// What a manifest declares, by the kind that it, or the typed list that holds it, names.
    pub fn declaration(&self, object: Value<'_>, list: Option<Value<'_>>) -> Option<Declaration> {
        let name = text(object, "kind").or_else(|| text(list?, "kind")?.strip_suffix("List"))?;
        let version = text(object, "apiVersion").or_else(|| text(list?, "apiVersion"))?;
        let group = version.split_once('/').map_or("", |(group, _)| group);
        match DECLARING_KINDS.iter().find(|it| (it.group, it.name) == (group, name)) {
            Some(kind) => self.declaration_of(kind, object),
            // It has no row, so that nobody lists the ConfigMaps of a live cluster.
            None if (group, name) == ("", "ConfigMap") => {
                self.declare(group, name, pods::config_map, object)
            }
            None => self.declare(group, name, pods::workload, object),
        }
    }

    pub fn declaration_of(&self, kind: &DeclaringKind, object: Value<'_>) -> Option<Declaration> {
        self.declare(kind.group, kind.name, kind.decode, object)
    }

    fn declare(
        &self,
        group: &str,
        kind: &str,
        decode: Decoder,
        object: Value<'_>,
    ) -> Option<Declaration> {
        let object = Field::root(self, kind, object);
        let metadata = object.get("metadata");
        let generated = || Some(word(metadata.get("generateName"))?.trim_end_matches('-'));
        let name = word(metadata.get("name")).or_else(generated)?;
        let key = match CLUSTER_SCOPED.contains(&group) {
            true => Key::cluster_scoped(name),
            false if self.overrides_namespace => Key::new(self.namespace, name),
            false => Key::new(word(metadata.get("namespace")).unwrap_or(self.namespace), name),
        };
        let declared = decode(object, &key).ok()??;
        let silenced = word(metadata.get("annotations").get("weir.dev/ignore")).unwrap_or_default();
        let silenced = silenced.split(',').map(str::trim).filter(|it| !it.is_empty());
        Some(Declaration {
            kind: kind.into(),
            key,
            location: object.location(),
            silenced: silenced.map(Name::new).collect(),
            declared,
        })
        .filter(|it| !it.kind.contains(is_unprintable))
    }
}
