//! Imports what the clients would lose to the mount: the cache that it is about to hide, and TFLint's own plugins.

use std::path::Path;

use anyhow::{Context, Result};

use super::{MountPoint, originals};
use crate::package::Kind;
use crate::package::blocks::Rules;
use crate::store::import::{self, ImportError, Mode, Source};
use crate::store::{Adoptions, Cause, CutInstalls, Outcome, Store};
use crate::text::progress::Progress;
use crate::{sys, text};

/// Imports the plain cache at `point`. A store error fails the mount, because working directories link into the cache.
pub fn adopt(store: &Store, point: &MountPoint, is_shared: bool, progress: &dyn Progress) -> Result<()> {
    let context = || format!("cannot import the cache that is in {point}");
    let mut found: Vec<Source> = import::scan_cache(point.path()).with_context(context)?;
    leave_out_cut_installs(store, point, &mut found);
    for source in found.extract_if(.., |source| is_shared && !sys::files::is_public(&source.path, point.path())) {
        tracing::warn!(
            "not importing {}: other users cannot read it, and could through this mount; run `init` again where it is used, or \
             `chmod -R a+rX` the cache before you mount",
            source.path.display()
        );
    }
    let size: u64 = found.iter().map(|source| originals::size_of(&source.path)).sum();
    let added: usize = import_once(store, point.path(), point.path(), found, progress).with_context(context)?;
    if added > 0 {
        tracing::info!(
            "imported {} from {point}; the originals stay underneath the mount and hold {}, which `providerfs originals \
             --delete` frees",
            text::count(added, "package"),
            text::size(size)
        );
    }
    Ok(())
}

/// Removes from `found` the packages whose install an unmount cut short. The client wrote the remaining files
/// underneath the mount, so such a package lacks its first files until it is installed there again.
fn leave_out_cut_installs(store: &Store, point: &MountPoint, found: &mut Vec<Source>) {
    let cut: CutInstalls = store.cut_installs(point.path());
    let is_partial = |source: &mut Source| {
        let is_there =
            |(name, size): &(String, u64)| source.path.join(name).metadata().is_ok_and(|file| file.len() >= *size);
        cut.get(&source.id).is_some_and(|files| !files.iter().all(is_there))
    };
    let mut still_cut: CutInstalls = CutInstalls::new();
    for source in found.extract_if(.., is_partial) {
        tracing::warn!(
            "not importing {}: the cache was unmounted in the middle of its install; run `init` again where it is used",
            source.path.display()
        );
        still_cut.extend(cut.get(&source.id).map(|files| (source.id, files.clone())));
    }
    if still_cut != cut {
        let _checked_again_next_time = store.record_cut_installs(point.path(), &still_cut);
    }
}

/// Imports the plugins in `directory`, where TFLint would look if it were not pointed at the mount.
pub fn adopt_plugins(store: &Store, directory: &Path, is_shared: bool, progress: &dyn Progress) -> Result<()> {
    let mut found: Vec<Source> = import::scan_cache(directory)?;
    found.retain(|source| {
        source.id.kind() == Kind::TflintPlugin && (!is_shared || sys::files::is_public(&source.path, Path::new("/")))
    });
    let added: usize = import_once(store, directory, Path::new("/"), found, progress)?;
    if added > 0 {
        tracing::info!("imported {} from {}", text::count(added, "TFLint plugin"), directory.display());
    }
    Ok(())
}

/// Imports the new or changed packages in `found`, and returns how many were added. Only reads `directory`. Skips a bad
/// package, which was unusable anyway. One that other users cannot reach from `top` and read is marked private.
fn import_once(
    store: &Store,
    directory: &Path,
    top: &Path,
    found: Vec<Source>,
    progress: &dyn Progress,
) -> Result<usize> {
    let mut adoptions: Adoptions = store.adoptions(directory);
    let (mut sources, mut fingerprints): (Vec<Source>, Vec<String>) = Default::default();
    let skip = |source: &Source, error: ImportError| tracing::warn!("not importing {}: {error}", source.path.display());
    let rules: Rules = store.blocks()?;
    for source in found.into_iter().filter(|source| rules.check(&source.id).is_ok()) {
        match import::fingerprint(&source.path) {
            Ok(fingerprint) if adoptions.get(&source.id) == Some(&fingerprint) => {}
            Ok(fingerprint) => {
                fingerprints.push(fingerprint);
                sources.push(source);
            }
            Err(error) => skip(&source, error),
        }
    }
    if sources.is_empty() {
        return Ok(0);
    }

    let cause: Cause = Cause::command(format!("import the cache under {}", directory.display()));
    let report: import::Report = import::import(store, &sources, Mode::Adopt { top }, cause, progress)?;
    let mut added: usize = 0;
    for ((source, fingerprint), result) in sources.iter().zip(fingerprints).zip(report.results) {
        match result {
            Ok((_, outcome)) => added += usize::from(outcome != Outcome::Present),
            Err(ImportError::Store(error)) => return Err(error.into()),
            // Record no fingerprint, so that it is tried again: fixing a permission does not change the fingerprint.
            Err(error @ ImportError::Read { .. }) => {
                skip(source, error);
                continue;
            }
            Err(error) => skip(source, error),
        }
        adoptions.insert(source.id.clone(), fingerprint);
    }
    store.record_adoptions(directory, &adoptions)?;
    Ok(added)
}
