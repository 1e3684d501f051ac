//! Services, and the ranges that their cluster IPs come from.

use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{
    Distribution, Family, Ingress, Located, Service, ServiceCidr, ServicePort, ServiceType,
    TargetPort, TrafficPolicy,
};

use crate::decode::address;
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::meta::{Meta, OBJECT};
use crate::problem::quoted;

pub const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";

const SPEC: Known = known![
    type ports selector clusterIP clusterIPs ipFamilies ipFamilyPolicy sessionAffinity
    sessionAffinityConfig internalTrafficPolicy externalTrafficPolicy externalIPs externalName
    loadBalancerIP loadBalancerClass loadBalancerSourceRanges allocateLoadBalancerNodePorts
    healthCheckNodePort publishNotReadyAddresses trafficDistribution
];

pub const FAMILIES: &[(&str, Family)] = &[("IPv4", Family::V4), ("IPv6", Family::V6)];

pub fn service(object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let spec = object.get("spec").object(SPEC)?;
    let kind = spec.get("type").word(&[
        ("ClusterIP", ServiceType::ClusterIp),
        ("NodePort", ServiceType::NodePort),
        ("LoadBalancer", ServiceType::LoadBalancer),
        ("ExternalName", ServiceType::ExternalName),
    ])?;
    let kind = kind.unwrap_or_default();
    let cluster_ips = cluster_ips(spec)?;
    let status = object.get("status").object(known![loadBalancer conditions])?;
    let balancer = status.get("loadBalancer").object(known![ingress])?;
    let legacy = meta.annotations.get("service.beta.kubernetes.io/load-balancer-source-ranges");
    let service = Service {
        key: meta.key()?,
        location: object.location(),
        created: meta.created()?,
        kind,
        headless: cluster_ips.is_none(),
        other_proxy: meta.labels.has_key(PROXY_NAME),
        families: families(spec, cluster_ips.as_ref().is_some_and(|ips| !ips.is_empty()))?,
        cluster_ips: cluster_ips.unwrap_or_default(),
        ports: spec.get("ports").each(port)?,
        external_ips: spec.get("externalIPs").each(|ip| Ok(ip.ip()?.map(|at| ip.located(at))))?,
        ingress: balancer.get("ingress").each(ingress)?,
        source_ranges: source_ranges(spec.get("loadBalancerSourceRanges"), kind)?,
        legacy_source_ranges: legacy.is_present().then(|| legacy.location()),
        silenced: meta.silenced()?,
        internal_policy: policy(spec.get("internalTrafficPolicy"))?,
        external_policy: policy(spec.get("externalTrafficPolicy"))?,
        affinity: affinity(spec)?,
        health_check_node_port: spec.get("healthCheckNodePort").optional_port()?,
        labels: meta.labels.labels()?,
        selector: spec.get("selector").labels()?,
        publish_not_ready: spec.get("publishNotReadyAddresses").flag()?.unwrap_or(false),
        distribution: distribution(spec.get("trafficDistribution"))?,
    };
    Ok(Decoded::Object(service.into()))
}

/// `None` for a headless Service.
fn cluster_ips(spec: Field<'_>) -> Result<Option<Vec<IpAddr>>> {
    let (lone, list) = (spec.get("clusterIP"), spec.get("clusterIPs"));
    for field in list.list()?.take(1).chain([lone]) {
        if field.written("an IP address")?.is_some_and(|text| text.eq_ignore_ascii_case("None")) {
            return field.word(&[("None", ())]).map(|_| None);
        }
    }
    let (first, mut all) = (lone.ip()?, list.each(Field::ip)?);
    if all.is_empty() {
        all = Vec::from_iter(first);
    } else if first.is_some() && first != all.first().copied() {
        return Err(lone
            .diagnostic("`clusterIP` is not the first of `clusterIPs`")
            .help("make them agree, or keep only `clusterIPs`"));
    }
    Ok(Some(all))
}

fn families(spec: Field<'_>, allocated: bool) -> Result<Vec<Family>> {
    let mut families = spec.get("ipFamilies").each(|family| family.word(FAMILIES))?;
    // Once addresses are allocated, they show whether the cluster granted the preference.
    let policies =
        [("SingleStack", false), ("PreferDualStack", !allocated), ("RequireDualStack", true)];
    if spec.get("ipFamilyPolicy").word(&policies)? == Some(true) {
        for family in Family::ALL {
            if !families.contains(&family) {
                families.push(family);
            }
        }
    }
    Ok(families)
}

fn port(entry: Field<'_>) -> Result<Option<ServicePort>> {
    let entry = entry.object(known![name port protocol targetPort nodePort appProtocol])?;
    let port = entry.get("port").port()?;
    let field = entry.get("targetPort");
    let target = match field.optional_port() {
        Ok(number) => number.filter(|&number| number != port).map(TargetPort::Number),
        Err(diagnostic) => match field.written("a port's number or name")? {
            Some(text) if text.contains(char::is_alphabetic) => {
                field.name()?.map(TargetPort::Named)
            }
            _ => return Err(diagnostic),
        },
    };
    Ok(Some(ServicePort {
        name: entry.get("name").name()?.unwrap_or_default(),
        location: entry.location(),
        protocol: entry.get("protocol").protocol()?,
        port,
        node_port: entry.get("nodePort").optional_port()?,
        target,
    }))
}

fn ingress(entry: Field<'_>) -> Result<Option<Ingress>> {
    let entry = entry.object(known![ip hostname ipMode ports])?;
    let proxied = entry.get("ipMode").word(&[("VIP", false), ("Proxy", true)])?.unwrap_or(false);
    let ip = entry.get("ip");
    Ok(ip.ip()?.map(|address| Ingress { ip: address, location: ip.location(), proxied }))
}

fn source_ranges(list: Field<'_>, kind: ServiceType) -> Result<Vec<Located<IpNet>>> {
    let mut skipped = Vec::new();
    let ranges = list.each(|entry| {
        let text = entry.written("a CIDR")?.unwrap_or_default();
        let range = entry.cidr().ok().flatten();
        if range.is_none() {
            skipped.push((entry, text));
        }
        Ok(range.map(|range| entry.located(range)))
    })?;
    let result = if ranges.is_empty() { "; with none left, every source is allowed" } else { "" };
    for (entry, text) in skipped {
        let help = match address::ip(text) {
            Some(ip) => format!("for one address, write {}", IpNet::from(ip)),
            None => "write one range an entry, such as 10.0.0.0/8 or fd00::/8".into(),
        };
        let text = quoted(text);
        entry.warn(format!("the source range {text} is not a CIDR and is skipped{result}"), help);
    }
    if !ranges.is_empty() && kind != ServiceType::LoadBalancer {
        list.warn(
            "`loadBalancerSourceRanges` guards only load-balancer IPs",
            "set `type: LoadBalancer`; the API server refuses the field on any other type",
        );
    }
    Ok(ranges)
}

fn policy(field: Field<'_>) -> Result<Located<TrafficPolicy>> {
    let words = [("Cluster", TrafficPolicy::Cluster), ("Local", TrafficPolicy::Local)];
    Ok(field.located(field.word(&words)?.unwrap_or_default()))
}

fn affinity(spec: Field<'_>) -> Result<Option<Located<u32>>> {
    let field = spec.get("sessionAffinity");
    if field.word(&[("None", false), ("ClientIP", true)])? != Some(true) {
        return Ok(None);
    }
    let config = spec.get("sessionAffinityConfig").object(known![clientIP])?;
    let timeout = config.get("clientIP").object(known![timeoutSeconds])?.get("timeoutSeconds");
    Ok(Some(field.located(timeout.number(1..=86_400)?.unwrap_or(10_800))))
}

fn distribution(field: Field<'_>) -> Result<Option<Distribution>> {
    field.skip_if_live(field.word(&[
        ("PreferClose", Distribution::SameZone),
        ("PreferSameZone", Distribution::SameZone),
        ("PreferSameNode", Distribution::SameNode),
    ]))
}

pub fn cidr(object: Field<'_>) -> Result<Decoded> {
    let name = Meta::of(object.object(OBJECT)?)?.name;
    let cidrs = object.get("spec").object(known![cidrs])?.get("cidrs").each(Field::cidr)?;
    Ok(Decoded::Object(ServiceCidr { name, location: object.location(), cidrs }.into()))
}
