//! `/metrics`: kube-proxy's names, so that its dashboards and alerts go on working, and weir's own.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use prometheus_client::encoding::{self, EncodeMetric, MetricEncoder};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family as Labelled;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets, linear_buckets};
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;
use weir_input::cluster::{Meter, Usage};
use weir_model::Family;
use weir_model::redirect::{Cause, Resolution};
use weir_plan::{Pressure, Report, TableReport, Totals};

use super::health::Health;

type Labels = Vec<(&'static str, String)>;
type Histograms = Labelled<Labels, Histogram, fn() -> Histogram>;

/// The metrics that accumulate in the agent.
pub struct Metrics {
    syncs: Histograms,
    full_syncs: Histograms,
    partial_syncs: Histograms,
    programming: Histograms,
    pub healthz: Labelled<Labels, Counter>,
    pub livez: Labelled<Labels, Counter>,
    pub service_changes: Changes,
    pub endpoint_changes: Changes,
    /// `None` if the objects come from files.
    api: Option<Meter>,
}

/// The figures that are read afresh for one scrape.
pub struct Sample<'a> {
    pub health: &'a Health,
    pub totals: &'a Totals,
    pub datapath: &'a Report,
    pub pressure: &'a [Pressure],
    pub redirects: &'a Resolution,
    pub problems: usize,
    pub oversized_policies: usize,
    pub policies_with_caveats: usize,
}

/// The two text formats that Prometheus reads.
#[derive(Clone, Copy)]
pub enum Format {
    Prometheus,
    OpenMetrics,
}

impl Format {
    pub fn for_accept(header: &str) -> Self {
        match header.contains("application/openmetrics-text") {
            true => Self::OpenMetrics,
            false => Self::Prometheus,
        }
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Prometheus => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
        }
    }
}

/// A gauge that kube-proxy names as if it were a counter. Linters pass that name only without a type.
#[derive(Debug, Default)]
struct Untyped(Gauge);

impl TypedMetric for Untyped {}

impl EncodeMetric for Untyped {
    fn encode(&self, encoder: MetricEncoder) -> std::fmt::Result {
        self.0.encode(encoder)
    }

    fn metric_type(&self) -> MetricType {
        Self::TYPE
    }
}

/// The counts of changed objects of one kind: in all, and not yet in the datapath.
#[derive(Clone, Copy, Default)]
pub struct Changes {
    total: u64,
    pending: u64,
}

impl Changes {
    pub fn add(&mut self, count: usize) {
        self.total += count as u64;
        self.pending += count as u64;
    }
}

/// Zero for never.
fn unix_seconds(time: Option<SystemTime>) -> f64 {
    let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    since.unwrap_or_default().as_secs_f64()
}

fn family_label(family: Family) -> Labels {
    vec![("ip_family", family.to_string())]
}

/// A series for each count, with its key as the value of `label`.
fn by(label: &'static str, counts: &BTreeMap<String, u64>) -> impl Iterator<Item = (Labels, u64)> {
    counts.iter().map(move |(key, &count)| (vec![(label, key.clone())], count))
}

/// Histograms with a series for each family from the start.
fn histograms(buckets: fn() -> Histogram) -> Histograms {
    let histograms = Histograms::new_with_constructor(buckets);
    for family in Family::ALL {
        drop(histograms.get_or_create(&family_label(family)));
    }
    histograms
}

// The buckets are kube-proxy's, so that quantiles can be taken over nodes of both kinds.
fn sync_buckets() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 15))
}

fn programming_buckets() -> Histogram {
    let fine = linear_buckets(0.25, 0.25, 2).chain(linear_buckets(1.0, 1.0, 59));
    Histogram::new(fine.chain(linear_buckets(60.0, 5.0, 12)).chain(linear_buckets(120.0, 30.0, 7)))
}

pub fn count_response(responses: &Labelled<Labels, Counter>, is_ok: bool) {
    responses.get_or_create(&vec![("code", if is_ok { "200" } else { "503" }.into())]).inc();
}

impl Metrics {
    pub fn new(api: Option<Meter>) -> Self {
        Self {
            syncs: histograms(sync_buckets),
            full_syncs: histograms(sync_buckets),
            partial_syncs: histograms(sync_buckets),
            programming: histograms(programming_buckets),
            healthz: Labelled::default(),
            livez: Labelled::default(),
            service_changes: Changes::default(),
            endpoint_changes: Changes::default(),
            api,
        }
    }

    /// One sync serves both families, and is counted for each.
    pub fn synced(&mut self, took: Duration, full: bool) {
        for histograms in [&self.syncs, if full { &self.full_syncs } else { &self.partial_syncs }] {
            for family in Family::ALL {
                histograms.get_or_create(&family_label(family)).observe(took.as_secs_f64());
            }
        }
        self.service_changes.pending = 0;
        self.endpoint_changes.pending = 0;
    }

    pub fn programmed(&self, family: Family, after: Duration) {
        self.programming.get_or_create(&family_label(family)).observe(after.as_secs_f64());
    }

    pub fn page(&self, format: Format, sample: &Sample) -> String {
        let mut page = Page(Registry::default());
        self.add_kube_proxy(&mut page, sample);
        page.add_own(sample);
        page.add_redirects(sample.redirects);
        page.add_resources(sample);
        page.add_process();
        self.api.iter().for_each(|meter| page.add_api(&meter.read()));
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = match format {
            Format::Prometheus => encoding::prometheus_text::encode(&mut text, &page.0),
            Format::OpenMetrics => encoding::text::encode(&mut text, &page.0),
        };
        text
    }

    fn add_kube_proxy(&self, page: &mut Page, sample: &Sample) {
        let Sample { health, totals, .. } = sample;
        for (name, help, histograms) in [
            ("sync_proxy_rules", "Time to plan and write a batch of changes", &self.syncs),
            ("sync_full_proxy_rules", "The same, for the first state", &self.full_syncs),
            ("sync_partial_proxy_rules", "The same, for later changes", &self.partial_syncs),
            (
                "network_programming",
                "Time from the cause of a slice's change until the datapath has it",
                &self.programming,
            ),
            (
                "conntrack_reconciler_sync",
                "Always empty, as UDP flows check themselves and are not swept",
                &histograms(sync_buckets),
            ),
        ] {
            page.0.register(format!("kubeproxy_{name}_duration_seconds"), help, histograms.clone());
        }
        page.0.register("kubeproxy_proxy_healthz", "Answers of /healthz", self.healthz.clone());
        page.0.register("kubeproxy_proxy_livez", "Answers of /livez", self.livez.clone());

        for (name, help, time) in [
            ("last", "When the datapath last took a change", health.last_updated),
            ("last_queued", "When the last change came", health.last_queued),
        ] {
            let series = Family::ALL.map(|family| (family_label(family), unix_seconds(time)));
            page.gauges(
                &format!("kubeproxy_sync_proxy_rules_{name}_timestamp_seconds"),
                help,
                series,
            );
        }
        for (kind, changes) in
            [("service", self.service_changes), ("endpoint", self.endpoint_changes)]
        {
            let name = format!("kubeproxy_sync_proxy_rules_{kind}_changes");
            page.counter(&name, "Objects received", changes.total);
            page.gauge(
                &format!("{name}_pending"),
                "Objects that the datapath does not have yet",
                changes.pending as f64,
            );
        }

        let starved = Labelled::<Labels, Untyped>::default();
        for family in Family::ALL {
            for (policy, external) in [("internal", false), ("external", true)] {
                let ports = totals.no_local_endpoints.get(&(family, external)).copied();
                let labels =
                    vec![("ip_family", family.to_string()), ("traffic_policy", policy.into())];
                starved.get_or_create(&labels).0.set(ports.unwrap_or(0) as i64);
            }
        }
        page.0.register(
            "kubeproxy_sync_proxy_rules_no_local_endpoints_total",
            "Service ports with a Local policy and only remote endpoints",
            starved,
        );
        page.counters(
            "kubeproxy_conntrack_reconciler_deleted_entries",
            "UDP flows that were moved or ended",
            by("ip_family", &sample.datapath.counters.stale_udp_flows),
        );
    }
}

struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let gauges = Labelled::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in series {
            gauges.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, gauges);
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let counters = Labelled::<Labels, Counter>::default();
        for (labels, count) in series {
            counters.get_or_create(&labels).inc_by(count);
        }
        self.0.register(name, help, counters);
    }

    fn add_own(&mut self, sample: &Sample) {
        self.gauge("weir_services", "Services served", sample.totals.services as f64);
        self.gauge("weir_problems", "Problems that `weir status` lists", sample.problems as f64);
        let maps = |figure: fn(&TableReport) -> f64| {
            sample.datapath.maps.iter().map(move |it| (vec![("map", it.name.clone())], figure(it)))
        };
        self.gauges("weir_map_entries", "Entries in a map", maps(|it| it.entries as f64));
        self.gauges("weir_map_limit", "Entries that a map can hold", maps(|it| it.limit as f64));
        self.gauges(
            "weir_map_missing",
            "Entries that a full map lacks",
            maps(|it| it.missing as f64),
        );

        let counters = &sample.datapath.counters;
        self.counters("weir_dropped_packets", "Packets dropped", by("reason", &counters.dropped));
        self.counters(
            "weir_rejected_packets",
            "Packets answered with a reset or an error",
            by("reason", &counters.rejected),
        );
        self.counters(
            "weir_audited_flows",
            "Flows that audited policy would decide otherwise",
            by("verdict", &counters.audited),
        );
        for (name, help, value) in [
            ("weir_flows_opened", "Flows entered in the flow table", counters.flows_opened),
            ("weir_flows_short_cut", "Flows that skip the node's stack", counters.flows_short_cut),
            (
                "weir_flows_evicted",
                "Flows that were not over, and gave way to others",
                counters.flows_evicted,
            ),
            (
                "weir_untracked_packets",
                "Untranslated packets that passed a full flow table",
                counters.packets_untracked,
            ),
            (
                "weir_port_collisions",
                "Source ports that were tried and found taken",
                counters.port_collisions,
            ),
            (
                "weir_sockets_translated",
                "Connections translated at the socket",
                counters.sockets_translated,
            ),
        ] {
            self.counter(name, help, value);
        }
    }

    fn add_redirects(&mut self, redirects: &Resolution) {
        let rejected = Cause::ALL.iter().map(|cause| ("rejected", Some(cause.word())));
        let all = [("active", None), ("inactive", None)].into_iter().chain(rejected);
        let series = all.map(|(state, reason)| {
            let count = redirects.statuses.values().filter(|it| {
                it.word() == state && it.rejection().map(|it| it.cause.word()) == reason
            });
            let reason = reason.unwrap_or_default();
            (vec![("state", state.into()), ("reason", reason.into())], count.count() as f64)
        });
        self.gauges("weir_redirect_policies", "Redirect policies, as this node has them", series);
    }

    fn add_api(&mut self, usage: &Usage) {
        // The name and the labels are client-go's.
        let requests = usage.requests.iter().map(|((method, status), &count)| {
            let code = status.map_or("<error>".into(), |it| it.to_string());
            (vec![("code", code), ("method", method.clone())], count)
        });
        self.counters("rest_client_requests", "Requests to the API server", requests);
        self.counter(
            "weir_api_received_bytes",
            "Bytes in the API server's responses",
            usage.received_bytes,
        );
        self.gauge(
            "weir_api_last_heard_timestamp_seconds",
            "When the API server last sent anything",
            unix_seconds(usage.last_heard),
        );
    }

    fn add_process(&mut self) {
        if let Ok(time) = nix::time::clock_gettime(nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID) {
            self.0.register(
                "process_cpu_seconds",
                "CPU time used",
                ConstCounter::new(Duration::from(time).as_secs_f64()),
            );
        }
        if let Some(bytes) = crate::sources::memory::resident() {
            self.gauge("process_resident_memory_bytes", "Resident memory", bytes as f64);
        }
    }

    fn add_resources(&mut self, sample: &Sample) {
        let memory = sample.datapath.memory;
        let most =
            [("flows", memory.with_full_flow_table_bytes), ("all", memory.with_full_maps_bytes)];
        self.gauges(
            "weir_memory_max_bytes",
            "The most that the agent's cgroup can be charged, with these maps full",
            most.map(|(full, bytes)| (vec![("full", full.into())], bytes as f64)),
        );
        let pressure = sample.pressure.iter().map(|it| {
            let labels = vec![
                ("resource", it.resource.word().into()),
                ("pod", it.pod.iter().flat_map(|pod| pod.escape_default()).collect()),
                ("client", it.client.to_string()),
            ];
            (labels, it.flows as f64)
        });
        self.gauges("weir_pressure_flows", "Flows of a client that has met its share", pressure);
        self.gauge(
            "weir_oversized_policies",
            "Policies whose pods are closed because they are too large",
            sample.oversized_policies as f64,
        );
        self.gauge(
            "weir_policies_with_caveats",
            "Policies with a part that is not enforced as it is written",
            sample.policies_with_caveats as f64,
        );
    }
}
