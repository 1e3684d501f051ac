//! `explain` and `test` on redirects.

use crate::policy::{files, holds};

#[test]
fn every_redirect_case_holds() {
    let cases = files("tests/cases/redirect");
    assert!(cases.len() >= 12);
    cases.into_iter().for_each(|case| holds(&[case]));
}
