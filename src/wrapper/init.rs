//! One wrapped `init`: read the inputs, decide, offer the stored packages, run the client once, and check what it took.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::accounting::Accountant;
use super::arguments::{self, Init};
use super::caches::Caches;
use super::call::Call;
use super::decide::{self, Decision, Inputs, Reason};
use super::finish::{self, Finisher};
use super::lock;
use super::offer::{Offer, Offerer};
use super::reconcile::Writer;
use super::release::Release;
use super::session::Session;
use super::supply::{self, Supplied, Supplier, SupplyError};
use super::workdir::{USUAL_NAME, Workdir};
use super::{get, scratch, setup, takeover};
use crate::package::PackageId;
use crate::package::blocks::Rules;
use crate::sys::child::Forwarder;
use crate::terraform::address::Address;
use crate::terraform::config::{self, Config};
use crate::terraform::lockfile::{self, Locked};

/// How long to wait for another `init` with the same lock file or data directory. The other may be stuck at a prompt,
/// so after the timeout both run at once, as bare clients do.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub fn lock_workdir(workdir: &Workdir) -> Option<File> {
    scratch::lock_directories(&[&workdir.project, &workdir.data], LOCK_TIMEOUT, "init in this directory")
}

/// Returns the client's status, or `None` if the caller should exec the client. An error fails the `init`.
pub fn run(call: &Call<'_>, init: Init) -> Result<Option<ExitStatus>> {
    let workdir: &Workdir = &call.workdir;
    let workdir_lock: Option<File> = lock_workdir(workdir);
    recover(call, true);
    if workdir_lock.is_some() {
        lockfile::sweep(&workdir.project)
    } else {
        lock::delete_backup(&workdir.project)
    }

    let cache: Result<Caches, Reason> = call.open_caches();
    let inputs: Inputs = read_inputs(call, init, cache.as_ref().err());
    let decision: Decision = decide::decide(&inputs);
    match &decision {
        Decision::ExecClient => return Ok(None),
        Decision::StandAside(reason) => tracing::warn!("leaving this init to {}: {reason}", call.program.name()),
        Decision::Assist => {}
    }
    // `-from-module` needs an empty project, and ignores a data directory only if it is named `.terraform`.
    let home: PathBuf =
        if inputs.init.copies_a_module { workdir.project.join(USUAL_NAME) } else { workdir.data.clone() };
    // If the wrapper cannot write there, the client cannot install there either, so just exec it.
    let Ok(mut session) = Session::begin(workdir, &home, inputs.hint.has_modules) else { return Ok(None) };
    if std::fs::create_dir(session.cache()).is_err() {
        end(&session);
        return Ok(None);
    }
    let config: Option<&Arc<Config>> = (decision == Decision::Assist).then_some(&inputs.config);
    let run = Run { call, inputs: &inputs, cache: cache.as_ref().ok(), config };
    let outcome: Result<ExitStatus> = run.run(&mut session, &decision);
    end(&session);
    call.record("init", &outcome);
    if let Ok(caches) = cache {
        caches.close(call.report.has_provider_downloads());
    }
    outcome.map(Some)
}

fn read_inputs(call: &Call<'_>, init: Init, cache_fault: Option<&Reason>) -> Inputs {
    let mut faults: Vec<Reason> = Vec::from_iter(cache_fault.cloned());
    let release: Option<Release> = Release::of(&call.program, arguments::chdir(call.arguments));
    faults.extend(release.is_none().then_some(Reason::UnknownClient));
    let release: Release = release.unwrap_or_else(|| Release::newest(call.program.client_by_name()));
    let config = call.read_config(release.client).map_err(|fault| faults.push(fault)).unwrap_or_default();
    let unreadable = |error: lockfile::LockError| faults.push(Reason::UnreadableLock(error.to_string()));
    let locked: Vec<Locked> = lock::entries_in(&call.workdir.project).map_err(unreadable).unwrap_or_default();
    let hint = call.workdir.hint(init.test_directory.as_deref(), &release);
    let reattached = config::variable("TF_REATTACH_PROVIDERS").and_then(|text| serde_json::from_str(&text).ok());
    let reattached: serde_json::Map<String, serde_json::Value> = reattached.unwrap_or_default();
    let unmanaged = reattached.keys().flat_map(|name| Address::parse_on(release.client.default_host(), name)).collect();
    Inputs { has_directory: call.workdir.project.is_dir(), unmanaged, init, release, config, locked, hint, faults }
}

/// Finishes each `init` here whose wrapper was killed. Its downloads are not shared: a checkout can hold a forged
/// session. With `is_init`, hashes that only the wrapper added are undone, since the new `init` may fail.
pub fn recover(call: &Call<'_>, is_init: bool) {
    for session in Session::abandoned(&call.workdir) {
        // An `init` holds this lock already, and sweeps by itself.
        let workdir_lock: Option<File> = if is_init { None } else { lock_workdir(&call.workdir) };
        let release: &Release = &session.journal.release;
        let config: Option<Arc<Config>> = call.read_config(release.client).ok();
        let cache: Option<Caches> = call.open_caches().ok();
        let supplier = cache.as_ref().map(|cache| Supplier::new(call, cache, config.as_ref(), release, &session));
        let finisher = Finisher { session: &session, supplier, rules: &Rules::default() };
        if is_init && session.journal.lock.writer(&call.workdir.project) != Writer::Client {
            finish::undo(&session);
        } else if let Err(error) = finisher.finish(&mut Vec::new(), true) {
            tracing::warn!("an init that was killed here has been undone: {error:#}");
        }
        call.workdir.sweep();
        workdir_lock.iter().for_each(|_| lockfile::sweep(&call.workdir.project));
        end(&session);
    }
}

fn end(session: &Session) {
    session.end().unwrap_or_else(|error| session.warn_of_leftover(&error));
}

struct Run<'a> {
    call: &'a Call<'a>,
    inputs: &'a Inputs,
    cache: Option<&'a Caches>,
    /// `None` when the wrapper leaves this `init` to the client, and asks no source.
    config: Option<&'a Arc<Config>>,
}

impl Run<'_> {
    fn supplier<'s>(&'s self, session: &'s Session) -> Option<Supplier<'s>> {
        self.cache.map(|cache| Supplier::new(self.call, cache, self.config, &self.inputs.release, session))
    }

    fn run(&self, session: &mut Session, decision: &Decision) -> Result<ExitStatus> {
        let (inputs, workdir) = (self.inputs, &self.call.workdir);
        let mut offer = Offer::default();
        if let Some(supplier) = self.supplier(session) {
            offer = Offerer { inputs, rules: &self.call.rules(), supplier }.offer(&decide::wants(inputs, decision))?;
        }
        let mut forwarder: Forwarder = Forwarder::start()?;
        if let Err(error) = setup::set_up(session, inputs, &offer) {
            tracing::warn!("cannot offer the stored providers in {}: {error}", workdir.data.display());
            session.journal.offline = None;
        }
        let mut command: Command = self.call.program.command(self.call.arguments);
        if !matches!(decision, Decision::StandAside(Reason::NoCache | Reason::OldMount(_))) {
            setup::point_at_cache(&mut command, session);
        }
        let unpacked: Vec<PackageId> = workdir.unpacked();
        let status: io::Result<ExitStatus> = get::run_client(self.call, session, &mut forwarder, command);
        let accountant = Accountant { report: &self.call.report, inputs, decision };
        accountant.note_downloads(session, &offer, &unpacked);
        let has_failed: bool = !status.as_ref().is_ok_and(ExitStatus::success)
            && session.journal.lock.writer(&workdir.project) != Writer::Client;
        if has_failed {
            finish::undo(session);
        }
        // Let signals end this process again, since the checks below can take long.
        forwarder.release();
        let status: ExitStatus = status.map_err(|error| self.call.program.cannot_run(error))?;
        if has_failed {
            // The client may have failed on a corrupt shared copy, which only rehashing detects.
            let repair = |supplied: &&Supplied| self.cache.is_some_and(|caches| caches.repair(&supplied.wanted.id));
            if status.code().is_some() && offer.checked.iter().filter(repair).count() > 0 {
                tracing::warn!("run init again");
            }
            return Ok(status);
        }
        let finisher = Finisher { session, supplier: self.supplier(session), rules: &self.call.rules() };
        finisher.finish(&mut offer.checked, false)?;
        accountant.note_others(session, &offer);
        finisher.supplier.inspect(|supplier| self.share(supplier, &offer));
        Ok(status)
    }

    /// Moves what the client downloaded into the store, and warns of each package that is not shared.
    fn share(&self, supplier: &Supplier<'_>, offer: &Offer) {
        for Supplied { wanted, warnings, .. } in &offer.checked {
            warnings.iter().for_each(|warning| tracing::warn!("{}: {warning}", wanted.id));
        }
        let program: String = self.call.program.name().to_string();
        let installs: Vec<(PackageId, PathBuf)> = supplier.session.installs();
        // Share nothing from `-plugin-dir`, which may hold a local build under a release's name.
        for (id, directory) in installs.into_iter().filter(|_| !self.inputs.init.has_plugin_dir) {
            match offer.left.iter().find(|(address, _)| address.to_string() == id.address()) {
                None | Some((_, SupplyError::LocalBuild)) => {}
                Some((_, cause)) => tracing::warn!("leaving {id} to {program}: {cause}"),
            }
            if let Err(refusal) = takeover::take_over(supplier, &id, &directory, &program) {
                tracing::warn!("{id}: {}", supply::why_private(&refusal));
            }
        }
    }
}
