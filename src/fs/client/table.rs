//! Maps the thread id in a request to its process's [`Client`].

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Client, Policy};
use crate::fs::error::Reason;
use crate::fs::host::{Blocking, Details, Host, Process};
use crate::fs::ids::{Caller, ProcessId, ThreadId};
use crate::fs::install::{Identity, Install};
use crate::fs::journal::{ClientRecord, Journal, Key};
use crate::fs::quota::Quota;
use crate::store::Generation;

/// How long a cached identity is trusted. A thread id counts from its last use, since the kernel reuses an id only
/// after all the others. A process's details count from their reading, since an exec changes them.
const TRUSTED_FOR: Duration = Duration::from_millis(200);

/// `None` for a caller that the server cannot see.
type Seen = Option<Arc<Client>>;

const MAX_INSTALLS_FOR_EACH_UID: usize = 4096;

pub struct Clients {
    policy: Policy,
    pub install_quota: Quota,
    /// When the mount was made, since boot.
    mounted: Duration,
    journal: Arc<Journal>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Keyed by pid and start time.
    processes: BTreeMap<(ProcessId, Duration), Arc<Client>>,
    /// Keyed by thread and uid. The time is when the entry was last confirmed.
    threads: HashMap<(ThreadId, u32), (Seen, Instant)>,
    /// When `/proc` was last read for any thread of each process.
    identified: HashMap<ProcessId, Instant>,
}

impl Clients {
    pub fn new(policy: Policy, mounted: Duration, journal: Arc<Journal>) -> Self {
        let install_quota = Quota::new(MAX_INSTALLS_FOR_EACH_UID, "installs in progress");
        Self { policy, install_quota, mounted, journal, table: Mutex::default() }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn new_install(&self, identity: Identity) -> Result<Install, Reason> {
        let permit = self.install_quota.take(identity.uid)?;
        Ok(Install::new(identity, permit, Arc::clone(&self.journal)))
    }

    /// Restores a client from the journal. Does not read `/proc`, which could block on this server while it is still
    /// starting. The sweep drops the process if it has ended.
    pub fn restore(&self, record: ClientRecord, mut generation: impl FnMut(u64) -> Arc<Generation>, now: Instant) {
        let listings = record.listings.into_iter().map(|(path, number)| (path, generation(number))).collect();
        let details = Details { name: record.name, ..Details::default() };
        let client: Arc<Client> = self.of_process(Process { id: record.pid, started: record.started, details });
        let mut state = client.state.lock();
        (state.listings, state.last_listed, state.has_started_afresh) =
            (listings, Some(now), record.has_started_afresh);
        state.misses = record.misses.into_iter().map(|path| (path, now)).collect();
    }

    /// What [`Self::identify`] would return, if that is known without reading `/proc`.
    pub fn recall(&self, caller: Caller, now: Instant) -> Option<Seen> {
        if caller.thread == ThreadId::OUTSIDER {
            return Some(None);
        }
        let Table { threads, identified, .. } = &mut *self.table.lock();
        let is_recent = |time: &Instant| now - *time < TRUSTED_FOR;
        let (identity, seen) = threads.get_mut(&(caller.thread, caller.uid)).filter(|(_, seen)| is_recent(seen))?;
        if let Some(client) = identity {
            identified.get(&client.pid).filter(|time| is_recent(time))?;
            *seen = now.max(*seen);
        }
        Some(identity.clone())
    }

    pub fn identify(&self, blocking: Blocking, host: &dyn Host, thread: ThreadId, uid: u32) -> io::Result<Seen> {
        let client: Seen = host.identify(blocking, thread)?.map(|process| self.of_process(process));
        let (now, mut table) = (host.now(), self.table.lock());
        table.identified.extend(client.as_ref().map(|client| (client.pid, now)));
        table.threads.insert((thread, uid), (client.clone(), now));
        Ok(client)
    }

    pub fn of_process(&self, Process { id, started, details }: Process) -> Arc<Client> {
        // The kernel rounds a start time down to a hundredth of a second.
        let predates_mount: bool = started + Duration::from_millis(20) < self.mounted;
        let new = || {
            Arc::new(Client {
                pid: id,
                started,
                journal: Arc::clone(&self.journal),
                trusts_any_cache: Default::default(),
                has_read_only_view: Default::default(),
                predates_mount,
                state: Mutex::default(),
            })
        };
        let client: Arc<Client> = Arc::clone(self.table.lock().processes.entry((id, started)).or_insert_with(new));
        client.state.lock().details = Arc::new(details);
        client
    }

    /// The latest process with this id.
    pub fn with_pid(&self, pid: ProcessId) -> Option<Arc<Client>> {
        let table = self.table.lock();
        table
            .processes
            .range((pid, Duration::ZERO)..=(pid, Duration::MAX))
            .next_back()
            .map(|(_, client)| Arc::clone(client))
    }

    pub fn all(&self) -> Vec<Arc<Client>> {
        self.table.lock().processes.values().cloned().collect()
    }

    /// Forgets the processes that have ended, and those with no state worth keeping.
    pub fn sweep(&self, blocking: Blocking, host: &dyn Host) {
        let now: Instant = host.now();
        let mut table = self.table.lock();
        table.threads.retain(|_, (_, seen)| now - *seen < TRUSTED_FOR);
        table.threads.shrink_to_fit();
        table.identified.retain(|_, time| now - *time < TRUSTED_FOR);
        table.identified.shrink_to_fit();
        // A client that a request still holds may be about to gain an install, so it is left alone.
        let idle = table.processes.iter().filter(|(_, client)| Arc::strong_count(client) == 1);
        let idle: Vec<((ProcessId, Duration), Arc<Client>)> =
            idle.map(|(key, client)| (*key, client.clone())).collect();
        drop(table);
        for (key, client) in idle {
            let is_worth_keeping: bool = client.expire(now) && host.is_alive(blocking, client.pid);
            // A request that began meanwhile has left its thread in the table, which is a third reference.
            if !is_worth_keeping && client.installs().is_empty() {
                let mut table = self.table.lock();
                if Arc::strong_count(&client) == 2 {
                    table.processes.remove(&key);
                    self.journal.remove(&Key::Client(client.pid, client.started));
                }
            }
        }
    }
}
