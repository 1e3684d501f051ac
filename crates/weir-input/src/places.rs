//! Where the lines of a rendered text were written.

use weir_model::Location;

/// The source of each line of a rendered text.
#[derive(Debug, Default)]
pub(crate) struct Places {
    /// For a line that has no other.
    pub fallback: Location,
    /// By line: that of the outermost map or list that begins there, and that of its key or scalar.
    /// Rendering sorts keys, so the two may be far apart.
    lines: Vec<[Location; 2]>,
}

impl Places {
    pub fn new(fallback: Location) -> Self {
        Self { fallback, lines: Vec::new() }
    }

    /// The first place that a line is given stays.
    pub fn set(&mut self, line: u32, is_collection: bool, place: Location) {
        let line = line as usize;
        if self.lines.len() <= line {
            self.lines.resize(line + 1, Default::default());
        }
        let slot = &mut self.lines[line][usize::from(!is_collection)];
        *slot = slot.or(&place).clone();
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Location> {
        self.lines.iter_mut().flatten()
    }

    pub fn get(&self, line: u32, is_collection: bool) -> Location {
        let found = self.lines.get(line as usize).map(|[outer, inner]| match is_collection {
            true => outer.or(inner),
            false => inner.or(outer),
        });
        found.map_or(&self.fallback, |it| it.or(&self.fallback)).clone()
    }
}
