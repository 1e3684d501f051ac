//! What was measured, what it comes to, and the Markdown table that says so.

use std::collections::BTreeMap;
use std::fmt;

use crate::proxy::Proxy;

/// A rate is clearly below nftables' if three rounds in four come out under this share of it.
const TOLERANCE: f64 = 0.95;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Less is better, and weir must beat both modes of kube-proxy.
    Cost,
    /// More is better, and weir must not be clearly below nftables.
    Rate,
    /// Shown beside another figure, and compared with nothing.
    Aside,
}

pub struct Figure {
    name: String,
    kind: Kind,
    /// One value for each round, or a single one that stands for all.
    samples: BTreeMap<Proxy, Vec<f64>>,
}

impl Figure {
    pub fn new(name: impl Into<String>, kind: Kind) -> Self {
        Self { name: name.into(), kind, samples: BTreeMap::new() }
    }

    pub fn add(&mut self, proxy: Proxy, value: f64) {
        self.samples.entry(proxy).or_default().push(value);
    }

    /// How many times better than `other` weir was, round by round.
    fn ratios(&self, other: Proxy) -> Option<Vec<f64>> {
        let rounds = self.samples.get(&Proxy::Weir)?.iter();
        let rounds = rounds.zip(self.samples.get(&other)?.iter().cycle());
        let ratio = |(ours, theirs): (&f64, &f64)| match self.kind {
            Kind::Cost => Some(theirs / ours),
            Kind::Rate => Some(ours / theirs),
            Kind::Aside => None,
        };
        rounds.map(ratio).collect()
    }

    /// The mode of kube-proxy that is hardest to beat, with the ratios against it.
    fn against_best(&self) -> Option<(Proxy, Vec<f64>)> {
        let modes = [Proxy::Nftables, Proxy::Iptables].into_iter();
        let modes = modes.filter_map(|mode| Some((mode, self.ratios(mode)?)));
        modes.min_by(|(_, a), (_, b)| median(a).total_cmp(&median(b)))
    }

    /// Why this figure fails the run, if it does.
    pub fn miss(&self) -> Option<String> {
        let (mode, ratios) = match self.kind {
            Kind::Cost => self.against_best().filter(|(_, ratios)| median(ratios) <= 1.0)?,
            _ => {
                let ratios = self.ratios(Proxy::Nftables)?;
                let below = ratios.iter().filter(|&&ratio| ratio < TOLERANCE).count();
                (4 * below >= 3 * ratios.len()).then_some((Proxy::Nftables, ratios))?
            }
        };
        Some(format!("{}: weir is {} times as good as {mode}", self.name, number(median(&ratios))))
    }
}

pub struct Table {
    pub caption: String,
    pub figures: Vec<Figure>,
}

impl Table {
    /// Its text, and why it fails the run.
    pub fn judged(&self) -> (String, Vec<String>) {
        (self.to_string(), self.figures.iter().filter_map(Figure::miss).collect())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = Proxy::ALL.map(|proxy| proxy.to_string()).join(" | ");
        writeln!(f, "{}\n", self.caption)?;
        writeln!(f, "| figure | {columns} | times better | spread | against |")?;
        writeln!(f, "| --- |{} --- |", " ---: |".repeat(Proxy::ALL.len() + 2))?;
        for figure in &self.figures {
            let cell = |proxy| figure.samples.get(&proxy).map(|values| number(median(values)));
            let cells = Proxy::ALL.map(|proxy| cell(proxy).unwrap_or_default()).join(" | ");
            let comparison = figure.against_best().map_or(" |  | ".into(), |(mode, ratios)| {
                let [low, middle, high] = [0.0, 0.5, 1.0].map(|at| number(quantile(&ratios, at)));
                format!("**{middle}** | {low} to {high} | {mode}")
            });
            writeln!(f, "| {} | {cells} | {comparison} |", figure.name)?;
        }
        Ok(())
    }
}

pub fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

fn quantile(values: &[f64], at: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = at * sorted.len().saturating_sub(1) as f64;
    let value = |index: f64| sorted.get(index as usize).copied().unwrap_or(f64::NAN);
    f64::midpoint(value(place.floor()), value(place.ceil()))
}

/// With three significant digits, or all that are before the point.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figure(kind: Kind, samples: [&[f64]; 3]) -> Figure {
        let samples = Proxy::ALL.into_iter().zip(samples.map(Vec::from)).collect();
        Figure { name: "it".into(), kind, samples }
    }

    #[test]
    fn a_row_compares_round_by_round_with_the_best_mode() {
        let figures = vec![
            figure(Kind::Cost, [&[1.0, 2.0, 4.0], &[131.0], &[5.0, 4.0, 16.0]]),
            figure(Kind::Rate, [&[1200.0, 1400.0], &[1000.0], &[500.0, 500.0]]),
            figure(Kind::Aside, [&[0.5], &[1.0], &[1.0]]),
        ];
        let text = Table { caption: String::new(), figures }.to_string();
        assert_eq!(
            Vec::from_iter(text.lines().skip(4)),
            [
                "| it | 2.00 | 131 | 5.00 |  | **4.00** | 2.00 to 5.00 | iptables |",
                "| it | 1300 | 1000 | 500 |  | **1.30** | 1.20 to 1.40 | nftables |",
                "| it | 0.500 | 1.00 | 1.00 |  |  |  |  |",
            ]
        );
    }

    #[test]
    fn a_cost_must_be_ahead_and_a_rate_not_clearly_behind() {
        use Kind::*;
        for (case, kind, weir, nftables, iptables, missed) in [
            ("cheaper than both", Cost, [1.0; 4], 3.0, 2.0, false),
            ("level with one", Cost, [2.0; 4], 3.0, 2.0, true),
            ("within the tolerance", Rate, [96.0; 4], 100.0, 50.0, false),
            ("below in half the rounds", Rate, [80.0, 80.0, 99.0, 99.0], 100.0, 50.0, false),
            ("below in most", Rate, [90.0, 90.0, 90.0, 120.0], 100.0, 50.0, true),
            ("below iptables only", Rate, [100.0; 4], 100.0, 200.0, false),
            ("an aside", Aside, [1.0; 4], 100.0, 0.1, false),
        ] {
            let figure = figure(kind, [&weir, &[nftables], &[iptables]]);
            assert_eq!(figure.miss().is_some(), missed, "{case}");
        }
    }
}
