//! Git mirrors: the history of each repository that a module has been cloned from.
//!
//! A mirror is never changed, only replaced whole. A reader takes its own copy by hard links and checks that copy, so it
//! needs no lock, and a mirror that is damaged, half deleted or just being replaced is merely a miss.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::{Context, Limits, Store, StoreError, make_private_directory};
use crate::package::digest::Digest;
use crate::sys::files::{self, LockedDirectory};

const DIRECTORY: &str = "modules";
const RECORD: &str = "mirror.json";
const REPOSITORY: &str = "repository";
/// The prefix of the directory in which a mirror is put together, and to which the one that it replaces is moved.
const NEW_PREFIX: &str = ".new-";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GitRecord {
    /// The repository's URL, with no user name or password.
    pub url: String,
    /// Whether the host gave these branches and tags to a caller with no credentials.
    pub is_public: bool,
    /// Of the repository's files. It guards against damage alone, and each clone computes it, so it is a fast one.
    crc32: u32,
}

/// The place of one repository's mirror, which may not exist.
#[derive(Clone, Debug)]
pub struct GitMirror {
    path: PathBuf,
}

fn files_in(directory: &Path) -> impl Iterator<Item = io::Result<DirEntry>> {
    let entries = WalkDir::new(directory).sort_by_file_name().into_iter().map(|entry| Ok(entry?));
    entries.filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()))
}

/// The bytes of the files under `directory`.
pub fn size_of_files(directory: &Path) -> u64 {
    files_in(directory).flatten().flat_map(|file| file.metadata()).map(|file| file.len()).sum()
}

/// Gives `to` the files of `from`: as hard links, or as copies if the two are on different filesystems.
pub fn link_files(from: &Path, to: &Path) -> io::Result<()> {
    for file in files_in(from) {
        let source: PathBuf = file?.into_path();
        let target: PathBuf = to.join(source.strip_prefix(from).map_err(io::Error::other)?);
        std::fs::create_dir_all(target.parent().unwrap_or(to))?;
        // A target that exists may be a link to the source, which a copy would truncate.
        if std::fs::hard_link(&source, &target).is_err() && !target.exists() {
            std::fs::copy(&source, &target)?;
        }
    }
    Ok(())
}

fn crc32_of(repository: &Path) -> io::Result<u32> {
    let (mut sum, mut buffer): (crc32fast::Hasher, Vec<u8>) = (crc32fast::Hasher::new(), vec![0; 128 << 10]);
    for entry in files_in(repository) {
        let entry: DirEntry = entry?;
        sum.update(entry.file_name().as_encoded_bytes());
        let mut file: File = File::open(entry.path())?;
        while let length @ 1.. = file.read(&mut buffer)? {
            sum.update(buffer.get(..length).unwrap_or_default());
        }
    }
    Ok(sum.finalize())
}

/// Clones share a mirror's inodes, so one project's umask or `chmod` must not close them. The directories are private.
fn make_readable(directory: &Path) -> io::Result<()> {
    files_in(directory).try_for_each(|file| std::fs::set_permissions(file?.path(), Permissions::from_mode(0o444)))
}

/// Makes the directory of mirrors private again. A pod's `fsGroup` or a CI system's cache can have opened it.
fn close_to_others(directory: &Path) -> io::Result<()> {
    std::fs::set_permissions(directory, Permissions::from_mode(0o700))
}

impl Store {
    pub fn git_mirror(&self, url: &str) -> GitMirror {
        GitMirror { path: self.root.join(DIRECTORY).join(Digest::of(url.as_bytes()).to_string()) }
    }

    pub fn git_mirrors(&self) -> Vec<GitMirror> {
        let entries = self.root.join(DIRECTORY).read_dir().into_iter().flatten().flatten();
        let mirrors = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with(NEW_PREFIX));
        mirrors.map(|entry| GitMirror { path: entry.path() }).collect()
    }

    /// When a mirror was last added, replaced or deleted.
    pub fn git_mirrors_changed(&self) -> Option<SystemTime> {
        self.root.join(DIRECTORY).metadata().ok()?.modified().ok()
    }

    /// Makes the files of a bare repository the mirror of `url`. Also deletes the mirrors that are [stale](Limits::STALE),
    /// because many users never run `gc`.
    pub fn save_git_mirror(&self, url: &str, is_public: bool, repository: &Path) -> Result<(), StoreError> {
        let (parent, place): (PathBuf, PathBuf) = (self.root.join(DIRECTORY), self.git_mirror(url).path);
        self.require_in_place()?;
        make_private_directory(&parent)?;
        close_to_others(&parent).context("protect", &parent)?;
        self.clear_unfinished_git_mirrors();
        self.git_mirrors().iter().filter(|mirror| mirror.idle_time() > Limits::STALE).for_each(|old| _ = old.delete());
        let scratch: LockedDirectory = LockedDirectory::create(&parent, NEW_PREFIX).context("write", &parent)?;
        let save = || -> io::Result<()> {
            let new: PathBuf = scratch.path().join("new");
            link_files(repository, &new.join(REPOSITORY))?;
            make_readable(&new)?;
            let record = GitRecord { url: url.to_owned(), is_public, crc32: crc32_of(&new.join(REPOSITORY))? };
            std::fs::write(new.join(RECORD), serde_json::to_vec(&record)?)?;
            let _there_may_be_none = std::fs::rename(&place, scratch.path().join("old"));
            std::fs::rename(new, &place)
        };
        save().and(scratch.delete()).context("write", &place)
    }

    pub(super) fn clear_unfinished_git_mirrors(&self) {
        LockedDirectory::abandoned(&self.root.join(DIRECTORY), NEW_PREFIX).iter().for_each(|dead| _ = dead.delete());
    }
}

impl GitMirror {
    /// Returns `None` if there is no mirror, or its record is damaged.
    pub fn record(&self) -> Option<GitRecord> {
        serde_json::from_slice(&std::fs::read(self.path.join(RECORD)).ok()?).ok()
    }

    /// The repository's URL, or the mirror's path if its record is damaged.
    pub fn name(&self) -> String {
        self.record().map_or_else(|| self.path.display().to_string(), |record| record.url)
    }

    pub fn size(&self) -> u64 {
        size_of_files(&self.path)
    }

    pub fn last_use(&self) -> Option<SystemTime> {
        self.path.join(RECORD).metadata().ok()?.modified().ok()
    }

    /// A mirror with no record counts as unused for ever.
    pub fn idle_time(&self) -> Duration {
        self.last_use().map_or(Duration::MAX, |time| time.elapsed().unwrap_or_default())
    }

    /// Whether the mirror was made at least this long ago.
    pub fn is_older(&self, age: Duration) -> bool {
        files::is_older(&self.path, age)
    }

    pub fn record_use(&self) {
        let _ = self.path.parent().map(close_to_others);
        let _the_store_may_be_read_only =
            File::open(self.path.join(RECORD)).and_then(|record| record.set_modified(SystemTime::now()));
    }

    /// Reads the whole mirror.
    pub fn is_sound(&self) -> bool {
        self.record().is_some_and(|record| self.is_sound_in(&self.path.join(REPOSITORY), &record))
    }

    /// Checks the repository, or a copy of it. A `chown -R` in a project reaches the mirror's files through their links,
    /// and lets another user change them, so they must all still have the mirror's owner.
    fn is_sound_in(&self, repository: &Path, record: &GitRecord) -> bool {
        let owner_of = |path: &Path| path.metadata().ok().map(|found| found.uid());
        let owner: Option<u32> = owner_of(&self.path);
        files_in(&self.path).flatten().all(|file| owner_of(file.path()) == owner)
            && crc32_of(repository).is_ok_and(|sum| sum == record.crc32)
    }

    /// Gives the new directory `to` the repository's files. Returns `None`, and leaves nothing, unless they are sound.
    pub fn copy_to(&self, to: &Path) -> Option<GitRecord> {
        let record: GitRecord = self.record()?;
        if link_files(&self.path.join(REPOSITORY), to).is_ok() && self.is_sound_in(to, &record) {
            let _only_other_users_need_it = make_readable(to);
            return Some(record);
        }
        let _ = std::fs::remove_dir_all(to);
        None
    }

    pub fn delete(&self) -> Result<(), StoreError> {
        match std::fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.context("delete", &self.path),
        }
    }
}
