//! What the stand-in does with each of a client's git commands.
//!
//! `clone` is not told the ref, and only a full commit id can do without the host. So if the repository has a public
//! mirror, the clone is postponed until the next command.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::arrivals;
use super::cloning::{Cloner, History};
use super::git::{Git, GitFailure};
use super::installs::{self, Installs, Module, State};
use super::refs::is_full_id;
use super::urls::{self, RepositoryUrl};
use crate::store::Store;
use crate::store::runs::{Item, Supply};

/// Runs one git command, and returns its standard output. Execs the real git where that is all there is to do.
pub fn run(arguments: &[OsString]) -> Result<String, GitFailure> {
    let git: Git = Git::find()?;
    let words: Option<Vec<&str>> = arguments.iter().map(|word| word.to_str()).collect();
    if let (Some(installs), Some(words)) = (Installs::of_environment(), words)
        && let Some(output) = (StandIn { git: &git, installs, started: Instant::now() }).answer(&words)?
    {
        return Ok(output);
    }
    Err(git.command().env_remove(installs::VARIABLE).args(arguments).exec().into())
}

struct StandIn<'a> {
    git: &'a Git,
    installs: Installs,
    started: Instant,
}

/// The ref that a command names, if any.
fn named_ref<'a>(words: &[&'a str]) -> Option<&'a str> {
    match words {
        ["checkout", name] => Some(*name),
        ["rev-parse", "--verify", "--quiet", "--end-of-options", name] => name.strip_suffix("^{commit}"),
        _ => None,
    }
    .filter(|name| !name.starts_with('-'))
}

impl StandIn<'_> {
    /// Returns `None` to leave the command to the real git.
    fn answer(&self, words: &[&str]) -> Result<Option<String>, GitFailure> {
        if let ["clone", flags @ .., url, directory] = words {
            let module: Option<Module> = self.installs.module_at(Path::new(directory));
            let Some(module) = module.filter(|module| module.directory.symlink_metadata().is_err()) else {
                return Ok(None);
            };
            let _then_an_interrupt_is_as_bad_as_bare = module.forget_earlier_install();
            if matches!(flags, [] | ["--"]) && self.begin(&module, url)? {
                return Ok(Some(String::new()));
            }
            self.note(&module, "", arrivals::of_uncached(url, flags.contains(&"--depth")), 0, Duration::ZERO);
            return Ok(None);
        }
        let Some(module) = self.installs.module_at(Path::new(".")) else { return Ok(None) };
        if let Some(State::Postponed { url, client_directory }) = module.state()
            && let Err(failure) = self.resume(&module, &url, &client_directory, named_ref(words))
        {
            return Self::fail(&module, failure, words);
        }
        let commit: Option<&str> = named_ref(words).filter(|name| is_full_id(name));
        match (module.state(), words) {
            (None, _) => Ok(None),
            (Some(State::Failed(failure)), _) => Err(failure).inspect_err(|_| module.abandon()),
            // Clients resolve and check out each ref twice.
            (Some(State::CheckedOut(current)), [command, ..]) if commit == Some(&current) => {
                Ok(Some(if *command == "rev-parse" { current + "\n" } else { String::new() }))
            }
            (_, ["checkout", name]) => {
                self.check_out(&module, &[name])?;
                module.set_state(&commit.map_or(State::Cloned, |commit| State::CheckedOut(commit.to_owned())))?;
                Ok(Some(String::new()))
            }
            // `git submodule` is a shell script, and takes longer than a clone from the mirror.
            (_, ["submodule", "update", ..]) if !self.has_submodules(&module)? => Ok(Some(String::new())),
            _ => Ok(None),
        }
    }

    /// Answers a plain `clone`. Returns `false` to leave it to the real git.
    fn begin(&self, module: &Module, url: &str) -> Result<bool, GitFailure> {
        let (Some(url), Ok(store), Ok(client_directory)) =
            (RepositoryUrl::parse(url), Store::open(&self.installs.store), std::env::current_dir())
        else {
            return Ok(false);
        };
        if url.may_be_public && store.git_mirror(&url.name).record().is_some_and(|record| record.is_public) {
            return Ok(module.begin(&State::Postponed { url: url.given, client_directory }).is_ok());
        }
        if module.begin(&State::Cloned).is_err() {
            return Ok(false);
        }
        // Check out now, as `clone` does. LFS may need the key of `sshkey=`, which the client's `checkout` is not given.
        let cloner: Cloner<'_> = self.cloner(module, &store, &url, &client_directory);
        let cloned = cloner.clone_from_host().and_then(|history| self.take_clone(module, &cloner, history));
        cloned.and_then(|()| self.check_out_default(module)).inspect_err(|_| module.abandon()).map(|()| true)
    }

    /// Makes a postponed clone, for a command that names this ref.
    fn resume(
        &self,
        module: &Module,
        url: &str,
        client_directory: &Path,
        name: Option<&str>,
    ) -> Result<(), GitFailure> {
        let url: RepositoryUrl = RepositoryUrl::parse(url).ok_or(io::Error::from(io::ErrorKind::InvalidData))?;
        let store: Store = Store::open(&self.installs.store).map_err(io::Error::other)?;
        let cloner: Cloner<'_> = self.cloner(module, &store, &url, client_directory);
        let stored =
            name.filter(|name| is_full_id(name)).and_then(|commit| Some((commit, cloner.clone_from_mirror(commit)?)));
        let (history, has_same_attributes): (History, bool) = match stored {
            Some((_, clone)) => clone,
            None => {
                let history: History = cloner.clone_from_host()?;
                (
                    history,
                    name.and_then(|name| self.git.has_default_attributes(&cloner.git_directory(), name)) == Some(true),
                )
            }
        };
        self.take_clone(module, &cloner, history)?;
        // A file that the ref shares with the default branch keeps that branch's line ends and filters. So checking that
        // branch out first can be skipped only if the two have the same attributes.
        if !has_same_attributes {
            self.check_out_default(module)?;
        }
        let Some((commit, _)) = stored else { return Ok(module.set_state(&State::Cloned)?) };
        self.check_out(module, &[commit])?;
        Ok(module.set_state(&State::CheckedOut(commit.to_owned()))?)
    }

    /// Reports that a postponed clone has failed. A client hides an error of `rev-parse` behind "invalid ref", but shows
    /// that of the `checkout` after it.
    fn fail(module: &Module, failure: GitFailure, words: &[&str]) -> Result<Option<String>, GitFailure> {
        let failure = GitFailure { message: urls::without_logins(&failure.message), ..failure };
        if words.first() == Some(&"rev-parse") && module.set_state(&State::Failed(failure.clone())).is_ok() {
            return Ok(Some("HEAD\n".to_owned()));
        }
        module.abandon();
        Err(failure)
    }

    fn note(&self, module: &Module, repository: &str, supply: Supply, bytes: u64, time: Duration) {
        let item: Item = Item::new(format!("module.{}{repository}", module.key), supply, bytes, time);
        let _the_count_is_not_worth_an_error = arrivals::note_clone(&self.installs.session, &module.key, &item);
    }

    fn cloner<'a>(
        &'a self,
        module: &Module,
        store: &'a Store,
        url: &'a RepositoryUrl,
        client_directory: &'a Path,
    ) -> Cloner<'a> {
        Cloner { git: self.git, store, url, client_directory, scratch: module.directory.join(".providerfs-clone") }
    }

    /// Moves a finished clone into the module's directory.
    fn take_clone(&self, module: &Module, cloner: &Cloner<'_>, (supply, bytes): History) -> Result<(), GitFailure> {
        self.note(module, &format!(" ({})", cloner.url.name), supply, bytes, self.started.elapsed());
        module.set_git_directory(&cloner.git_directory())?;
        let _a_client_ignores_what_is_left = std::fs::remove_dir_all(&cloner.scratch);
        Ok(())
    }

    /// Leaves submodules to the client's own command, as `clone` does: they cannot be entered before that has run.
    fn check_out(&self, module: &Module, words: &[&str]) -> Result<(), GitFailure> {
        self.git.run_in(&module.directory, &[&["-c", "submodule.recurse=false", "checkout"], words].concat()).map(drop)
    }

    /// Checks out the default branch, if the host has named one that exists.
    fn check_out_default(&self, module: &Module) -> Result<(), GitFailure> {
        if self.git.run_in(&module.directory, &["rev-parse", "--verify", "--quiet", "HEAD"]).is_err() {
            return Ok(());
        }
        self.check_out(module, &["--force", "--quiet"])
    }

    fn has_submodules(&self, module: &Module) -> Result<bool, GitFailure> {
        const SUBMODULE_MODE: &str = "160000 ";
        let files: String = self.git.run_in(&module.directory, &["ls-files", "--stage"])?;
        Ok(files.lines().any(|line| line.starts_with(SUBMODULE_MODE)))
    }
}
