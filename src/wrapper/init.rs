//! One wrapped `init`, from the first look at the project to the finished lock file.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::arguments::Init;
use super::cache::Cache;
use super::client::Program;
use super::lock::{self, Lock};
use super::plan::{Plan, Planner, Ready};
use super::relay::{self, Ended};
use super::release::Release;
use super::scratch;
use super::supply::Supplier;
use super::workdir::{self, Workdir};
use crate::address::Address;
use crate::blocks::Rules;
use crate::config::{self, CACHE_VARIABLE, Config, Location, MAY_BREAK_VARIABLE};
use crate::fetch::{self, FetchError, Sources};
use crate::lockfile::{self, Locked};
use crate::package::PackageId;
use crate::parallel;
use crate::progress::Progress;
use crate::project::{Project, Requirements};
use crate::sys::child::Forwarder;

/// An `init` whose packages are ready.
struct Prepared<'a> {
    program: &'a Program,
    init: &'a Init,
    release: Release,
    cache: &'a Cache,
    project: Project,
    workdir: Workdir,
    lock: Lock,
    plan: Plan,
    sources: Sources,
    needs_private_cache: bool,
    /// The packages that the wrapper has linked into the working directory.
    linked: Vec<PackageId>,
    /// The providers that the working directory had, and that the lock file trusted, from the start.
    installed: Vec<Address>,
    _turn: File,
}

/// Returns the client's exit status. With `None` or an error, the bare client is still to be run, and
/// the project is as it was found.
pub fn run(
    program: &Program,
    init: &Init,
    arguments: &[OsString],
    cache: &Cache,
    rules: &Rules,
    progress: &dyn Progress,
) -> Result<Option<ExitStatus>> {
    // Not even a bug in the preparation may fail an `init` that the client can do.
    let prepared = panic::catch_unwind(AssertUnwindSafe(|| prepare(program, init, cache, rules, progress)));
    let Some(mut prepared) = prepared.map_err(|_| anyhow!("the wrapper met a bug; please report it"))?? else {
        return Ok(None);
    };
    let forwarder: Forwarder = Forwarder::start().context("cannot forward signals")?;
    let outcome: Result<ExitStatus> = prepared.run(arguments, &forwarder);
    if outcome.is_err() {
        prepared.undo();
    }
    if let Some(copies) = cache.copies().filter(|_| outcome.as_ref().is_ok_and(ExitStatus::success)) {
        copies.take_over(&prepared.workdir, init.directory(), &program.name().to_string());
    }
    prepared.workdir.tidy_or_warn();
    outcome.or_else(|error| forwarder.interruption().ok_or(error)).map(Some)
}

/// Returns `None` if there is nothing for the wrapper to do.
fn prepare<'a>(
    program: &'a Program,
    init: &'a Init,
    cache: &'a Cache,
    rules: &Rules,
    progress: &dyn Progress,
) -> Result<Option<Prepared<'a>>> {
    if let Some(obstacle) = &init.obstacle {
        bail!("{obstacle}");
    }
    ensure!(config::variable("TF_REATTACH_PROVIDERS").is_none(), "TF_REATTACH_PROVIDERS is set");
    let directory: &Path = init.directory();
    if !directory.is_dir() {
        return Ok(None);
    }
    let release: Release = Release::of(program, init)?;
    let project = Project {
        directory: directory.to_owned(),
        data_directory: workdir::data_directory(directory),
        test_directory: init.test_directory.clone().unwrap_or("tests".into()),
        dialect: release.dialect(),
    };
    if project.is_empty() {
        return Ok(None);
    }
    // One retry is what the clients allow themselves, and they make their own attempts afterwards.
    let mut config: Config = Config::load(release.client)?;
    config.retries.get_or_insert(1);
    check_sources(&config, init, &release)?;
    let turn: File = workdir::take_turn(directory)?;
    let workdir: Workdir = Workdir::of(directory)?;
    workdir.tidy().context("cannot clear up after an earlier init")?;
    lockfile::sweep(directory);
    let lock: Lock = Lock::read(directory, release.client)?;

    let overridden: Vec<Address> = if release.skips_overridden() { config.overridden.clone() } else { Vec::new() };
    let is_trusting: bool = config.may_break || release.trusts_any_cache();
    let sources: Sources = Sources::configured(release.client, config, scratch::memory());
    let supplier = Supplier { cache, sources: &sources, release: &release, progress };
    let planner = Planner {
        program,
        init,
        project: &project,
        workdir: &workdir,
        locked: &lock.entries,
        overridden: &overridden,
        rules,
        supplier,
    };
    let plan: Plan = planner.plan()?;
    if let [(address, cause), others @ ..] = plan.left.as_slice() {
        let more: String = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        tracing::warn!("leaving {address}{more} to {}: {cause}", program.name());
    }
    Ok(Some(Prepared {
        program,
        init,
        release,
        cache,
        project,
        workdir,
        lock,
        // Shared copies are no cache that a client may install into.
        needs_private_cache: cache.copies().is_some() || plan.needs_private_cache(is_trusting),
        plan,
        sources,
        linked: Vec::new(),
        installed: Vec::new(),
        _turn: turn,
    }))
}

/// Refuses the settings under which the wrapper could not tell what the client would install or lock.
fn check_sources(config: &Config, init: &Init, release: &Release) -> Result<()> {
    let mut methods = config.methods.iter().flatten();
    let is_relative = |location: &Location| matches!(location, Location::Directory(path) if path.is_relative());
    let has_own_mirror: bool = config.methods.is_none()
        && [Path::new("."), init.directory()].iter().any(|directory| directory.join("terraform.d/plugins").is_dir());
    ensure!(
        init.chdir.is_none() || !(has_own_mirror || methods.clone().any(|method| is_relative(&method.location))),
        "-chdir changes what a filesystem mirror's relative path means"
    );
    ensure!(
        !(release.locks_listed_hashes() && methods.any(|method| method.trusts_all_hashes)),
        "the wrapper does not follow trust_all_hashes"
    );
    Ok(())
}

impl Prepared<'_> {
    fn run(&mut self, arguments: &[OsString], forwarder: &Forwarder) -> Result<ExitStatus> {
        if !self.init.readonly {
            self.lock.amend(&self.plan.ready)?;
        }
        self.link_ahead().context("cannot link the providers into the working directory")?;
        let mut arguments: Vec<OsString> = arguments.to_vec();
        arguments.extend(self.plan.has_upgraded_modules.then(|| "-get=false".into()));
        let mut ended: Ended = self.run_client(&arguments, forwarder)?;
        if ended.could_not_install() && self.plan.ready.iter().filter(|ready| self.mend(ready)).count() > 0 {
            ended = self.run_client(&arguments, forwarder)?;
        }
        if ended.could_not_list_versions() && forwarder.interruption().is_none() && self.is_outage() {
            match self.run_offline(&arguments, forwarder) {
                Ok(second) if !second.could_not_list_versions() => ended = second,
                // The lock file lacks a provider, so the first failure is the one to tell.
                _ => {}
            }
        }
        let mut completed: Vec<String> = Vec::new();
        if ended.status.success() || self.lock.is_rewritten() {
            completed = self.finish()?;
        } else {
            self.undo();
        }
        Ok(ended.print_the_rest(&completed))
    }

    fn run_client(&self, arguments: &[OsString], forwarder: &Forwarder) -> Result<Ended> {
        let mut command: Command = self.program.command(arguments);
        if self.needs_private_cache {
            command.env(CACHE_VARIABLE, self.private_cache()?).env(MAY_BREAK_VARIABLE, "1");
        } else if !self.lock.entries.is_empty() {
            command.env_remove(MAY_BREAK_VARIABLE);
        }
        relay::run(command, forwarder, &self.verified()).context("cannot run it")
    }

    /// Whether the package's shared copy was damaged, and is sound now.
    fn mend(&self, ready: &Ready) -> bool {
        self.cache.copies().is_some_and(|copies| copies.mend(&ready.id))
    }

    /// A provider's name as the client prints it.
    fn name_of(&self, ready: &Ready) -> String {
        let default_host: String = format!("{}/", self.release.client.default_host());
        ready.address.to_string().trim_start_matches(&default_host).to_owned()
    }

    /// The releases that have been checked against a hash, as the client prints them.
    fn verified(&self) -> Vec<String> {
        let verified = self.plan.ready.iter().filter(|ready| ready.is_locked || ready.supplied.is_verified);
        verified.map(|ready| format!("{} v{}", self.name_of(ready), ready.version)).collect()
    }

    fn private_cache(&self) -> Result<PathBuf> {
        let packages = self.plan.ready.iter().map(|ready| (&ready.id, self.cache.root()));
        self.workdir.make_private_cache(packages).context("cannot make a private cache")
    }

    /// A client that finds its link made hashes the package once instead of three times.
    fn link_ahead(&mut self) -> io::Result<()> {
        for entry in self.lock.entries.iter().filter(|_| !self.release.has_new_installer()) {
            let ready = self.plan.ready.iter().find(|ready| ready.address == entry.address);
            let is_left: bool = self.plan.left.iter().any(|(address, _)| *address == entry.address);
            match ready {
                None if !is_left => self.installed.push(entry.address.clone()),
                Some(ready) if self.workdir.has(&ready.id) && entry.hashes.contains(&ready.supplied.h1) => {
                    self.installed.push(entry.address.clone());
                }
                // The client drops unknown hashes only from an entry that it installs itself.
                Some(ready) if ready.is_locked && !self.workdir.has(&ready.id) && entry.unknown_hashes.is_empty() => {
                    self.workdir.link(&ready.id, self.cache.root())?;
                    self.linked.push(ready.id.clone());
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether the project is locked and stored, and only a source that is down keeps the client from using it.
    fn is_outage(&self) -> bool {
        let is_locked: bool = !self.plan.ready.is_empty() && self.plan.ready.iter().all(|ready| ready.is_locked);
        if self.init.upgrade || !is_locked || !self.plan.left.is_empty() {
            return false;
        }
        let Ok(config) = Config::load(self.release.client) else { return false };
        let sources: Sources = Sources::configured(self.release.client, Config { retries: Some(0), ..config }, None);
        let answers = parallel::map(&self.plan.ready, |ready| {
            fetch::contain(|| sources.require_listed(&ready.address, &ready.version))
        });
        let failures: Vec<FetchError> = answers.into_iter().filter_map(Result::err).collect();
        let is_down = |failure: &FetchError| matches!(failure, FetchError::Remote(error) if error.is_transient());
        !failures.is_empty() && failures.iter().all(is_down) && !self.workdir.has_plugin_path()
    }

    /// `-plugin-dir` keeps the client from asking any source. Tidying removes its record of that flag.
    fn run_offline(&self, arguments: &[OsString], forwarder: &Forwarder) -> Result<Ended> {
        tracing::warn!("the providers' source is down, so this init uses the stored ones that the lock file names");
        let mut flag: OsString = "-plugin-dir=".into();
        flag.push(self.private_cache()?);
        let mut command: Command = self.program.command(&[arguments, &[flag]].concat());
        command.env_remove(MAY_BREAK_VARIABLE);
        if self.cache.copies().is_some() {
            // This replaces a plain cache that the user's settings may name.
            command.env(CACHE_VARIABLE, self.private_cache()?);
        }
        Ok(relay::run(command, forwarder, &self.verified())?)
    }

    /// Makes the lock file what the bare client would have left. Returns the providers whose new entries
    /// have been given every platform's hash.
    fn finish(&self) -> Result<Vec<String>> {
        let is_rewritten: bool = self.lock.is_rewritten();
        let mut entries: Vec<Locked> = if is_rewritten || self.lock.is_amended() {
            self.lock.current_entries()?
        } else {
            self.lock.entries.clone()
        };
        let written: Vec<Locked> = entries.clone();
        let mut used: Vec<&Ready> = Vec::new();
        for ready in &self.plan.ready {
            let Some(entry) = lock::entry_for(&mut entries, ready) else {
                // The client has chosen another version, perhaps one that is newer than the list that the guess came from.
                if !ready.is_locked || self.init.upgrade {
                    self.sources.forget(&ready.address);
                }
                if self.linked.contains(&ready.id) {
                    self.workdir.unlink(&ready.id);
                }
                continue;
            };
            if !entry.hashes.contains(&ready.supplied.h1) {
                if ready.is_locked || !self.mend(ready) {
                    self.workdir.unlink(&ready.id);
                    bail!("{} is not what the store recorded; run `providerfs verify --repair`", ready.id);
                }
                // The client has locked the hash of the damage.
                entry.hashes.clear();
            }
            if !ready.is_locked {
                lock::add_hashes(entry, ready);
            }
            used.push(ready);
        }
        if is_rewritten || self.lock.is_amended() {
            self.renew_constraints(&mut entries, is_rewritten);
        }
        if entries != written {
            self.lock.write(&entries)?;
        }
        if self.lock.is_amended() && !is_rewritten {
            tracing::info!("added this platform's hashes to {}; review and commit that change", lockfile::FILE_NAME);
        }
        self.count_hits(&used);
        Ok(used.into_iter().filter(|ready| ready.supplied.is_complete).map(|ready| self.name_of(ready)).collect())
    }

    /// A client that changes a lock file renews the `constraints` of each provider that it installs. It has
    /// not done so for those that were linked ahead, nor for any if it saw no change to write.
    fn renew_constraints(&self, entries: &mut [Locked], is_rewritten: bool) {
        let is_stale = |entry: &Locked| {
            let is_locked =
                |ready: &Ready| ready.is_locked && ready.address == entry.address && ready.version == entry.version;
            let is_skipped: bool = !self.release.has_new_installer() && self.plan.ready.iter().any(is_locked);
            !self.installed.contains(&entry.address) && (is_skipped || !is_rewritten)
        };
        if !entries.iter().any(is_stale) {
            return;
        }
        // The modules are all installed by now. If one cannot be read, the old constraints are the best guess.
        let Ok(Requirements { providers, .. }) = self.project.requirements() else { return };
        for entry in entries.iter_mut().filter(|entry| is_stale(entry)) {
            entry.constraints = providers.get(&entry.address).cloned().unwrap_or_default();
        }
    }

    fn count_hits(&self, used: &[&Ready]) {
        let hits =
            used.iter().filter(|ready| !ready.supplied.was_downloaded && !self.installed.contains(&ready.address));
        self.cache.count_hits(hits.map(|ready| ready.id.clone()).collect());
    }

    fn undo(&self) {
        for id in &self.linked {
            self.workdir.unlink(id);
        }
        if let Err(error) = self.lock.restore() {
            tracing::warn!("{error:#}");
        }
    }
}
