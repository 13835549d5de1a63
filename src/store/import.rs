//! Bringing packages in from zips and directories. One call makes one generation, and a package
//! that fails does not hold up the others.

mod archive;
mod assembly;
mod directory;
mod discover;
mod error;
mod packing;
mod zip_record;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::package::digest::Digest;
use crate::package::{Origin, Package, PackageId, Rank};
use crate::store::{Candidate, Cause, Existing, Generation, Outcome, Staging, Store, StoreError};
use crate::sys;
use crate::text::progress::Progress;
use assembly::Assembly;

pub use directory::fingerprint;
pub use discover::{Given, Naming, discover, scan_cache, scan_mirror};
pub use error::ImportError;
pub use packing::pack;
pub use zip_record::ZipRecord;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A zip, with its digest if that is known already.
    Zip(Option<Digest>),
    /// A provider's directory, or a TFLint plugin's file.
    Unpacked,
}

#[derive(Clone, Debug)]
pub struct Source {
    pub id: PackageId,
    pub path: PathBuf,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode<'a> {
    /// Import a plain cache's packages at the lowest rank. Those that others cannot read by way of `top` are private.
    Adopt {
        top: &'a Path,
    },
    Add,
    Replace,
}

pub struct Report {
    pub generation: Arc<Generation>,
    /// One for each source, in order.
    pub results: Vec<Result<(Arc<Package>, Outcome), ImportError>>,
}

/// Reads and checks one package. Without `staging` it is only hashed.
pub fn unpack(
    source: &Source,
    origin: Origin,
    staging: Option<&Staging>,
    progress: &dyn Progress,
) -> Result<Candidate, ImportError> {
    let assembly: Assembly<'_> = Assembly::new(source.id.clone(), origin, staging);
    match source.form {
        Form::Zip(digest) => archive::unpack(&source.path, digest, assembly, progress),
        Form::Unpacked => directory::unpack(&source.path, assembly, progress),
    }
}

pub fn import(
    store: &Store,
    sources: &[Source],
    mode: Mode<'_>,
    cause: Cause,
    progress: &dyn Progress,
) -> Result<Report, StoreError> {
    store.sweep_staging()?;
    let stage_all: bool = mode == Mode::Replace;
    match attempt(store, sources, mode, stage_all, cause.clone(), progress) {
        // Blobs are missing: a package that was only hashed supersedes the stored one, or that one was collected.
        Err(error) if error.is_not_found() && !stage_all => attempt(store, sources, mode, true, cause, progress),
        outcome => outcome,
    }
}

fn attempt(
    store: &Store,
    sources: &[Source],
    mode: Mode<'_>,
    stage_all: bool,
    cause: Cause,
    progress: &dyn Progress,
) -> Result<Report, StoreError> {
    let known: Arc<Generation> = store.current()?;
    let staging: Staging = store.staging();
    let mut candidates: Vec<Candidate> = Vec::new();
    let mut unpacked: Vec<Result<Arc<Package>, ImportError>> = Vec::new();
    for source in sources {
        // Only hash a package that the store has already: nearly always it is identical or refused, and needs no space.
        let staging: Option<&Staging> = (stage_all || !known.packages.contains_key(&source.id)).then_some(&staging);
        let path: PathBuf = std::path::absolute(&source.path).unwrap_or_else(|_| source.path.clone());
        let rank: Rank = match (mode, source.form) {
            (Mode::Adopt { .. }, _) => Rank::Adopted,
            (_, Form::Unpacked) => Rank::Imported,
            (_, Form::Zip(_)) => Rank::Verified,
        };
        let is_private: bool = matches!(mode, Mode::Adopt { top } if !sys::files::is_public(&path, top));
        let origin = Origin { is_private, rank: Some(rank), ..Origin::new("import", path.to_string_lossy()) };
        let mut candidate = unpack(source, origin, staging, progress);
        if let (Ok(Candidate { package, .. }), Rank::Imported) = (&mut candidate, rank) {
            ZipRecord::apply(&source.path, Arc::make_mut(package));
        }
        unpacked.push(candidate.map(|candidate| Arc::clone(&candidates.push_mut(candidate).package)));
    }
    let existing: Existing = if mode == Mode::Replace { Existing::Replace } else { Existing::Keep };
    let (generation, outcomes) = store.publish(&known, &candidates, existing, cause)?;
    store.notify_mounts();
    let mut outcomes = outcomes.into_iter();
    let results = unpacked.into_iter().map(|result| match (result?, outcomes.next().unwrap_or(Outcome::Present)) {
        (_, Outcome::Conflict(difference)) => Err(ImportError::Conflict(difference)),
        (_, Outcome::Blocked(blocked)) => Err(blocked.into()),
        published => Ok(published),
    });
    Ok(Report { generation, results: results.collect() })
}
