//! Shared copies: what working directories link to where there is no mount.
//!
//! A client can write through a link, and root ignores modes, so a link never leads to a blob. It leads to a
//! read-only copy of the package under `copies/`, which can always be made again from the blobs.
//!
//! Each file of a copy has a modification time that follows from its blob's hash. Any write changes that
//! time, so `stat` tells whether a file is as it was made. The directories stay writable, or `rm -rf` and a
//! CI runner's clean-up would fail on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use walkdir::WalkDir;

use super::{Context, Generation, Store, StoreClaim, StoreError, StoreLock};
use crate::package::digest::Digest;
use crate::package::{FileEntry, PACKAGE_DEPTH, Package, PackageId, split_path};
use crate::sys;

/// How closely a copy is examined.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    /// Compare names, sizes, modes and times, which shows any change that a program has made.
    Quick,
    /// Hash the contents too, which also shows corruption by the disk.
    Thorough,
}

/// How a copy differs from its package.
#[derive(Default)]
struct Faults<'a> {
    /// The files that are missing or changed.
    files: Vec<&'a FileEntry>,
    strays: Vec<PathBuf>,
    /// The intact files whose modes have changed, as after Kubernetes has applied an `fsGroup`.
    loosened: Vec<&'a FileEntry>,
}

impl Faults<'_> {
    fn describe(&self) -> Option<String> {
        let changed = self.files.first().map(|file| format!("{:?} is missing or changed", file.path));
        changed.or_else(|| Some(format!("{:?} does not belong to it", self.strays.first()?.file_name()?)))
    }
}

/// The mtime for a file of a copy, in seconds since 1970. It is even and after 1980, so a zip of the store keeps it.
fn modification_time(file: &FileEntry) -> u64 {
    (1 << 29) + 2 * (file.blob.prefix() % (1 << 28))
}

fn mode(package: &Package, file: &FileEntry) -> u32 {
    if package.is_runnable(file) { 0o555 } else { 0o444 }
}

fn is_as_made(package: &Package, file: &FileEntry, found: &Metadata) -> bool {
    found.len() == file.size
        && found.mode() & 0o500 == mode(package, file) & 0o500
        && u64::try_from(found.mtime()) == Ok(modification_time(file))
}

fn has_bytes(path: &Path, file: &FileEntry) -> bool {
    File::open(path).and_then(|opened| Digest::of_reader(opened, |_| {})).is_ok_and(|found| found == file.blob)
}

/// Deletes whatever is at the path, and follows no link.
fn delete(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => std::fs::remove_dir_all(path),
        Ok(_) => std::fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

impl Store {
    /// The directory of the shared copies, which is laid out as a plugin cache.
    pub fn copies_directory(&self) -> PathBuf {
        Self::copies_at(&self.root)
    }

    pub fn copies_at(root: &Path) -> PathBuf {
        root.join("copies")
    }

    fn copy_path(&self, id: &PackageId) -> PathBuf {
        self.copies_directory().join(id.path())
    }

    /// The path of the package's copy, if it has one.
    pub fn copy_of(&self, id: &PackageId) -> Option<PathBuf> {
        Some(self.copy_path(id)).filter(|path| path.symlink_metadata().is_ok_and(|found| found.is_dir()))
    }

    /// Returns the package whose copy is at `path` or contains it.
    pub fn copied_package(&self, path: &Path) -> Option<PackageId> {
        split_path(path.strip_prefix(self.copies_directory()).ok()?.to_str()?)?.0.parse().ok()
    }

    /// The size of each copy on the disk. A reflink counts in full.
    pub(super) fn copies(&self) -> BTreeMap<PackageId, u64> {
        let mut sizes: BTreeMap<PackageId, u64> = BTreeMap::new();
        for entry in WalkDir::new(self.copies_directory()).into_iter().flatten() {
            if let Some(id) = self.copied_package(entry.path()) {
                *sizes.entry(id).or_default() +=
                    entry.metadata().ok().filter(Metadata::is_file).map_or(0, |file| file.len());
            }
        }
        sizes
    }

    /// Returns the packages whose copies some process is running. Leases alone would miss the providers of a client
    /// that was started without the wrapper.
    pub fn running_copies(&self) -> BTreeSet<PackageId> {
        if !self.copies_directory().exists() {
            return BTreeSet::new();
        }
        sys::running_programs().iter().filter_map(|program| self.copied_package(program)).collect()
    }

    fn faults<'a>(&self, package: &'a Package, check: Check) -> Faults<'a> {
        let root: PathBuf = self.copy_path(&package.id);
        let mut faults = Faults::default();
        let mut sound: BTreeSet<&str> = BTreeSet::new();
        for entry in WalkDir::new(&root).follow_root_links(false).min_depth(1).into_iter().flatten() {
            let name: Option<&str> = entry.path().strip_prefix(&root).ok().and_then(Path::to_str);
            match name.and_then(|name| package.file(name)) {
                Some(file) if entry.file_type().is_file() => {
                    let Ok(found) = entry.metadata() else { continue };
                    if is_as_made(package, file, &found) && (check == Check::Quick || has_bytes(entry.path(), file)) {
                        sound.insert(&file.path);
                        faults.loosened.extend((found.mode() & 0o777 != mode(package, file)).then_some(file));
                    }
                }
                None if entry.file_type().is_dir() && name.is_some_and(|name| package.has_directory(name)) => {}
                _ => faults.strays.push(entry.into_path()),
            }
        }
        faults.files = package.files.iter().filter(|file| !sound.contains(file.path.as_str())).collect();
        faults
    }

    /// Describes the damage to the package's copy. Returns `None` if the copy is intact or there is none.
    pub fn copy_damage(&self, package: &Package, check: Check) -> Option<String> {
        let damage: String = self.copy_of(&package.id).and_then(|_| self.faults(package, check).describe())?;
        // Look again: a copy that was being deleted meanwhile is not damaged.
        self.copy_of(&package.id).map(|_| damage)
    }

    /// Creates or repairs the shared copy of a provider in `known`. Returns the damage that it repaired, if any.
    ///
    /// A new copy appears in one rename. A damaged one gets each new file in one rename, so that whoever
    /// runs the old file keeps it, and no link ever dangles.
    pub fn ensure_copy(
        &self,
        known: &Arc<Generation>,
        package: &Package,
        check: Check,
    ) -> Result<Option<String>, StoreError> {
        let found: Faults<'_> = self.faults(package, check);
        for file in &found.loosened {
            let path: PathBuf = self.copy_path(&package.id).join(&file.path);
            // Ignore a failure: a read-only volume protects the file anyway.
            let _ = std::fs::set_permissions(path, Permissions::from_mode(mode(package, file)));
        }
        if found.describe().is_none() {
            return Ok(None);
        }
        let claim: StoreClaim = self.claim(&format!("copy {}", package.id.path()))?;
        let is_done = || check == Check::Quick && self.faults(package, check).describe().is_none();
        match super::wait_for(claim, &format!("copying {}", package.id), is_done)? {
            Some(heartbeat) => heartbeat.during(|| self.make_copy(known, package, check)),
            None => Ok(None),
        }
    }

    fn make_copy(
        &self,
        known: &Arc<Generation>,
        package: &Package,
        check: Check,
    ) -> Result<Option<String>, StoreError> {
        let faults: Faults<'_> = self.faults(package, check);
        let Some(damage) = faults.describe() else { return Ok(None) };
        let damage: Option<String> = self.copy_of(&package.id).map(|_| damage);

        let staged = self.staging().staged_directory()?;
        make_directories(package, &staged.path).context("write", &staged.path)?;
        faults.files.iter().try_for_each(|file| self.write_read_only(package, file, &staged.path.join(&file.path)))?;
        let lock: StoreLock = self.lock()?;
        // Place the copy only if its package is still current: a withdrawal has already deleted its copies.
        if self.advance(known)?.packages.get(&package.id).is_some_and(|current| current.h1 == package.h1) {
            let target: PathBuf = self.copy_path(&package.id);
            self.place(&lock, package, &faults, &staged.path).context("write", &target)?;
        }
        Ok(damage)
    }

    /// Fails if the package has a sound copy that the filesystem will not run.
    pub fn require_runnable(&self, package: &Package) -> Result<(), StoreError> {
        let Ok(file) = package.executable() else { return Ok(()) };
        let path: PathBuf = self.copy_path(&package.id).join(&file.path);
        if path.metadata().is_ok_and(|found| found.mode() & 0o100 != 0) && sys::files::forbids_running(&path) {
            return Err(StoreError::NoExec { root: self.root.clone() });
        }
        Ok(())
    }

    /// Copies a blob to a new file, by reflink where the filesystem can, and checks the copy's hash.
    pub fn copy_blob(&self, file: &FileEntry, to: &Path, advance: impl Fn(u64)) -> Result<File, StoreError> {
        let blob: PathBuf = self.blob_path(file.blob);
        self.open_blob(file.blob, file.size)?;
        let copy: File = std::fs::copy(&blob, to).and_then(|_| File::open(to)).context("write", to)?;
        if Digest::of_reader(&copy, advance).context("read", to)? != file.blob {
            return Err(StoreError::Damaged { path: blob, cause: "it has other bytes than its hash says".to_owned() });
        }
        Ok(copy)
    }

    fn write_read_only(&self, package: &Package, file: &FileEntry, to: &Path) -> Result<(), StoreError> {
        let copy: File = self.copy_blob(file, to, |_| {})?;
        copy.set_permissions(Permissions::from_mode(mode(package, file)))
            .and_then(|()| copy.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(modification_time(file))))
            .and_then(|()| copy.sync_all())
            .context("write", to)
    }

    /// Renames staged files into the copy. No directory is synced: a name that a crash loses is noticed and made again.
    fn place(&self, _lock: &StoreLock, package: &Package, faults: &Faults<'_>, staged: &Path) -> io::Result<()> {
        let target: PathBuf = self.copy_path(&package.id);
        if self.copy_of(&package.id).is_none() && faults.files.len() == package.files.len() {
            delete(&target)?;
            std::fs::create_dir_all(target.parent().unwrap_or(&target))?;
            return std::fs::rename(staged, &target);
        }
        faults.strays.iter().try_for_each(|stray| delete(stray))?;
        make_directories(package, &target)?;
        faults.files.iter().try_for_each(|file| std::fs::rename(staged.join(&file.path), target.join(&file.path)))
    }

    /// Deletes copies, each in one rename unless the disk is too full for that. What is running keeps its bytes.
    pub(super) fn delete_copies(&self, lock: &StoreLock, ids: &[PackageId]) {
        for path in ids.iter().filter_map(|id| self.copy_of(id)) {
            let _ = self.staging().staged_directory().map(|staged| std::fs::rename(&path, &staged.path));
            if let Err(error) = delete(&path) {
                tracing::warn!("cannot delete {}: {error}; delete it by hand", path.display());
            }
        }
        if !ids.is_empty() {
            self.tidy_copies(lock);
        }
    }

    /// Deletes the empty directories under `copies/` down to a package's own, and any file or link at those levels.
    pub(super) fn tidy_copies(&self, _lock: &StoreLock) {
        let walk = WalkDir::new(self.copies_directory()).min_depth(1).max_depth(PACKAGE_DEPTH).contents_first(true);
        for entry in walk.into_iter().flatten() {
            let _still_in_use = match entry.file_type().is_dir() {
                true => std::fs::remove_dir(entry.path()),
                false => std::fs::remove_file(entry.path()),
            };
        }
    }
}

fn make_directories(package: &Package, root: &Path) -> io::Result<()> {
    std::fs::create_dir_all(root)?;
    package.directories.iter().try_for_each(|path| std::fs::create_dir_all(root.join(path)))
}
