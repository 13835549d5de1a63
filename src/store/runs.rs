//! The latest runs of the store's owner: each wrapped `init`, each `get` that has installed something, and each download of
//! a bare client on the mount. They name directories, so they are never shown through a mount.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::savings::{Miss, Tally};
use super::{Store, StoreError};

const FILE: &str = "runs.jsonl";
/// The oldest runs make way beyond this size, which holds about 400 with five providers and modules each.
const MAX_SIZE: usize = 256 << 10;
/// The most providers, and the most modules, that one run lists.
const MAX_ITEMS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "result", content = "reason", rename_all = "snake_case")]
pub enum Supply {
    /// It came from the store.
    Hit,
    Download(Miss),
    /// The working directory had it already.
    Installed,
    /// It came from a directory on this machine.
    Local,
}

/// What happened to one provider or module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub name: String,
    #[serde(flatten)]
    pub supply: Supply,
    /// What was downloaded, or what a hit has saved. 0 if that is not known.
    pub bytes: u64,
    pub milliseconds: u64,
}

impl Item {
    pub fn new(name: impl ToString, supply: Supply, bytes: u64, time: Duration) -> Self {
        Self { name: name.to_string(), supply, bytes, milliseconds: time.as_millis().try_into().unwrap_or(u64::MAX) }
    }
}

pub fn tally(items: &[Item]) -> Tally {
    let mut sum: Tally = Tally::default();
    for Item { supply, bytes, milliseconds, .. } in items {
        match supply {
            Supply::Hit => sum.add(&Tally::hit(*bytes)),
            Supply::Download(why) => sum.add(&Tally::download(*why, *bytes, Duration::from_millis(*milliseconds))),
            Supply::Installed | Supply::Local => {}
        }
    }
    sum
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub started: Timestamp,
    pub milliseconds: u64,
    pub directory: String,
    /// Such as `terraform init`, without the other arguments, which can hold secrets. For a bare client, its path.
    pub command: String,
    pub wrapped: bool,
    pub passed: bool,
    pub providers: Vec<Item>,
    pub modules: Vec<Item>,
}

impl Run {
    /// One download by a client that has missed the wrapper. How the rest of its run went is not known.
    pub fn bare(command: String, directory: String, provider: Item) -> Self {
        let (started, providers) = (Timestamp::now(), vec![provider]);
        Self {
            started,
            milliseconds: 0,
            directory,
            command,
            wrapped: false,
            passed: true,
            providers,
            modules: Vec::new(),
        }
    }
}

impl Store {
    /// The oldest first.
    pub fn runs(&self) -> Vec<Run> {
        self.read_notes(FILE).split(|byte| *byte == b'\n').flat_map(serde_json::from_slice).collect()
    }

    pub fn record_run(&self, mut run: Run) -> Result<(), StoreError> {
        run.providers.truncate(MAX_ITEMS);
        run.modules.truncate(MAX_ITEMS);
        let line: Vec<u8> = serde_json::to_vec(&run).unwrap_or_default();
        self.change_notes(FILE, |old| {
            let all: Vec<u8> = [old.trim_ascii_end(), &line].join(&b'\n');
            // The first line may be cut, and is then skipped by readers.
            all.get(all.len().saturating_sub(MAX_SIZE)..).unwrap_or_default().to_vec()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_runs_are_kept_within_a_fixed_size() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(scratch.path()).unwrap();
        let item = Item::new("a\nb", Supply::Download(Miss::FirstUse), 1, Duration::ZERO);
        for milliseconds in 0..40 {
            let (providers, modules, command) = (vec![item.clone(); 999], Vec::new(), String::new());
            let (started, directory) = (Timestamp::now(), String::new());
            store
                .record_run(Run {
                    started,
                    milliseconds,
                    directory,
                    command,
                    wrapped: true,
                    passed: true,
                    providers,
                    modules,
                })
                .unwrap();
        }
        let kept: Vec<u64> = store.runs().iter().map(|run| run.milliseconds).collect();
        assert!(kept.len() > 10 && kept == Vec::from_iter(40 - kept.len() as u64..40), "{kept:?}");
        assert_eq!(scratch.path().join(FILE).metadata().unwrap().len(), MAX_SIZE as u64);
        assert_eq!(store.runs()[0].providers[MAX_ITEMS - 1].supply, item.supply);
    }
}
