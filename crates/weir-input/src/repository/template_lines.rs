//! Tells which line of a Go template gave each line of its output, by their longest common run.

/// Past this many pairs of lines, the whole output is put on the template's first line.
const MAX_PAIRS: usize = 4_000_000;

/// A line of a template: the texts around its actions.
struct Pattern<'t> {
    pieces: Vec<&'t str>,
    /// Whether it has an action that prints, and perhaps many lines.
    prints: bool,
}

impl<'t> Pattern<'t> {
    fn of(line: &'t str) -> Self {
        const SILENT: [&str; 9] =
            ["if", "else", "end", "range", "with", "define", "/*", "fail", "$_"];
        let mut parts = line.trim().split("{{");
        let mut pattern =
            Self { pieces: Vec::from_iter(parts.next().map(str::trim_end)), prints: false };
        for part in parts {
            let (action, after) = part.split_once("}}").unwrap_or((part, ""));
            let first =
                action.trim_start_matches('-').split_whitespace().next().unwrap_or_default();
            pattern.prints |= !SILENT.contains(&first) && !action.contains(":=");
            pattern.pieces.push(after.trim());
        }
        pattern
    }

    /// How much of the line it accounts for, which is nothing if it cannot have given it.
    fn score(&self, line: &str) -> u32 {
        let fits = match &self.pieces[..] {
            [whole] => line == *whole,
            [first, middle @ .., last] => {
                let inner = line.strip_prefix(first).and_then(|it| it.strip_suffix(last));
                inner
                    .and_then(|it| {
                        middle.iter().try_fold(it, |rest, piece| Some(rest.split_once(piece)?.1))
                    })
                    .is_some()
            }
            [] => false,
        };
        if fits { self.pieces.iter().map(|it| it.len().min(1000) as u32).sum() } else { 0 }
    }
}

/// The template's line, from 1, for each line of one document of output.
pub(super) fn align(output: &[&str], template: &str) -> Vec<u32> {
    let all = Vec::from_iter(template.lines().map(Pattern::of));
    if output.len() * all.len() > MAX_PAIRS {
        return vec![1; output.len()];
    }
    // The documents of one template look alike, and Helm prints them in another order.
    let mut before = 0;
    let documents = all.chunk_by(|_, next| next.pieces != ["---"]).map(|patterns| {
        let (total, lines) = align_one(output, patterns);
        let start = before;
        before += patterns.len() as u32;
        (total, start, lines)
    });
    let best = documents.min_by_key(|it| std::cmp::Reverse(it.0));
    let (_, start, lines) = best.unwrap_or_default();
    lines.into_iter().map(|line| start + line).collect()
}

/// Also returns how well they match.
fn align_one(output: &[&str], patterns: &[Pattern<'_>]) -> (u32, Vec<u32>) {
    let (rows, width) = (output.len(), patterns.len() + 1);
    let score = |row: usize, column: usize| patterns[column].score(output[row].trim());
    // The best total for the output from a row on, and the template from a column on.
    let mut best = vec![0u32; (rows + 1) * width];
    for row in (0..rows).rev() {
        for column in (0..patterns.len()).rev() {
            let at = row * width + column;
            best[at] =
                (best[at + width + 1] + score(row, column)).max(best[at + width]).max(best[at + 1]);
        }
    }
    let (mut matched, mut row, mut column) = (vec![None; rows], 0, 0);
    while row < rows && column < patterns.len() {
        let (at, score) = (row * width + column, score(row, column));
        if score > 0 && best[at] == best[at + width + 1] + score {
            (matched[row], row, column) = (Some(column), row + 1, column + 1);
        } else if best[at] == best[at + width] {
            row += 1;
        } else {
            column += 1;
        }
    }
    // The rest come from another turn of a loop, or from an action such as `include` or `toYaml`.
    let (mut last, mut later) = (0, matched.iter().flatten().copied().peekable());
    let origin = |(row, found): (usize, &Option<usize>)| {
        last = found.unwrap_or(last);
        let next = {
            later.next_if(|_| found.is_some());
            later.peek().copied().unwrap_or(patterns.len())
        };
        let is_block = |&it: &usize| {
            patterns[it].prints && (it > last || patterns[it].pieces[0].ends_with(':'))
        };
        let printer = || (last..next).filter(is_block).min_by_key(|&it| it == last);
        let repeated = || (0..=last).rev().find(|&it| it < patterns.len() && score(row, it) > 0);
        found.or_else(printer).or_else(repeated).unwrap_or(last) as u32 + 1
    };
    (best[0], matched.iter().enumerate().map(origin).collect())
}
