//! The user's scratch directory, for what can be recreated: wrapper links, cached client versions, and locks.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::package::digest::Digest;
use crate::store::Limits;
use crate::sys;
use crate::terraform::config;

pub const VERSION_PREFIX: &str = "version-";
pub const WRAPPER_PREFIX: &str = "wrapper-";

/// Returns the scratch directory, creating it in the user's cache directory or, failing that, under `TMPDIR`.
pub fn directory() -> Result<PathBuf> {
    let cache: Option<PathBuf> =
        config::path_variable("XDG_CACHE_HOME").or_else(|| Some(config::home()?.join(".cache")));
    let temporary: PathBuf = std::env::temp_dir().join(format!("providerfs-{}", sys::user::uid()));
    let mut places = cache.map(|cache| cache.join("providerfs")).into_iter().chain([temporary]);
    places
        .find(|place| place.is_absolute() && make_own(place))
        .context("there is no directory of your own for the wrapper; set XDG_CACHE_HOME to one")
}

/// The path of the store for packages that a shared mount may not hold, and for a user who can have no other store.
pub fn private_store() -> Result<PathBuf> {
    Ok(directory()?.join("store"))
}

/// Deletes cached client versions and dangling wrappers that are older than `min_idle`. A shell may still use a working
/// wrapper for a client named by path, so that is deleted only if not requested within `older_than`.
pub fn sweep(min_idle: Duration, older_than: Option<Duration>) {
    for path in
        directory().into_iter().flat_map(|scratch| scratch.read_dir()).flatten().flatten().map(|entry| entry.path())
    {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(VERSION_PREFIX) && sys::files::is_older(&path, min_idle) {
            let _ = std::fs::remove_file(&path);
        } else if name.starts_with(WRAPPER_PREFIX) {
            let links: Vec<PathBuf> =
                path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
            let is_named: bool =
                links.iter().any(|link| link.extension().is_some_and(|extension| extension == "client"));
            let is_dead: bool = links.iter().any(|link| !link.exists()) && sys::files::is_older(&path, min_idle);
            if is_dead || (is_named && sys::files::is_older(&path, older_than.unwrap_or(Limits::STALE).max(min_idle))) {
                let _ = std::fs::remove_dir_all(&path);
            }
        }
    }
}

/// Locks these directories against this user's other wrappers. Returns `None` on timeout, or if locking fails.
///
/// Each lock is one byte of a scratch file. Locking the directory itself would wait for a caller's `flock . CMD`.
pub fn lock_directories(directories: &[&Path], limit: Duration, other: &str) -> Option<File> {
    let file: File = File::options().append(true).create(true).open(directory().ok()?.join("locks")).ok()?;
    let start: Instant = Instant::now();
    for path in directories.iter().flat_map(|path| sys::files::resolve(path)) {
        let byte: i64 = (Digest::of(path.as_os_str().as_encoded_bytes()).prefix() >> 2).cast_signed();
        let left: Duration = limit.saturating_sub(start.elapsed());
        sys::files::lock_byte_within(&file, byte, left, || tracing::info!("waiting for another {other}")).ok()?;
    }
    Some(file)
}

/// Creates the directory, and returns whether only this user can write to it. Programs are run from there.
fn make_own(path: &Path) -> bool {
    let _ = DirBuilder::new().recursive(true).mode(0o755).create(path);
    let is_own =
        |found: std::fs::Metadata| found.is_dir() && found.uid() == sys::user::uid() && found.mode() & 0o022 == 0;
    path.symlink_metadata().is_ok_and(is_own)
}
