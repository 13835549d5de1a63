//! Getting one package into the store, and proving that it is the one the client would have downloaded.
//!
//! The proof is a hash in the lock file or, failing that, what the source says today. That a package is in
//! the store proves nothing, because any uid that may install can have put it there.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::release::Release;
use crate::blocks::Blocked;
use crate::digest::Digest;
use crate::fetch::{FetchError, Found, Place, Sources, Wanted};
use crate::import::Form;
use crate::inbox::{Connection, InboxError, Record, Reply, Request};
use crate::progress::Progress;
use crate::remote::{self, Offer, RemoteError, Sink};
use crate::sys;

/// After this long, whoever else is downloading the package is not waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(900);
/// A wait that has lasted this long is explained, since the other process may have been stopped.
const SILENT_WAIT: Duration = Duration::from_secs(60);
/// A session ends with the server that had it, and a collection may take a package as soon as it is there.
const TRIES: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum SupplyError {
    #[error(transparent)]
    Fetch(#[from] FetchError),
    #[error(transparent)]
    Inbox(#[from] InboxError),
    #[error(transparent)]
    Blocked(#[from] Blocked),
    #[error("it matches none of the hashes in the lock file")]
    NotLocked,
    #[error("-lockfile=readonly forbids adding this platform's hash; run `providerfs lock`, and commit the result")]
    ReadOnlyLock,
    /// The client copies or links those by itself, with no download.
    #[error("it comes from an unpacked mirror")]
    Unpacked,
}

impl From<RemoteError> for SupplyError {
    fn from(error: RemoteError) -> Self {
        Self::Fetch(error.into())
    }
}

pub struct Supplied {
    pub h1: String,
    /// The hashes that the client would add to the lock file. Some may be there already.
    pub hashes: Vec<String>,
    /// Whether those cover every platform, as a registry's checksum file does.
    pub is_complete: bool,
    /// Whether the source gave a hash to check it by.
    pub is_verified: bool,
    pub was_downloaded: bool,
    /// On a mount, an open file keeps the package from being collected before the client has linked to it.
    _executable: Option<File>,
}

pub struct Supplier<'a> {
    pub cache: &'a Cache,
    pub sources: &'a Sources,
    pub release: &'a Release,
    pub progress: &'a dyn Progress,
}

impl Supplier<'_> {
    /// `locked` holds the lock file's hashes for this version, if it has any.
    pub fn supply(&self, wanted: &Wanted, locked: &[String]) -> Result<Supplied, SupplyError> {
        let mut outcome: Result<Supplied, SupplyError> = self.try_supply(wanted, locked);
        for _ in 1..TRIES {
            if matches!(outcome, Err(SupplyError::Inbox(InboxError::Lost(_) | InboxError::Withdrawn))) {
                outcome = self.try_supply(wanted, locked);
            }
        }
        outcome
    }

    fn try_supply(&self, wanted: &Wanted, locked: &[String]) -> Result<Supplied, SupplyError> {
        let stored: Option<Record> = self.cache.record(&wanted.id)?;
        let vouched: Option<Record> = stored.filter(|record| locked.iter().any(|hash| record.has_hash(hash)));
        if let Some(record) = vouched.as_ref().filter(|record| self.has_told_everything(locked, record)) {
            return self.hold(wanted, record, None, false);
        }
        let mut found: Found = match (self.sources.find(wanted), vouched) {
            (Ok(found), _) => found,
            // The source could only have added more hashes, so an outage need not stop a locked project.
            (Err(FetchError::Remote(error)), Some(record)) if error.is_transient() => {
                return self.hold(wanted, &record, None, false);
            }
            (Err(error), _) => return Err(error.into()),
        };
        let (record, was_downloaded) = self.obtain(wanted, &mut found, locked)?;
        self.hold(wanted, &record, found.offer(), was_downloaded)
    }

    /// Whether the source has nothing to add to a lock entry that vouches for this package.
    fn has_told_everything(&self, locked: &[String], record: &Record) -> bool {
        if locked.contains(&record.h1) {
            return true;
        }
        if self.release.locks_listed_hashes() {
            return false;
        }
        if record.checksums.is_empty() {
            // A client locks all of a checksum file or none of it, so several `zh:` are taken for all.
            return locked.iter().filter(|hash| hash.starts_with("zh:")).count() > 1;
        }
        record.checksums.iter().all(|hash| locked.contains(hash))
    }

    fn hold(
        &self,
        wanted: &Wanted,
        record: &Record,
        offer: Option<&Offer>,
        was_downloaded: bool,
    ) -> Result<Supplied, SupplyError> {
        let mut hashes: Vec<String> = vec![record.h1.clone()];
        if let Some(offer) = offer {
            hashes.extend(offer.checksums.iter().cloned());
            if self.release.has_new_installer() {
                hashes.extend(offer.hashes.iter().filter(|hash| record.has_hash(hash)).cloned());
                hashes.extend(offer.digest.map(|digest| digest.zh()));
            }
            if self.release.locks_listed_hashes() {
                hashes.extend(offer.listed.values().flatten().cloned());
            }
        }
        let executable: Option<File> = self.cache.hold(&wanted.id, record)?;
        let is_complete: bool = offer.is_some_and(|offer| !offer.checksums.is_empty());
        let is_verified: bool = offer.is_some_and(Offer::has_hash);
        Ok(Supplied {
            h1: record.h1.clone(),
            hashes,
            is_complete,
            is_verified,
            was_downloaded,
            _executable: executable,
        })
    }

    /// Waits until the store has what the source offers, or until it is this process's turn to download it.
    /// Returns the package, and whether this process did.
    fn obtain(&self, wanted: &Wanted, found: &mut Found, locked: &[String]) -> Result<(Record, bool), SupplyError> {
        let zip: Option<Digest> = zip_digest(found)?;
        if let Some(record) = self.stored(found, zip, locked)? {
            return Ok((record, false));
        }
        let mut connection: Connection = self.cache.connect()?;
        let start: Instant = Instant::now();
        let mut is_silent: bool = true;
        loop {
            let is_busy: bool = matches!(connection.ask(&Request::Claim { id: found.id.clone() })?, Reply::Busy);
            if let Some(record) = self.stored(found, zip, locked)? {
                return Ok((record, false));
            }
            if !is_busy || start.elapsed() > LONGEST_WAIT {
                break;
            }
            if is_silent && start.elapsed() > SILENT_WAIT {
                tracing::info!("waiting for another process that is downloading {}", found.id);
                is_silent = false;
            }
            std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(200)));
        }
        // An offer from the memory has no URL. The source may also have another zip by now, which the store may hold.
        if found.offer().is_some_and(|offer| offer.download.is_none()) {
            *found = self.sources.find_afresh(wanted)?;
            let fresh: Option<Digest> = zip_digest(found)?;
            if fresh != zip {
                self.sources.forget(&wanted.address);
            }
            if let Some(record) = self.stored(found, fresh, locked)? {
                return Ok((record, false));
            }
        }
        Ok((self.deliver(found, locked, &mut connection)?, true))
    }

    /// The stored package, if it came from the zip that the source offers.
    fn stored(&self, found: &Found, zip: Option<Digest>, locked: &[String]) -> Result<Option<Record>, SupplyError> {
        let record: Option<Record> = self.cache.record(&found.id)?.filter(|record| is_offered(record, found, zip));
        record.map(|record| require_locked(record, locked)).transpose()
    }

    /// Sends the zip to the store, and has it published if it passes the checks of `fetch`.
    fn deliver(&self, found: &Found, locked: &[String], connection: &mut Connection) -> Result<Record, SupplyError> {
        let sent: Result<Digest, RemoteError> = match &found.place {
            Place::Remote(http, offer) => {
                remote::download(*http, offer, &found.id.to_string(), connection, self.progress)
            }
            Place::Local(source) => read_zip(&source.path, |bytes| connection.write(bytes)),
        };
        if let Some(failure) = connection.failure.take() {
            return Err(failure.into());
        }
        let zip: Digest = sent?;
        let record: Record = connection.unpack(&found.id)?;
        let offer: Option<&Offer> = found.offer();
        if let Some(offer) = offer {
            offer.check(zip, |hash| record.has_hash(hash))?;
        }
        let record: Record = require_locked(record, locked)?;
        connection.ask(&Request::Publish {
            source: found.name.clone(),
            signing_key: offer.and_then(|offer| offer.signing_key.clone()),
            checksums: offer.map(|offer| offer.checksums.clone()).unwrap_or_default(),
            is_checked: !locked.is_empty() || offer.is_some_and(Offer::has_hash),
        })?;
        Ok(record)
    }
}

fn require_locked(record: Record, locked: &[String]) -> Result<Record, SupplyError> {
    if locked.is_empty() || locked.iter().any(|hash| record.has_hash(hash)) {
        Ok(record)
    } else {
        Err(SupplyError::NotLocked)
    }
}

/// The digest of the source's zip, if that can be known without a download.
fn zip_digest(found: &Found) -> Result<Option<Digest>, SupplyError> {
    match &found.place {
        Place::Remote(_, offer) => Ok(offer.digest),
        Place::Local(source) if source.form == Form::Unpacked => Err(SupplyError::Unpacked),
        Place::Local(source) => Ok(Some(read_zip(&source.path, |_| Ok(()))?)),
    }
}

/// Whether the stored package came from the zip that the source has now.
fn is_offered(record: &Record, found: &Found, zip: Option<Digest>) -> bool {
    let Some(zh) = &record.zh else { return false };
    match (zip, found.offer().map(|offer| offer.hashes.as_slice())) {
        (Some(zip), _) => *zh == zip.zh(),
        (None, Some(hashes @ [_, ..])) => hashes.iter().any(|hash| record.has_hash(hash)),
        // A mirror that lists no hashes leaves only the word of whoever downloaded from it.
        (None, _) => {
            let is_believed: bool = record.origin.is_fetch() || record.origin.uids.contains(&sys::user::uid());
            is_believed && record.origin.source == found.name
        }
    }
}

/// Hashes the zip in a filesystem mirror, and hands each piece of it to `take`.
fn read_zip(path: &Path, mut take: impl FnMut(&[u8]) -> Result<(), String>) -> Result<Digest, RemoteError> {
    let digest =
        File::open(path).and_then(|file| Digest::of_pieces(file, |bytes| take(bytes).map_err(std::io::Error::other)));
    digest.map_err(|error| RemoteError::Other(format!("cannot read {}: {error}", path.display())))
}
