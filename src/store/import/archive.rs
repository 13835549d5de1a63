//! Unpacks a zip into the tree that Terraform would make of it: names are cleaned, a symlink becomes
//! a file that holds its target, and of two entries with one name the last wins.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use zip::read::{Config, ZipFileEntry};
use zip::result::ZipError;
use zip::unstable::read::ZipIterable;
use zip::{System, ZipReadOptions};

use super::ImportError;
use super::assembly::Assembly;
use crate::package::digest::{self, Digest};
use crate::package::{self, Flaw, MAX_ENTRIES};
use crate::store::Candidate;
use crate::text::progress::Progress;

/// The bits of a Unix mode that give the kind of file, and their value for a directory.
const KIND_BITS: u32 = 0o170_000;
const DIRECTORY_KIND: u32 = 0o040_000;

/// One entry of the zip's central directory.
struct Entry {
    name: String,
    path: String,
    is_directory: bool,
    executable: bool,
}

impl Entry {
    fn new(entry: &ZipFileEntry<'_>) -> Result<Self, Flaw> {
        let raw: &[u8] = entry.name_raw();
        let name: &str = str::from_utf8(raw).map_err(|_| Flaw::BadName(String::from_utf8_lossy(raw).into_owned()))?;
        // Go reads a Unix mode only from archives that were made on Unix or macOS.
        let attributes: u32 = entry.external_attributes();
        let (mode, is_directory): (u32, bool) = match entry.system() {
            System::Unix | System::OsDarwin => (attributes >> 16, attributes >> 16 & KIND_BITS == DIRECTORY_KIND),
            _ => (0, attributes & 0x10 != 0),
        };
        Ok(Self {
            name: name.to_owned(),
            path: package::clean_archive_name(name)?,
            is_directory: is_directory || name.ends_with('/'),
            executable: mode & 0o111 != 0,
        })
    }
}

pub fn unpack(
    path: &Path,
    known: Option<Digest>,
    mut assembly: Assembly<'_>,
    progress: &dyn Progress,
) -> Result<Candidate, ImportError> {
    let open = || File::open(path).map_err(ImportError::reading(path));
    let not_a_zip = |error: ZipError| ImportError::NotAZip(error.to_string());
    // Unlike `ZipArchive`, `ZipIterable` neither loads a million entries before they can be counted, nor hides an entry
    // whose name is repeated.
    let mut index = ZipIterable::try_new(BufReader::new(open()?), Config::default()).map_err(not_a_zip)?;
    if index.len() > MAX_ENTRIES {
        return Err(Flaw::TooManyEntries.into());
    }
    let mut declared: u64 = 0;
    for raw in index.files().map_err(not_a_zip)? {
        let raw: ZipFileEntry<'_> = raw.map_err(not_a_zip)?;
        declared = declared.saturating_add(raw.size());
        package::check_size(declared)?;
        let entry: Entry = Entry::new(&raw)?;
        if entry.is_directory { assembly.add_directory(&entry.path) } else { assembly.reserve_file(&entry.path) }?;
    }

    let packed: u64 = path.metadata().map_err(ImportError::reading(path))?.len();
    package::check_ratio(packed, declared)?;

    let task = progress.begin(&assembly.id.to_string(), declared);
    let mut body: BufReader<File> = BufReader::with_capacity(256 << 10, open()?);
    let mut names: Vec<String> = Vec::new();
    let mut contents: HashMap<String, Digest> = HashMap::new();
    for raw in index.files().map_err(not_a_zip)? {
        let raw: ZipFileEntry<'_> = raw.map_err(not_a_zip)?;
        let Entry { name, path, is_directory, executable } = Entry::new(&raw)?;
        let size: u64 = raw.size();
        let damaged =
            |error: &dyn std::fmt::Display| ImportError::DamagedEntry { name: name.clone(), cause: error.to_string() };
        let digest: Digest = if is_directory {
            Digest::of(b"")
        } else {
            let reader = raw.with_reader(&mut body, ZipReadOptions::new()).map_err(|error| match error {
                ZipError::Io(_) | ZipError::InvalidArchive(_) => damaged(&error),
                _ => ImportError::UnsupportedEntry { name: name.clone(), cause: error.to_string() },
            })?;
            // The limits were checked against the declared size, so read just enough to catch an entry that exceeds it.
            let mut reader = reader.take(size + 1);
            let digest: Digest = assembly.add_file(&path, executable, &mut reader, &*task, |error| damaged(&error))?;
            if reader.limit() == 0 {
                return Err(damaged(&"it is longer than it says"));
            }
            digest
        };
        contents.insert(name.clone(), digest);
        names.push(name);
    }
    let zip_h1: String = digest::h1(names.iter().filter_map(|name| Some((name.as_str(), *contents.get(name)?))));
    let digest: Digest =
        known.map_or_else(|| Digest::of_reader(open()?, |_| {}).map_err(ImportError::reading(path)), Ok)?;
    assembly.finish(Some((digest.zh(), zip_h1, packed)))
}
