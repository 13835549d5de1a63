use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::output;
use super::places::StorePlace;
use crate::control::remembered::Remembered;
use crate::store::{Cause, Collection, Limits, Store};
use crate::terraform::lockfile;
use crate::text::units;
use crate::{text, wrapper};

/// Shrink the store to a size, or drop what is long unused
///
/// The least recently used goes first. `mount --max-size` does the same by itself.
///
/// It never takes what is pinned, open or running, or was added or used within --min-idle. With no
/// limit it only clears abandoned installs, old history and files that nothing needs. If a limit
/// cannot be met, it says what holds the space, and the exit status is still 0. Its last line counts
/// the store's files as blobs, and ends with the size of what is left.
#[derive(clap::Args)]
pub struct Gc {
    /// Bring the store within this size, such as 5G or 5Gi
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    max_size: Option<u64>,

    /// Take whatever has not been used for this long, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    older_than: Option<Duration>,

    /// Spare what was added or used this recently: the working directory of a saved plan links to it
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = units::duration)]
    min_idle: Duration,

    /// Spare what these lock files name; a directory is searched for .terraform.lock.hcl
    #[arg(long, value_name = "PATH", num_args = 1..)]
    keep_lock: Vec<PathBuf>,

    /// How many generations to keep for `rollback`
    #[arg(long, value_name = "N", default_value_t = Limits::GENERATIONS)]
    keep_generations: u64,

    /// Say what would go, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Gc {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let (files, errors) = lockfile::read_all(&self.keep_lock);
        errors.iter().for_each(|error| tracing::error!("{error}"));
        if !errors.is_empty() {
            bail!("nothing was collected, because it is not known what --keep-lock needs");
        }
        let locked =
            files.iter().flat_map(|file| &file.providers).map(|one| format!("{}@{}", one.address, one.version));
        let Self { max_size, older_than, min_idle, keep_generations: generations, dry_run, .. } = self;
        let limits: Limits = Limits { max_size, older_than, min_idle, locked: locked.collect(), generations };
        if !dry_run {
            wrapper::sweep_scratch(min_idle, older_than);
            Remembered::forget_stale(older_than.unwrap_or(Limits::STALE));
        }
        let private: Option<PathBuf> = wrapper::private_store().ok().filter(|path| Store::id_at(path).is_some());
        if let Some(path) = private.filter(|path| store.own_path().ok().as_ref() != Some(path)) {
            let Collection { freed, .. } = Store::open(&path)?.collect(&limits, dry_run, Cause::command("gc"))?;
            tracing::info!(
                "{} {} in {}",
                if dry_run { "would free" } else { "freed" },
                text::size(freed),
                path.display()
            );
        }
        let collection: Collection = store.open()?.collect(&limits, dry_run, Cause::command("gc"))?;

        let Collection { withdrawn, blobs, copies, generations, mirrors, freed, size, held } = &collection;
        let (took, gave): (&str, &str) = if dry_run { ("would collect", "would free") } else { ("collected", "freed") };
        withdrawn.iter().for_each(|package| tracing::info!("{took} {}, {}", package.id, text::size(package.size())));
        mirrors.iter().for_each(|(url, size)| tracing::info!("{took} the git mirror of {url}, {}", text::size(*size)));
        let of_copies: String = match copies {
            0 => String::new(),
            1 => "1 shared copy, ".to_owned(),
            _ => format!("{copies} shared copies, "),
        };
        tracing::info!(
            "{gave} {} ({}, {of_copies}{}), leaving {}",
            text::size(*freed),
            text::count(*blobs, "blob"),
            text::count(*generations, "old generation"),
            text::size(*size)
        );
        let shortfall: Option<String> = max_size.and_then(|limit| collection.shortfall(limit));
        shortfall.as_ref().inspect(|message| tracing::warn!("{message}"));
        if !self.json {
            return Ok(());
        }
        let packages: Vec<Value> = withdrawn.iter().map(|package| output::package(package)).collect();
        let held: Vec<Value> =
            held.iter().map(|one| json!({ "reason": one.reason, "path": one.path, "size": one.size })).collect();
        let mirrors: Vec<Value> = mirrors.iter().map(|(url, size)| json!({ "url": url, "size": size })).collect();
        output::json(&json!({
            "dry_run": dry_run, "packages": packages, "blobs": blobs, "generations": generations, "freed": freed, "size": size,
            "within_limit": shortfall.is_none(), "held": held, "copies": copies, "modules": mirrors,
        }))
    }
}
