//! Holding a mount's connection from outside its own processes, so that it outlives their container.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::handover::Handover;
use super::handover::offers::{self, HOLDER, SUPERVISOR};
use super::listener::Listener;
use super::{MountPoint, State};
use crate::sys::mounts::MountEntry;
use crate::{sys, units};

const TICK: Duration = Duration::from_millis(100);
/// The handover is taken again this often, because its leases change with the store.
const RENEW_EVERY: Duration = Duration::from_secs(5);

struct Held {
    handover: Arc<Handover>,
    _offer: Listener,
    taken: Instant,
    last_served: Instant,
}

/// Returns at a stop signal, and then leaves no mount that has lost its processes.
pub fn hold(point: &MountPoint, timeout: Duration) -> Result<()> {
    let mut signals = sys::daemon::stop_signals()?;
    let (mut held, mut has_warned): (Option<Held>, bool) = (None, false);
    while signals.pending().next().is_none() {
        let entry: Option<MountEntry> = point.entry()?;
        held = held.and_then(|held| keep(held, point, entry.as_ref(), timeout));
        let is_fresh = |held: &Held, entry: &MountEntry| {
            held.handover.terms.device == entry.device && held.taken.elapsed() < RENEW_EVERY
        };
        if let Some(entry) = entry.filter(|entry| !held.as_ref().is_some_and(|held| is_fresh(held, entry))) {
            match take(point, &entry) {
                Ok(Some(new)) => {
                    if held.is_none() {
                        tracing::info!("holding the connection of {point}");
                    }
                    (held, has_warned) = (Some(new), false);
                }
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!("cannot hold {point}: {error:#}")
                }
                Ok(None) | Err(_) => {}
            }
        }
        std::thread::sleep(TICK);
    }
    let Some(entry) = point.entry()? else { return Ok(()) };
    let is_supervised: bool = offers::take(&entry.source, point.path(), &entry.device, SUPERVISOR).is_some();
    let has_detached: bool = match held.filter(|held| held.handover.terms.device == entry.device) {
        _ if is_supervised => false,
        Some(held) => !held.handover.is_claimed() && held.handover.detach(),
        None => matches!(point.state()?, State::Dead) && point.detach(&entry.device),
    };
    if has_detached {
        tracing::info!("unmounted {point}, which had no server");
    }
    Ok(())
}

/// `None` if there is no supervisor to take it from.
fn take(point: &MountPoint, entry: &MountEntry) -> Result<Option<Held>> {
    anyhow::ensure!(
        entry.source.join("mounts").read_dir().is_ok(),
        "its store {} is out of reach; give this process the store at that path, and the store's owner as its user",
        entry.source.display()
    );
    let Some(handover) = offers::take(&entry.source, point.path(), &entry.device, SUPERVISOR) else { return Ok(None) };
    let handover: Arc<Handover> = Arc::new(handover?);
    let mut offer: Listener = offers::offer(&handover, HOLDER, drop);
    offer.renew()?;
    Ok(Some(Held { handover, _offer: offer, taken: Instant::now(), last_served: Instant::now() }))
}

/// Lets go of a connection that has ended, and of one whose callers would otherwise wait for ever.
fn keep(mut held: Held, point: &MountPoint, entry: Option<&MountEntry>, timeout: Duration) -> Option<Held> {
    if held.handover.is_claimed() {
        held.last_served = Instant::now();
    } else if entry.is_none_or(|entry| entry.device != held.handover.terms.device) {
        return None;
    }
    if held.last_served.elapsed() > timeout {
        tracing::error!(
            "nobody has taken over {point} in {}, so its clients fail from now on; run `providerfs mount`",
            units::write_duration(timeout)
        );
        return None;
    }
    (!held.handover.has_ended()).then_some(held)
}
