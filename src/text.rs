//! Values as people read them, and outside names made safe for a terminal, a log or a shell.

pub mod log_queue;
pub mod progress;
pub mod units;

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// Escapes whatever could start a new line, drive a terminal or reorder the text around it.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let mut escaped: String = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        if is_unprintable(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
        )
}

/// Quotes `word` as one word of a POSIX shell command.
pub fn shell_word(word: &str) -> String {
    // Quoting fails only on NUL, which no path or argument can hold.
    shlex::try_quote(word).map_or_else(|_| "''".to_owned(), Cow::into_owned)
}

pub fn shell_path(path: &Path) -> String {
    shell_word(&path.to_string_lossy())
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// Formats a span of time in its largest whole unit.
pub fn span(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m", seconds / 60),
        3600..86400 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86400),
    }
}

/// Reads a file that a person may have edited, and strips its byte order mark. Fails with `InvalidData` if the file is
/// larger than `limit` or is not UTF-8.
pub fn read_file(path: &Path, limit: u64) -> io::Result<String> {
    let invalid = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let mut bytes: Vec<u8> = Vec::new();
    if std::fs::File::open(path)?.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(invalid(format!("it is larger than the limit of {}", size(limit))));
    }
    let text: String = String::from_utf8(bytes).map_err(|_| invalid("it is not saved as UTF-8".to_owned()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The number of the line that holds this byte, from 1.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

/// The first `most` items joined by commas, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>, most: usize) -> String {
    let mut items = items.into_iter();
    let named: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// Returns a program's whole name. The kernel keeps only 15 bytes of it, so a name of that length is taken from `path`.
pub fn uncut_name(name: String, path: impl FnOnce() -> Option<PathBuf>) -> String {
    let whole = || Some(path()?.file_name()?.to_str()?.to_owned()).filter(|whole| whole.starts_with(&name));
    (name.len() == 15).then(whole).flatten().unwrap_or(name)
}

/// `1 package`, `2 packages`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_only_what_could_mislead() {
        assert_eq!(printable("a\nb\x1b[2J\u{202e}"), "a\\nb\\u{1b}[2J\\u{202e}");
        assert_eq!(printable("münchen.example/a b"), "münchen.example/a b");
    }
}
