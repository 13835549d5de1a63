//! Imports the cache that a mount is about to hide, because working directories link into it.

use anyhow::{Context, Result};

use super::MountPoint;
use crate::blocks::Rules;
use crate::import::{self, ImportError, Manner, Source};
use crate::progress::Progress;
use crate::store::{Adoptions, Cause, Outcome, Store};
use crate::text;

/// Only reads the directory. A bad package is skipped, as it was of no use before either; a store
/// that cannot take a good one fails the mount.
pub fn adopt(store: &Store, point: &MountPoint, progress: &dyn Progress) -> Result<()> {
    let context = || format!("cannot import the cache that is in {point}");
    let found: Vec<Source> = import::scan_cache(point.path()).with_context(context)?;
    let mut adoptions: Adoptions = store.adoptions(point.path());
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
        return Ok(());
    }

    let cause: Cause = Cause::command(format!("import the cache under {point}"));
    let report: import::Report =
        import::import(store, &sources, Manner::Adopt, cause, progress).with_context(context)?;
    let mut added: usize = 0;
    for ((source, fingerprint), result) in sources.iter().zip(fingerprints).zip(report.results) {
        match result {
            Ok((_, outcome)) => added += usize::from(outcome != Outcome::Present),
            Err(ImportError::Store(error)) => return Err(error).with_context(context),
            // A permission can be mended without changing the fingerprint.
            Err(error @ ImportError::Read { .. }) => {
                skip(source, error);
                continue;
            }
            Err(error) => skip(source, error),
        }
        adoptions.insert(source.id.clone(), fingerprint);
    }
    store.record_adoptions(point.path(), &adoptions)?;
    if added > 0 {
        tracing::info!(
            "imported {} from {point}; the originals stay underneath the mount",
            text::count(added, "package")
        );
    }
    Ok(())
}
