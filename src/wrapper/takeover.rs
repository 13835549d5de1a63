//! Moves a package that the client downloaded itself into the store, so that no later `init` downloads it.

use std::path::Path;

use super::cache::Cache;
use super::supply::Supplier;
use super::{lock, reconcile, workdir};
use crate::control::inbox::{Connection, InboxError, Record, Request};
use crate::fetch::{self, FetchError, Found, Wanted};
use crate::package::PackageId;
use crate::store::{Heartbeat, import};
use crate::sys;
use crate::terraform::lockfile::Locked;

/// Stores the files in `directory`, and links the working directory to the store. On error the files stay in place.
pub fn take_over(supplier: &Supplier<'_>, id: &PackageId, directory: &Path, program: &str) -> Result<(), InboxError> {
    let Supplier { caches, session, .. } = supplier;
    let Some(h1) = workdir::h1_of(id, directory).filter(|_| !supplier.is_vendored(id)) else { return Ok(()) };
    let answer: Option<(Option<String>, bool)> =
        fetch::contain(|| Ok::<_, FetchError>(ask(supplier, id, &h1))).ok().flatten();
    // If the wrapper cannot ask the source, treat the package as private: the client may have used credentials.
    let (zip_id, is_private): (Option<String>, bool) = answer.unwrap_or((None, true));
    let has_all = |record: &Record| {
        let is_known = |zip_id: &String| record.origin.zip_ids_for(sys::user::uid()).any(|known| known == zip_id);
        record.h1 == h1 && zip_id.as_ref().is_none_or(is_known)
    };
    let publish = || {
        let cache: &Cache = caches.home(is_private)?;
        let before: Option<Record> = cache.record(id)?;
        let mut connection: Connection = cache.connect()?;
        let heartbeat: Option<Heartbeat> = cache.claim(id, format!("take over {}", id.path()), before.as_ref())?;
        if cache.record(id)?.as_ref().is_some_and(has_all) {
            return Ok(());
        }
        heartbeat.unwrap_or_default().during(|| {
            import::pack(directory, &mut connection)?;
            let (id, h1, program, zip_id) = (id.clone(), h1.clone(), program.to_owned(), zip_id.clone());
            connection.ask(&Request::Install { id, h1, program, zip_id, is_private }).map(drop)
        })
    };
    let published: Result<(), InboxError> = if caches.find(id, has_all).is_some() { Ok(()) } else { publish() };
    // A uid that may not add to a mount can still link to the same files there.
    let Some((cache, record)) = caches.find(id, |record| record.h1 == h1) else { return published };
    cache.hold(id, &record)?;
    Ok(sys::files::set_link(&session.workdir.path_of(id), &cache.path_of(id))?)
}

/// Returns the source's id for the zip that the client downloaded, and whether the package is private, or `None` if the
/// source cannot be asked. The id lets a later `init` check the files with no download.
///
/// The source may have changed since, so its hash counts only if it matches these files, or the client checked the zip
/// by it. Otherwise the id is empty, and the wrapper downloads the zip when it next needs proof.
fn ask(
    Supplier { sources, session, release, .. }: &Supplier<'_>,
    id: &PackageId,
    h1: &str,
) -> Option<(Option<String>, bool)> {
    let entries: Vec<Locked> = lock::entries_in(&session.workdir.project).ok()?;
    let entry: &Locked = entries.iter().find(|entry| entry.address.to_string() == id.address())?;
    let wanted: Wanted =
        Wanted::new(&entry.address, &entry.version, &release.platform).ok().filter(|one| one.id == *id)?;
    let found: Found = sources.as_ref()?.find(&wanted).ok()?;
    let Some(offer) = found.offer() else { return Some((None, found.is_private())) };
    let before: Vec<Locked> = session.journal.lock.original_entries();
    let is_new = |hash: &str| {
        entry.hashes.iter().any(|own| own == hash)
            && !reconcile::hashes_before(&before, entry).iter().any(|old| old == hash)
    };
    // The client adds an `h1:` to a lock file from another platform only if the zip matches one of its `zh:`.
    let is_all_signed: bool =
        entry.hashes.iter().all(|hash| !hash.starts_with("zh:") || offer.checksums.contains(hash));
    let was_checked = |hash: &String| is_new(hash) || (entry.hashes.contains(hash) && is_new(h1) && is_all_signed);
    let hashes = offer.digest.map(|digest| digest.zh()).into_iter().chain(offer.hashes.iter().cloned());
    // `max` prefers a `zh:`, which identifies the zip itself, to an `h1:`.
    Some((Some(hashes.filter(|hash| hash == h1 || was_checked(hash)).max().unwrap_or_default()), found.is_private()))
}
