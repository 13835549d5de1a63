//! The user's own directory for what the wrapper can make again: its links, the clients' versions, and the sources' answers.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::fetch::Memory;
use crate::{config, sys, units};

const REMEMBER_VARIABLE: &str = "PROVIDERFS_REMEMBER_FOR";
const REMEMBER_FOR: Duration = Duration::from_secs(300);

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

/// `None` if the sources are to be asked each time.
pub fn memory() -> Option<Memory> {
    let lifetime: Duration = config::variable(REMEMBER_VARIABLE)
        .map_or(Ok(REMEMBER_FOR), |text| units::duration(&text))
        .inspect_err(|remedy| tracing::warn!("{REMEMBER_VARIABLE} is taken as 0: {remedy}"))
        .ok()
        .filter(|lifetime| !lifetime.is_zero())?;
    Some(Memory { directory: directory().ok()?.join("answers"), lifetime })
}

/// Programs are run from here, so nobody else may be able to change it.
fn make_own(path: &Path) -> bool {
    let _ = DirBuilder::new().recursive(true).mode(0o755).create(path);
    let is_own =
        |found: std::fs::Metadata| found.is_dir() && found.uid() == sys::user::uid() && found.mode() & 0o022 == 0;
    path.symlink_metadata().is_ok_and(is_own)
}
