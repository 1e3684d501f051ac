//! The hosts that a pod is told of, by its own spec and by the ConfigMaps that it reads.

use std::collections::HashMap;

use weir_model::{
    Declaration, Declared, EnvHost, Import, Key, Location, Name, PodHabits, Variables,
};

/// A host, with the variable or flag that gives it to the pod.
pub(super) struct Told<'a> {
    pub variable: Name,
    pub host: &'a EnvHost,
    /// In the pod's spec.
    pub location: &'a Location,
    pub config_map: Option<&'a Name>,
}

pub(super) struct ConfigMaps<'a>(HashMap<&'a Key, &'a Variables>);

impl<'a> ConfigMaps<'a> {
    pub fn of(declarations: &[&'a Declaration]) -> Self {
        let entry = |it: &&'a Declaration| match &it.declared {
            Declared::Variables(variables) => Some((&it.key, variables)),
            Declared::Calls(..) | Declared::Pods(_) => None,
        };
        Self(declarations.iter().filter_map(entry).collect())
    }

    pub fn told(&self, namespace: &Name, habits: &'a PodHabits) -> Vec<Told<'a>> {
        let mut all = Vec::from_iter(habits.variables.hosts.iter().map(|it| Told {
            variable: it.value.variable.clone(),
            host: &it.value,
            location: &it.location,
            config_map: None,
        }));
        // `env` overrides `envFrom`, and a later `envFrom` an earlier one.
        let mut stronger = vec![("", &habits.variables)];
        for import in habits.imports.iter().rev() {
            let (Import::One { config_map, .. } | Import::All { config_map, .. }) = &import.value;
            let source = self.0.get(&Key::new(namespace.clone(), config_map.clone()));
            let Some(&source) = source else { continue };
            let (location, config_map) = (&import.location, Some(config_map));
            let mut tell = |variable, host| all.push(Told { variable, host, location, config_map });
            match &import.value {
                Import::One { key, variable, .. } => {
                    let first = source.hosts.partition_point(|it| it.value.variable < *key);
                    let hosts = source.hosts[first..].iter().map(|it| &it.value);
                    for host in hosts.take_while(|it| it.variable == *key) {
                        tell(variable.clone(), host);
                    }
                }
                Import::All { prefix, .. } => {
                    for host in source.hosts.iter().map(|it| &it.value) {
                        let variable = format!("{prefix}{}", host.variable);
                        let overrides = |(prefix, other): &(&str, &Variables)| {
                            variable.strip_prefix(prefix).is_some_and(|it| other.names.contains(it))
                        };
                        if !stronger.iter().any(overrides) {
                            tell(variable.into(), host);
                        }
                    }
                    stronger.push((prefix, source));
                }
            }
        }
        all
    }
}
