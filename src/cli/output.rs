//! Data on standard output: tables for people, JSON for programs.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use crate::package::Package;
use crate::text;

const GAP: &str = "  ";
/// The last column is not wrapped to less than this.
const NARROWEST: usize = 16;

/// Writes to standard output. A closed pipe, as after `head` has exited, is not an error.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

/// Returns the JSON fields that every report has for a package.
pub fn package(package: &Package) -> Value {
    let Package { id, h1, .. } = package;
    json!({ "address": id.address(), "version": id.version(), "platform": id.platform(), "h1": h1, "size": package.size() })
}

pub fn package_with(of: &Package, name: &str, value: impl Into<Value>) -> Value {
    let mut fields: Value = package(of);
    fields.as_object_mut().map(|fields| fields.insert(name.to_owned(), value.into()));
    fields
}

pub fn age(time: Timestamp) -> String {
    text::span(Timestamp::now().duration_since(time).as_secs().max(0) as u64)
}

pub fn ago(time: Timestamp) -> String {
    match age(time).as_str() {
        "0s" => "just now".to_owned(),
        age => format!("{age} ago"),
    }
}

/// Prints aligned columns. A heading that starts with `>` is aligned to the right, and one that ends with `?` marks an
/// optional column, which is dropped if the terminal is too narrow.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let titles: [String; N] = headings.map(|heading| heading.trim_matches(['>', '?']).to_owned());
    let lines: Vec<String> = lay_out(headings, std::iter::once(titles).chain(rows));
    let bold: bool = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let style = |(index, line): (usize, &String)| {
        if index == 0 && bold { format!("\x1b[1m{line}\x1b[0m\n") } else { format!("{line}\n") }
    };
    print(lines.iter().enumerate().map(style).collect::<String>())
}

/// Prints one name and value on each line.
pub fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> Result<()> {
    let lines: Vec<String> = lay_out([""; 2], rows.into_iter().map(|(name, value)| [name.to_owned(), value]));
    print(lines.join("\n") + "\n")
}

/// Aligns the rows. To fit a terminal, it drops optional columns from the right, and then word-wraps the last column.
fn lay_out<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<[String; N]> = rows.map(|row| row.map(|cell| text::printable(&cell).into_owned())).collect();
    let width_of = |index: usize| rows.iter().filter_map(|row| row.get(index)).map(|cell| cell.width()).max();
    let mut columns: Vec<(usize, &str, usize)> = headings
        .into_iter()
        .enumerate()
        .map(|(index, heading)| (index, heading, width_of(index).unwrap_or(0)))
        .collect();
    let room: usize = terminal_size::terminal_size_of(io::stdout()).map_or(usize::MAX, |(width, _)| width.0.into());
    while columns.iter().map(|(.., width)| width + GAP.len()).sum::<usize>() - GAP.len() > room
        && let Some(optional) = columns.iter().rposition(|(_, heading, _)| heading.ends_with('?'))
    {
        columns.remove(optional);
    }
    let indent: usize = columns.iter().rev().skip(1).map(|(.., width)| width + GAP.len()).sum();
    let wrapping = textwrap::Options::new(room.saturating_sub(indent).max(NARROWEST))
        .break_words(false)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let line = |row: &[String; N]| {
        let cells = columns.iter().enumerate().filter_map(|(position, (index, heading, width))| {
            let cell: &String = row.get(*index)?;
            let padding: String = " ".repeat(width - cell.width());
            Some(match heading.starts_with('>') {
                true => padding + cell,
                false if position + 1 < columns.len() => format!("{cell}{padding}"),
                false => textwrap::wrap(cell, &wrapping).join(&format!("\n{}", " ".repeat(indent))),
            })
        });
        cells.collect::<Vec<String>>().join(GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
