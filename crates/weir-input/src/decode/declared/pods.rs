//! The connections that a pod's spec gives away: its resolver, its replicas, and the hosts that
//! it is told of.

use weir_model::{Declared, EnvHost, Import, Key, Located, PodHabits, Variables};

use super::word::word;
use crate::decode::context::Result;
use crate::decode::field::Field;
use crate::problem::is_unprintable;

const SEPARATORS: [char; 3] = ['_', '-', '.'];
/// The last word of a variable whose whole value may be a host's name.
const HOST_WORDS: [&str; 14] = [
    "HOST",
    "HOSTS",
    "HOSTNAME",
    "ADDR",
    "ADDRS",
    "ADDRESS",
    "ADDRESSES",
    "SERVER",
    "SERVERS",
    "ENDPOINT",
    "ENDPOINTS",
    "URL",
    "URI",
    "BROKERS",
];
/// A word of a variable that names hosts which the program does not call.
const IDLE_WORDS: [&str; 20] = [
    "BIND",
    "LISTEN",
    "NO",
    "ALLOWED",
    "TRUSTED",
    "CORS",
    "ORIGIN",
    "ORIGINS",
    "ISSUER",
    "AUDIENCE",
    "REDIRECT",
    "CALLBACK",
    "PUBLIC",
    "EXTERNAL",
    "ADVERTISE",
    "ADVERTISED",
    "SAN",
    "SANS",
    "WHITELIST",
    "ALLOWLIST",
];

pub fn pod(object: Field<'_>, _: &Key) -> Result<Option<Declared>> {
    Ok(Some(Declared::Pods(habits(object.get("spec"))?)))
}

pub fn workload(object: Field<'_>, _: &Key) -> Result<Option<Declared>> {
    let spec = object.get("spec");
    let holders = [spec, spec.get("jobTemplate").get("spec")];
    let mut specs = holders.into_iter().map(|it| it.get("template").get("spec"));
    let spec = specs.find(|it| it.get("containers").is_present());
    Ok(spec.map(habits).transpose()?.map(Declared::Pods))
}

pub fn stateful_set(object: Field<'_>, _: &Key) -> Result<Option<Declared>> {
    let spec = object.get("spec");
    let replicas = word(spec.get("replicas")).and_then(|it| it.parse::<u32>().ok());
    let service = spec.get("serviceName");
    let peer_service = word(service).filter(|_| replicas > Some(1));
    let peer_service = peer_service.map(|name| service.located(name.into()));
    Ok(Some(Declared::Pods(PodHabits {
        peer_service,
        ..habits(spec.get("template").get("spec"))?
    })))
}

pub fn config_map(object: Field<'_>, _: &Key) -> Result<Option<Declared>> {
    let mut variables = Variables::default();
    object.get("data").map()?.for_each_pair(|key, value| set(&mut variables, key, value, value));
    Ok(Some(Declared::Variables(sorted(variables))))
}

fn habits(spec: Field<'_>) -> Result<PodHabits> {
    let (mut variables, mut imports) = (Variables::default(), Vec::new());
    for container in spec.get("initContainers").list()?.chain(spec.get("containers").list()?) {
        let list = |name| container.get(name).list().into_iter().flatten();
        imports.extend(list("envFrom").filter_map(whole_import));
        for entry in list("env") {
            let Some(name) = word(entry.get("name")) else { continue };
            set(&mut variables, name, entry.get("value"), entry);
            imports.extend(single_import(name, entry));
        }
        variables.hosts.extend(hosts_in_flags(list("command").chain(list("args"))));
    }
    let has_own_resolver = matches!(word(spec.get("dnsPolicy")), Some("Default" | "None"));
    Ok(PodHabits { variables: sorted(variables), imports, has_own_resolver, peer_service: None })
}

fn set(variables: &mut Variables, name: &str, value: Field<'_>, place: Field<'_>) {
    variables.names.insert(name.into());
    let hosts = hosts_in(name, word(value).unwrap_or_default());
    if !name.contains(is_unprintable) {
        variables.hosts.extend(hosts.into_iter().map(|host| place.located(host)));
    }
}

fn sorted(mut variables: Variables) -> Variables {
    variables.hosts.sort_by(|a, b| a.value.variable.cmp(&b.value.variable));
    variables
}

fn whole_import(entry: Field<'_>) -> Option<Located<Import>> {
    let config_map = word(entry.get("configMapRef").get("name"))?.into();
    let prefix = word(entry.get("prefix")).unwrap_or_default().into();
    Some(entry.located(Import::All { config_map, prefix }))
}

fn single_import(variable: &str, entry: Field<'_>) -> Option<Located<Import>> {
    let source = entry.get("valueFrom").get("configMapKeyRef");
    let (config_map, key) = (word(source.get("name"))?.into(), word(source.get("key"))?.into());
    let import = Import::One { config_map, key, variable: variable.into() };
    (!is_idle(variable)).then(|| entry.located(import))
}

/// The hosts in `--flag=value` and `--flag value`. A name with no port and no scheme does not count:
/// the Jobs that make a webhook's certificate are given its names in `--host`.
fn hosts_in_flags<'a>(arguments: impl Iterator<Item = Field<'a>>) -> Vec<Located<EnvHost>> {
    let (mut hosts, mut waiting) = (Vec::new(), None);
    for argument in arguments {
        let text = word(argument).unwrap_or_default();
        let (flag, value) = match (waiting.take(), text.starts_with('-'), text.split_once('=')) {
            (_, true, Some(pair)) => pair,
            (_, true, None) => {
                // After a short flag, such as `-c`, may come a script.
                waiting = Some(text).filter(|it| it.len() > 2);
                continue;
            }
            (Some(flag), false, _) => (flag, text),
            (None, false, _) => continue,
        };
        let found = hosts_in(flag, value).into_iter();
        let found = found.filter(|it| it.port.is_some() || value.contains("://"));
        hosts.extend(found.map(|host| argument.located(host)));
    }
    hosts
}

fn is_idle(variable: &str) -> bool {
    let mut words = variable.split(SEPARATORS);
    words.any(|word| IDLE_WORDS.iter().any(|idle| idle.eq_ignore_ascii_case(word)))
}

/// The hosts of the URLs, the `host:port` pairs and the `.svc` names in a value. A plain word
/// counts only if the variable's name says that it is a host: `DB_NAME=db` names none.
fn hosts_in(variable: &str, value: &str) -> Vec<EnvHost> {
    if is_idle(variable) {
        return Vec::new();
    }
    let upper = variable.to_ascii_uppercase();
    let last = upper.rsplit(SEPARATORS).next();
    let is_for_hosts = last.is_some_and(|it| HOST_WORDS.contains(&it) || it == "PGHOST");
    // `IMAGE=redis:7` is no address.
    let may_be_pair = !upper.contains("IMAGE");
    let host = |part: &str| {
        let (is_url, rest) = part.split_once("://").map_or((false, part), |it| (true, it.1));
        let rest = rest.trim_start_matches('/');
        let authority = rest.rsplit('@').next()?.split(['/', '?', '#']).next()?;
        let (name, port) = match authority.split_once(':') {
            Some((name, port)) => (name, port.parse().ok()),
            None => (authority, None),
        };
        // Thanos, Loki and Mimir write `dns+NAME`.
        let name = name.strip_prefix("dns+").unwrap_or(name);
        let short = name.split_once(".svc.").map(|it| it.0).or_else(|| name.strip_suffix(".svc"));
        let is_host = is_url
            || short.is_some()
            || port.is_some() && may_be_pair
            || is_for_hosts && part == authority && !value.contains('=');
        let name = short.unwrap_or(name);
        let is_name = name.starts_with(|it: char| it.is_ascii_lowercase())
            && name.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
            && name.split('.').count() <= 3;
        (is_host && is_name).then(|| EnvHost { variable: variable.into(), host: name.into(), port })
    };
    value.split([',', ';', ' ', '=', '"', '\'', '(', ')', '[', ']']).filter_map(host).collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::hosts_in;

    #[test]
    fn a_value_names_the_hosts_that_a_program_would_call() {
        for (variable, value, want) in [
            ("DB", "postgres://user:pa55@db.shop.svc:5432/shop?ssl=on", "db.shop:5432"),
            ("DB", "jdbc:mysql://db/shop", "db"),
            ("DB", "user:pa55@tcp(db:3306)/shop", "db:3306"),
            ("DB", "host=db.shop.svc.cluster.local. user=web", "db.shop"),
            ("DB_URL", "host=db.shop.svc user=web", "db.shop"),
            ("TARGET", "dns:///cart:7070", "cart:7070"),
            ("SEEDS", "ring-0.peers:7000,ring-1.peers:7000", "ring-0.peers:7000 ring-1.peers:7000"),
            ("DB_HOST", "db", "db"),
            ("PGHOST", "db.shop", "db.shop"),
            ("DB_NAME", "db", ""),
            ("DB_URL", "/var/db", ""),
            ("IMAGE", "redis:7", ""),
            ("no_proxy", "db.shop.svc", ""),
            ("CORS_ORIGIN", "http://web:80", ""),
            ("API", "http://192.0.2.1:80", ""),
            ("API", "http://$(HOST):80", ""),
        ] {
            let mut hosts = hosts_in(variable, value).into_iter().map(|it| match it.port {
                Some(port) => format!("{}:{port}", it.host),
                None => it.host.to_string(),
            });
            assert_eq!(hosts.join(" "), want, "{variable}={value}");
        }
    }
}
