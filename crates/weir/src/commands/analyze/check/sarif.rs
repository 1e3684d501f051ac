//! Findings in SARIF 2.1.0, for code scanning.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use weir_analysis::check::{Check, Finding};
use weir_model::Location;

use crate::input::Summary;

/// GitHub refuses a result with more than 1,000 locations.
const MOST_REPEATS: usize = 998;

pub fn log(findings: &[Finding], summary: &Summary) -> Value {
    let rule =
        |check: &Check| json!({"id": check.name(), "shortDescription": {"text": check.summary()}});
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {
                "name": "weir",
                "version": env!("CARGO_PKG_VERSION"),
                "rules": Vec::from_iter(Check::ALL.iter().map(rule)),
            }},
            "results": Vec::from_iter(findings.iter().map(result)),
            "invocations": [{
                "executionSuccessful": true,
                "toolExecutionNotifications": [{
                    "level": if summary.is_complete() { "note" } else { "warning" },
                    "message": message(summary.text().trim_end()),
                }],
            }],
            "properties": {"input": summary.json()},
        }],
    })
}

fn result(finding: &Finding) -> Value {
    let related = finding.related.iter().filter_map(|(location, what)| {
        let mut entry = physical(location)?;
        entry["message"] = message(what);
        Some(entry)
    });
    let repeats = finding.repeats.iter().take(MOST_REPEATS).map(|repeat| {
        let mut entry = place(repeat);
        entry["message"] = message(&format!("also in {}: {}", repeat.object, repeat.message));
        entry
    });
    let mut related = Vec::from_iter(related.chain(repeats));
    // The schema wants them distinct.
    related.iter_mut().zip(1..).for_each(|(entry, id)| entry["id"] = id.into());
    let count = 1 + finding.repeats.len();
    let times = if count > 1 { format!(" (found {count} times)") } else { String::new() };
    json!({
        "ruleId": finding.check.name(),
        "ruleIndex": finding.check as usize,
        "level": finding.severity.name(),
        "message": message(&format!("{}{times}; {}", finding.message, finding.help)),
        "locations": [place(finding)],
        "relatedLocations": related,
        "occurrenceCount": count,
    })
}

fn place(finding: &Finding) -> Value {
    // GitHub refuses a result without one, and takes a path that the repository does not have.
    let elsewhere = || artifact(&format!("cluster/{}", finding.object), 1);
    let mut entry = physical(&finding.location).unwrap_or_else(elsewhere);
    entry["logicalLocations"] = json!([{"fullyQualifiedName": finding.object, "kind": "resource"}]);
    entry
}

/// Even in plain text, SARIF reads brackets as links and braces as placeholders.
fn message(text: &str) -> Value {
    let text = text.replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]");
    json!({"text": text.replace('{', "{{").replace('}', "}}")})
}

fn physical(location: &Location) -> Option<Value> {
    let path = match location.file()? {
        "<stdin>" => "stdin",
        path => path.trim_start_matches("./"),
    };
    Some(artifact(path, location.line()?))
}

fn artifact(path: &str, line: u32) -> Value {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    let scheme = if path.starts_with('/') { "file://" } else { "" };
    let uri = format!("{scheme}{}", utf8_percent_encode(path, ESCAPED));
    json!({"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": line}}})
}
