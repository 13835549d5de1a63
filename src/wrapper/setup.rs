//! What the wrapper changes before the client runs: the private cache, the lock file's missing hashes, and links.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::Command;

use super::arguments::INIT_VARIABLE;
use super::decide::Inputs;
use super::lock::LockBackup;
use super::offer::Offer;
use super::reconcile;
use super::session::{Offline, Session};
use super::supply::Supplied;
use crate::package::PackageId;
use crate::terraform::config::{self, CACHE_VARIABLE, MAY_BREAK_VARIABLE};
use crate::terraform::lockfile::{self, Locked};
use crate::{sys, text};

/// Records the changes in the journal, and then makes them.
pub fn set_up(session: &mut Session, inputs: &Inputs, offer: &Offer) -> io::Result<()> {
    write_journal(session, inputs, offer);
    session.save()?;
    let Session { journal, workdir, .. } = &*session;
    let amended: io::Result<()> = journal.lock.amend(&workdir.project);
    if let Err(error) = &amended {
        tracing::warn!(
            "cannot add this platform's hashes to {}, so the client downloads: {error}",
            lockfile::FILE_NAME
        );
    }
    for Supplied { wanted, directory, h1, .. } in &offer.checked {
        let hashes: &[String] = inputs.hashes(&wanted.address, &wanted.version);
        if amended.is_ok() || hashes.is_empty() || hashes.contains(h1) {
            session.offer(&wanted.id, directory)?;
            if journal.linked.contains(&wanted.id) {
                sys::files::set_link(&workdir.path_of(&wanted.id), directory)?;
            }
        }
    }
    if journal.offline == Some(Offline::Mirror) {
        sys::files::set_link(&session.path().join("terraform/plugins"), &session.cache())?;
    }
    offer.unchecked.iter().try_for_each(|reserved| session.offer(&reserved.id, &reserved.directory))
}

fn write_journal(Session { journal, workdir, .. }: &mut Session, inputs: &Inputs, offer: &Offer) {
    let Inputs { init, release, locked, .. } = inputs;
    (journal.release, journal.test_directory) = (release.clone(), init.test_directory.clone());
    (journal.lock, journal.offline) = (LockBackup::find(&workdir.project), offer.offline);
    journal.offered.extend(offer.checked.iter().map(|supplied| (supplied.wanted.id.clone(), supplied.h1.clone())));
    journal.offered.extend(offer.unchecked.iter().map(|reserved| (reserved.id.clone(), reserved.h1.clone())));
    let ids = locked.iter().flat_map(|entry| PackageId::provider(&entry.address, &entry.version, &release.platform));
    journal.installed = ids.filter(|id| workdir.path_of(id).exists()).collect();
    let mut entries: Vec<Locked> = locked.clone();
    for Supplied { wanted, is_stored, h1, hashes, was_in_workdir, .. } in &offer.checked {
        let is_its = |entry: &&mut Locked| entry.address == wanted.address && entry.version == wanted.version;
        let Some(entry) = entries.iter_mut().find(is_its).filter(|entry| !entry.hashes.is_empty()) else { continue };
        let was_installed: bool = *was_in_workdir && entry.hashes.contains(h1);
        // A client uses the cache only for an entry that has the package's `h1:`.
        if !init.readonly && !was_installed {
            reconcile::add_hashes(entry, hashes);
        }
        // The old installer hashes a package once if its link exists already, and otherwise three times. But it drops
        // unknown hashes only from an entry that it installs, so such an entry is not linked ahead.
        let links_ahead: bool = *is_stored && !was_in_workdir && entry.unknown_hashes.is_empty();
        if !release.has_new_installer && (links_ahead || *was_in_workdir) {
            journal.linked.extend(links_ahead.then(|| wanted.id.clone()));
            journal.skipped.by_wrapped_client.push(wanted.address.to_string());
            journal.skipped.by_bare_client.extend(was_installed.then(|| wanted.address.to_string()));
        }
    }
    journal.lock.amended = (entries != *locked).then(|| lockfile::render(release.client.program(), &entries));
}

/// Points the client at its private cache and tells it to trust the cache. In an outage, also takes it offline.
pub fn point_at_cache(command: &mut Command, session: &Session) {
    let cache: PathBuf = session.cache();
    command.env(CACHE_VARIABLE, &cache).env(MAY_BREAK_VARIABLE, "1");
    let Some(offline) = session.journal.offline else { return };
    tracing::warn!("the providers' source is down, so this init uses the stored ones that the lock file names");
    let (name, first, separator, rest): (&str, OsString, &str, &str) = match offline {
        Offline::Mirror => ("XDG_DATA_DIRS", session.path().into(), ":", config::USUAL_DATA_DIRECTORIES),
        Offline::PluginDir => (INIT_VARIABLE, format!("-plugin-dir={}", text::shell_path(&cache)).into(), " ", ""),
    };
    command
        .env(name, [first, config::path_variable(name).map_or(rest.into(), OsString::from)].join(separator.as_ref()));
}
