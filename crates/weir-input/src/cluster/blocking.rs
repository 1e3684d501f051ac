//! Single requests, for commands that have no async code of their own and must be called from none.

use kube::Resource;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;
use weir_model::{Kind, Object};

use super::api::{Api, going_without};
use super::connection::Connection;
use super::discovery::{Discovery, Served};
use super::failure::Failure;
use super::item::Item;
use super::raw::RawObject;
use super::selection::Selection;
use super::taint;
use crate::{Errors, PolicyKinds, Problem, needs};

/// A connection to the API server, with a runtime to drive it.
pub struct BlockingClient {
    pub(super) api: Api,
    pub(super) runtime: Runtime,
}

/// Lists every kind once, and returns the objects and the warnings about them.
pub fn snapshot(
    connection: &Connection,
    kinds: PolicyKinds,
) -> Result<(Vec<Object>, Vec<Problem>), Errors> {
    let BlockingClient { api, runtime } = &BlockingClient::new(connection)?;
    let (discovery, began) = (&Discovery::new(api.clone()), Instant::now());
    let served = async |selection: &Selection| {
        discovery.since(began, selection).await.map_or(Served::Unknown, |look| look.served)
    };
    let lists = Selection::all().filter(|it| kinds.admits(it.resource.kind));
    let lists = lists.map(|selection| async move {
        let (mut objects, mut problems) = (Vec::new(), Vec::new());
        let forms = match selection.is_discovered() {
            true => match served(&selection).await {
                Served::Readable(form) => vec![selection.in_form(form)],
                Served::Unknown => selection.forms().collect(),
                Served::Absent | Served::Unreadable(_) => Vec::new(),
            },
            false => vec![selection.clone()],
        };
        for form in forms {
            let path = RawObject::url_path(&form.api_resource(), None);
            let listed = api.list(&path, "", |object| {
                let item = Item::of(form.row, &object);
                objects.extend(item.object);
                problems.extend(item.problems);
            });
            match listed.await {
                Ok(()) => {}
                Err(failure) if form.optional && failure.is(404) => continue,
                Err(failure) if form.optional && failure.is(403) => {
                    problems.push(going_without(&form));
                }
                Err(failure) => return Err(api.explain(&form, &failure)),
            }
            return Ok((objects, problems));
        }
        if let Served::Unreadable(problem) = served(&selection).await {
            problems.push(problem.help("the answer leaves them out"));
        }
        Ok((objects, problems))
    });
    let (objects, problems): (Vec<_>, Vec<_>) =
        runtime.block_on(futures::future::try_join_all(lists))?.into_iter().unzip();
    let (objects, mut problems) =
        (Vec::from_iter(objects.into_iter().flatten()), problems.concat());
    // To be forbidden the ServiceAccounts matters only if some policy reads them.
    if !objects.iter().any(|it| needs::of(it).contains(&Kind::ServiceAccount)) {
        let moot = Selection::of(Kind::ServiceAccount).map(|it| going_without(&it));
        problems.retain(|it| Some(it) != moot.as_ref());
    }
    Ok((objects, problems))
}

impl BlockingClient {
    pub fn new(connection: &Connection) -> Result<Self, Problem> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|it| Problem::new(format!("cannot start I/O: {it}")))?;
        Ok(Self { api: runtime.block_on(async { Api::new(connection) })?, runtime })
    }

    /// What the cluster's objects declare of who calls whom, and the warnings about it.
    pub fn declarations(&self) -> (Vec<weir_model::Declaration>, Vec<Problem>) {
        self.runtime.block_on(super::declared::list(&self.api))
    }

    /// `None` if there is no such object.
    pub fn get(&self, path: &str) -> Result<Option<Value>, Problem> {
        self.finish("get", path, self.api.object(path))
    }

    /// What `pick` makes of each object with these labels.
    pub fn list<T>(
        &self,
        path: &str,
        labels: &str,
        mut pick: impl FnMut(Value) -> Option<T>,
    ) -> Result<Vec<T>, Problem> {
        let mut all = Vec::new();
        let each =
            |it: RawObject| all.extend(serde_json::from_str(it.json()).ok().and_then(&mut pick));
        self.finish("list", path, self.api.list(path, labels, each))?;
        Ok(all)
    }

    /// It is no error if the object is gone.
    pub fn delete(&self, path: &str) -> Result<(), Problem> {
        self.finish("delete", path, self.api.delete(path)).map(drop)
    }

    /// Sends a JSON merge patch. It is no error if the object is gone.
    pub fn patch(&self, path: &str, patch: &Value) -> Result<(), Problem> {
        self.finish("patch", path, self.api.patch(path, patch)).map(drop)
    }

    /// Adds or removes [`weir_model::Node::TAINT`], unless the Node has changed since it was `node`.
    pub fn set_taint(&self, node: &Value, is_wanted: bool) -> Result<(), Problem> {
        let name = format!("the taints of Node {}", node["metadata"]["name"]);
        self.finish("change", &name, taint::set(&self.api, node, is_wanted)).map(drop)
    }

    fn finish<T>(
        &self,
        verb: &str,
        what: &str,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Option<T>, Problem> {
        match self.runtime.block_on(request) {
            Ok(response) => Ok(Some(response)),
            Err(failure) if failure.is(404) => Ok(None),
            Err(failure) => Err(Problem::new(format!("cannot {verb} {what}: {}", failure.words()))),
        }
    }
}
