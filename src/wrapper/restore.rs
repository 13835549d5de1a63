//! Any command but `init`, in a working directory that links to shared copies.
//!
//! No mount sees such a command use them. So the wrapper checks them, notes their use, and leaves the client
//! holding their leases. It also brings back one that has gone, so that a saved plan outlives its store.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::call::Call;
use super::client::Program;
use super::copies::Copies;
use super::decide::Reason;
use crate::address::Platform;
use crate::fetch::{self, Demand, Fetch, Report, Sources};
use crate::package::PackageId;
use crate::progress::Progress;
use crate::store::Cause;
use crate::{config, lockfile, sys};

/// A collection that spares nothing recent may take a package before it is held.
const TRIES: usize = 3;

/// Returns what must be kept until this process becomes the client. A failure only warns, and leaves the
/// client to say what it lacks.
pub fn hold_linked(Call { program, workdir, store, progress, .. }: &Call<'_>) -> Option<Copies> {
    let (project, store): (&Path, PathBuf) = (&workdir.project, sys::files::resolve((*store)?).ok()?);
    workdir.links().iter().find(|(_, target)| target.starts_with(&store))?;
    let copies: Copies = Copies::open(Some(&store), project).inspect_err(|error| tracing::warn!("{error:#}")).ok()?;
    let missing: Vec<PackageId> = copies.hold_linked(workdir);
    let lock = (!missing.is_empty()).then(|| lockfile::read(project.join(lockfile::FILE_NAME)).ok()).flatten();
    for demand in lock.into_iter().flat_map(Demand::all_of) {
        let is_its = |id: &&PackageId| id.selector() == demand.to_string();
        if let Some(id) = missing.iter().find(is_its)
            && let Err(error) = fetch::contain(|| fetch_again(program, &copies, id, demand, *progress))
        {
            tracing::warn!("{id} has left the store, and cannot be fetched again: {error:#}");
        }
    }
    copies.pass_on_leases();
    Some(copies)
}

fn fetch_again(
    program: &Program,
    copies: &Copies,
    id: &PackageId,
    demand: Demand,
    progress: &dyn Progress,
) -> Result<()> {
    if let Some(path) = config::streamed_input(program.client_by_name()) {
        bail!("{}; run init", Reason::Stream(path));
    }
    let platform: Platform = id.platform().context("it is no provider")?.parse()?;
    let (demands, platforms): ([Demand; 1], [Platform; 1]) = ([demand], [platform]);
    let sources: Sources = Sources::new(Some(program.client_by_name()), None);
    let cause: Cause = Cause::command(format!("download {id}"));
    let fetch = Fetch { store: copies.store(), sources: &sources, progress, cause };
    for _ in 0..TRIES {
        let Report { failures, .. } = fetch.run(&demands, &platforms)?;
        if let Some((_, error)) = failures.into_iter().next() {
            return Err(error.into());
        }
        if copies.hold(id)?.is_some() {
            return Ok(());
        }
    }
    bail!("each time, a collection took it at once; give `providerfs gc` a --min-idle above 0")
}
