//! Finds the statements that some flows may meet without trying them all.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use indexmap::IndexMap;
use weir_model::{Direction, Family, Name};

use super::end::{End, Kind, Who};
use super::flows::Flows;
use super::pods::Pods;
use super::statement::Statement;
use crate::Addresses;

/// So many statements are tried faster than they are looked up.
pub(super) const FEW: usize = 16;

/// A number on one of several lines, such as the IPv6 addresses of pods.
pub(super) type Point = (u8, u128);
pub(super) type Span = (Point, Point);

pub(super) fn address_spans(pods: bool, set: &Addresses) -> impl Iterator<Item = Span> {
    Family::ALL.into_iter().flat_map(move |family| {
        let line = 2 * u8::from(pods) + family as u8;
        set.ranges(family).iter().map(move |&(first, last)| ((line, first), (line, last)))
    })
}

fn port_spans(ports: &crate::Ports) -> impl Iterator<Item = Span> {
    ports.numbers().iter().map(|&(first, last)| ((4, first), (4, last)))
}

/// An interval tree in a sorted list: the middle of each part is the root of that part.
#[derive(Default)]
struct Spans(Vec<Branch>);

struct Branch {
    span: Span,
    statement: usize,
    /// The highest point in the part whose root this is.
    highest: Point,
}

impl Spans {
    fn of(spans: impl Iterator<Item = (Span, usize)>) -> Self {
        fn measure(part: &mut [Branch]) -> Point {
            let (before, rest) = part.split_at_mut(part.len() / 2);
            let Some((root, after)) = rest.split_first_mut() else { return (0, 0) };
            root.highest = root.span.1.max(measure(before)).max(measure(after));
            root.highest
        }
        let branch = |(span, statement)| Branch { span, statement, highest: (0, 0) };
        let mut all = Vec::from_iter(spans.map(branch));
        all.sort_unstable_by_key(|it| it.span);
        measure(&mut all);
        Self(all)
    }

    /// The statements that meet one of `wanted`, unless there are more than `most` meetings.
    fn meeting(&self, mut wanted: impl Iterator<Item = Span>, most: usize) -> Option<Vec<usize>> {
        fn search(part: &[Branch], span: Span, most: usize, found: &mut Vec<usize>) -> Option<()> {
            let (before, rest) = part.split_at(part.len() / 2);
            let Some((root, after)) = rest.split_first().filter(|it| it.0.highest >= span.0) else {
                return Some(());
            };
            search(before, span, most, found)?;
            if root.span.0 <= span.1 {
                found.extend((root.span.1 >= span.0).then_some(root.statement));
                (found.len() <= most).then_some(())?;
                search(after, span, most, found)?;
            }
            Some(())
        }
        let mut found = Vec::new();
        wanted.try_for_each(|span| search(&self.0, span, most, &mut found))?;
        Some(found)
    }
}

/// The statements that have one subject.
struct Subject {
    who: Rc<Who>,
    statements: Vec<usize>,
    /// Their peers' addresses and their ports, if they are more than a few.
    spans: Option<Spans>,
}

impl Subject {
    fn near(&self, flows: &Flows, peer: &End) -> Option<Vec<usize>> {
        let (spans, (pods, addresses)) = self.spans.as_ref().zip(peer.extent())?;
        let by_address = |most| spans.meeting(address_spans(pods, addresses), most);
        by_address(FEW)
            .or_else(|| spans.meeting(port_spans(&flows.ports), FEW))
            .or_else(|| by_address(self.statements.len()))
    }
}

/// The subjects that demand each value of a label, by its key. The others are under `None`.
type ByLabel = BTreeMap<Option<Name>, BTreeMap<Option<Name>, Vec<usize>>>;

/// The statements of one tier, by subject, and then by the peer's addresses and the ports.
pub(super) struct Index {
    subjects: Vec<Subject>,
    /// Under `None` are those that are not of just one known namespace.
    by_home: BTreeMap<Option<usize>, ByLabel>,
}

fn only_home(pods: &Pods) -> Option<usize> {
    let mut known = pods.homes.known.ones();
    known.next().filter(|_| pods.homes.unknown.is_none() && known.next().is_none())
}

impl Index {
    pub fn of(statements: &[Statement]) -> Self {
        let (mut by_subject, mut seen) = (IndexMap::<_, Vec<usize>>::new(), HashMap::new());
        for (at, it) in statements.iter().enumerate() {
            // A policy's statements share their subject, so it is hashed once.
            let subject = *seen.entry(Rc::as_ptr(&it.scope.subject)).or_insert_with(|| {
                let entry = by_subject.entry(&it.scope.subject);
                let index = entry.index();
                entry.or_default();
                index
            });
            by_subject[subject].push(at);
        }
        let (mut subjects, mut by_home) = (Vec::new(), BTreeMap::<_, ByLabel>::new());
        for (who, members) in by_subject {
            let Some(pods) = &who.pods else { continue };
            let (key, value) =
                pods.labels.demands().last().map(|(k, v)| (k.clone(), v.clone())).unzip();
            let by_value = by_home.entry(only_home(pods)).or_default().entry(key).or_default();
            by_value.entry(value).or_default().push(subjects.len());
            let spans = members.iter().flat_map(|&at| {
                let scope = &statements[at].scope;
                let of = |pods| scope.peer.addresses_of(pods).map(|set| address_spans(pods, set));
                let addresses = [false, true].into_iter().filter_map(of).flatten();
                addresses.chain(port_spans(&scope.ports)).map(move |span| (span, at))
            });
            let spans = (members.len() > FEW).then(|| Spans::of(spans));
            subjects.push(Subject { who: who.clone(), statements: members, spans });
        }
        Self { subjects, by_home }
    }

    /// The subjects that may hold a member of `end`.
    fn subjects<'i>(&'i self, end: &'i End) -> impl Iterator<Item = &'i Subject> {
        let homes = match &end.0 {
            Kind::Addresses(_) => Some(Vec::new()),
            Kind::One(member) => Some(vec![member.home.as_ref().ok().copied(), None]),
            Kind::Pods { all, .. } => only_home(all).map(|home| vec![Some(home), None]),
        };
        let near = match homes {
            Some(mut homes) => {
                homes.dedup();
                Vec::from_iter(homes.iter().filter_map(|home| self.by_home.get(home)))
            }
            None => self.by_home.values().collect(),
        };
        let lists = near.into_iter().flatten().flat_map(move |(key, by_value)| {
            let value = key.as_ref().and_then(|key| match &end.0 {
                Kind::Addresses(_) => None,
                Kind::One(member) => Some(member.labels.get(key).cloned()),
                Kind::Pods { all, .. } => {
                    all.labels.demands().find(|it| it.0 == key).map(|it| Some(it.1.clone()))
                }
            });
            match value {
                Some(value) => by_value.range(value.clone()..=value),
                None => by_value.range::<Option<Name>, _>(..),
            }
        });
        lists
            .flat_map(|list| list.1)
            .map(|&at| &self.subjects[at])
            .filter(|it| end.may_meet(&it.who))
    }

    /// How many subjects may hold a member of `end`, counting no further than `most`.
    pub fn count(&self, end: &End, most: usize) -> usize {
        self.subjects(end).take(most).count()
    }

    /// The positions, in order, of all statements that `flows` meets, and of some others.
    pub fn near(&self, flows: &Flows, direction: Direction) -> Vec<usize> {
        let ((subject, peer), mut found) = (flows.roles(direction), Vec::new());
        for it in self.subjects(subject) {
            found.extend(it.near(flows, peer).as_ref().unwrap_or(&it.statements));
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}
