//! A wrapped `get`, which installs only modules, and the module cache that it shares with `init`.

use std::io;
use std::process::{Command, ExitStatus};

use anyhow::Result;

use super::call::Call;
use super::init;
use super::session::Session;
use crate::modules::{self, Arrivals, Installs};
use crate::sys::child::Forwarder;

/// Runs the client with the module cache, and reports its modules. If the cache cannot be set up, the client clones as bare.
pub fn run_client(
    call: &Call<'_>,
    session: &Session,
    forwarder: &mut Forwarder,
    mut client: Command,
) -> io::Result<ExitStatus> {
    if let Some(store) = (!modules::is_turned_off()).then(|| call.user_store()).flatten()
        && let Err(error) = Installs::set_up(&mut client, session.path(), &call.workdir.data, store.root())
    {
        tracing::debug!("going on without the module cache: {error}");
    }
    let arrivals: Arrivals = Arrivals::watch(&call.workdir.data);
    let status: io::Result<ExitStatus> = forwarder.run(client);
    call.report.note_modules(arrivals.list(session.path()));
    status
}

/// Returns the client's status, or `None` if the caller should exec the client.
pub fn run(call: &Call<'_>) -> Result<Option<ExitStatus>> {
    init::recover(call, false);
    if !call.workdir.project.is_dir() {
        return Ok(None);
    }
    let mut forwarder: Forwarder = Forwarder::start()?;
    let Ok(session) = Session::begin(&call.workdir, &call.workdir.data, true) else { return Ok(None) };
    let client: Command = super::client_command(&call.program, call.arguments);
    let status: io::Result<ExitStatus> = run_client(call, &session, &mut forwarder, client);
    session.delete().unwrap_or_else(|error| session.warn_of_leftover(&error));
    let outcome: Result<ExitStatus> = status.map_err(|error| call.program.cannot_run(error).into());
    if call.report.has_modules() {
        call.record("get", &outcome);
    }
    outcome.map(Some)
}
