//! What the cache has done: hits, and downloads with their reasons. These counts outlive restarts.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Store, StoreError};
use crate::text;

const FILE: &str = "savings.json";
/// The most programs that are counted by name, and the longest name. Any uid that may install can add one.
const MAX_PROGRAMS: usize = 32;
const MAX_NAME: usize = 64;

/// Why something was downloaded. The names are those of `stats --json` and of the metrics, and so never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    FirstUse,
    Changed,
    NoHash,
    Unproven,
    NotStored,
    Damaged,
    Restored,
    Fetched,
    Unforeseen,
    ReadonlyLock,
    SourceFailed,
    NotWrapped,
    NoCache,
    NoStore,
    UnknownClient,
    PipedConfig,
    UnreadableConfig,
    UnreadableLock,
    FromModule,
    StateStore,
    TrustAllHashes,
    Shallow,
    TurnedOff,
    NotCacheable,
    /// A reason of a later release.
    #[serde(other)]
    Other,
}

impl Miss {
    pub fn name(self) -> String {
        serde_json::to_string(&self).unwrap_or_default().replace('"', "")
    }

    /// The cause, and the remedy where there is one.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::FirstUse => "it was not in the store",
            Self::Changed => "the source has something newer or other than what was stored",
            Self::NoHash => "the source gives no hash, and no ETag that matched; commit a lock file",
            Self::Unproven => "it was stored, but not from a zip that could be checked; this happens once",
            Self::NotStored => "the store is full, has other files by that name, or does not let this user add to it",
            Self::Damaged => "the stored package is damaged; run `providerfs verify --repair`",
            Self::Restored => "a working directory linked to a package that had gone; raise --min-idle or --max-size",
            Self::Fetched => "`providerfs fetch` or `providerfs lock` asked for it",
            Self::Unforeseen => {
                "only a module or the state names it, so parallel inits each got it until one had ended; commit a lock file"
            }
            Self::ReadonlyLock => "-lockfile=readonly, and no hash for this platform; run `providerfs lock`",
            Self::SourceFailed => "the wrapper could not use the source, and left it to the client",
            Self::NotWrapped => {
                "the client was started without the wrapper; `providerfs wrap --in-place` on its path mends that"
            }
            Self::NoCache => "the wrapper stood aside: neither TF_PLUGIN_CACHE_DIR nor PROVIDERFS_NO_MOUNT is set",
            Self::NoStore => "the wrapper stood aside: there is no mount, and no store that this user owns",
            Self::UnknownClient => "the wrapper stood aside: the client is not Terraform or OpenTofu 1.0 or later",
            Self::PipedConfig => "the wrapper stood aside: a file of the client's settings is a pipe or a device",
            Self::UnreadableConfig => "the wrapper stood aside: it cannot read the CLI configuration",
            Self::UnreadableLock => "the wrapper stood aside: it cannot read the lock file",
            Self::FromModule => "the wrapper stood aside: init has -from-module",
            Self::StateStore => "the wrapper stood aside: a state_store provider runs during init",
            Self::TrustAllHashes => "the wrapper stood aside: a mirror has trust_all_hashes",
            Self::Shallow => "the module's source has depth=, and such clones are not cached; leave that out",
            Self::TurnedOff => "PROVIDERFS_NO_MODULE_CACHE is set",
            Self::NotCacheable => "the module is an archive, or is otherwise not cloned through the cache",
            Self::Other => "a later release of providerfs gave a reason that this one does not know",
        }
    }
}

/// The counts for one kind of thing. A size or a time counts only where it is known, so not for a client's own download.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub hits: u64,
    /// What the hits would have had to download.
    pub saved_bytes: u64,
    pub downloads: u64,
    pub downloaded_bytes: u64,
    pub download_milliseconds: u64,
    /// The downloads whose size is not known.
    pub unmeasured: u64,
    /// The downloads, by reason.
    pub reasons: BTreeMap<Miss, u64>,
}

fn raise(count: &mut u64, by: u64) {
    *count = count.saturating_add(by);
}

impl Tally {
    pub fn hit(bytes: u64) -> Self {
        Self { hits: 1, saved_bytes: bytes, ..Self::default() }
    }

    pub fn download(reason: Miss, bytes: u64, time: Duration) -> Self {
        Self {
            downloads: 1,
            downloaded_bytes: bytes,
            download_milliseconds: time.as_millis().try_into().unwrap_or(u64::MAX),
            unmeasured: u64::from(bytes == 0),
            reasons: [(reason, 1)].into(),
            ..Self::default()
        }
    }

    /// The size of the downloads, as far as it is known.
    pub fn downloaded(&self) -> String {
        format!("{}{}", if self.unmeasured > 0 { "over " } else { "" }, text::size(self.downloaded_bytes))
    }

    pub fn add(&mut self, other: &Self) {
        raise(&mut self.hits, other.hits);
        raise(&mut self.saved_bytes, other.saved_bytes);
        raise(&mut self.downloads, other.downloads);
        raise(&mut self.downloaded_bytes, other.downloaded_bytes);
        raise(&mut self.download_milliseconds, other.download_milliseconds);
        raise(&mut self.unmeasured, other.unmeasured);
        other.reasons.iter().for_each(|(reason, count)| raise(self.reasons.entry(*reason).or_default(), *count));
    }
}

/// This is also `savings` in `status --json`, which has the providers' counts at its top.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Savings {
    #[serde(flatten)]
    pub providers: Tally,
    pub modules: Tally,
    /// The downloads that are [`Miss::NotWrapped`], by the client's name.
    pub not_wrapped: BTreeMap<String, u64>,
    /// When the first of these was counted.
    pub since: Option<Timestamp>,
}

impl Savings {
    pub fn of_providers(providers: Tally) -> Self {
        Self { providers, ..Self::default() }
    }

    pub fn add(&mut self, other: &Self) {
        self.providers.add(&other.providers);
        self.modules.add(&other.modules);
        for (program, count) in &other.not_wrapped {
            let fits: bool = self.not_wrapped.len() < MAX_PROGRAMS && program.len() <= MAX_NAME;
            let name: &str = if fits || self.not_wrapped.contains_key(program) { program } else { "(others)" };
            raise(self.not_wrapped.entry(name.to_owned()).or_default(), *count);
        }
        self.since = self.since.into_iter().chain(other.since).min();
    }
}

impl Store {
    /// A file that is missing or damaged has no counts.
    pub fn savings(&self) -> Savings {
        serde_json::from_slice(&self.read_notes(FILE)).unwrap_or_default()
    }

    /// Adds to the counts. `take_sums` runs under their lock, so it never gets an older sum after a newer one.
    pub fn add_savings(&self, more: &Savings, take_sums: impl FnOnce(&Savings)) -> Result<(), StoreError> {
        self.change_notes(FILE, |old| {
            let mut sums: Savings = serde_json::from_slice(old).unwrap_or_default();
            sums.add(&Savings { since: Some(Timestamp::now()), ..more.clone() });
            take_sums(&sums);
            serde_json::to_vec(&sums).unwrap_or_default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_bounded_and_survive_writers_at_once_and_damage() {
        let scratch = tempfile::tempdir().unwrap();
        let store = Store::open(scratch.path()).unwrap();
        std::fs::write(scratch.path().join(FILE), "{\"hits\": [".repeat(999)).unwrap();
        let one = |index: usize| Savings {
            not_wrapped: [(format!("terraform{index}"), 1)].into(),
            ..Savings::of_providers(Tally::download(Miss::NotWrapped, u64::MAX, Duration::from_secs(1)))
        };
        crate::sys::parallel::map(&Vec::from_iter(0..100), |index| store.add_savings(&one(*index), |_| {}).unwrap());
        let Savings { providers, not_wrapped, .. } = store.savings();
        assert_eq!((providers.reasons[&Miss::NotWrapped], providers.downloaded_bytes), (100, u64::MAX));
        assert_eq!((not_wrapped.len(), not_wrapped.values().sum::<u64>()), (MAX_PROGRAMS + 1, 100));
        let later: Savings = serde_json::from_str(r#"{"downloads": 2, "reasons": {"new_one": 2}}"#).unwrap();
        assert_eq!(later.providers.reasons, [(Miss::Other, 2)].into());

        std::fs::remove_dir_all(scratch.path()).and_then(|()| std::fs::create_dir(scratch.path())).unwrap();
        assert!(store.add_savings(&later, |_| {}).is_err() && Store::open(scratch.path()).is_ok());
    }
}
