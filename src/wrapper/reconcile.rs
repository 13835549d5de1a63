//! Pure functions that turn the wrapped client's lock file into the one that the bare client would have left.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::terraform::address::{Address, Constraint};
use crate::terraform::lockfile::Locked;

/// The addresses of providers that a client skips as already installed. When it writes the lock file, it updates
/// `constraints` only for the providers that it installs.
#[derive(Default, Serialize, Deserialize)]
pub struct Skipped {
    pub by_bare_client: Vec<String>,
    /// Includes the providers that the wrapper linked before the client ran.
    pub by_wrapped_client: Vec<String>,
}

/// Who last wrote the lock file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    Nobody,
    /// The wrapper added hashes, and the client then saw nothing to change.
    Wrapper,
    Client,
}

/// The hashes that a lock file has for the same release as `entry`.
pub fn hashes_before<'a>(before: &'a [Locked], entry: &Locked) -> &'a [String] {
    let same = before.iter().find(|old| old.address == entry.address && old.version == entry.version);
    same.map_or(&[], |old| &old.hashes)
}

/// Adds hashes as a client does after a download, which also drops those of unknown schemes.
pub fn add_hashes(entry: &mut Locked, hashes: &[String]) {
    for hash in hashes {
        if !entry.hashes.contains(hash) {
            entry.hashes.push(hash.clone());
            entry.unknown_hashes.clear();
        }
    }
}

/// Returns the corrected entries. `answers` has the source's hashes, `h1:` first, for each provider that the client
/// took on trust. `constraints` reads them from the configuration, and returns `None` if it cannot be sure.
pub fn reconcile(
    after: &[Locked],
    writer: Writer,
    answers: &BTreeMap<Address, Vec<String>>,
    skipped: &Skipped,
    constraints: impl FnOnce() -> Option<BTreeMap<Address, Constraint>>,
) -> Vec<Locked> {
    let is_stale = |entry: &Locked| {
        let address: String = entry.address.to_string();
        let was_missed: bool =
            writer == Writer::Wrapper || (writer == Writer::Client && skipped.by_wrapped_client.contains(&address));
        was_missed && !skipped.by_bare_client.contains(&address)
    };
    let constraints: Option<BTreeMap<Address, Constraint>> = after.iter().any(is_stale).then(constraints).flatten();
    let mut entries: Vec<Locked> = after.to_vec();
    for entry in &mut entries {
        if let Some(hashes @ [h1, ..]) = answers.get(&entry.address).map(Vec::as_slice) {
            // The client locked a package that differs from the source's, so drop its hashes.
            if !entry.hashes.contains(h1) {
                entry.hashes.clear();
            }
            add_hashes(entry, hashes);
        }
        if let Some(constraints) = constraints.as_ref().filter(|_| is_stale(entry)) {
            entry.constraints = constraints.get(&entry.address).cloned().unwrap_or_default();
        }
    }
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_files() {
        let text = "provider \"h.io/n/a\" {\nversion = \"1.0.0\"\nconstraints = \"< 2.0.0\"\nhashes = [\"h1:a\"]\n}\n";
        let after = crate::terraform::lockfile::parse(text).unwrap();
        let address = &after[0].address;
        // Columns: writer, the source's answer, who skips the entry (bare, wrapped), is the hint complete, result.
        let table = [
            (Writer::Client, "", (false, false), true, "< 2.0.0 h1:a"),
            (Writer::Client, "h1:a zh:1 zh:2", (false, false), true, "< 2.0.0 h1:a zh:1 zh:2"),
            (Writer::Client, "h1:b zh:3", (false, false), true, "< 2.0.0 h1:b zh:3"),
            (Writer::Client, "", (false, true), true, "< 3.0.0 h1:a"),
            (Writer::Client, "", (true, true), true, "< 2.0.0 h1:a"),
            (Writer::Wrapper, "", (false, false), true, "< 3.0.0 h1:a"),
            (Writer::Wrapper, "", (false, true), false, "< 2.0.0 h1:a"),
            (Writer::Wrapper, "", (true, true), true, "< 2.0.0 h1:a"),
            (Writer::Nobody, "", (false, true), true, "< 2.0.0 h1:a"),
        ];
        for (row, (writer, answer, (bare, wrapped), is_complete, expected)) in table.into_iter().enumerate() {
            let answers = [(address.clone(), answer.split_whitespace().map(String::from).collect())].into();
            let list = |has: bool| Vec::from_iter(has.then(|| address.to_string()));
            let skipped = Skipped { by_bare_client: list(bare), by_wrapped_client: list(wrapped) };
            let constraints = || is_complete.then(|| [(address.clone(), "< 3".parse().unwrap())].into());
            let entry = reconcile(&after, writer, &answers, &skipped, constraints).remove(0);
            assert_eq!(format!("{} {}", entry.constraints, entry.hashes.join(" ")), expected, "row {row}");
        }
    }
}
