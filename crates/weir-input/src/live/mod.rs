//! Objects from a live API server.
//!
//! kube-rs finds the cluster and authenticates. Lists and watches are read here, as bytes, so that
//! each object is decoded as it arrives and a bad one cannot fail its list.

mod api;
mod connection;
mod delivered;
mod event;
mod item;
mod report;
mod split;
pub(crate) mod watch;

use weir_model::Object;

pub(crate) use self::api::Api;
use self::api::{Failure, Selection};
pub use self::connection::Connection;
pub(crate) use self::event::warning;
pub use self::report::{Writer, Written};
use crate::decode::KINDS;
use crate::{Errors, Problem};

/// Lists every kind once, and returns the objects and the warnings about them.
///
/// It blocks, on a runtime of its own, so it must not be called from async code.
pub fn snapshot(connection: &Connection) -> Result<(Vec<Object>, Vec<Problem>), Errors> {
    runtime()?.block_on(async {
        let api = &Api::new(connection)?;
        let rows = KINDS.iter().filter_map(|row| Some((row, row.resource.as_ref()?)));
        let lists = rows.map(|(row, resource)| async move {
            let (mut objects, mut problems) = (Vec::new(), Vec::new());
            let selection = Selection::all(row, resource);
            let listed = api.list(&selection, None, |item| {
                objects.extend(item.object);
                problems.extend(item.problems);
            });
            match listed.await {
                Ok(_) => {}
                Err(failure) if resource.optional && failure.is(404) => {}
                Err(failure) if resource.optional && failure.is(403) => {
                    problems.push(api.going_without(&selection));
                }
                Err(failure) => return Err(api.explain(&selection, &failure)),
            }
            Ok((objects, problems))
        });
        let (objects, problems): (Vec<_>, Vec<_>) =
            futures::future::try_join_all(lists).await?.into_iter().unzip();
        Ok((objects.into_iter().flatten().collect(), problems.concat()))
    })
}

/// The one object at `path`. It blocks, as [`snapshot`] does.
pub fn object(connection: &Connection, path: &str) -> Result<serde_json::Value, Problem> {
    runtime()?.block_on(async {
        let object = Api::new(connection)?.object(path).await;
        object.map_err(|(Failure::Refused(_, words) | Failure::Broken(words))| {
            Problem::new(format!("cannot get {path}: {words}"))
        })
    })
}

fn runtime() -> Result<tokio::runtime::Runtime, Problem> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| Problem::new(format!("cannot start I/O: {error}")))
}
