//! Packages: their names and contents, the checks before one is published, and the rules that block one.

pub mod blocks;
pub mod digest;
pub mod executable;
mod id;
mod origin;
mod selector;
mod tree;

use std::collections::BTreeSet;
use std::io;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use digest::Digest;
use executable::ReadAt;

pub use id::{Kind, PACKAGE_DEPTH, PackageId, RULESET_PREFIX, split_path};
pub use origin::{OWNER, Origin, Rank, Voucher};
pub use selector::Selector;
pub use tree::{
    Flaw, MAX_ENTRIES, MAX_ZIP_SIZE, Tree, check_ratio, check_size, children, clean_archive_name, join, parent,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    /// Relative to the package. A TFLint plugin is one file, whose path is empty.
    pub path: String,
    pub size: u64,
    pub blob: Digest,
    pub executable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    pub id: PackageId,
    /// Sorted by path.
    pub files: Vec<FileEntry>,
    /// Every directory inside the package, empty ones too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub directories: BTreeSet<String>,
    pub h1: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zh: Option<String>,
    /// The `h1:` of the zip itself, which differs when the zip has directory entries or odd names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zip_h1: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zip_size: Option<u64>,
    /// Every `zh:` in the checksum file that vouched for the package, if the store's owner read that file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checksums: Vec<String>,
    pub origin: Origin,
    pub added: Timestamp,
}

impl Package {
    pub fn new(id: PackageId, mut files: Vec<FileEntry>, directories: BTreeSet<String>, origin: Origin) -> Self {
        files.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        let h1: String = String::new();
        let package: Self = Self {
            id,
            files,
            directories,
            h1,
            zh: None,
            zip_h1: None,
            zip_size: None,
            checksums: Vec::new(),
            origin,
            added: Timestamp::now(),
        };
        Self { h1: package.computed_h1(), ..package }
    }

    /// Checks that the paths stay inside the package and the size is within the limit. Call it on any read from disk.
    pub fn check_shape(&self) -> Result<(), Flaw> {
        let paths = self.files.iter().map(|file| &file.path).chain(&self.directories);
        let is_clean = |path: &String| match self.id.is_directory() {
            true => path.split('/').all(|name| !matches!(name, "" | "." | "..")) && !path.contains('\0'),
            false => path.is_empty(),
        };
        if let Some(path) = paths.into_iter().find(|path| !is_clean(path)) {
            return Err(Flaw::Escapes(path.clone()));
        }
        check_size(self.files.iter().fold(0, |total, file| total.saturating_add(file.size)))
    }

    pub fn computed_h1(&self) -> String {
        digest::h1(self.files.iter().map(|file| (self.id.file_name(&file.path), file.blob)))
    }

    pub fn size(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }

    /// Whether `hash` is the package's `h1:`, or a hash of the zip that the package came from.
    pub fn has_hash(&self, hash: &str) -> bool {
        self.h1 == hash || [&self.zh, &self.zip_h1].into_iter().flatten().any(|own| own == hash)
    }

    pub fn file(&self, path: &str) -> Option<&FileEntry> {
        let index: usize = self.files.binary_search_by(|file| file.path.as_str().cmp(path)).ok()?;
        self.files.get(index)
    }

    pub fn has_directory(&self, path: &str) -> bool {
        if path.is_empty() { self.id.is_directory() } else { self.directories.contains(path) }
    }

    /// The file that the client will run.
    pub fn executable(&self) -> Result<&FileEntry, Flaw> {
        let found: Option<&FileEntry> = self.files.iter().find(|file| self.id.is_executable(&file.path));
        found.ok_or_else(|| Flaw::NoExecutable(self.id.executable_name()))
    }

    /// Whether a file gets execute permission. The package's executable always does, even if its source lost the mode.
    pub fn is_runnable(&self, file: &FileEntry) -> bool {
        file.executable || self.id.is_executable(&file.path)
    }

    /// Checks that the executable, whose bytes `read_at` gives, is as long as its headers say.
    pub fn check_executable(&self, read_at: ReadAt<'_>) -> io::Result<Result<(), Flaw>> {
        let file: &FileEntry = match self.executable() {
            Ok(file) => file,
            Err(flaw) => return Ok(Err(flaw)),
        };
        // An empty plugin is truncated: TFLint creates the file before it writes, and would count it as installed.
        let least: u64 = u64::from(!self.id.is_directory());
        let declared: u64 = executable::declared_length(read_at, file.size)?.max(least);
        let name: String = self.id.file_name(&file.path).to_owned();
        Ok(if declared > file.size { Err(Flaw::Truncated { name, size: file.size, declared }) } else { Ok(()) })
    }

    pub fn difference_in_modes(&self, other: &Self) -> Option<String> {
        let differs = |ours: &&FileEntry| {
            other.file(&ours.path).is_some_and(|theirs| self.is_runnable(ours) != other.is_runnable(theirs))
        };
        self.files.iter().find(differs).map(|file| format!("{:?} has another mode", file.path))
    }

    /// Describes the first difference between the contents of the two packages. Like `h1:`, it ignores modes.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let changed = other.files.iter().find_map(|theirs| {
            let name: &str = self.id.file_name(&theirs.path);
            match self.file(&theirs.path) {
                None => Some(format!("{name:?} is a new file")),
                Some(ours) if ours.blob != theirs.blob => Some(format!("{name:?} has other bytes")),
                Some(_) => None,
            }
        });
        changed.or_else(|| {
            let missing: &FileEntry = self.files.iter().find(|ours| other.file(&ours.path).is_none())?;
            Some(format!("{:?} is missing", missing.path))
        })
    }
}
