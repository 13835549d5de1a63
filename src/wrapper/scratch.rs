//! The user's own directory for what the wrapper can make again: its links, the clients' versions, and its locks.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::digest::Digest;
use crate::{config, sys};

/// It is in the user's cache directory. A service with no home of its own gets one under `TMPDIR`.
pub fn directory() -> Result<PathBuf> {
    let cache: Option<PathBuf> =
        config::path_variable("XDG_CACHE_HOME").or_else(|| Some(config::home()?.join(".cache")));
    let temporary: PathBuf = std::env::temp_dir().join(format!("providerfs-{}", sys::user::uid()));
    let mut places = cache.map(|cache| cache.join("providerfs")).into_iter().chain([temporary]);
    places
        .find(|place| place.is_absolute() && make_own(place))
        .context("there is no directory of your own for the wrapper; set XDG_CACHE_HOME to one")
}

/// Waits until no other wrapper of this user works in these directories. Returns `None` after the limit, or if there can be no lock.
///
/// The lock is on one byte of a file here. A lock on the directory itself would wait for a caller that holds one, as in `flock . CMD`.
pub fn take_turn(directories: &[&Path], limit: Duration, other: &str) -> Option<File> {
    let file: File = File::options().append(true).create(true).open(directory().ok()?.join("locks")).ok()?;
    for path in directories.iter().flat_map(|path| sys::files::resolve(path)) {
        let byte: i64 = (Digest::of(path.as_os_str().as_encoded_bytes()).prefix() >> 2).cast_signed();
        sys::files::lock_byte_within(&file, byte, limit, || tracing::info!("waiting for another {other}")).ok()?;
    }
    Some(file)
}

/// Programs are run from here, so nobody else may be able to change it.
fn make_own(path: &Path) -> bool {
    let _ = DirBuilder::new().recursive(true).mode(0o755).create(path);
    let is_own =
        |found: std::fs::Metadata| found.is_dir() && found.uid() == sys::user::uid() && found.mode() & 0o022 == 0;
    path.symlink_metadata().is_ok_and(is_own)
}
