//! What follows the client's run: checking what it took on trust, and completing the lock file.
//! The next wrapped command does the same for an `init` whose wrapper was killed.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};

use super::lock;
use super::reconcile::{self, Writer};
use super::session::{Journal, Session};
use super::supply::{Supplied, Supplier};
use crate::fetch::{self, Wanted};
use crate::package::PackageId;
use crate::package::blocks::Rules;
use crate::terraform::address::{Address, Constraint};
use crate::terraform::lockfile::{self, Locked};
use crate::terraform::project::Hint;
use crate::{sys, text};

pub struct Finisher<'a> {
    pub session: &'a Session,
    /// `None` if there is no store.
    pub supplier: Option<Supplier<'a>>,
    pub rules: &'a Rules,
}

/// Leaves the project as a failed `init` does.
pub fn undo(Session { workdir, journal, .. }: &Session) {
    // The client may have installed providers before it failed. Keep the links that the old lock file vouches for.
    let locked: Vec<Locked> = journal.lock.original_entries();
    let is_locked =
        |id: &PackageId| locked.iter().any(|entry| journal.offered.get(id).is_some_and(|h1| entry.hashes.contains(h1)));
    journal.linked.iter().filter(|id| !is_locked(id)).for_each(|id| workdir.unlink(id));
    if let Err(error) = journal.lock.restore(&workdir.project) {
        tracing::warn!("cannot put {} back as it was: {error}", lockfile::FILE_NAME);
    }
}

impl Finisher<'_> {
    fn wanted(&self, entry: &Locked) -> Option<Wanted> {
        Wanted::new(&entry.address, &entry.version, &self.session.journal.release.platform).ok()
    }

    /// The lock file's current entries, and whether it was readable. If not, the client's links give the entries.
    fn entries(&self) -> (Vec<Locked>, bool) {
        let of_link = |id: PackageId| {
            let hashes: Vec<String> = vec![self.session.journal.offered.get(&id)?.clone()];
            let (address, version) = (id.address().parse().ok()?, id.version()?.parse().ok()?);
            Some(Locked { address, version, constraints: Constraint::default(), hashes, unknown_hashes: Vec::new() })
        };
        match lock::entries_in(&self.session.workdir.project) {
            Ok(entries) => (entries, true),
            Err(_) => (self.session.chosen().filter_map(|(id, _)| of_link(id)).collect(), false),
        }
    }

    /// Leaves the lock file and links as the bare client would. `checked` holds the packages checked so far, and on
    /// return those that the client took. An error means that the bare client would have failed, and undoes everything.
    pub fn finish(&self, checked: &mut Vec<Supplied>, is_recovery: bool) -> Result<()> {
        self.try_finish(checked, is_recovery).inspect_err(|_| undo(self.session))
    }

    fn try_finish(&self, checked: &mut Vec<Supplied>, is_recovery: bool) -> Result<()> {
        let Session { workdir, journal, .. } = self.session;
        let Journal { lock, offered, release, .. } = journal;
        let (before, writer): (Vec<Locked>, Writer) = (lock.original_entries(), lock.writer(&workdir.project));
        let (after, is_readable): (Vec<Locked>, bool) = self.entries();
        let chosen: Vec<(&Locked, Wanted)> =
            after.iter().filter_map(|entry| Some((entry, self.wanted(entry)?))).collect();
        let is_chosen = |id: &PackageId| chosen.iter().any(|(_, wanted)| wanted.id == *id);
        checked.retain(|supplied| is_chosen(&supplied.wanted.id));
        journal.linked.iter().filter(|id| is_readable && !is_chosen(id)).for_each(|id| workdir.unlink(id));

        let mut answers: BTreeMap<Address, Vec<String>> = BTreeMap::new();
        let mut completed: Vec<&Address> = Vec::new();
        for (entry, wanted) in &chosen {
            match journal.installed.contains(&wanted.id) {
                true => self.rules.check(&wanted.id)?,
                false => self
                    .rules
                    .check_install(&wanted.id)
                    .inspect_err(|_| _ = std::fs::remove_dir_all(workdir.path_of(&wanted.id)))?,
            }
            let Some(h1) = offered.get(&wanted.id).filter(|_| reconcile::hashes_before(&before, entry).is_empty())
            else {
                continue;
            };
            // Skip an entry that the killed client did not write: the lock file may have been replaced since.
            if is_recovery && entry.hashes != [h1.clone()] {
                continue;
            }
            let supplied: &Supplied =
                self.check(entry, wanted, h1, checked).inspect_err(|_| workdir.unlink(&wanted.id))?;
            ensure!(is_readable || supplied.h1 == *h1, "the source has changed {}; run init again", wanted.id);
            answers.insert(entry.address.clone(), supplied.hashes.clone());
            completed.extend(supplied.is_complete.then_some(&entry.address));
        }

        let constraints = || {
            let hint: Hint = workdir.hint(journal.test_directory.as_deref(), release);
            hint.is_complete.then_some(hint.providers)
        };
        let entries: Vec<Locked> = reconcile::reconcile(&after, writer, &answers, &journal.skipped, constraints);
        if is_readable && entries != after && (!is_recovery || writer == Writer::Wrapper || !answers.is_empty()) {
            let text: String = lockfile::render(release.client.program(), &entries);
            lock::write(&workdir.project, &text).with_context(|| format!("cannot write {}", lockfile::FILE_NAME))?;
        }
        if writer == Writer::Wrapper {
            tracing::info!("added this platform's hashes to {}; review and commit that change", lockfile::FILE_NAME);
        }
        if is_readable && !completed.is_empty() {
            let names: String =
                text::some_of(completed.iter().map(|one| format!("{}/{}", one.namespace, one.name)), 20);
            tracing::info!("checked and locked for every platform, whatever a warning above says: {names}");
        }
        Ok(())
    }

    /// Checks a package that the client took on trust, and relinks to the source's bytes if they differ.
    fn check<'c>(
        &self,
        entry: &Locked,
        wanted: &Wanted,
        h1: &String,
        checked: &'c mut Vec<Supplied>,
    ) -> Result<&'c Supplied> {
        let (id, supplier) = (&wanted.id, self.supplier.as_ref().context("there is no store to check it by")?);
        // If the client locked another `h1:` than the one offered, it hashed a corrupt copy. Try to repair the copy.
        let is_damaged: bool = !entry.hashes.contains(h1) && !supplier.caches.repair(id);
        let known: Option<usize> = checked.iter().position(|supplied| supplied.wanted.id == *id);
        if let Some(supplied) = known.map(|index| checked.swap_remove(index)).filter(|_| !is_damaged) {
            return Ok(checked.push_mut(supplied));
        }
        let supply = || if is_damaged { supplier.supply_privately(wanted) } else { supplier.confirm(wanted) };
        let supplied: Supplied = fetch::contain(supply)
            .map_err(|error| anyhow!("cannot install {id}: {error}"))?
            .with_context(|| format!("cannot check {id} against its source; run init again"))?;
        self.session.offer(id, &supplied.directory)?;
        sys::files::set_link(&self.session.workdir.path_of(id), &self.session.cache().join(id.path()))?;
        Ok(checked.push_mut(supplied))
    }
}
