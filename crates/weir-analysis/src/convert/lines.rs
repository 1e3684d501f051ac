//! The rules of one object in one direction, in the order of evaluation.

use itertools::Itertools;
use weir_model::{Action, Direction, L4, Located, PodSelector, Policy, Ranges, Rule, Selector};

use super::crowd::Crowd;
use super::remark::{Remark, Result, few_enough};
use super::selectors::{alternatives, flat};

/// A rule, with the pods that it is for.
#[derive(Clone)]
pub(super) struct Line<'a> {
    pub policy: &'a Policy,
    pub rule: &'a Rule,
    pub subjects: Vec<PodSelector>,
    pub crowd: Crowd,
    /// `None` is every protocol.
    ports: Option<Vec<L4>>,
}

impl<'a> Line<'a> {
    /// Without those that match nothing.
    pub fn all(parts: &'a [Policy], direction: Direction) -> Result<Vec<Self>> {
        let rules =
            parts.iter().flat_map(|it| it.rules[direction].iter().map(move |rule| (it, rule)));
        let is_idle = |rule: &Rule| {
            rule.peers.as_ref().is_some_and(Vec::is_empty)
                || rule.ports.as_ref().is_some_and(Vec::is_empty)
        };
        let line = |(policy, rule)| Self::of(policy, rule).map_err(|it| it.at(&rule.location));
        rules.filter(|it| !is_idle(it.1)).map(line).collect()
    }

    fn of(policy: &'a Policy, rule: &'a Rule) -> Result<Self> {
        let narrowed = Crowd::of(rule.subject.as_deref())?.pods()?;
        Ok(Self {
            policy,
            rule,
            subjects: alternatives(&Selector::all_of([flat(&policy.subject), narrowed]))?,
            crowd: Crowd::of(rule.peers.as_deref())?,
            ports: rule.ports.as_ref().map(|all| all.iter().map(|it| it.value.clone()).collect()),
        })
    }

    /// Each is a range that starts above 0, or a valid name.
    pub fn ports(&self) -> Result<Option<Vec<Located<L4>>>> {
        let Some(ports) = &self.ports else { return Ok(None) };
        let plain = ports.iter().map(|entry| match entry {
            &L4::Ports { protocol, first, last } => {
                Ok((last > 0).then_some(L4::Ports { protocol, first: first.max(1), last }))
            }
            L4::Named { name, .. } if is_port_name(name) => Ok(Some(entry.clone())),
            L4::Named { .. } | L4::From { .. } | L4::Except { .. } => Err(Remark::new(
                format!("Kubernetes' policies cannot name the ports `{entry}`"),
                "write their numbers",
            )),
            L4::Portless { .. } => Err(Remark::new(
                "Kubernetes' policies can name no protocol but TCP, UDP and SCTP",
                "name those, or else no protocol at all",
            )),
        });
        plain.flatten_ok().map_ok(Located::from).try_collect().map(Some)
    }

    /// `None` if a port is named.
    fn traffic(&self) -> Option<Ranges> {
        let Some(ports) = &self.ports else { return Some(Ranges::between(0u8, 0xff_ffffu32)) };
        let spans = ports.iter().map(|entry| match *entry {
            L4::Ports { protocol, first, last } => Some(L4::span((protocol, first, last))),
            L4::Portless { first, last } => Some((first.bits().into(), last.bits().into())),
            L4::Named { .. } | L4::From { .. } | L4::Except { .. } => None,
        });
        Some(Ranges::new(spans.collect::<Option<Vec<_>>>()?))
    }

    /// What is left of it after `denial`. Where that cannot be worked out, it is left whole, and
    /// the trial decides.
    fn after(self, denial: &Self) -> Result<Vec<Self>> {
        if denial.subjects != self.subjects {
            return Ok(vec![self]);
        }
        let narrowed = |line: Self| Ok(Self { crowd: line.crowd.minus(&denial.crowd)?, ..line });
        if denial.ports.is_none() || denial.ports == self.ports {
            return Ok(vec![narrowed(self)?]);
        }
        let Some((ours, theirs)) =
            self.traffic().zip(denial.traffic()).filter(|it| it.0.meets(&it.1))
        else {
            return Ok(vec![self]);
        };
        let on = |traffic: Ranges| Self { ports: Some(L4::of_bits(&traffic)), ..self.clone() };
        Ok(vec![on(ours.minus(&theirs)), narrowed(on(ours.and(&theirs)))?])
    }
}

/// The lines that do not deny, each without what those before it do deny.
pub(super) fn folded(lines: Vec<Line>) -> Result<Vec<Line>> {
    let (mut denials, mut kept) = (Vec::new(), Vec::new());
    for line in lines {
        if line.rule.action == Action::Deny {
            denials.push(line);
            continue;
        }
        let mut rest = vec![line];
        for denial in &denials {
            rest = rest.into_iter().map(|it| it.after(denial)).flatten_ok().try_collect()?;
            few_enough(rest.len())?;
        }
        kept.extend(rest);
    }
    Ok(kept)
}

fn is_port_name(name: &str) -> bool {
    name.len() <= 15
        && name.contains(|c: char| c.is_ascii_lowercase())
        && name.split('-').all(|word| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
        })
}
