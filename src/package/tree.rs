//! The files of a package while it is being put together, held to the limits that imports and
//! installs share.

use std::collections::{BTreeMap, BTreeSet};

use crate::text;

/// The limit on a package's unpacked size. The largest known, the AWS provider, is 1.3 GB in two files.
pub const MAX_SIZE: u64 = 8 << 30;
pub const MAX_ZIP_SIZE: u64 = 4 << 30;
/// The limit on the ratio of unpacked to packed size. Real providers have about 5.
const MAX_RATIO: u64 = 100;
pub const MAX_ENTRIES: usize = 10_000;
pub const MAX_DEPTH: usize = 16;
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 1024;

/// Why a package is not fit to publish.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("it unpacks to more than the limit of {}", text::size(MAX_SIZE))]
    TooLarge,
    #[error("it unpacks to over {MAX_RATIO} times its size, which only a zip bomb does")]
    Bomb,
    #[error("it has more than the limit of {MAX_ENTRIES} files and directories")]
    TooManyEntries,
    #[error("{0:?} is nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep(String),
    #[error("a name is longer than the limit of {MAX_NAME} bytes, or a path longer than {MAX_PATH}")]
    NameTooLong,
    #[error("the name {0:?} is not UTF-8, or holds a newline or NUL")]
    BadName(String),
    #[error("the name {0:?} climbs out of the package with \"..\"")]
    Escapes(String),
    #[error("{0:?} is both a file and a directory")]
    FileAndDirectory(String),
    #[error("it has no executable: no file at its top level is named {0}, {0}_* or {0}.*")]
    NoExecutable(String),
    #[error("its executable {name:?} is truncated: it has {size} bytes, but needs at least {declared}")]
    Truncated { name: String, size: u64, declared: u64 },
}

pub fn check_size(bytes: u64) -> Result<(), Flaw> {
    if bytes > MAX_SIZE { Err(Flaw::TooLarge) } else { Ok(()) }
}

/// Rejects a zip bomb. An archive that unpacks to 256 MiB or less is harmless, and passes at any ratio.
pub fn check_ratio(packed: u64, unpacked: u64) -> Result<(), Flaw> {
    if unpacked > (256 << 20) && unpacked / MAX_RATIO > packed { Err(Flaw::Bomb) } else { Ok(()) }
}

/// Returns the path at which the clients would extract a zip entry. Fails if a component is `..`.
pub fn clean_archive_name(name: &str) -> Result<String, Flaw> {
    if name.split(['/', '\\']).any(|part| part == "..") {
        return Err(Flaw::Escapes(name.to_owned()));
    }
    Ok(name.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<&str>>().join("/"))
}

pub fn join(directory: &str, name: &str) -> String {
    if directory.is_empty() || name.is_empty() { format!("{directory}{name}") } else { format!("{directory}/{name}") }
}

/// Returns a path's directory, or `None` for the root, which is the empty path.
pub fn parent(path: &str) -> Option<&str> {
    (!path.is_empty()).then(|| path.rsplit_once('/').map_or("", |(parent, _)| parent))
}

/// The names of those `paths` that lie directly in `directory`.
pub fn children<'a>(directory: &'a str, paths: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    paths.into_iter().filter(move |path| parent(path) == Some(directory)).filter_map(|path| path.rsplit('/').next())
}

/// Files of type `F` by path, with the directories that hold them.
#[derive(Debug)]
pub struct Tree<F> {
    pub files: BTreeMap<String, F>,
    pub directories: BTreeSet<String>,
}

impl<F> Default for Tree<F> {
    fn default() -> Self {
        Self { files: BTreeMap::new(), directories: BTreeSet::new() }
    }
}

impl<F> Tree<F> {
    /// Adds a directory and those above it.
    pub fn add_directory(&mut self, path: &str) -> Result<(), Flaw> {
        if path.is_empty() || self.directories.contains(path) {
            return Ok(());
        }
        if self.files.contains_key(path) {
            return Err(Flaw::FileAndDirectory(path.to_owned()));
        }
        self.make_room(path)?;
        self.directories.insert(path.to_owned());
        Ok(())
    }

    /// Adds or replaces a file, and adds the directories above it.
    pub fn add_file(&mut self, path: &str, file: F) -> Result<(), Flaw> {
        if self.directories.contains(path) {
            return Err(Flaw::FileAndDirectory(path.to_owned()));
        }
        if !self.files.contains_key(path) {
            self.make_room(path)?;
        }
        self.files.insert(path.to_owned(), file);
        Ok(())
    }

    fn make_room(&mut self, path: &str) -> Result<(), Flaw> {
        if path.len() > MAX_PATH || path.split('/').any(|name| name.len() > MAX_NAME) {
            return Err(Flaw::NameTooLong);
        }
        if path.contains(['\n', '\0']) {
            return Err(Flaw::BadName(path.to_owned()));
        }
        if path.split('/').count() > MAX_DEPTH {
            return Err(Flaw::TooDeep(path.to_owned()));
        }
        self.add_directory(parent(path).unwrap_or_default())?;
        if self.files.len() + self.directories.len() >= MAX_ENTRIES {
            return Err(Flaw::TooManyEntries);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn archive_names_are_cleaned_as_the_clients_clean_them() {
        for (name, clean) in
            [("./x", "x"), ("/x", "x"), ("a//x", "a/x"), ("a\\b", "a\\b"), ("docs/", "docs"), ("..a", "..a")]
        {
            assert_eq!(clean_archive_name(name).unwrap(), clean);
        }
        for name in ["../x", "a/../x", "a\\..\\x", ".."] {
            assert_eq!(clean_archive_name(name), Err(Flaw::Escapes(name.to_owned())));
        }
    }

    #[test]
    fn limits_are_inclusive() {
        let mut tree = Tree::default();
        let deepest = vec!["d"; MAX_DEPTH].join("/");
        tree.add_file(&deepest, ()).unwrap();
        assert!(matches!(tree.add_file(&format!("e/{deepest}"), ()), Err(Flaw::TooDeep(_))));
        assert!(matches!(tree.add_file("d", ()), Err(Flaw::FileAndDirectory(_))));
        assert!(matches!(tree.add_directory(&deepest), Err(Flaw::FileAndDirectory(_))));
        for index in MAX_DEPTH..MAX_ENTRIES {
            tree.add_file(&index.to_string(), ()).unwrap();
        }
        tree.add_file(&deepest, ()).unwrap();
        assert_eq!(tree.add_file("one-more", ()), Err(Flaw::TooManyEntries));
        assert_eq!((check_size(MAX_SIZE), check_size(MAX_SIZE + 1)), (Ok(()), Err(Flaw::TooLarge)));
    }
}
