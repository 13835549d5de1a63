//! Data on standard output: tables for people, JSON for programs.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use crate::package::Package;
use crate::text;

/// A reader that has left, such as `head`, is no failure.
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

/// The fields that every report has for a package.
pub fn package(package: &Package) -> Value {
    let Package { id, h1, .. } = package;
    json!({ "address": id.address(), "version": id.version(), "platform": id.platform(), "h1": h1, "size": package.size() })
}

pub fn package_with(of: &Package, name: &str, value: impl Into<Value>) -> Value {
    let mut fields: Value = package(of);
    fields.as_object_mut().map(|fields| fields.insert(name.to_owned(), value.into()));
    fields
}

pub fn ago(time: Timestamp) -> String {
    format!("{} ago", text::span(Timestamp::now().duration_since(time).as_secs().max(0) as u64))
}

/// Aligned columns. A heading that starts with `>` marks a column that is aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let titles: [String; N] = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let lines: Vec<String> =
        align(std::iter::once(titles).chain(rows), headings.map(|heading| heading.starts_with('>')));
    let bold: bool = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let style = |(index, line): (usize, &String)| {
        if index == 0 && bold { format!("\x1b[1m{line}\x1b[0m\n") } else { format!("{line}\n") }
    };
    print(lines.iter().enumerate().map(style).collect::<String>())
}

/// One name and value to a line.
pub fn fields(rows: impl IntoIterator<Item = (&'static str, String)>) -> Result<()> {
    let lines: Vec<String> = align(rows.into_iter().map(|(name, value)| [name.to_owned(), value]), [false; 2]);
    print(lines.join("\n") + "\n")
}

fn align<const N: usize>(rows: impl Iterator<Item = [String; N]>, right: [bool; N]) -> Vec<String> {
    let rows: Vec<[String; N]> = rows.map(|row| row.map(|cell| text::printable(&cell).into_owned())).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.width()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(right).map(|((cell, width), right)| {
            let padding: String = " ".repeat(width - cell.width());
            if right { padding + cell } else { format!("{cell}{padding}") }
        });
        cells.collect::<Vec<String>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
