//! Lets the pods of one workload hold their labels, ports and long names once between them.

use std::collections::HashSet;
use std::hash::Hash;
use std::mem::take;
use std::sync::Arc;

use crate::{ContainerPort, Name, Pod};

/// A cache of the parts that pods have in common. It has no part in equality.
#[derive(Clone, Debug, Default)]
pub struct Interner {
    names: Pool<str>,
    labels: Pool<[(Name, Name)]>,
    ports: Pool<[ContainerPort]>,
    accounts: Pool<Name>,
}

impl Interner {
    /// Points the parts of `pod` at equal ones seen before. Its value stays the same. One that
    /// others hold is left as it is, since a copy would cost more than it saves.
    pub fn share(&mut self, pod: &mut Arc<Pod>) {
        let Some(pod) = Arc::get_mut(pod) else { return };
        let owner_ref = pod.owner_ref.as_mut().map(|owner_ref| &mut owner_ref.name);
        for name in
            [Some(&mut pod.key.namespace), pod.node.as_mut(), owner_ref].into_iter().flatten()
        {
            self.name(name);
        }
        if !self.labels.0.contains(&pod.labels.0)
            && let Some(pairs) = Arc::get_mut(&mut pod.labels.0)
        {
            for (key, value) in pairs {
                self.name(key);
                self.name(value);
            }
        }
        pod.labels.0 = self.labels.share(take(&mut pod.labels.0));
        pod.ports = self.ports.share(take(&mut pod.ports));
        pod.account = pod.account.take().map(|account| self.accounts.share(account));
    }

    fn name(&mut self, name: &mut Name) {
        if name.is_heap_allocated() {
            *name = self.names.share(take(name).into()).into();
        }
    }
}

impl PartialEq for Interner {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Interner {}

#[derive(Debug)]
struct Pool<T: ?Sized>(HashSet<Arc<T>>);

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self(HashSet::new())
    }
}

impl<T: ?Sized> Clone for Pool<T> {
    /// Empty, since two pools would keep each other's entries alive for ever.
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<T: ?Sized + Eq + Hash> Pool<T> {
    fn share(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(known) = self.0.get(&value) {
            return known.clone();
        }
        // Its other holder may be a pool, and each would then keep it for the other's sake.
        if Arc::strong_count(&value) > 1 {
            return value;
        }
        // Before it grows, forget what no pod holds any more. The room made spaces the sweeps out.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|known| Arc::strong_count(known) > 1);
            self.0.reserve(self.0.len() / 2);
        }
        self.0.insert(value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(app: usize) -> Arc<Pod> {
        Arc::new(Pod {
            labels: [("app", app.to_string())].into_iter().collect(),
            node: Some(Name::new("ip-10-0-1-23.eu-west-1.compute.internal")),
            ports: [ContainerPort::default()].into(),
            ..Pod::default()
        })
    }

    #[test]
    fn equal_parts_are_held_once() {
        let (mut interner, mut a, mut b) = (Interner::default(), pod(1), pod(1));
        interner.share(&mut a);
        interner.share(&mut b);
        assert_eq!(b, pod(1));
        assert!(Arc::ptr_eq(&a.labels.0, &b.labels.0) && Arc::ptr_eq(&a.ports, &b.ports));
        assert_eq!(a.node.as_ref().unwrap().as_ptr(), b.node.as_ref().unwrap().as_ptr());
    }

    #[test]
    fn the_parts_of_pods_that_are_gone_are_forgotten() {
        let mut interner = Interner::default();
        (0..10_000).for_each(|app| interner.share(&mut pod(app)));
        assert!(interner.labels.0.len() < 10);
    }

    /// As a watch's and the cluster's do, when the watch has let go of a pod before it is applied.
    #[test]
    fn two_that_see_the_same_pods_forget_them_too() {
        let mut both = [Interner::default(), Interner::default()];
        for app in 0..10_000 {
            let mut pod = pod(app);
            Arc::make_mut(&mut pod).node = Some(Name::new(format!("{app:040}")));
            both.iter_mut().for_each(|interner| interner.share(&mut pod));
        }
        assert!(both.iter().all(|it| it.labels.0.len() + it.names.0.len() < 20));
    }
}
