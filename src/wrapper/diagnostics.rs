//! What a client says that the wrapper can make untrue, in each of the forms that it is printed in.
//!
//! - A client that takes an unlocked package from a cache warns that its lock file is incomplete. The
//!   wrapper then completes it.
//! - A client fails if it cannot list a provider's versions. The wrapper may then run it again without the list.
//! - A client fails on a damaged shared copy. The wrapper then replaces that, and runs it again.
//! - OpenTofu calls an unlocked package from a cache unauthenticated, although the wrapper has checked it.

const INCOMPLETE: &str = "Incomplete lock file information";
const FAILED_QUERY: [&str; 2] = ["Failed to query available provider packages", "Failed to resolve provider packages"];
const FAILED_INSTALL: &str = "Failed to install provider";
/// With colour, a diagnostic has a rule on its left that starts and ends with these.
const TOP: &str = "╷";
const BOTTOM: &str = "╵";
/// `-compact-warnings` lists the summaries between these.
const COMPACT_START: &str = "Warnings:";
const COMPACT_END: &str = "To see the full warning notes";
/// The last words of the warning about an incomplete lock file.
const INCOMPLETE_END: &str = "platform to generate)";

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

/// A line's words, without colours and without the rule.
fn words(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line);
    let mut pieces = line.split('\x1b');
    let mut plain: String = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        plain += piece.split_once('m').map_or(piece, |(_colour, text)| text);
    }
    plain.trim_start_matches('│').trim().to_owned()
}

fn is_lead_in(words: &str) -> bool {
    ["", TOP, COMPACT_START].contains(&words)
}

pub fn has_failed_query(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    FAILED_QUERY.iter().any(|summary| text.contains(summary))
}

pub fn has_failed_install(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains(FAILED_INSTALL)
}

/// How many bytes can be passed on now, and whether one of those diagnostics begins after them.
pub fn safe_length(bytes: &[u8]) -> (usize, bool) {
    let (mut safe, mut seen): (usize, usize) = (0, 0);
    for line in lines(bytes).filter(|line| line.ends_with(b"\n")) {
        let words: String = words(line);
        if words.contains(INCOMPLETE) || has_failed_query(line) || has_failed_install(line) {
            return (safe, true);
        }
        seen += line.len();
        if !is_lead_in(&words) {
            safe = seen;
        }
    }
    (safe, false)
}

/// Uses the client's own words for a checked package. `verified` holds releases such as `hashicorp/null v3.3.0`.
pub fn without_unauthenticated(bytes: Vec<u8>, verified: &[String]) -> Vec<u8> {
    let correct = |text: String, release: &String| {
        text.replace(&format!(" {release} (unauthenticated)"), &format!(" {release} (verified checksum)"))
    };
    match String::from_utf8(bytes) {
        Ok(text) => verified.iter().fold(text, correct).into_bytes(),
        Err(error) => error.into_bytes(),
    }
}

/// Takes these providers out of the warning about an incomplete lock file, and the warning itself if no
/// other is left in it. Text that is not laid out as expected stays as it is.
pub fn without_incomplete(held: &[u8], completed: &[String]) -> Vec<u8> {
    let mut kept: Vec<Vec<u8>> = lines(held).map(<[u8]>::to_vec).collect();
    let texts: Vec<String> = lines(held).map(words).collect();
    let Some((start, summary)) = texts.iter().enumerate().find(|(_, text)| text.contains(INCOMPLETE)) else {
        return held.to_vec();
    };
    let find = |is_wanted: &dyn Fn(&str) -> bool| {
        (start..texts.len()).find(|index| texts.get(*index).is_some_and(|text| is_wanted(text)))
    };
    let is_at = |index: Option<usize>, wanted: &str| {
        index.and_then(|index| texts.get(index)).is_some_and(|text| text == wanted)
    };
    if summary.starts_with('{') {
        let edited: Option<Vec<u8>> = kept.get(start).and_then(|line| edit_json(line, completed));
        kept.splice(start..=start, edited);
    } else if summary.starts_with("- ") {
        // The compact form names no provider, so the caller's word that some are complete must do.
        let is_alone: bool = is_at(start.checked_sub(2), COMPACT_START) && is_at(Some(start + 1), "");
        match find(&|text| text.starts_with(COMPACT_END)) {
            _ if completed.is_empty() => {}
            Some(end) if is_alone && end == start + 2 => drop(kept.drain(start.saturating_sub(3)..=end)),
            // The first of the list also ends the heading's colour.
            _ => kept.get_mut(start).into_iter().for_each(|line| {
                line.truncate(line.iter().position(|byte| *byte == b'-').unwrap_or(0));
            }),
        }
    } else if let Some(last) = find(&|text| text.ends_with(INCOMPLETE_END) || text == BOTTOM) {
        let end: usize = if is_at(Some(last + 1), BOTTOM) || is_at(Some(last + 1), "") { last + 1 } else { last };
        let named = |index: &usize| texts.get(*index).and_then(|text| text.strip_prefix("- "));
        let (untrue, still_true): (Vec<usize>, Vec<usize>) = (start..end)
            .filter(|index| named(index).is_some())
            .partition(|index| completed.iter().any(|name| named(index) == Some(name)));
        if still_true.is_empty() && !untrue.is_empty() {
            kept.drain(start.saturating_sub(1)..=end);
        } else {
            for index in untrue.into_iter().rev() {
                kept.remove(index);
            }
        }
    }
    kept.concat()
}

/// The line is edited as text, so that its fields keep their order. Returns `None` if nothing true is left.
fn edit_json(line: &[u8], completed: &[String]) -> Option<Vec<u8>> {
    const ITEM: &str = "\\n  - ";
    let mut text: String = String::from_utf8_lossy(line).into_owned();
    let had_items: bool = text.contains(ITEM);
    for name in completed {
        text = text.replace(&format!("{ITEM}{name}\\n"), "\\n");
    }
    (text.contains(ITEM) || !had_items).then(|| text.into_bytes())
}
