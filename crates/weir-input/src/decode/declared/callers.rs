//! The kinds that ask the API server, a proxy or a scraper to call Services and pods.

use weir_model::{
    Call, CalledPort, Callee, Caller, Declared, Key, Located, Name, Namespace, Namespaces,
    Operator, PodSelector, Protocol, Requirement, TargetPort,
};

use super::word::word;
use crate::decode::context::Result;
use crate::decode::field::Field;
use crate::decode::kubernetes::policy::selector;

type Calls = Result<Option<Declared>>;

pub fn webhooks(object: Field<'_>, _: &Key) -> Calls {
    let hooks = object.get("webhooks").list()?;
    by_api_server(hooks.map(|hook| hook.get("clientConfig").get("service")))
}

pub fn conversion(object: Field<'_>, _: &Key) -> Calls {
    let conversion = object.get("spec").get("conversion");
    let is_called = word(conversion.get("strategy")) == Some("Webhook");
    by_api_server(is_called.then(|| conversion.get("webhook").get("clientConfig").get("service")))
}

pub fn api_service(object: Field<'_>, _: &Key) -> Calls {
    by_api_server([object.get("spec").get("service")])
}

fn by_api_server<'a>(references: impl IntoIterator<Item = Field<'a>>) -> Calls {
    let call = |service: Field<'_>| {
        let port = port(service.get("port")).unwrap_or(TargetPort::Number(443));
        to_service(service, word(service.get("namespace"))?, CalledPort::OfService(port))
    };
    Ok(calls(Caller::ApiServer, references.into_iter().filter_map(call)))
}

pub fn ingress(object: Field<'_>, key: &Key) -> Calls {
    let spec = object.get("spec");
    let mut backends = vec![spec.get("defaultBackend")];
    for rule in spec.get("rules").list()? {
        backends.extend(rule.get("http").get("paths").list()?.map(|path| path.get("backend")));
    }
    let call = |backend: Field<'_>| {
        let (service, named) = (backend.get("service"), backend.get("service").get("port"));
        let port = port(named.get("number")).or_else(|| port(named.get("name")));
        to_service(service, &key.namespace, port.map_or(CalledPort::Any, CalledPort::OfService))
    };
    Ok(calls(Caller::Proxy { homes: Vec::new() }, backends.into_iter().filter_map(call)))
}

pub fn tcp_route(object: Field<'_>, key: &Key) -> Calls {
    gateway_route(object.get("spec"), key, Protocol::Tcp)
}

pub fn udp_route(object: Field<'_>, key: &Key) -> Calls {
    gateway_route(object.get("spec"), key, Protocol::Udp)
}

fn gateway_route(spec: Field<'_>, key: &Key, protocol: Protocol) -> Calls {
    let home = |it: Field<'_>| word(it.get("namespace")).map_or(key.namespace.clone(), Name::from);
    // A route whose parent is a Service is for a mesh, where every client is its own proxy.
    let parents = spec.get("parentRefs").list()?;
    let homes =
        Vec::from_iter(parents.filter(|it| word(it.get("kind")) != Some("Service")).map(home));
    if homes.is_empty() {
        return Ok(None);
    }
    let mut backends = Vec::new();
    for rule in spec.get("rules").list()? {
        backends.extend(rule.get("backendRefs").list()?);
        let filters = rule.get("filters").list()?;
        backends.extend(filters.map(|it| it.get("requestMirror").get("backendRef")));
    }
    let call = |backend: Field<'_>| {
        let port = port(backend.get("port")).map_or(CalledPort::Any, CalledPort::OfService);
        let mut call = to_service(backend, &home(backend), port)?;
        call.value.protocol = protocol;
        Some(call)
    };
    Ok(calls(
        Caller::Proxy { homes },
        backends.into_iter().filter(is_live_service).filter_map(call),
    ))
}

pub fn openshift_route(object: Field<'_>, key: &Key) -> Calls {
    let spec = object.get("spec");
    // It names a port of the endpoints, which have the Service's names and the pods' numbers.
    let port = match port(spec.get("port").get("targetPort")) {
        None => CalledPort::Any,
        Some(name @ TargetPort::Named(_)) => CalledPort::OfService(name),
        Some(number @ TargetPort::Number(_)) => CalledPort::OfPod(number),
    };
    let backends = spec.get("alternateBackends").list()?.chain([spec.get("to")]);
    let call = |backend| to_service(backend, &key.namespace, port.clone());
    Ok(calls(
        Caller::Proxy { homes: Vec::new() },
        backends.filter(is_live_service).filter_map(call),
    ))
}

/// Whether a route's backend is a Service that gets some of the traffic.
fn is_live_service(backend: &Field<'_>) -> bool {
    word(backend.get("kind")).is_none_or(|kind| kind == "Service")
        && word(backend.get("group")).is_none_or(|group| group == "core")
        && word(backend.get("weight")) != Some("0")
}

pub fn service_monitor(object: Field<'_>, key: &Key) -> Calls {
    monitor(object.get("spec"), key, "endpoints", Callee::Services, |endpoint| {
        let of_pod = || port(endpoint.get("targetPort")).map(CalledPort::OfPod);
        port(endpoint.get("port")).map(CalledPort::OfService).or_else(of_pod)
    })
}

pub fn pod_monitor(object: Field<'_>, key: &Key) -> Calls {
    monitor(object.get("spec"), key, "podMetricsEndpoints", Callee::Pods, |endpoint| {
        let mut fields = ["port", "portNumber", "targetPort"].into_iter();
        fields.find_map(|name| port(endpoint.get(name))).map(CalledPort::OfPod)
    })
}

fn monitor(
    spec: Field<'_>,
    key: &Key,
    endpoints: &'static str,
    callee: fn(PodSelector) -> Callee,
    port: fn(Field<'_>) -> Option<CalledPort>,
) -> Calls {
    let scope = spec.get("namespaceSelector");
    let names: Box<[Name]> =
        scope.get("matchNames").list()?.filter_map(word).map(Name::new).collect();
    let namespaces = match (scope.get("any").flag()?, names.is_empty()) {
        (Some(true), _) => Namespaces::default(),
        (_, true) => Namespaces::Named(key.namespace.clone()),
        (_, false) => {
            let key = Name::new_static(Namespace::NAME_LABEL);
            let named = Requirement { key, operator: Operator::In(names) };
            Namespaces::Matching([named].into_iter().collect())
        }
    };
    let pods = selector(spec.get("selector"))?;
    let callee = callee(PodSelector { namespaces, pods });
    // Relabelling can send the scrape anywhere.
    let is_direct = |endpoint: &Field<'_>| {
        let mut steps = endpoint.get("relabelings").list().into_iter().flatten();
        !steps.any(|step| word(step.get("targetLabel")) == Some("__address__"))
    };
    let call = |endpoint: Field<'_>| {
        let port = port(endpoint).unwrap_or(CalledPort::Any);
        endpoint.located(Call { callee: callee.clone(), protocol: Protocol::Tcp, port })
    };
    Ok(calls(Caller::Scraper, spec.get(endpoints).list()?.filter(is_direct).map(call)))
}

fn port(field: Field<'_>) -> Option<TargetPort> {
    let text = word(field)?;
    Some(text.parse().map_or_else(|_| TargetPort::Named(text.into()), TargetPort::Number))
}

fn to_service(reference: Field<'_>, namespace: &str, port: CalledPort) -> Option<Located<Call>> {
    let callee = Callee::Service(Key::new(namespace, word(reference.get("name"))?));
    Some(reference.located(Call { callee, protocol: Protocol::Tcp, port }))
}

fn calls(caller: Caller, calls: impl Iterator<Item = Located<Call>>) -> Option<Declared> {
    let calls = Vec::from_iter(calls);
    (!calls.is_empty()).then_some(Declared::Calls(caller, calls))
}
