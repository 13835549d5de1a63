//! What the server remembers about each calling process.
//!
//! A request names only a thread, and Go moves a goroutine to another thread in the middle of a file. So installs,
//! listings and misses all belong to the process.

mod policy;
mod table;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::host::{Blocking, Details, Host};
use super::ids::ProcessId;
use super::install::Install;
use super::journal::{ClientRecord, Journal, Key, Record};
use super::path::{is_above, is_published};
use super::view::LISTING_GRACE;
use crate::package::{self, PackageId};
use crate::store::Generation;
use crate::text;

pub use policy::{Policy, Program};
pub use table::Clients;

const MISS_LASTS: Duration = Duration::from_secs(10);
const MAX_MISSES: usize = 256;
/// A client installs one package at a time, so only its latest misses matter to the next server.
const RECORDED_MISSES: usize = 4;

pub struct Client {
    pub pid: ProcessId,
    /// The process's start time, since boot.
    pub started: Duration,
    /// Whether the process is a Terraform older than 1.4. Computed on first use.
    pub trusts_any_cache: OnceLock<bool>,
    has_read_only_view: OnceLock<bool>,
    journal: Arc<Journal>,
    /// The process is older than the mount, so it may have written a package's first files somewhere else.
    predates_mount: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    details: Arc<Details>,
    /// The process has listed the root or taken a package's lock, as the clients do before each install.
    has_started_afresh: bool,
    installs: BTreeMap<PackageId, Arc<Install>>,
    /// The directories from the root to the latest listing, each with the generation that it showed. Terraform calls
    /// `lstat` on each entry that it lists, and one `ENOENT` voids its whole scan, so a listed name must still resolve.
    /// A scan goes depth first, so no other directory can still be in use.
    listings: Vec<(Arc<str>, Arc<Generation>)>,
    last_listed: Option<Instant>,
    /// The temporary file of the last download that was counted.
    last_download: Option<PathBuf>,
    /// Packages that the process just found missing, which stay missing for it. With an unpacked mirror a client
    /// deletes a package and treats `EEXIST` from its `mkdir` as fatal, and another process may publish in between.
    misses: Vec<(String, Instant)>,
}

impl Client {
    /// The process's name, executable and working directory, as last read from `/proc`.
    pub fn details(&self) -> Arc<Details> {
        Arc::clone(&self.state.lock().details)
    }

    /// The program's name for display, completed from its executable if the kernel has truncated it.
    pub fn full_name(&self) -> String {
        let details: Arc<Details> = self.details();
        text::uncut_name(details.name.clone(), || details.executable.clone())
    }

    /// Returns whether this download is another than the last.
    pub fn note_download(&self, zip: PathBuf) -> bool {
        self.state.lock().last_download.replace(zip.clone()) != Some(zip)
    }

    /// Whether the process was given the mount read-only, as by a container's `readOnly` volume.
    pub fn has_read_only_view(&self, blocking: Blocking, host: &dyn Host) -> bool {
        *self.has_read_only_view.get_or_init(|| host.has_read_only_view(blocking, self.pid))
    }

    /// Whether the server is sure to see this process's next install from its first file.
    pub fn may_begin_install(&self) -> bool {
        !self.predates_mount || self.state.lock().has_started_afresh
    }

    pub fn install(&self, package: &str) -> Option<Arc<Install>> {
        self.state.lock().installs.get(package).cloned()
    }

    pub fn installs(&self) -> Vec<Arc<Install>> {
        self.state.lock().installs.values().cloned().collect()
    }

    /// Registers an install and returns it, or returns the existing one if another thread of the process won the race.
    pub fn add_install(&self, _: Blocking, install: Install) -> Arc<Install> {
        let install: Arc<Install> =
            Arc::clone(self.state.lock().installs.entry(install.id.clone()).or_insert_with(|| Arc::new(install)));
        install.draft().start_recording();
        install
    }

    /// Removes an install from the process and from the journal. Returns whether it was still registered.
    pub fn remove_install(&self, install: &Arc<Install>) -> bool {
        let is_there = |state: &State| state.installs.get(&install.id).is_some_and(|own| Arc::ptr_eq(own, install));
        // The journal comes first, because the process's next install of this package has the same key there.
        if is_there(&self.state.lock()) {
            install.draft().stop_recording();
        }
        let mut state = self.state.lock();
        is_there(&state) && state.installs.remove(&install.id).is_some()
    }

    /// Writes the client's state to the journal. Installs have records of their own.
    fn record(&self, state: &State) {
        if !self.is_worth_keeping(state) {
            return self.journal.remove(&Key::Client(self.pid, self.started));
        }
        self.journal.put(&Record::Client(ClientRecord {
            pid: self.pid,
            started: self.started,
            name: state.details.name.clone(),
            has_started_afresh: state.has_started_afresh,
            listings: state.listings.iter().map(|(path, generation)| (Arc::clone(path), generation.number)).collect(),
            misses: state.misses.iter().take(RECORDED_MISSES).map(|(path, _)| path.clone()).collect(),
        }));
    }

    fn is_worth_keeping(&self, state: &State) -> bool {
        !state.misses.is_empty() || !state.listings.is_empty() || (self.predates_mount && state.has_started_afresh)
    }

    pub fn note_listing(&self, directory: Arc<str>, generation: Arc<Generation>, now: Instant) {
        let mut state = self.state.lock();
        state.has_started_afresh |= directory.is_empty();
        state.listings.retain(|(listed, _)| is_above(listed, &directory));
        state.listings.push((directory, generation));
        state.last_listed = Some(now);
        self.record(&state);
    }

    /// Whether `path` is directly inside the directory that the process listed last.
    pub fn has_just_listed(&self, path: &str) -> bool {
        self.state.lock().listings.last().is_some_and(|(listed, _)| package::parent(path) == Some(listed))
    }

    /// The generation of the process's nearest listing above `path`, if that generation has the path.
    pub fn generation_listed(&self, path: &str) -> Option<Arc<Generation>> {
        let state = self.state.lock();
        let (_, generation) = state.listings.iter().rfind(|(listed, _)| is_above(listed, path))?;
        is_published(generation, path).then(|| Arc::clone(generation))
    }

    pub fn note_lock(&self, package: &str) {
        self.forget_misses(package);
        let mut state = self.state.lock();
        state.has_started_afresh = true;
        self.record(&state);
    }

    pub fn note_miss(&self, package: &str, now: Instant) {
        let mut state = self.state.lock();
        state.misses.retain(|(missed, _)| missed != package);
        state.misses.truncate(MAX_MISSES - 1);
        state.misses.insert(0, (package.to_owned(), now));
        self.record(&state);
    }

    pub fn has_just_missed(&self, package: &str, now: Instant) -> bool {
        self.state.lock().misses.iter().any(|(missed, when)| missed == package && now - *when < MISS_LASTS)
    }

    /// Forgets the miss of the package at `path`, or the misses of all packages directly inside that directory.
    pub fn forget_misses(&self, path: &str) {
        let mut state = self.state.lock();
        let is_seen = |(missed, _): &mut (String, Instant)| missed == path || package::parent(missed) == Some(path);
        if state.misses.extract_if(.., is_seen).count() > 0 {
            self.record(&state);
        }
    }

    /// Drops expired misses and listings. Returns whether any state is left that must be kept while the process lives.
    fn expire(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        state.misses.retain(|(_, when)| now - *when < MISS_LASTS);
        if state.last_listed.is_some_and(|when| now - when > LISTING_GRACE) {
            state.listings.clear();
        }
        self.record(&state);
        self.is_worth_keeping(&state)
    }
}
