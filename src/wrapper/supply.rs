//! Getting one package ready, and proving that it is the one that the client would have downloaded.
//!
//! The proof is a hash in the lock file or, failing that, what the source says now. That a package is in
//! the store proves nothing, because any uid that may install can have put it there.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cache::Cache;
use super::caches::Caches;
use super::call::Call;
use super::delivery::{self, Zip};
use super::release::Release;
use super::report::Report;
use super::session::Session;
use super::workdir;
use crate::control::inbox::{Connection, InboxError, Record};
use crate::fetch::remote::{self, RemoteError};
use crate::fetch::{FetchError, Found, Place, Sources, Wanted};
use crate::package::PackageId;
use crate::package::digest::Digest;
use crate::store::Heartbeat;
use crate::store::import::Form;
use crate::store::savings::Miss;
use crate::sys;
use crate::terraform::config::Config;
use crate::text::progress::Progress;

/// Attempts to store a package. A server restart drops the connection, and `gc` may take a package as it arrives.
const TRIES: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum SupplyError {
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error(transparent)]
    Store(#[from] InboxError),
    #[error("it matches none of the hashes in the lock file")]
    NotLocked,
    #[error("-lockfile=readonly forbids adding this platform's hash; run `providerfs lock`, and commit the result")]
    ReadOnlyLock,
    /// The client takes a local build by itself, with no download, and so runs each rebuild.
    #[error("it comes from an unpacked mirror or from the project's own")]
    LocalBuild,
}

pub struct Supplied {
    pub wanted: Wanted,
    /// The directory with the package's files.
    pub directory: PathBuf,
    pub h1: String,
    /// The hashes that the client would add to the lock file, the `h1:` first. Some may be there already.
    pub hashes: Vec<String>,
    /// Whether `hashes` covers every platform, as a registry's checksum file does.
    pub is_complete: bool,
    /// Whether the files are in a store.
    pub is_stored: bool,
    /// Whether the package came from the store, with no download.
    pub is_hit: bool,
    /// The size of its zip, or 0 if that is not known.
    pub zip_size: u64,
    /// Whether the working directory already had something at the package's path.
    pub was_in_workdir: bool,
    /// What to tell the user if the client takes the package.
    pub warnings: Vec<String>,
    /// On a mount, an open file keeps the package from being collected before the client has linked to it.
    _executable: Option<File>,
}

pub fn why_private(refusal: &InboxError) -> String {
    format!("leaving it in the working directory: {refusal}")
}

pub struct Supplier<'a> {
    pub caches: &'a Caches,
    /// `None` when the wrapper leaves this `init` to the client, and asks no source.
    pub sources: Option<Sources>,
    pub release: &'a Release,
    pub session: &'a Session,
    pub progress: &'a dyn Progress,
    report: &'a Report,
}

impl<'a> Supplier<'a> {
    /// Starts with no cached answers, so each supplier asks the sources afresh.
    pub fn new(
        call: &'a Call<'a>,
        caches: &'a Caches,
        config: Option<&Arc<Config>>,
        release: &'a Release,
        session: &'a Session,
    ) -> Self {
        let sources: Option<Sources> = config.map(|config| Sources::configured(release.client, Arc::clone(config)));
        Self { caches, sources, release, session, progress: call.progress, report: &call.report }
    }

    /// Whether the provider is in `terraform.d/plugins`, where it may be a patched build that must not be shared.
    pub fn is_vendored(&self, id: &PackageId) -> bool {
        let has_it = |project: &Path| {
            project
                .join("terraform.d/plugins")
                .join(id.address())
                .read_dir()
                .is_ok_and(|mut names| names.next().is_some())
        };
        has_it(Path::new(".")) || has_it(&self.session.workdir.project)
    }

    /// Gets a package ready and checks it. `locked` holds the lock file's hashes for this version. Returns `None` if
    /// only a source could supply the package and `sources` is `None`.
    pub fn supply(&self, wanted: &Wanted, locked: &[String]) -> Result<Option<Supplied>, SupplyError> {
        let Wanted { id, address, .. } = wanted;
        if self.is_vendored(id) {
            return Err(SupplyError::LocalBuild);
        }
        let vouched: Option<(&Cache, Record)> = self.caches.find(id, |record| is_named(record, locked));
        let has_h1: bool = vouched.as_ref().is_some_and(|(_, record)| locked.contains(&record.h1));
        let Some(sources) = &self.sources else {
            let vouched = vouched.filter(|_| has_h1 || !self.release.locks_listed_hashes);
            return Ok(vouched.map(|(cache, record)| self.hold(wanted, cache, &record)).transpose()?);
        };
        if let Some((cache, record)) = vouched.as_ref().filter(|_| has_h1 && sources.is_remote(address))
            && let Ok(supplied) = self.hold(wanted, cache, record)
        {
            return Ok(Some(supplied));
        }
        let installed: PathBuf = self.session.workdir.path_of(id);
        if vouched.is_none()
            && !locked.is_empty()
            && let Some(h1) = workdir::h1_of(id, &installed).filter(|h1| locked.contains(h1))
        {
            return Ok(Some(self.supplied(wanted, installed, &h1)));
        }
        match (sources.find(wanted), vouched) {
            (Ok(found), _) => self.obtain(wanted, &found, locked).map(Some),
            // The source could only have added more hashes, so an outage need not stop a locked project.
            (Err(error), Some((cache, record))) if error.is_outage() => Ok(Some(self.hold(wanted, cache, &record)?)),
            (Err(error), _) => Err(error.into()),
        }
    }

    /// Supplies a package that the client has taken on trust. If the signing key is unsupported, it is too late to
    /// leave the check to the client, so the zip hash in the registry's reply is used instead.
    pub fn confirm(&self, wanted: &Wanted) -> Result<Option<Supplied>, SupplyError> {
        let outcome: Result<Option<Supplied>, SupplyError> = self.supply(wanted, &[]);
        let Err(SupplyError::Fetch(FetchError::Remote(RemoteError::UnsupportedKey { key, zip, .. }))) = &outcome else {
            return outcome;
        };
        let Some((cache, record)) = self.caches.find(&wanted.id, |record| is_named(record, &[zip.zh()])) else {
            return outcome;
        };
        let warning: String = format!(
            "only this platform is locked, because the key {key} is unsupported; `providers lock` adds the others"
        );
        Ok(Some(Supplied {
            hashes: vec![record.h1.clone(), zip.zh()],
            warnings: vec![warning],
            ..self.hold(wanted, cache, &record)?
        }))
    }

    /// Downloads a copy for this project alone, because the stored package is damaged.
    pub fn supply_privately(&self, wanted: &Wanted) -> Result<Option<Supplied>, SupplyError> {
        let Some(found) = self.sources.as_ref().map(|sources| sources.find(wanted)).transpose()? else {
            return Ok(None);
        };
        let refusal = InboxError::Failed("the stored package is damaged; run `providerfs verify --repair`".to_owned());
        let zip: Zip = self.get_zip(&found, Miss::Damaged, self.progress)?;
        self.keep_private(wanted, &found, &[], zip, &refusal).map(Some)
    }

    fn get_zip(&self, found: &Found, reason: Miss, progress: &dyn Progress) -> Result<Zip, FetchError> {
        let zip: Zip = Zip::get(found, progress)?;
        zip.download.inspect(|(size, time)| self.report.note_download(&found.id, reason, *size, *time));
        Ok(zip)
    }

    fn supplied(&self, wanted: &Wanted, directory: PathBuf, h1: &str) -> Supplied {
        Supplied {
            wanted: wanted.clone(),
            directory,
            h1: h1.to_owned(),
            hashes: vec![h1.to_owned()],
            is_complete: false,
            is_stored: false,
            is_hit: false,
            zip_size: 0,
            was_in_workdir: self.session.workdir.path_of(&wanted.id).exists(),
            warnings: Vec::new(),
            _executable: None,
        }
    }

    fn hold(&self, wanted: &Wanted, cache: &Cache, record: &Record) -> Result<Supplied, InboxError> {
        let _executable: Option<File> = cache.hold(&wanted.id, record)?;
        Ok(Supplied {
            is_stored: true,
            is_hit: true,
            zip_size: record.zip_size.unwrap_or(0),
            _executable,
            ..self.supplied(wanted, cache.path_of(&wanted.id), &record.h1)
        })
    }

    /// Gets the source's current package: through the store if possible, and otherwise as a copy for this project.
    fn obtain(&self, wanted: &Wanted, found: &Found, locked: &[String]) -> Result<Supplied, SupplyError> {
        let mut zip: Option<Zip> = match &found.place {
            Place::Local(source) if source.form == Form::Unpacked => return Err(SupplyError::LocalBuild),
            Place::Local(_) => Some(Zip::get(found, self.progress)?),
            Place::Remote(..) => None,
        };
        let mut outcome: Result<Supplied, SupplyError> = self.share(wanted, found, locked, &mut zip);
        for _ in 1..TRIES {
            if matches!(outcome, Err(SupplyError::Store(InboxError::Lost(_) | InboxError::Withdrawn))) {
                outcome = self.share(wanted, found, locked, &mut zip);
            }
        }
        match outcome {
            Err(SupplyError::Store(refusal)) => {
                self.report.explain(Some(&wanted.id), Miss::NotStored);
                let zip: Zip = zip.map_or_else(|| self.get_zip(found, Miss::NotStored, self.progress), Ok)?;
                self.keep_private(wanted, found, locked, zip, &refusal)
            }
            outcome => outcome,
        }
    }

    fn keep_private(
        &self,
        wanted: &Wanted,
        found: &Found,
        locked: &[String],
        zip: Zip,
        refusal: &InboxError,
    ) -> Result<Supplied, SupplyError> {
        let send = |connection: &mut Connection| deliver(found, &zip, locked, connection);
        let (record, directory): (Record, PathBuf) = delivery::unpack_privately(&wanted.id, self.session.path(), send)?;
        let supplied =
            Supplied { warnings: vec![why_private(refusal)], ..self.supplied(wanted, directory, &record.h1) };
        Ok(self.with_answer(supplied, found, &record))
    }

    /// Adds the hashes and the warning that the client would have got from the source.
    fn with_answer(&self, mut supplied: Supplied, found: &Found, record: &Record) -> Supplied {
        let Some(offer) = found.offer() else { return supplied };
        supplied.hashes.extend(offer.checksums.iter().cloned().chain(offer.digest.map(|digest| digest.zh())));
        if self.release.has_new_installer {
            supplied.hashes.extend(offer.hashes.iter().filter(|hash| is_named(record, &[hash.to_string()])).cloned());
        }
        if self.release.locks_listed_hashes {
            supplied.hashes.extend(offer.listed.values().flatten().cloned());
        }
        supplied.warnings.extend(offer.warning.map(str::to_owned));
        Supplied { is_complete: !offer.checksums.is_empty(), ..supplied }
    }

    /// Gets the source's package into the store. `zip` keeps the download for a retry or a private copy.
    fn share(
        &self,
        wanted: &Wanted,
        found: &Found,
        locked: &[String],
        zip: &mut Option<Zip>,
    ) -> Result<Supplied, SupplyError> {
        let digest: Option<Digest> = zip.as_ref().map(|zip| zip.digest).or_else(|| found.offer()?.digest);
        let accept = |cache: &Cache, record: Record| {
            let record: Record = require_locked(record, locked)?;
            Ok(self.with_answer(self.hold(wanted, cache, &record)?, found, &record))
        };
        let home: Result<&Cache, InboxError> = self.caches.home(found.is_private());
        // Read the record first, so that `claim` notices a package that arrives from now on.
        let before: Option<Record> = home.as_ref().ok().and_then(|cache| cache.record(&found.id).ok()?);
        if let Some((cache, record)) = self.caches.find(&found.id, |record| is_current(record, found, digest)) {
            return accept(cache, record);
        }
        let cache: &Cache = home?;
        let mut connection: Connection = cache.connect()?;
        // Only a package's first zip is claimed. After that each `init` downloads for itself, as bare clients do.
        let is_first: bool = before.as_ref().is_none_or(|record| record.zh.is_none());
        let heartbeat: Option<Heartbeat> = match self.sources.as_ref().filter(|_| is_first) {
            Some(sources) => cache.claim(&found.id, sources.job_of(wanted), before.as_ref())?,
            None => Some(Heartbeat::default()),
        };
        if let Some(record) = cache.record(&found.id)?.filter(|_| heartbeat.is_none()) {
            // Accept the download that we waited for, even if the source gives no hash to check it by.
            let is_shared = |id: &String| id.starts_with(&delivery::etag_prefix(found));
            if record.origin.zip_ids_for(sys::user::uid()).any(is_shared) || is_current(&record, found, digest) {
                return accept(cache, record);
            }
        }
        let heartbeat: Heartbeat = heartbeat.unwrap_or_default();
        let zip: &Zip = match zip {
            Some(zip) => zip,
            None => zip.insert(self.get_zip(
                found,
                why_download(found, before.as_ref()),
                &heartbeat.watching(self.progress),
            )?),
        };
        let record: Record = heartbeat.during(|| deliver(found, zip, locked, &mut connection))?;
        drop(heartbeat);
        Ok(Supplied { is_hit: false, ..accept(cache, record)? })
    }
}

/// Why the source's zip is needed, given what the store has by that name.
fn why_download(found: &Found, stored: Option<&Record>) -> Miss {
    match stored {
        None => Miss::FirstUse,
        Some(_) if found.offer().is_some_and(|offer| !offer.has_hash()) => Miss::NoHash,
        Some(record) if record.zh.is_none() => Miss::Unproven,
        Some(_) => Miss::Changed,
    }
}

/// Sends the zip to the store, and publishes it if it matches the source's hashes and the lock file's.
fn deliver(found: &Found, zip: &Zip, locked: &[String], connection: &mut Connection) -> Result<Record, SupplyError> {
    let record: Record = zip.send(&found.id, connection)?;
    if let Some(offer) = found.offer() {
        offer.check(zip.digest, |hash| record.has_hash(hash)).map_err(FetchError::from)?;
    }
    let record: Record = require_locked(record, locked)?;
    zip.publish(found, !locked.is_empty(), connection)?;
    Ok(record)
}

/// Whether one of these hashes is of the package, or of its zip.
fn is_named(record: &Record, hashes: &[String]) -> bool {
    hashes.iter().any(|hash| record.has_hash(hash))
        || record.origin.zip_ids_for(sys::user::uid()).any(|id| hashes.contains(id))
}

fn require_locked(record: Record, locked: &[String]) -> Result<Record, SupplyError> {
    if locked.is_empty() || is_named(&record, locked) { Ok(record) } else { Err(SupplyError::NotLocked) }
}

/// Whether the stored package came from the zip that the source has now.
fn is_current(record: &Record, found: &Found, digest: Option<Digest>) -> bool {
    match (digest, &found.place) {
        (Some(digest), _) => is_named(record, &[digest.zh()]),
        (None, Place::Remote(_, offer)) if offer.has_hash() => is_named(record, &offer.hashes),
        (None, Place::Remote(http, offer)) => {
            let prefix: String = delivery::etag_prefix(found);
            let mut etags = record.origin.zip_ids_for(sys::user::uid()).filter_map(|id| id.strip_prefix(&prefix));
            etags.any(|etag| !etag.is_empty() && remote::is_unchanged(*http, offer, etag))
        }
        (None, Place::Local(_)) => false,
    }
}
