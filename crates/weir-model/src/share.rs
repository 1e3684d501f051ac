//! Lets the pods of one workload hold their labels, ports and long names once between them, and the
//! policies of many namespaces their equal rules and selectors.

use std::collections::HashSet;
use std::hash::Hash;
use std::mem::take;
use std::sync::Arc;

use crate::policy::Conditions;
use crate::{ContainerPort, Direction, Name, Object, Peer, Pod, Policy, Referent, Rule, Selector};

/// A cache of the parts that objects have in common. It has no part in equality.
#[derive(Clone, Debug, Default)]
pub struct Interner {
    names: Pool<str>,
    labels: Pool<[(Name, Name)]>,
    ports: Pool<[ContainerPort]>,
    accounts: Pool<Name>,
    rules: Pool<Rule>,
    selectors: Pool<Conditions>,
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

    /// As [`Self::share`], for an object of any kind.
    pub fn share_object(&mut self, object: &mut Object) {
        if let Object::Pod(pod) = object {
            self.share(pod);
        } else if let Object::Policy(policy) = object {
            self.policy(policy);
        } else if let Object::WrittenPolicy(written) = object
            && let Some(written) = Arc::get_mut(written)
        {
            written.parts.iter_mut().for_each(|part| self.policy(&mut part.policy));
        }
    }

    /// Forgets the rules that no policy holds any more. One may be large, so this cannot wait until
    /// there are many.
    pub fn forget_unused_rules(&mut self) {
        self.rules.sweep();
        self.selectors.sweep();
    }

    fn policy(&mut self, policy: &mut Arc<Policy>) {
        let Some(policy) = Arc::get_mut(policy) else { return };
        self.selector(&mut policy.subject.pods);
        for direction in Direction::ALL {
            let rules = take(&mut policy.rules[direction].0).into_iter();
            policy.rules[direction].0 = rules.map(|rule| self.rule(rule)).collect();
        }
    }

    fn rule(&mut self, rule: Arc<Rule>) -> Arc<Rule> {
        if let Some(known) = self.rules.0.get(&rule) {
            return known.clone();
        }
        // It is kept for long, and a copy has none of the spare capacity that decoding leaves.
        let mut rule = Rule::clone(&rule);
        for peer in rule.peers.iter_mut().flatten() {
            if let Peer::Pods(selector) = &mut peer.value {
                self.selector(&mut selector.pods);
            }
        }
        for reference in &mut rule.references {
            if let Referent::Sets { which, .. } = &mut reference.to {
                self.selector(&mut which.labels);
            }
        }
        self.rules.share(Arc::new(rule))
    }

    fn selector(&mut self, selector: &mut Selector) {
        let Some(conditions) = &mut selector.0 else { return };
        match self.selectors.0.get(conditions) {
            Some(known) => *conditions = known.clone(),
            // The rule that it was copied from still holds it, so the pool gets a copy of its own.
            None => *conditions = self.selectors.share(Arc::new(Conditions::clone(conditions))),
        }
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
            self.sweep();
            self.0.reserve(self.0.len() / 2);
        }
        self.0.insert(value.clone());
        value
    }

    fn sweep(&mut self) {
        self.0.retain(|known| Arc::strong_count(known) > 1);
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

    fn policy(namespace: &str) -> Object {
        let pods = Selector::from(crate::Requirement::equals("app", "web"));
        let neighbours = Peer::Pods(crate::PodSelector::new(Some(&namespace.into()), pods));
        let own = Rule { peers: Some(vec![neighbours.into()]), ..Rule::default() };
        Policy::default().isolating(Direction::Egress, vec![Rule::default(), own]).into()
    }

    #[test]
    fn equal_rules_and_selectors_are_held_once_and_then_forgotten() {
        let (mut interner, mut both) = (Interner::default(), [policy("a"), policy("b")]);
        both.iter_mut().for_each(|it| interner.share_object(it));
        interner.forget_unused_rules();
        assert_eq!(both, [policy("a"), policy("b")]);
        assert_eq!((interner.rules.0.len(), interner.selectors.0.len()), (3, 1));
        drop(both);
        interner.forget_unused_rules();
        assert!(interner.rules.0.is_empty() && interner.selectors.0.is_empty());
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
