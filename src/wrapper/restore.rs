//! Repairs a working directory's provider links before any command but `init`.
//!
//! A link can break after `gc`, in another job, or under another home. The wrapper then gets what the lock file names
//! and repairs the link, so a saved plan outlives its store. It also checks and leases the shared copies that the
//! project links to, because no mount sees the client use those.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use super::cache::Cache;
use super::caches::Caches;
use super::call::{Call, Setting};
use super::copies::Copies;
use super::release::Release;
use super::session::Session;
use super::supply::{Supplied, Supplier};
use super::{init, lock, scratch};
use crate::fetch::{self, Wanted};
use crate::package::PackageId;
use crate::sys;
use crate::terraform::lockfile::Locked;

/// Repairs broken links, and only warns on failure. Returns the caches whose leases must be kept until the exec.
pub fn restore(call: &Call<'_>) -> Vec<Caches> {
    let mut held: Vec<Caches> = Vec::new();
    let links = call.workdir.links();
    let entries: Vec<Locked> =
        if links.is_empty() { Vec::new() } else { lock::entries_in(&call.workdir.project).unwrap_or_default() };
    for (id, target) in links {
        // Skip leftover links to versions that are no longer locked.
        let Some(entry) = entries.iter().find(|entry| format!("{}@{}", entry.address, entry.version) == id.selector())
        else {
            continue;
        };
        if !is_sound(call, &id, &target, entry, &mut held)
            && let Err(error) = fetch::contain(|| supply_again(call, &id, entry, &mut held))
        {
            tracing::warn!("{id} has gone from {}, and cannot be restored: {error:#}", target.display());
        }
    }
    held.iter().flat_map(Caches::all).for_each(Cache::pass_on_leases);
    held
}

/// Whether the link leads to the locked package, as far as the wrapper can tell without hashing.
fn is_sound(call: &Call<'_>, id: &PackageId, target: &Path, entry: &Locked, held: &mut Vec<Caches>) -> bool {
    let is_its = |cache: &Cache| cache.path_of(id) == target;
    if !held.iter().flat_map(Caches::all).any(is_its) {
        let Some(cache) = cache_at(call, id, target) else { return call.workdir.path_of(id).exists() };
        held.push(Caches::new(cache, false, &call.workdir.project));
    }
    let Some(cache) = held.iter().flat_map(Caches::all).find(|cache| is_its(cache)) else { return false };
    match cache.record(id) {
        Ok(Some(record)) if entry.hashes.contains(&record.h1) => {
            matches!(cache, Cache::Mount(_)) || cache.hold(id, &record).is_ok()
        }
        // A lock file with no `h1:` for this platform fails the client anyway.
        Ok(Some(record)) => entry.hashes.iter().any(|hash| record.has_hash(hash)),
        _ => false,
    }
}

/// The cache that a link leads into, if it is the mount or one of this user's stores.
fn cache_at(call: &Call<'_>, id: &PackageId, target: &Path) -> Option<Cache> {
    if let Setting::Mount(mount) = &call.setting
        && mount.join(id.path()) == target
    {
        return Some(Cache::Mount(mount.clone()));
    }
    let stores =
        call.store.map(Path::to_owned).into_iter().chain(std::iter::once_with(scratch::private_store).flatten());
    let store = stores.flat_map(|store| sys::files::resolve(&store)).find(|store| target.starts_with(store))?;
    Copies::open(Some(&store), &call.workdir.project).ok().map(Cache::Copies)
}

fn supply_again(call: &Call<'_>, id: &PackageId, entry: &Locked, held: &mut Vec<Caches>) -> Result<()> {
    let Call { workdir, program, .. } = call;
    call.rules().check_install(id)?;
    let _lock: Option<File> = init::lock_workdir(workdir);
    let caches: Caches = if let Setting::Mount(_) = call.setting { call.open_caches() } else { call.open_own_store() }?;
    let release: Release = Release::newest(program.client_by_name());
    let wanted: Wanted = Wanted::new(&entry.address, &entry.version, &id.platform().unwrap_or_default().parse()?)?;
    // Fall back to `TMPDIR`: a read-only working directory works again once its link's target is restored.
    let session: Session = Session::begin(workdir, &workdir.data, false)
        .or_else(|_| Session::begin(workdir, &std::env::temp_dir(), false))?;
    let relink = || -> Result<()> {
        let supplier: Supplier<'_> =
            Supplier::new(call, &caches, call.read_config(release.client).ok().as_ref(), &release, &session);
        let Supplied { directory, is_stored, .. } =
            supplier.supply(&wanted, &entry.hashes)?.context("its source cannot be asked; run init")?;
        match is_stored {
            true => sys::files::set_link(&workdir.path_of(id), &directory)?,
            false if directory.starts_with(session.path()) => workdir.move_in(id, &directory)?,
            // Another command has restored the package meanwhile.
            false => {}
        }
        Ok(())
    };
    let outcome: Result<()> = relink();
    session.end()?;
    held.push(caches);
    outcome
}
