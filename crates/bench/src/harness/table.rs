//! A table, as aligned text or as Markdown.

use std::iter;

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

    pub fn markdown(&self) -> String {
        let line = |cells: &Vec<String>| format!("| {} |\n", cells.join(" | "));
        let rule = "---:|".repeat(self.header.len() - 1);
        let rows: String = self.rows.iter().map(line).collect();
        format!(
            "\n### {}\n\n{}|---|{rule}\n{rows}",
            self.title,
            line(&self.header)
        )
    }
}
