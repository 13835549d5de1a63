//! Unmounting for good, and leaving the store's packages as a plain cache at the same path.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{MountPoint, Underneath, unmount};
use crate::store::export::Export;
use crate::store::{Adoptions, Generation, Store};
use crate::text::progress::Progress;

/// Exports the store's packages to the mount point and unmounts. Returns the number of packages.
///
/// The packages are written underneath the mount while it still serves, so working directories never lose their
/// providers, and a failure leaves the mount up. If that directory is out of reach, they are written after the unmount.
pub fn leave(
    store: &Store,
    point: &MountPoint,
    timeout: Duration,
    lazy: bool,
    progress: &dyn Progress,
) -> Result<usize> {
    store.require_owner()?;
    let mut written: Arc<Generation> = Arc::default();
    if let Ok(underneath) = Underneath::open(point) {
        let outcome = write(store, &underneath.path(), &written, progress).map_err(|error| underneath.explain(error));
        written = outcome.with_context(|| format!("{point} is still mounted"))?;
    }
    unmount(point, timeout, lazy)?;
    // Something may have been installed meanwhile.
    written = write(store, point.path(), &written, progress)
        .with_context(|| format!("{point} is unmounted, but lacks some packages until this command has passed"))?;
    // A later mount must adopt all that is there, whatever the store has lost by then.
    store.record_adoptions(point.path(), &Adoptions::new())?;
    Ok(written.packages.len())
}

/// Writes the packages of the current generation that are not in `written`, and returns that generation.
fn write(store: &Store, directory: &Path, written: &Generation, progress: &dyn Progress) -> Result<Arc<Generation>> {
    store.withdraw_blocked()?;
    let number: u64 = store.current_number()?;
    let _kept_from_gc = store.keep_generation(number)?;
    let generation: Arc<Generation> = store.generation(number)?;
    let mut cache: Export<'_> = Export::over_cache(store, directory)?;
    for package in generation.not_in(written).filter_map(|id| generation.packages.get(id)) {
        cache.add(package, progress)?;
    }
    Ok(generation)
}
