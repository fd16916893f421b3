//! A table, as aligned text or as Markdown.

use std::iter;

/// A table whose rows have targets ends with a column of those, and then one of this name.
pub const MET: &str = "Met";

pub struct Table {
    title: String,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: &str, header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let header = header.into_iter().map(Into::into).collect();
        Self {
            title: title.into(),
            header,
            rows: Vec::new(),
        }
    }

    pub fn push(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn text(&self) -> String {
        let lines = || iter::once(&self.header).chain(&self.rows);
        let width = |column: usize| lines().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..self.header.len()).filter_map(width).collect();
        let mut text = format!("-- {}", self.title);
        for line in lines() {
            text += &format!("\n{:<1$}", line[0], widths[0]);
            for (cell, width) in line.iter().zip(&widths).skip(1) {
                text += &format!(" {cell:>width$}");
            }
            text.truncate(text.trim_end().len());
        }
        text
    }

    /// For the docs, which give figures and no targets.
    pub fn markdown(&self) -> String {
        let is_judged = self.header.last().is_some_and(|last| last == MET);
        let columns = self.header.len() - if is_judged { 2 } else { 0 };
        let line = |cells: &Vec<String>| format!("| {} |\n", cells[..columns].join(" | "));
        let rule = "---:|".repeat(columns - 1);
        let rows: String = self.rows.iter().map(line).collect();
        format!(
            "\n### {}\n\n{}|---|{rule}\n{rows}",
            self.title,
            line(&self.header)
        )
    }
}

#[cfg(test)]
mod tests {
    use crate::harness::{Row, Target, Unit};

    #[test]
    fn targets_are_in_the_text_and_not_in_the_markdown() {
        let row = Row::new("copy", Unit::Count, 2.0, ("peer", 1.0), Target::Times(3.0));
        let table = Row::table("Title", [&row]);
        assert!(table.text().ends_with("0.50     3x  NO"));
        let expected = "| Work | cuheap | Peer | Peer's | Ratio |\n\
                        |---|---:|---:|---:|---:|\n\
                        | copy | 2 | peer | 1 | 0.50 |\n";
        assert_eq!(table.markdown(), format!("\n### Title\n\n{expected}"));
    }
}
