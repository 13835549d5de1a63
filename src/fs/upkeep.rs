//! What happens because time passes or a process ends. None of it runs on a request thread.

use std::time::{Duration, Instant};

use super::host::Blocking;
use super::ids::ThreadId;
use super::install::{Install, Phase};
use super::parts::Parts;

/// How long a running installer goes on seeing a package that it has installed, even if that is withdrawn.
const INSTALL_KEPT_FOR: Duration = Duration::from_secs(600);

/// Discards the installs of exited processes, and wakes lock waiters. Reads `/proc`, but never waits for the store.
pub fn watch_processes(parts: &Parts, blocking: Blocking) {
    let (host, now) = (parts.host(), parts.host().now());
    for client in parts.clients().all() {
        let installs = client.installs();
        let has_ended: bool = !installs.is_empty() && !host.is_alive(blocking, client.pid);
        for install in installs.into_iter().filter(|install| has_ended || has_expired(install, now)) {
            parts.discard(blocking, &client, install);
        }
    }
    // An interrupted OpenTofu sends itself SIGUSR1 in a loop, to break its wait for a lock. The signal seldom reaches
    // the waiting thread, whose call is restarted anyway. It is pending only briefly, so check several times.
    for waiter in parts.locks().waiters() {
        if (0..8).any(|_| host.has_pending_signal(blocking, waiter.thread, libc::SIGUSR1)) {
            parts.locks().end_wait(waiter.request, libc::ECANCELED);
        }
    }
    parts.locks().pass_on(now);
    parts.inodes().walks().sweep(now);
}

fn has_expired(install: &Install, now: Instant) -> bool {
    matches!(install.draft().phase(), Phase::Published { since, .. } if now - *since > INSTALL_KEPT_FOR)
}

/// Drops what has expired, and gives its memory back.
pub fn sweep(parts: &Parts, blocking: Blocking) {
    parts.clients().sweep(blocking, &**parts.host());
    let unfinished: Vec<ThreadId> = parts.inodes().walks().unfinished(parts.host().now());
    for thread in unfinished {
        if matches!(parts.host().process_of(blocking, thread), Ok(None)) {
            parts.inodes().walks().remove(thread);
        }
    }
    parts.view().sweep(blocking, parts.host().now());
    parts.inodes().sweep(&parts.view().current());
    parts.handles().sweep();
    parts.report().sweep(blocking);
    parts.storage().inbox().load_savings();
    parts.storage().blobs().close_descriptors(blocking);
    parts.storage().blobs().sweep_pages(blocking, !parts.has_passthrough());
}
