//! What is wrong right now. Each problem is logged when it comes and when it goes, not in between.

use std::collections::BTreeMap;

use crate::status::Problem;

#[derive(Default)]
pub struct Problems(BTreeMap<String, Vec<String>>);

impl Problems {
    /// Replaces all that is wrong with `subject`.
    pub fn set(&mut self, subject: &str, messages: impl IntoIterator<Item = String>) {
        let messages: Vec<String> = messages.into_iter().collect();
        let before = self.0.remove(subject).unwrap_or_default();
        for message in messages.iter().filter(|message| !before.contains(message)) {
            tracing::warn!("{}", message.replace('\n', "; "));
        }
        if !messages.is_empty() {
            self.0.insert(subject.into(), messages);
        } else if !before.is_empty() {
            tracing::info!("no more trouble with {subject}");
        }
    }

    pub fn list(&self) -> Vec<Problem> {
        let each = |(subject, messages): (&String, &Vec<String>)| -> Vec<Problem> {
            messages
                .iter()
                .map(|message| Problem { subject: subject.clone(), message: message.clone() })
                .collect()
        };
        self.0.iter().flat_map(each).collect()
    }
}
