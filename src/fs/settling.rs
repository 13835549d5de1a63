//! How an install ends: as a new generation, as a rewrite that changed nothing, or as nothing.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Fs;
use super::error::{FsError, Reason};
use super::install::Install;
use crate::package::Package;
use crate::store::{Candidate, Cause, Existing, Outcome};

impl Fs {
    /// Publishes a complete install. This waits for the disk, so it must not run on a request thread.
    /// Returns whether it made a generation, which the store's other mounts should then hear of.
    pub fn settle(&self, install: &Arc<Install>) -> Result<bool, FsError> {
        let outcome: Result<(Arc<Package>, bool), Reason> = self.publish(install);
        let is_new: bool = matches!(outcome, Ok((_, true)));
        let settled: Result<(), FsError> = install.settle(outcome.map(|(package, _)| package));
        if settled.is_ok() {
            self.installs.remove(&self.journal, install);
            self.activity
                .count(|counters| *(if is_new { &mut counters.published } else { &mut counters.rewrites }) += 1);
        }
        self.locks.advance();
        settled.map(|()| is_new)
    }

    pub fn notify_other_mounts(&self) {
        self.store.notify_mounts();
    }

    fn publish(&self, install: &Install) -> Result<(Arc<Package>, bool), Reason> {
        let candidate: Candidate = install.candidate()?;
        let executable = candidate.package.executable()?;
        // An executable that is not staged is a published one, which has been checked.
        if let Some(staged) = candidate.blobs.iter().find(|blob| blob.digest == executable.blob) {
            let file: File = staged.open()?;
            let checked = candidate.package.check_executable(&|buffer, offset| file.read_exact_at(buffer, offset));
            checked.map_err(|error| Reason::unreadable(&install.id, error))??;
        }
        let cause: Cause = Cause {
            reason: format!("install {}", install.id),
            program: install.program.clone(),
            uid: install.uid,
            pid: install.owner.pid,
        };
        let (generation, outcomes) =
            self.store.publish(&self.generation(), std::slice::from_ref(&candidate), Existing::Keep, cause)?;
        let package: Arc<Package> = Arc::clone(generation.packages.get(&install.id).unwrap_or(&candidate.package));
        let number: u64 = generation.number;
        self.swap_to(generation);
        match outcomes.into_iter().next() {
            Some(Outcome::Conflict(difference)) => Err(Reason::Differs { id: install.id.clone(), difference }),
            Some(Outcome::Added | Outcome::Replaced) => {
                tracing::info!(
                    "generation {number}: {} (pid {}) installed {}",
                    install.program,
                    install.owner.pid,
                    install.id
                );
                Ok((package, true))
            }
            Some(Outcome::Present) | None => Ok((package, false)),
        }
    }

    pub(super) fn discard(&self, install: &Arc<Install>) {
        self.installs.remove(&self.journal, install);
        if install.abandon() {
            self.activity.count(|counters| counters.discarded += 1);
            let Install { program, owner, id, .. } = &**install;
            tracing::info!("{program} (pid {}) did not complete its install of {id}; nothing was published", owner.pid);
        }
    }

    /// Gives back the space of every unfinished install, before the daemon exits. They stay in the
    /// journal, as failed.
    pub fn abandon_all_installs(&self) {
        for install in self.installs.all() {
            install.abandon();
        }
    }

    pub(super) fn discard_abandoned_installs(&self) {
        self.installs
            .all()
            .iter()
            .filter(|install| !install.owner.is_alive())
            .for_each(|install| self.discard(install));
    }
}
