//! The summary of the input, in each format.

use itertools::Itertools;
use serde::Serialize;
use serde_json::{Value, json};
use weir_model::some_of;

use super::summary::{LeftOut, Summary};
use crate::output::{clean, count, problems};

/// How many omissions of one cause have a line of their own.
const MOST_LINES: usize = 3;

impl Summary {
    /// Clean lines, the first of which says what was read.
    pub fn lines(&self) -> Vec<String> {
        let counts = [
            (self.files, "file"),
            (self.kustomizations.len(), "kustomization"),
            (self.charts.len(), "chart"),
        ];
        let from = counts.iter().filter(|it| it.0 > 0).map(|it| count(it.0, it.1));
        let from = from.chain(self.is_live.then(|| "the cluster".into())).join(", ");
        let from = if from.is_empty() { from } else { format!(" from {from}") };
        let mut lines = vec![format!("Read {}{from}.", count(self.objects, "object"))];

        let doubts = self.left_out.iter().filter(|it| it.casts_doubt()).map(|it| &it.omission);
        let doubts = Vec::from_iter(doubts.sorted_by_key(|it| it.cause));
        lines
            .extend((!doubts.is_empty()).then(|| "Left out, and could change this answer:".into()));
        for same in doubts.chunk_by(|a, b| a.cause == b.cause) {
            let cause = same[0].cause.name();
            for it in same.iter().take(MOST_LINES) {
                let place =
                    it.location.file().map_or(String::new(), |_| format!(" ({})", it.location));
                lines
                    .push(format!("  {cause}: {}{place}: {}; {}", it.subject, it.message, it.help));
            }
            if let Some(more @ 1..) = same.len().checked_sub(MOST_LINES) {
                lines.push(format!("  {cause}: and {more} more, which -o json lists"));
            }
        }
        if !doubts.is_empty() {
            let causes = doubts.iter().map(|it| it.cause.name()).dedup().join(",");
            lines.push(format!(
                "To trust the answer all the same, pass --accept {causes}, or name only some."
            ));
        }
        for (title, matters) in
            [("Left out, and accepted", true), ("Left out, with no bearing on this answer", false)]
        {
            let some = self.left_out.iter().filter(|it| it.matters == matters && !it.casts_doubt());
            let names = Vec::from_iter(some.map(|it| &it.omission.subject).unique());
            lines.extend(
                (!names.is_empty()).then(|| format!("{title}: {}.", some_of(names, MOST_LINES))),
            );
        }
        lines.into_iter().map(clean).collect()
    }

    pub fn text(&self) -> String {
        self.comment("")
    }

    /// For when the answer is not on standard output, or there is none.
    pub fn warn(&self) {
        let doubts = self.left_out.iter().filter(|it| it.casts_doubt()).take(MOST_LINES);
        problems::warn(&Vec::from_iter(doubts.map(|it| it.omission.problem())));
    }

    pub fn comment(&self, prefix: &str) -> String {
        self.lines().iter().map(|line| format!("{prefix}{line}\n")).collect()
    }

    /// Indented, so that it is a code block, where nothing is a link, a mention or markup.
    pub fn markdown(&self) -> String {
        let doubt = if self.is_complete() {
            ""
        } else {
            "\n**Something that could change this answer was left out.**\n"
        };
        format!("{doubt}\n{}", self.comment("    "))
    }

    pub fn html(&self) -> String {
        let text = self.text().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let alert =
            if self.is_complete() { "" } else { ";border-left:4px solid #d97706;font-weight:600" };
        format!(
            "<div id=\"input\" style=\"white-space:pre-wrap;padding:4px 20px;font-size:12px{alert}\">{text}</div>\n"
        )
    }

    pub fn json(&self) -> Value {
        let entry = |LeftOut { omission: it, matters, accepted }: &LeftOut| {
            json!({
                "cause": it.cause.name(),
                "subject": it.subject,
                "file": it.location.file(),
                "line": it.location.line(),
                "message": it.message,
                "help": it.help,
                "matters": matters,
                "accepted": accepted,
            })
        };
        json!({
            "objects": self.objects,
            "files": self.files,
            "kustomizations": self.kustomizations,
            "charts": self.charts,
            "live": self.is_live,
            "leftOut": Vec::from_iter(self.left_out.iter().map(entry)),
            "complete": self.is_complete(),
        })
    }

    /// `answer`, which is a JSON object, with the summary as its field `input`.
    pub fn beside<T: Serialize>(&self, answer: T) -> impl Serialize + use<T> {
        #[derive(Serialize)]
        struct Both<T> {
            #[serde(flatten)]
            answer: T,
            input: Value,
        }
        Both { answer, input: self.json() }
    }
}
