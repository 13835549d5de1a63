//! Writes packages as a plain unpacked mirror or cache, for clients that providerfs does not reach.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::{NamedTempFile, TempDir};

use crate::package::Package;
use crate::store::import::{self, Form, Source, ZipRecord};
use crate::store::{Store, StoreError};
use crate::sys;
use crate::text::progress::Progress;

const WORKSHOP_PREFIX: &str = ".providerfs-export-";

pub struct Export<'a> {
    store: &'a Store,
    root: PathBuf,
    /// Whether `root` is the cache that a mount hides or hid. Packages that differ there are then overwritten.
    is_hidden_cache: bool,
    /// The temporary directory in which packages are assembled, and the lock that marks it as in use.
    workshop: Option<(TempDir, File)>,
}

impl<'a> Export<'a> {
    pub fn new(store: &'a Store, directory: &Path) -> Result<Self> {
        let root: PathBuf =
            sys::files::resolve(directory).with_context(|| format!("cannot resolve {}", directory.display()))?;
        let is_served = || sys::filesystem_of(&root).is_some_and(|found| found.served_store.is_some());
        ensure!(
            !root.starts_with(store.root()) && !is_served(),
            "{} is inside the store or a providerfs mount; export to a plain directory",
            root.display()
        );
        std::fs::create_dir_all(&root)
            .with_context(|| format!("cannot export to {}; give a directory that you may write to", root.display()))?;
        [root.parent(), Some(&root)].into_iter().flatten().for_each(sweep);
        Ok(Self { store, root, is_hidden_cache: false, workshop: None })
    }

    /// Starts an export into the cache that a mount hides or has hidden. `root` is used as given, and not resolved.
    pub fn over_cache(store: &'a Store, root: &Path) -> Result<Self> {
        std::fs::create_dir_all(root).with_context(|| format!("cannot make {}", root.display()))?;
        sweep(root);
        Ok(Self { store, root: root.to_owned(), is_hidden_cache: true, workshop: None })
    }

    /// Returns the temporary directory, creating it if need be. It goes beside the target if possible, because a name
    /// that vanishes inside the target would make a client's scan fail.
    fn workshop(&mut self) -> io::Result<PathBuf> {
        if let Some((workshop, _)) = &self.workshop {
            return Ok(workshop.path().to_owned());
        }
        let make = |place: &Path| tempfile::Builder::new().prefix(WORKSHOP_PREFIX).tempdir_in(place);
        let is_mount_point: bool = sys::filesystem_of(&self.root).is_some_and(|found| found.mount_point == self.root);
        let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
        let beside: Option<&Path> =
            self.root.parent().filter(|parent| !is_mount_point && device(parent) == device(&self.root));
        let workshop: TempDir = beside.and_then(|parent| make(parent).ok()).map_or_else(|| make(&self.root), Ok)?;
        let lock: io::Result<File> = File::open(workshop.path()).and_then(|lock| lock.lock().map(|()| lock));
        // Before it was locked, another export may have deleted it as abandoned. If so, try again.
        if workshop.path().try_exists()? {
            self.workshop = Some((workshop, lock?));
        }
        self.workshop()
    }

    /// Exports one package. Returns true if it was copied, and false if it was there already.
    pub fn add(&mut self, package: &Package, progress: &dyn Progress) -> Result<bool> {
        self.store.blocks()?.check(&package.id)?;
        let target: PathBuf = self.root.join(package.id.path());
        let remedy: &str = "check the space and the permissions there";
        let failed = |error: io::Error| anyhow::anyhow!("cannot write {}: {error}; {remedy}", target.display());
        let is_there: bool = target.symlink_metadata().is_ok();
        let mut is_copied: bool = false;
        if !is_there || (self.is_hidden_cache && self.difference(package, &target, progress).is_some()) {
            let bench: TempDir = self.workshop().and_then(tempfile::tempdir_in).map_err(failed)?;
            let draft: PathBuf = bench.path().join("package");
            self.copy(package, &draft, progress)
                .map_err(|error| error.downcast().map_or_else(|other| other, failed))?;
            if is_there {
                std::fs::rename(&target, bench.path().join("earlier")).map_err(failed)?;
            }
            let parent: &Path = target.parent().unwrap_or(&self.root);
            match std::fs::create_dir_all(parent).and_then(|()| std::fs::rename(&draft, &target)) {
                // Another export was quicker.
                Err(_) if target.exists() => {}
                outcome => {
                    is_copied =
                        outcome.and_then(|()| sys::files::sync_directory(parent)).map(|()| true).map_err(failed)?
                }
            }
        }
        if self.is_hidden_cache {
            return Ok(is_copied);
        }
        if let Some(difference) = (!is_copied).then(|| self.difference(package, &target, progress)).flatten() {
            bail!("{} is there with other contents ({difference}); delete it and export again", target.display());
        }
        self.record_zip(package, &target).map_err(failed)?;
        Ok(is_copied)
    }

    fn difference(&self, package: &Package, target: &Path, progress: &dyn Progress) -> Option<String> {
        let source: Source = Source { id: package.id.clone(), path: target.to_owned(), form: Form::Unpacked };
        let Ok(found) = import::unpack(&source, package.origin.clone(), None, progress) else {
            return Some("it is no whole package".to_owned());
        };
        let mut files = package.files.iter().zip(&found.package.files);
        let has_lost_mode: bool = files.any(|(ours, theirs)| package.is_runnable(ours) && !theirs.executable);
        package
            .difference(&found.package)
            .or_else(|| (self.is_hidden_cache && has_lost_mode).then(|| "a mode is lost".to_owned()))
    }

    fn record_zip(&mut self, package: &Package, target: &Path) -> io::Result<()> {
        let Some(record) = ZipRecord::of(package, self.store.rank(package)) else { return Ok(()) };
        let (path, bytes): (PathBuf, Vec<u8>) = (ZipRecord::path(target), serde_json::to_vec_pretty(&record)?);
        if std::fs::read(&path).is_ok_and(|found| found == bytes) {
            return Ok(());
        }
        let mut file: NamedTempFile = NamedTempFile::new_in(self.workshop()?)?;
        file.write_all(&bytes)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        Ok(())
    }

    fn copy(&self, package: &Package, draft: &Path, progress: &dyn Progress) -> Result<()> {
        let task = progress.begin(&package.id.to_string(), package.size());
        let own = package.id.is_directory().then(|| draft.to_owned()).into_iter();
        let directories: Vec<PathBuf> = own.chain(package.directories.iter().map(|path| draft.join(path))).collect();
        directories.iter().try_for_each(std::fs::create_dir_all)?;
        for entry in &package.files {
            let path: PathBuf = if entry.path.is_empty() { draft.to_owned() } else { draft.join(&entry.path) };
            let file: File = match self.store.copy_blob(entry, &path, |bytes| task.advance(bytes)) {
                // Return the bare I/O error: `StoreError`'s remedy would name the store's disk, not the target's.
                Err(StoreError::Io { error, path: failed, .. }) if failed == path => Err(error)?,
                outcome => outcome?,
            };
            file.set_permissions(Permissions::from_mode(if package.is_runnable(entry) { 0o755 } else { 0o644 }))?;
            file.sync_all()?;
        }
        Ok(directories.iter().try_for_each(|path| sys::files::sync_directory(path))?)
    }
}

/// Deletes what killed exports left in a directory.
fn sweep(directory: &Path) {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(WORKSHOP_PREFIX)) {
        if let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
