//! A conversion in JSON: a List that kubectl takes, with the account of it beside the items.

use serde_json::{Value, json};
use weir_analysis::convert::{Conversion, Proof, Remark};
use weir_model::{Key, Kind, PolicyKind, WrittenPolicy};

use crate::commands::analyze::manifest;

fn name(kind: PolicyKind, key: &Key) -> String {
    format!("{}/{key}", Kind::from(kind).name())
}

fn object(it: &WrittenPolicy) -> Value {
    json!({"object": name(it.kind, &it.key), "file": it.location.file(), "line": it.location.line()})
}

fn remarks(all: &[Remark]) -> Value {
    let one = |Remark { location, message, help }: &Remark| json!({"file": location.file(), "line": location.line(), "message": message, "help": help});
    all.iter().map(one).collect()
}

pub fn list(conversion: &Conversion, proof: &Proof, is_proven: bool) -> Value {
    let converted = conversion.converted.iter().map(|it| {
        let mut json = object(it.original);
        json["into"] = it.policies.iter().map(|it| name(it.kind, &it.key)).collect();
        (json["doubts"], json["notes"]) = (remarks(&it.doubts), remarks(&it.notes));
        json
    });
    let kept = conversion.kept.iter().map(|it| {
        let mut json = object(it.original);
        json["reasons"] = remarks(&it.reasons);
        json
    });
    let mut json = manifest::list(conversion.policies());
    (json["proven"], json["converted"], json["kept"]) =
        (is_proven.into(), converted.collect(), kept.collect());
    json["diff"] =
        json!({"existing": proof.existing, "possible": proof.possible, "complete": proof.complete});
    json
}
