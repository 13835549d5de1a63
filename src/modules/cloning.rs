//! Making a module's `.git` directory, with as little as possible from the git host.
//!
//! Whenever the host is asked, it is by the real `git clone` of the real URL, with the mirror as its `--reference`. So the
//! credentials, the `insteadOf` rules, the refs and the errors are those of a bare run, and only the history is spared.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, SystemTime};

use super::anonymous;
use super::git::{self, Git, GitFailure};
use super::refs::Refs;
use super::urls::RepositoryUrl;
use crate::store::git_mirrors::{GitMirror, GitRecord, link_files, size_of_files};
use crate::store::runs::Supply;
use crate::store::savings::Miss;
use crate::store::{self, Heartbeat, Store};
use crate::text::progress::{Progress, Silent};

/// How long a mirror stays private before the host is asked again. It may only have been throttling anonymous callers.
const PRIVATE_FOR: Duration = Duration::from_secs(3600);
const REFERENCE: &str = "reference";
const PACKS: &str = "objects/pack";
const ALTERNATES: &str = "objects/info/alternates";

/// Where a clone's history came from, and the bytes that were downloaded or saved.
pub type History = (Supply, u64);

pub struct Cloner<'a> {
    pub git: &'a Git,
    pub store: &'a Store,
    pub url: &'a RepositoryUrl,
    /// The directory that the client ran `clone` in, from which relative paths in git's settings start.
    pub client_directory: &'a Path,
    /// A directory inside the module's, so that it is on the same filesystem and under the same `includeIf` rules.
    pub scratch: PathBuf,
}

impl Cloner<'_> {
    fn mirror(&self) -> GitMirror {
        self.store.git_mirror(&self.url.name)
    }

    fn clone_path(&self) -> PathBuf {
        self.scratch.join("clone")
    }

    /// The result, which the caller moves into the module's directory.
    pub fn git_directory(&self) -> PathBuf {
        self.clone_path().join(".git")
    }

    /// This process's copy of the mirror.
    fn reference(&self) -> PathBuf {
        self.scratch.join(REFERENCE)
    }

    fn clear_scratch(&self) -> io::Result<()> {
        let _there_may_be_none = std::fs::remove_dir_all(&self.scratch);
        std::fs::create_dir(&self.scratch)
    }

    fn copy_mirror(&self) -> Option<GitRecord> {
        self.clear_scratch().ok()?;
        let record: GitRecord = self.mirror().copy_to(&self.reference())?;
        // Git knows a repository by this directory, which is empty and so is not stored.
        std::fs::create_dir(self.reference().join("refs")).ok().map(|()| record)
    }

    /// `command` is git with any settings that go before `clone`.
    fn run_clone(&self, mut command: Command, flags: &[OsString]) -> Result<(), GitFailure> {
        command.args(["clone", "--quiet", "--no-checkout"]).args(flags);
        git::run(command.args(["--", &self.url.given]).arg(self.clone_path())).map(drop)
    }

    fn git_clone(&self, flags: &[OsString]) -> Result<(), GitFailure> {
        let mut command: Command = self.git.command();
        command.current_dir(self.client_directory);
        self.run_clone(command, flags)
    }

    /// Clones with no request, if the mirror is public and has this commit. Also says whether the commit has the default
    /// branch's attributes, since the same command tells both.
    pub fn clone_from_mirror(&self, commit: &str) -> Option<(History, bool)> {
        self.copy_mirror().filter(|record| record.is_public)?;
        let has_same_attributes: bool =
            self.git.has_default_attributes(&self.reference(), &format!("{commit}^{{commit}}"))?;
        // With this rule the clone records the true origin, and hard-links the mirror's objects.
        // The path is relative, since `-c` ends a key at the first `=`. A rule of the user's can win, and then fails here.
        let mut command: Command = self.git.command();
        command.current_dir(&self.scratch).env("GIT_ALLOW_PROTOCOL", "file");
        command.arg("-c").arg(format!("url.{REFERENCE}.insteadOf={}", self.url.given));
        self.run_clone(command, &[]).ok()?;
        self.mirror().record_use();
        Some(((Supply::Hit, size_of_files(&self.reference())), has_same_attributes))
    }

    /// Clones from the host, and brings the mirror up to date. Fails only as the bare `git clone` would.
    pub fn clone_from_host(&self) -> Result<History, GitFailure> {
        let heartbeat: Heartbeat = self.wait_for_others();
        let first: Miss = if self.mirror().last_use().is_some() { Miss::Damaged } else { Miss::FirstUse };
        let known: Option<GitRecord> = self.copy_mirror();
        let reference: [OsString; 2] = ["--reference".into(), self.reference().into()];
        let flags: &[OsString] = if known.is_some() { &reference } else { &[] };
        self.beating(&heartbeat, || self.git_clone(flags))?;
        let downloaded: u64 = size_of_files(&self.git_directory().join("objects"));
        if known.is_none() {
            let reason: Miss = heartbeat.during(|| self.save()).err().unwrap_or(first);
            return Ok((Supply::Download(reason), downloaded));
        }
        let is_due: bool = known.is_some_and(|record| !record.is_public)
            && self.url.may_be_public
            && self.mirror().is_older(PRIVATE_FOR);
        match heartbeat.during(|| self.leave_reference()) {
            Ok(true) if is_due && heartbeat.during(|| self.save()).is_ok() => {}
            Ok(true) => self.mirror().record_use(),
            Ok(false) => {
                let reason: Miss = heartbeat.during(|| self.save()).err().unwrap_or(Miss::Changed);
                return Ok((Supply::Download(reason), downloaded));
            }
            Err(_) => {
                self.clear_scratch()?;
                self.git_clone(&[])?;
                return Ok((Supply::Download(Miss::Damaged), size_of_files(&self.git_directory().join("objects"))));
            }
        }
        Ok((Supply::Hit, size_of_files(&self.reference())))
    }

    /// Waits while another process asks the host for this repository. The job is named after the mirror's last use, so
    /// that a stalled process holds up nobody once another has got past it.
    fn wait_for_others(&self) -> Heartbeat {
        let last_use: Option<SystemTime> = self.mirror().last_use();
        let claim = self.store.claim(&format!("clone {} after {last_use:?}", self.url.name));
        let outcome =
            claim.and_then(|claim| store::wait_for(claim, "cloning", || self.mirror().last_use() != last_use));
        outcome.ok().flatten().unwrap_or_default()
    }

    /// Runs a clone, and tells those who wait for it of each byte that arrives.
    fn beating<T>(&self, heartbeat: &Heartbeat, clone: impl FnOnce() -> T) -> T {
        let (progress, packs) = (heartbeat.watching(&Silent), self.git_directory().join(PACKS));
        let (stop, stopped) = channel::<()>();
        let watch = move || {
            let (task, mut seen) = (progress.download("", None), 0);
            while stopped.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
                let size: u64 = size_of_files(&packs);
                task.advance(size.saturating_sub(std::mem::replace(&mut seen, size)));
            }
        };
        let _without_it_the_others_stop_waiting = std::thread::Builder::new().spawn(watch);
        let outcome: T = clone();
        drop(stop);
        outcome
    }

    /// Makes the clone independent of the reference. Returns whether the host still has just the mirror's refs.
    fn leave_reference(&self) -> Result<bool, GitFailure> {
        let is_current: bool = Refs::of_clone(self.git, &self.clone_path())? == Some(Refs::read(&self.reference())?);
        if is_current {
            link_files(&self.reference().join(PACKS), &self.git_directory().join(PACKS))?;
        } else {
            // Only what the host's refs lead to is packed, so a commit that has gone from there goes here too.
            self.git.run_in(&self.clone_path(), &["repack", "-a", "-d", "-n", "-q", "--no-write-bitmap-index"])?;
        }
        std::fs::remove_file(self.git_directory().join(ALTERNATES))?;
        Ok(is_current)
    }

    /// Makes the clone the new mirror. An error says why the next clone must download too; this one is whole either way.
    fn save(&self) -> Result<(), Miss> {
        let (own, new): (PathBuf, PathBuf) = (self.git_directory(), self.scratch.join("new"));
        let refs: Option<Refs> = Refs::of_clone(self.git, &self.clone_path()).ok().flatten();
        let refs: Refs = refs.filter(|_| is_all_in_packs(&own)).ok_or(Miss::NotCacheable)?;
        link_files(&own.join(PACKS), &new.join(PACKS)).and_then(|()| refs.write(&new)).or(Err(Miss::NotStored))?;
        let listing: Option<String> = anonymous::list_refs(self.git, &self.clone_path(), self.url);
        let is_public: bool = listing.is_some_and(|listing| refs.are_all_in(&listing));
        self.store.save_git_mirror(&self.url.name, is_public, &new).or(Err(Miss::NotStored))
    }
}

/// Whether a clone's packs hold the whole history. They do not if it is shallow or partial, or has loose or borrowed objects.
fn is_all_in_packs(git_directory: &Path) -> bool {
    let names = |directory: &str| git_directory.join(directory).read_dir().into_iter().flatten().flatten();
    !git_directory.join("shallow").exists()
        && !git_directory.join(ALTERNATES).exists()
        && names("objects").all(|entry| entry.file_name() == "pack" || entry.file_name() == "info")
        && names(PACKS).all(|entry| entry.path().extension().is_none_or(|extension| extension != "promisor"))
}
