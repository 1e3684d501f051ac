//! A finding that is repeated.

use serde_json::json;

use crate::manifests::*;
use crate::piped;

#[test]
fn a_repeated_finding_is_shown_once_with_its_count_and_its_other_places() {
    let team = |name: &str, workload: &str| {
        let spec = "podSelector: {}, policyTypes: [Egress], egress: [{ports: [{port: 25}]}]";
        pod(&format!("{name}/{workload}")) + &policy(&format!("{name}/mail"), spec)
    };
    // A namespace's name may be a word of the message too.
    let input = team("a", "web") + &team("port", "web") + &team("c", "web") + &team("d", "db");

    let text = piped("check -f -", &input).stdout;
    assert_eq!(text.matches("error[dns-blocked]").count(), 2, "{text}");
    let others = "NetworkPolicy/port/mail (<stdin>:17), NetworkPolicy/c/mail (<stdin>:27)";
    assert!(text.contains(&format!("found 3 times, also in {others}")), "{text}");

    let findings = &piped("check -f - -o json", &input).json()["findings"];
    assert_eq!([&findings[0]["count"], &findings[1]["count"]], [3, 1]);
    let other = &findings[0]["others"][1];
    assert_eq!([&other["object"], &other["line"]], [&json!("NetworkPolicy/c/mail"), &json!(27)]);
    assert!(other["message"].as_str().unwrap().starts_with("c/web cannot reach"), "{other}");

    let result = &piped("check -f - -o sarif", &input).json()["runs"][0]["results"][0];
    let related = result["relatedLocations"].as_array().unwrap().iter();
    let lines =
        Vec::from_iter(related.map(|it| it["physicalLocation"]["region"]["startLine"].clone()));
    assert_eq!((&result["occurrenceCount"], lines), (&json!(3), vec![json!(17), json!(27)]));
}
