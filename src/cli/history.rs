//! `generations`, `diff` and `rollback`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::places::StorePlace;
use super::{output, withdrawal};
use crate::package::Package;
use crate::store::{Cause, Generation, Manifest, Store};
use crate::{sys, text};

/// List the changes to the cache, each with its number
///
/// Each change makes a generation, which is a numbered set of packages. This shows when, by whom and why, the latest first.
#[derive(clap::Args)]
pub struct Generations {
    /// Only the latest N
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,

    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Generations {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let history: Vec<Manifest> = store.open()?.history(self.limit.unwrap_or(usize::MAX))?;
        if self.json {
            let row = |Manifest {
                           number, created, cause: Cause { reason, program, uid, pid }, added, removed, ..
                       }: &Manifest| {
                let added: Vec<&str> = added.iter().map(|package| package.id.path()).collect();
                json!({
                    "number": number, "created": created, "reason": reason, "program": program, "uid": uid, "pid": pid,
                    "added": added, "removed": removed,
                })
            };
            return output::json(&history.iter().map(row).collect::<Vec<Value>>());
        }
        if history.is_empty() {
            tracing::info!("the store has no generations yet");
            return Ok(());
        }
        let row = |Manifest { number, created, cause, added, removed, .. }: Manifest| {
            let (change, user) = (format!("+{} -{}", added.len(), removed.len()), sys::user::name(cause.uid));
            [number.to_string(), output::ago(created), change, user, cause.program, cause.reason]
        };
        output::table([">GENERATION", "MADE", "PACKAGES", "USER", "PROGRAM", "WHY"], history.into_iter().map(row))
    }
}

/// Compare the cache after two of those changes
#[derive(clap::Args)]
pub struct Diff {
    /// The generation to start from; 0 is the empty store
    #[arg(value_name = "A")]
    from: u64,

    /// The generation to end at [default: the current one]
    #[arg(value_name = "B")]
    to: Option<u64>,

    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

/// Returns each package that differs between two generations, labelled `added`, `removed` or `replaced`.
fn differences<'a>(from: &'a Generation, to: &'a Generation) -> Vec<(&'static str, &'a Arc<Package>)> {
    let removed = from.packages.values().filter(|package| !to.packages.contains_key(&package.id));
    let arrived = to.packages.values().filter_map(|package| match from.packages.get(&package.id) {
        None => Some(("added", package)),
        Some(old) => (old.files != package.files).then_some(("replaced", package)),
    });
    let mut all: Vec<(&str, &Arc<Package>)> = removed.map(|package| ("removed", package)).chain(arrived).collect();
    all.sort_by_cached_key(|(_, package)| package.id.sort_key());
    all
}

impl Diff {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let (from, to) =
            (store.generation(self.from)?, self.to.map_or_else(|| store.current(), |to| store.generation(to))?);
        let changes: Vec<(&str, &Arc<Package>)> = differences(&from, &to);
        if self.json {
            return output::json(
                &changes
                    .iter()
                    .map(|(word, package)| output::package_with(package, "change", *word))
                    .collect::<Vec<Value>>(),
            );
        }
        if changes.is_empty() {
            tracing::info!("generations {} and {} hold the same packages", from.number, to.number);
            return Ok(());
        }
        let row = |(word, package): (&str, &Arc<Package>)| {
            [word.to_owned(), package.id.to_string(), text::size(package.size())]
        };
        output::table(["CHANGE", "PACKAGE", ">SIZE"], changes.into_iter().map(row))
    }
}

/// Undo the last change, or go back to a numbered one
#[derive(clap::Args)]
pub struct Rollback {
    /// The generation to go back to [default: the one before the last change, even if that was a rollback]
    #[arg(value_name = "N")]
    number: Option<u64>,
}

impl Rollback {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        ensure!(
            self.number.is_some() || store.current_number()? > 0,
            "the store {} has no change to undo; check --store",
            store.root().display()
        );
        let (before, after) = store.roll_back(self.number)?;
        store.notify_mounts();
        for (word, package) in differences(&before, &after) {
            match word {
                "added" => tracing::info!("restored {}", package.id),
                "removed" => withdrawal::announce(&store, std::slice::from_ref(package)),
                _ => tracing::warn!(
                    "restored other contents of {}; working directories that link to it may need a new `init`",
                    package.id
                ),
            }
        }
        match after.number == before.number {
            true => tracing::info!("generation {} holds those packages already", after.number),
            false => tracing::info!("generation {} is current", after.number),
        }
        Ok(())
    }
}
