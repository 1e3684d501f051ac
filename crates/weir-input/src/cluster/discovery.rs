//! Which versions of an optional kind the server has. One request answers for all kinds, and has no
//! body while nothing changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use http::header::{ACCEPT, ETAG, HeaderValue, IF_NONE_MATCH};
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::Deserialize;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until};
use tower::BoxError;

use super::api::Api;
use super::backoff::Backoff;
use super::failure::{Failure, cause};
use super::selection::Selection;
use crate::Problem;

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
                          application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList,\
                          application/json";

/// The last answer of the server's aggregated discovery, shared by the watchers.
pub struct Discovery {
    api: Api,
    known: Mutex<Known>,
    /// Somebody waits for a look that begins no earlier than this.
    wanted: watch::Sender<Instant>,
}

/// One answer of discovery about one kind.
pub struct Look {
    pub served: Served,
    /// When the question was sent.
    pub began: Instant,
}

/// The result of asking whether the server has a kind.
#[derive(Debug, PartialEq, Eq)]
pub enum Served {
    /// In this `apiVersion`, which is the best of those that weir reads.
    Readable(&'static str),
    /// It has objects of the kind, and only in versions that weir does not read.
    Unreadable(Problem),
    Absent,
    /// Discovery does not say, so only a list can tell.
    Unknown,
}

struct Known {
    asked: Option<Instant>,
    due: Instant,
    /// A CRD is most likely to come with the agent itself.
    pauses: Backoff,
    tag: Option<HeaderValue>,
    catalogue: Option<Catalogue>,
}

/// What the server has of the optional kinds.
#[derive(Default)]
struct Catalogue {
    /// By group and plural.
    versions: BTreeMap<(String, String), Vec<String>>,
    /// The groups that are there, with kinds that the server does not name.
    opaque: BTreeSet<String>,
    /// The groups whose own server does not answer.
    stale: BTreeSet<String>,
}

#[derive(Deserialize)]
struct Groups {
    items: Option<Vec<Group>>,
    /// All that a server without aggregated discovery gives.
    groups: Option<Vec<kube::api::ObjectMeta>>,
}

#[derive(Deserialize)]
struct Group {
    metadata: kube::api::ObjectMeta,
    #[serde(default)]
    versions: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    version: String,
    #[serde(default)]
    resources: Vec<Resource>,
    #[serde(default)]
    freshness: String,
}

#[derive(Deserialize)]
struct Resource {
    resource: String,
}

impl Discovery {
    pub fn new(api: Api) -> Self {
        let pauses = Backoff::new(Duration::from_secs(1), Duration::from_secs(20));
        let known = Known { asked: None, due: Instant::now(), pauses, tag: None, catalogue: None };
        Self { api, known: Mutex::new(known), wanted: watch::Sender::new(Instant::now()) }
    }

    /// Has those who wait for the next look get one that begins no earlier than `time`.
    pub fn hurry(&self, time: Instant) {
        self.wanted.send_replace(time);
    }

    /// Waits for the next of the regular looks, unless one is wanted that is newer than `last`.
    pub async fn next(&self, last: Instant, selection: &Selection) -> Result<Look, Failure> {
        let (due, mut wanted) = (self.known.lock().await.due, self.wanted.subscribe());
        let time = tokio::select! {
            () = sleep_until(due) => due,
            Ok(time) = async { wanted.wait_for(|time| *time > last).await.map(|it| *it) } => time,
        };
        self.since(time, selection).await
    }

    /// By a look that began no earlier than `time`.
    pub async fn since(&self, time: Instant, selection: &Selection) -> Result<Look, Failure> {
        let mut known = self.known.lock().await;
        let began = match known.asked.filter(|asked| *asked >= time) {
            Some(asked) => asked,
            None => {
                let asked = Instant::now();
                known.due = asked + known.pauses.next();
                self.refresh(&mut known).await.map_err(|error| Failure::Broken(cause(&*error)))?;
                *known.asked.insert(asked)
            }
        };
        let found = known.catalogue.as_ref().map_or(Ok(Served::Unknown), |it| it.find(selection));
        drop(known);
        let served = match found {
            Ok(served) => served,
            Err((form, versions)) => {
                self.in_other_versions(&selection.in_form(form), &versions).await?
            }
        };
        Ok(Look { served, began })
    }

    async fn in_other_versions(
        &self,
        selection: &Selection,
        versions: &[String],
    ) -> Result<Served, Failure> {
        let ((group, readable), plural) =
            (selection.group_and_version(), selection.resource.plural);
        let Some(other) = versions.first() else { return Ok(Served::Absent) };
        let list = self.api.object(&format!("/apis/{group}/{other}/{plural}?limit=1")).await?;
        if list["items"][0].is_null() {
            return Ok(Served::Absent);
        }
        let versions = versions.join(", ");
        let problem =
            format!("the API server has {plural} in {versions}, and weir reads {readable}");
        let help =
            format!("serve {readable} too, or upgrade weir; the last ones read stay in force");
        Ok(Served::Unreadable(Problem::new(problem).help(help)))
    }

    async fn refresh(&self, known: &mut Known) -> Result<(), BoxError> {
        let mut request = Request::get("/apis").header(ACCEPT, AGGREGATED).body(Body::empty())?;
        request.headers_mut().extend(known.tag.clone().map(|tag| (IF_NONE_MATCH, tag)));
        let (head, body) = self.api.send(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        match head.status {
            StatusCode::NOT_MODIFIED => {}
            StatusCode::OK => {
                known.catalogue = serde_json::from_slice(&body).ok().and_then(Catalogue::of);
                known.tag = head.headers.get(ETAG).cloned();
            }
            StatusCode::FORBIDDEN | StatusCode::NOT_FOUND | StatusCode::NOT_ACCEPTABLE => {
                (known.catalogue, known.tag) = (None, None);
            }
            status => return Err(format!("its discovery answers {status}").into()),
        }
        Ok(())
    }
}

impl Catalogue {
    fn of(groups: Groups) -> Option<Self> {
        let is_optional = |plural: &String| {
            Selection::all().any(|it| it.optional && it.resource.plural == plural)
        };
        let Some(items) = groups.items else {
            let opaque = groups.groups?.into_iter().filter_map(|it| it.name).collect();
            return Some(Self { opaque, ..Self::default() });
        };
        let mut all = Self::default();
        for Group { metadata, versions } in items {
            let group = metadata.name.unwrap_or_default();
            for Version { version, resources, freshness } in versions {
                if freshness == "Stale" {
                    all.stale.insert(group.clone());
                    continue;
                }
                for plural in resources.into_iter().map(|it| it.resource).filter(is_optional) {
                    all.versions.entry((group.clone(), plural)).or_default().push(version.clone());
                }
            }
        }
        Some(all)
    }

    /// The error is a form whose group has the kind only in these other versions.
    fn find(&self, selection: &Selection) -> Result<Served, (&'static str, Vec<String>)> {
        let mut other = None;
        for (rank, form) in selection.forms().enumerate() {
            let (group, version) = form.group_and_version();
            let versions = self.versions.get(&(group.into(), form.resource.plural.into()));
            if versions.is_some_and(|all| all.iter().any(|it| it == version)) {
                return Ok(Served::Readable(form.row.api_version));
            }
            // An API server that is starting has stale groups too. But a later form is stale for
            // good where an aggregated API has outlived its storage, and then holds nothing.
            if self.opaque.contains(group) || rank == 0 && self.stale.contains(group) {
                return Ok(Served::Unknown);
            }
            other = other.or(versions.map(|all| (form.row.api_version, all.clone())));
        }
        other.map_or(Ok(Served::Absent), Err)
    }
}
