use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::output;
use super::places::{Directory, StorePlace};
use crate::control::live_mount::{self, Summary};
use crate::store::Store;
use crate::store::runs::{Item, Run, Supply};
use crate::store::savings::{Miss, Savings, Tally};
use crate::{sys, text, wrapper};

/// Show what was saved, and why anything was downloaded
///
/// A hit is a provider or a module that a working directory got with no download. Your latest inits follow the totals.
#[derive(clap::Args)]
pub struct Stats {
    #[command(flatten)]
    directory: Directory,

    /// How many of the latest inits to show [default: 5, or with --json all that are kept]
    #[arg(long, value_name = "N")]
    recent: Option<usize>,

    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Stats {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        // A user with no home has no mount point either, but may have a store.
        let point: PathBuf =
            self.directory.path().ok().and_then(|path| sys::files::resolve(&path).ok()).unwrap_or("/".into());
        let (savings, mut runs): (Savings, Vec<Run>) = gather(store, &point);
        let shown: usize = self.recent.unwrap_or(if self.json { usize::MAX } else { 5 });
        runs.drain(..runs.len().saturating_sub(shown));
        let Savings { providers, modules, not_wrapped, since } = &savings;
        if self.json {
            return output::json(&json!({
                "since": since, "providers": providers, "modules": modules, "not_wrapped": not_wrapped, "recent": runs,
            }));
        }
        match since {
            Some(since) => output::print(format!("Since {since:.0}\n\n")).and_then(|()| print_counts(&savings))?,
            None => {
                tracing::info!("nothing has been counted yet; `providerfs doctor` says whether the wrapper is reached")
            }
        }
        runs.iter().try_for_each(print_run)
    }
}

/// Returns the counts, and this user's runs with the oldest first. `point` is the resolved mount point. Each count is in
/// one store: the mount's, or one of this user's. Another user's store is read through its mount.
pub fn gather(place: &StorePlace, point: &Path) -> (Savings, Vec<Run>) {
    let paths = wrapper::user_stores(Some(point), place.own_path().ok().as_deref()).chain(place.path_to_mount(point));
    let (mut savings, mut runs, mut seen): (Savings, Vec<Run>, BTreeSet<Option<String>>) = Default::default();
    for store in paths.filter(|path| Store::is_at(path)).filter_map(|path| Store::open_own(&path)) {
        if seen.insert(Store::id_at(store.root())) {
            savings.add(&store.savings());
            runs.extend(store.runs());
        }
    }
    let summary: Option<Summary> = live_mount::fresh_summary(point);
    summary.filter(|mount| !seen.contains(&mount.store_id)).inspect(|mount| savings.add(&mount.savings));
    runs.sort_by_key(|run| run.started);
    (savings, runs)
}

fn seconds(milliseconds: u64) -> String {
    format!("{:.1}s", milliseconds as f64 / 1000.0)
}

fn print_counts(Savings { providers, modules, not_wrapped, .. }: &Savings) -> Result<()> {
    let kinds: [(&str, &Tally); 2] = [("providers", providers), ("modules", modules)];
    let totals = kinds.map(|(kind, tally)| {
        let (saved, downloaded) = (text::size(tally.saved_bytes), tally.downloaded());
        let time: String = seconds(tally.download_milliseconds);
        [kind.to_owned(), tally.hits.to_string(), saved, tally.downloads.to_string(), downloaded, time]
    });
    output::table(["", ">HITS", ">SAVED", ">DOWNLOADS", ">DOWNLOADED", ">TIME"], totals)?;
    let mut reasons: Vec<[String; 4]> = Vec::new();
    for (kind, tally) in kinds {
        let mut counts = Vec::from_iter(&tally.reasons);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let row = |(reason, count): (&Miss, &u64)| {
            [kind.to_owned(), count.to_string(), reason.name(), reason.explanation().to_owned()]
        };
        reasons.extend(counts.into_iter().map(row));
    }
    if !reasons.is_empty() {
        output::print("\n").and_then(|()| output::table(["", ">DOWNLOADS", "REASON", "MEANING"], reasons))?;
    }
    if !not_wrapped.is_empty() {
        let rows = not_wrapped.iter().map(|(program, count)| [program.clone(), count.to_string()]);
        output::print("\n").and_then(|()| output::table(["MISSED THE WRAPPER", ">DOWNLOADS"], rows))?;
    }
    Ok(())
}

fn print_run(
    Run { started, milliseconds, directory, command, wrapped, passed, providers, modules }: &Run,
) -> Result<()> {
    let end: String = match (wrapped, passed) {
        (false, _) => "ran without the wrapper".to_owned(),
        (true, true) => format!("passed in {}", seconds(*milliseconds)),
        (true, false) => format!("failed after {}", seconds(*milliseconds)),
    };
    let mut lines: Vec<String> = vec![format!("{}: {command} in {directory} {end}", output::ago(*started))];
    for Item { name, supply, .. } in providers.iter().chain(modules) {
        let what: String = match supply {
            Supply::Hit => "hit".to_owned(),
            Supply::Download(reason) => format!("downloaded ({})", reason.name()),
            Supply::Installed => "already installed".to_owned(),
            Supply::Local => "from a local directory".to_owned(),
        };
        lines.push(format!("  {name}: {what}"));
    }
    output::print(lines.iter().fold("\n".to_owned(), |all, line| all + &text::printable(line) + "\n"))
}
