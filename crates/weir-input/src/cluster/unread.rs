//! The policies of a live cluster that a snapshot does not hold.

use futures::future::join_all;
use itertools::Itertools;
use serde_json::Value;
use weir_model::Kind;

use super::api::Api;
use super::blocking::BlockingClient;
use super::connection::Connection;
use super::raw::RawObject;
use super::selection::Selection;
use crate::decode::{self, KINDS, unread};
use crate::syntax::{self, Sink, json};
use crate::{Cause, Omission, PolicyKinds, Problem};

/// A kind of policy that the server has.
struct Served {
    api_version: String,
    kind: String,
    plural: String,
}

/// Finds the kinds of policy by discovery, and lists those that Weir has no decoder for.
pub fn left_out(connection: &Connection, chosen: PolicyKinds) -> Result<Vec<Omission>, Problem> {
    let BlockingClient { api, runtime } = &BlockingClient::new(connection)?;
    Ok(runtime.block_on(async {
        let groups = match api.object("/apis").await {
            Ok(groups) => groups,
            Err(failure) => return vec![unlisted("the cluster's API groups", failure.words())],
        };
        let versions = items(&groups["groups"]).flat_map(|group| items(&group["versions"]));
        let versions = versions.filter_map(|it| it["groupVersion"].as_str());
        let served =
            join_all(versions.filter(|it| it.contains('.')).map(|it| served(api, it))).await;
        let kinds = served
            .into_iter()
            .flatten()
            .into_group_map_by(|it| (unread::group(&it.api_version).to_owned(), it.kind.clone()));
        let has = |form: &Selection| {
            kinds.contains_key(&(form.group_and_version().0.into(), form.row.name.into()))
        };
        // A snapshot reads each chosen kind in one group, so its other groups hold nothing more.
        let counts = |group: &str, kind: &str| {
            form_of(group, kind).is_none_or(|form| {
                chosen.admits(form.resource.kind)
                    && form.forms().find(has).is_some_and(|it| it.group_and_version().0 == group)
            })
        };
        let kinds = kinds.iter().filter(|((group, kind), _)| counts(group, kind));
        let kinds = kinds.sorted_by_key(|it| it.0);
        join_all(kinds.map(|(_, versions)| of_kind(api, versions))).await.concat()
    }))
}

fn form_of(group: &str, kind: &str) -> Option<Selection> {
    Selection::in_every_form().find(|it| (it.group_and_version().0, it.row.name) == (group, kind))
}

/// Whether it is a policy, or gives policies their meaning.
fn decides(group: &str, kind: &str) -> bool {
    let read = form_of(group, kind).map(|it| it.resource.kind);
    unread::is_policy(group, kind)
        || read.is_some_and(|it| it == Kind::Tier || it.as_set().is_some())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An aggregated API that is down, as metrics often are, counts as having no policies.
async fn served(api: &Api, api_version: &str) -> Vec<Served> {
    let list = api.object(&format!("/apis/{api_version}")).await.unwrap_or_default();
    let policy = |resource: &Value| {
        let (kind, plural) = (resource["kind"].as_str()?, resource["name"].as_str()?);
        (decides(unread::group(api_version), kind) && !plural.contains('/')).then(|| Served {
            api_version: api_version.into(),
            kind: kind.into(),
            plural: plural.into(),
        })
    };
    items(&list["resources"]).filter_map(policy).collect()
}

async fn of_kind(api: &Api, versions: &[Served]) -> Vec<Omission> {
    let is_read = |it: &&Served| {
        KINDS.iter().any(|row| (row.api_version, row.name) == (&it.api_version, &it.kind))
    };
    let read = versions.iter().find(is_read);
    let Some(served) = read.or(versions.first()) else { return Vec::new() };
    let path = format!("/apis/{}/{}", served.api_version, served.plural);
    let mut found = Found { served, all: Vec::new() };
    // A snapshot goes on without a kind that it may not list.
    let listed = match read {
        Some(_) => api.object(&format!("{path}?limit=1")).await.map(drop),
        None => {
            api.list(&path, "", |it: RawObject| drop(json::parse_unplaced(it.json(), &mut found)))
                .await
        }
    };
    listed.map_or_else(|failure| vec![unlisted(&served.kind, failure.words())], |()| found.all)
}

fn unlisted(what: &str, cause: &str) -> Omission {
    let help = "grant `list` on it in a ClusterRole";
    Omission::new(Cause::Policy, what, &format!("it cannot be listed: {cause}"), help)
}

struct Found<'a> {
    served: &'a Served,
    all: Vec<Omission>,
}

impl Sink for Found<'_> {
    fn item(&mut self, _: syntax::Value<'_>, _: Option<syntax::Value<'_>>) -> bool {
        false
    }

    fn document(&mut self, object: syntax::Value<'_>) {
        let Served { api_version, kind, .. } = self.served;
        let metadata = |key| decode::text(object.get("metadata")?, key);
        let (namespace, name) = (metadata("namespace"), metadata("name").unwrap_or_default());
        let subject = decode::subject(kind, namespace.unwrap_or_default(), name);
        self.all.extend(unread::omission(
            (unread::group(api_version), kind),
            &subject,
            namespace,
            object,
        ));
    }
}
