//! What one wrapped command did about each provider and module, for `providerfs stats`. Nothing here can fail the command.

use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::control::inbox::{Connection, Request};
use crate::package::PackageId;
use crate::store::Store;
use crate::store::runs::{self, Item, Run, Supply};
use crate::store::savings::{Miss, Savings};

pub struct Report {
    started: (Timestamp, Instant),
    providers: Mutex<Vec<Item>>,
    modules: Mutex<Vec<Item>>,
}

impl Report {
    pub fn start() -> Self {
        Self { started: (Timestamp::now(), Instant::now()), providers: Mutex::default(), modules: Mutex::default() }
    }

    pub fn note_download(&self, id: &PackageId, reason: Miss, bytes: u64, time: Duration) {
        self.providers.lock().push(Item::new(id.selector(), Supply::Download(reason), bytes, time));
    }

    /// Notes a provider that took no download, unless one has been noted for it.
    pub fn note_provider(&self, id: &PackageId, supply: Supply, bytes: u64) {
        let (mut providers, name) = (self.providers.lock(), id.selector());
        if providers.iter().all(|item| item.name != name) {
            providers.push(Item::new(name, supply, bytes, Duration::ZERO));
        }
    }

    /// Gives the downloads so far another reason, which has only now become known: those of one package, or all.
    pub fn explain(&self, id: Option<&PackageId>, reason: Miss) {
        let is_meant = |item: &&mut Item| id.is_none_or(|id| item.name == id.selector());
        for item in self.providers.lock().iter_mut().filter(is_meant) {
            if let Supply::Download(_) = item.supply {
                item.supply = Supply::Download(reason);
            }
        }
    }

    pub fn has_provider_downloads(&self) -> bool {
        self.providers.lock().iter().any(|item| matches!(item.supply, Supply::Download(_)))
    }

    pub fn note_modules(&self, items: Vec<Item>) {
        self.modules.lock().extend(items);
    }

    pub fn has_modules(&self) -> bool {
        !self.modules.lock().is_empty()
    }

    /// Adds the counts to the mount's, which has the metrics, or else to those of the user's own store.
    pub fn count<'a>(&self, mount: Option<&Path>, own_store: impl FnOnce() -> Option<&'a Store>) {
        let (providers, modules) = (runs::tally(&self.providers.lock()), runs::tally(&self.modules.lock()));
        let savings = Savings { providers, modules, ..Savings::default() };
        if savings == Savings::default() {
            return;
        }
        let request = Request::Count { savings: savings.clone() };
        if mount.is_none_or(|mount| Connection::open(mount).and_then(|inbox| inbox.ask(&request)).is_err()) {
            let _the_disk_may_be_full = own_store().map(|store| store.add_savings(&savings, |_| {}));
        }
    }

    pub fn to_run(&self, directory: String, command: String, passed: bool) -> Run {
        let milliseconds: u64 = self.started.1.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
        let (providers, modules) = (self.providers.lock().clone(), self.modules.lock().clone());
        Run { started: self.started.0, milliseconds, directory, command, wrapped: true, passed, providers, modules }
    }
}
