//! Which modules a command has downloaded or taken from a mirror, for `providerfs stats`.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::store::runs::{Item, Supply};
use crate::store::savings::Miss;
use crate::terraform::project::{self, Installed};

/// The stand-in adds a line to this file in the session for each clone.
const CLONES: &str = "clones.jsonl";

pub(super) fn note_clone(session: &Path, module: &str, item: &Item) -> io::Result<()> {
    let mut file = std::fs::File::options().append(true).create(true).open(session.join(CLONES))?;
    file.write_all((serde_json::to_string(&(module, item))? + "\n").as_bytes())
}

/// Says why a module from this URL has not come through the cache.
pub(super) fn of_uncached(url: &str, is_shallow: bool) -> Supply {
    if url.starts_with("file:") {
        Supply::Local
    } else if super::is_turned_off() {
        Supply::Download(Miss::TurnedOff)
    } else {
        Supply::Download(if is_shallow { Miss::Shallow } else { Miss::NotCacheable })
    }
}

/// A module directory's name, inode and time of change, which differ once a client has installed it again.
type Stamp = (String, u64, i64, i64);

/// The modules of a data directory before the client runs.
pub struct Arrivals {
    data_directory: PathBuf,
    before: HashSet<Stamp>,
}

fn stamps(data_directory: &Path) -> HashSet<Stamp> {
    let entries = data_directory.join("modules").read_dir().into_iter().flatten().flatten();
    let stamp = |entry: std::fs::DirEntry| {
        let found = entry.metadata().ok()?;
        Some((entry.file_name().into_string().ok()?, found.ino(), found.ctime(), found.ctime_nsec()))
    };
    entries.filter_map(stamp).collect()
}

/// A source without its `//subdirectory`. A client downloads each such package once, and copies it for other calls.
fn package_of(source: &str) -> String {
    let (path, query): (&str, &str) = source.split_once('?').unwrap_or((source, ""));
    let (scheme, rest): (&str, &str) = path.split_once("://").unwrap_or(("", path));
    format!("{scheme} {} {query}", rest.split("//").next().unwrap_or(rest))
}

impl Arrivals {
    pub fn watch(data_directory: &Path) -> Self {
        Self { data_directory: data_directory.to_owned(), before: stamps(data_directory) }
    }

    /// The stand-in's clones, and then what the client has downloaded without it. A source can hold a secret, so those
    /// are named by their calls alone.
    pub fn list(&self, session: &Path) -> Vec<Item> {
        let lines: String = std::fs::read_to_string(session.join(CLONES)).unwrap_or_default();
        let new: BTreeSet<String> =
            stamps(&self.data_directory).difference(&self.before).map(|stamp| stamp.0.clone()).collect();
        // A clone that is left to git is noted beforehand, with no size. If it fails, git deletes its directory.
        let has_arrived = |(key, item): &(String, Item)| item.bytes > 0 || new.contains(key);
        let (cloned, mut items): (BTreeSet<String>, Vec<Item>) =
            lines.lines().flat_map(serde_json::from_str::<(String, Item)>).filter(has_arrived).unzip();
        let mut modules: Vec<Installed> = project::installed_modules(&self.data_directory);
        modules.retain(|module| new.contains(&module.key));
        modules.sort_by_key(|module| (!cloned.contains(&module.key), module.key.clone()));
        let mut seen: HashSet<(String, String)> = HashSet::new();
        for Installed { key, source, version, .. } in modules {
            if !seen.insert((package_of(&source), version)) || cloned.contains(&key) {
                continue;
            }
            let is_shallow: bool = source.split(['?', '&']).any(|part| part.starts_with("depth="));
            let supply: Supply = of_uncached(source.trim_start_matches("git::"), is_shallow);
            items.push(Item::new(format!("module.{key}"), supply, 0, Duration::ZERO));
        }
        items
    }
}
