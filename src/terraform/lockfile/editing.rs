//! Adding hashes to a lock file's text, and leaving every other byte as it is.

use std::collections::BTreeSet;
use std::ops::Range;

use hcl_edit::Span;
use hcl_edit::expr::Array;
use hcl_edit::structure::{Block, Body};

use crate::terraform::address::Address;

/// Returns `text` with these hashes added, which it must lack. `None` unless it is a valid lock file with the provider.
pub fn add_hashes(text: &str, address: &Address, hashes: &BTreeSet<String>) -> Option<String> {
    let (mark, body): (&str, &str) = text.split_at(text.len() - text.trim_start_matches('\u{feff}').len());
    let newline: &str = if body.contains("\r\n") { "\r\n" } else { "\n" };
    let mut edited: String = body.to_owned();
    for hash in hashes {
        let document: Body = hcl_edit::parser::parse_body(&edited).ok()?;
        let label: String = address.to_string();
        let block: &Block = document.get_blocks("provider").find(|block| block.has_exact_labels(&[label.as_str()]))?;
        let mut insertions: Vec<(usize, String)> = match block.body.get_attribute("hashes") {
            Some(attribute) => into_list(&edited, attribute.value.as_array()?, hash, newline)?,
            None => new_list(&edited, block, hash, newline)?,
        };
        // Insert from the end, so that the earlier offsets stay valid.
        insertions.reverse();
        for (offset, addition) in insertions {
            edited.insert_str(offset, &addition);
        }
    }
    super::parse(&edited).ok().map(|_| format!("{mark}{edited}"))
}

/// The start of the line, if only blanks come before this offset on it.
fn own_line(text: &str, offset: usize) -> Option<usize> {
    let before: &str = text.get(..offset)?.trim_end_matches([' ', '\t']);
    before.ends_with('\n').then_some(before.len())
}

/// The insertions that add `hash` to a list in sorted position, on a line of its own if its neighbour has one.
fn into_list(text: &str, list: &Array, hash: &str, newline: &str) -> Option<Vec<(usize, String)>> {
    let line_like = |item: usize| Some(format!("{}\"{hash}\",{newline}", text.get(own_line(text, item)?..item)?));
    if let Some(next) = list.iter().find(|item| item.as_str().is_some_and(|item| item > hash)) {
        let start: usize = next.span()?.start;
        let insertion = own_line(text, start).zip(line_like(start));
        return Some(vec![insertion.unwrap_or((start, format!("\"{hash}\", ")))]);
    }
    let last: Range<usize> = list.iter().last()?.span()?;
    let bracket: usize = list.span()?.end - 1;
    Some(match own_line(text, bracket).zip(line_like(last.start)) {
        Some(line) if list.trailing_comma() => vec![line],
        Some(line) => vec![(last.end, ",".to_owned()), line],
        None => vec![(last.end, format!(", \"{hash}\""))],
    })
}

fn new_list(text: &str, block: &Block, hash: &str, newline: &str) -> Option<Vec<(usize, String)>> {
    let list: String = format!("  hashes = [{newline}    \"{hash}\",{newline}  ]{newline}");
    let brace: usize = block.span()?.end - 1;
    if let Some(line) = own_line(text, brace) {
        return Some(vec![(line, list)]);
    }
    // A block that is written on one line can hold only one argument.
    let version: usize = block.body.get_attribute("version")?.span()?.start;
    let mut insertions: Vec<(usize, String)> = Vec::new();
    if own_line(text, version).is_none() {
        insertions.push((version, format!("{newline}  ")));
    }
    insertions.push((brace, format!("{newline}{list}")));
    Some(insertions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_layout_is_kept() {
        let cases = [
            ("hashes = [\n  \"h1:b\", # mine\n]\n", "hashes = [\n  \"h1:a\",\n  \"h1:b\", # mine\n  \"zh:c\",\n]\n"),
            ("hashes = [\n\t\"h1:b\" // x\n]\n", "hashes = [\n\t\"h1:a\",\n\t\"h1:b\", // x\n\t\"zh:c\",\n]\n"),
            ("hashes = [\"h1:b\"] # x\n", "hashes = [\"h1:a\", \"h1:b\", \"zh:c\"] # x\n"),
            ("# none\n", "# none\n  hashes = [\n    \"h1:a\",\n    \"zh:c\",\n  ]\n"),
        ];
        let (address, hashes) = ("h.example/a/b".parse().unwrap(), ["h1:a".to_owned(), "zh:c".to_owned()].into());
        for (before, after) in cases {
            for (mark, newline) in [("", "\n"), ("\u{feff}", "\r\n")] {
                let file = |part| {
                    format!("{mark}# é\nprovider \"h.example/a/b\" {{\nversion = \"1.0.0\"\n{part}}} # end")
                        .replace('\n', newline)
                };
                assert_eq!(add_hashes(&file(before), &address, &hashes), Some(file(after)));
            }
        }
        let opened = add_hashes("provider \"h.example/a/b\" { version = \"1.0.0\" }", &address, &hashes).unwrap();
        assert_eq!(super::super::parse(&opened).unwrap()[0].hashes, ["h1:a", "zh:c"]);
    }
}
