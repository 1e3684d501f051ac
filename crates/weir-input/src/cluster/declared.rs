//! What the objects of a live cluster declare. Only `weir check` asks, and no agent.

use weir_model::Declaration;

use super::api::Api;
use super::failure::Failure;
use super::item::with_json;
use crate::Problem;
use crate::decode::{Context, DECLARING_KINDS, DeclaringKind};

/// Lists each kind that the server has. One that it refuses is left out, with a warning.
pub(super) async fn list(api: &Api) -> (Vec<Declaration>, Vec<Problem>) {
    let lists = futures::future::join_all(DECLARING_KINDS.iter().map(|kind| of_kind(api, kind)));
    let (mut all, mut unread) = (Vec::new(), Vec::new());
    for (kind, list) in DECLARING_KINDS.iter().zip(lists.await) {
        match list {
            Ok(list) => all.extend(list),
            Err(failure) => unread.push((kind.plural, failure)),
        }
    }
    let warning = unread.first().map(|(_, failure)| {
        let kinds = Vec::from_iter(unread.iter().map(|it| it.0)).join(", ");
        let cause = if failure.is(403) { "weir may not list them" } else { failure.words() };
        Problem::new(format!("the callers in {kinds} are not checked: {cause}"))
            .help("grant `list` on them in a ClusterRole")
    });
    (all, Vec::from_iter(warning))
}

async fn of_kind(api: &Api, kind: &DeclaringKind) -> Result<Vec<Declaration>, Failure> {
    let mut all = Vec::new();
    for version in kind.versions {
        let path = match kind.group {
            "" => format!("/api/{version}/{}", kind.plural),
            group => format!("/apis/{group}/{version}/{}", kind.plural),
        };
        let listed = api.list(&path, "", |object| {
            let read =
                with_json(object.json(), |it| Context::new(None, "").declaration_of(kind, it));
            all.extend(read.ok().flatten());
        });
        match listed.await {
            Ok(()) => break,
            Err(failure) if failure.is(404) => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(all)
}
