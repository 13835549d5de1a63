//! Holding a mount's connection from outside its own processes, so that it outlives their container.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::handover::Handover;
use super::handover::offers::{self, HOLDER, SUPERVISOR};
use super::listener::Listener;
use super::{MountPoint, State};
use crate::store::Sockets;
use crate::sys;
use crate::sys::mounts::{MountEntry, TableWatch};
use crate::text::units;

/// How often the handover is fetched again, because its lease file changes when the store is replaced.
const RENEW_EVERY: Duration = Duration::from_secs(5);

struct Held {
    handover: Arc<Handover>,
    offer: Listener,
    taken: Instant,
    last_served: Instant,
}

/// Holds the connection of whichever mount is at one point.
pub struct Holder {
    point: MountPoint,
    timeout: Duration,
    watch: TableWatch,
    entry: Option<MountEntry>,
    held: Option<Held>,
    /// The device of the last mount held. That mount is never taken back from another holder, or the two would pass it
    /// back and forth and keep the clients waiting for ever.
    last_device: Option<String>,
    has_warned: bool,
}

/// Holds the connection of the mount at `point` until a stop signal arrives.
pub fn hold(point: &MountPoint, timeout: Duration) -> Result<()> {
    let mut signals = sys::daemon::stop_signals()?;
    let mut holder: Holder = Holder::new(point, timeout)?;
    while signals.pending().next().is_none() {
        holder.tick()?;
        std::thread::sleep(Holder::TICK);
    }
    holder.stop()
}

impl Holder {
    pub const TICK: Duration = Duration::from_millis(100);

    /// `timeout` is how long clients wait while there is no server.
    pub fn new(point: &MountPoint, timeout: Duration) -> Result<Self> {
        let watch: TableWatch = TableWatch::new().context("cannot read the mount table; is /proc mounted?")?;
        let entry: Option<MountEntry> = point.entry()?;
        Ok(Self { point: point.clone(), timeout, watch, entry, held: None, last_device: None, has_warned: false })
    }

    /// The device of the mount that is at the point, if its connection is held.
    pub fn device(&self) -> Option<&str> {
        let device: &str = &self.entry.as_ref()?.device;
        (self.held.as_ref()?.handover.params.device == device).then_some(device)
    }

    /// Whether this is the only holder of the mount's connection.
    #[cfg(feature = "csi")]
    pub fn is_alone(&self) -> bool {
        let entry: Option<&MountEntry> = self.entry.as_ref().filter(|_| self.device().is_some());
        entry.is_some_and(|entry| offers::count(&entry.source, self.point.path(), &entry.device, HOLDER) < 2)
    }

    /// Call this every [`Self::TICK`].
    pub fn tick(&mut self) -> Result<()> {
        if self.watch.changed() {
            self.entry = self.point.entry()?;
        }
        if !self.is_worth_holding() {
            self.held = None;
        }
        if self.device().is_some() && self.held.as_ref().is_some_and(|held| held.taken.elapsed() < RENEW_EVERY) {
            return Ok(());
        }
        match self.take() {
            Ok(Some(new)) => {
                if self.device().is_none() {
                    tracing::info!("holding the connection of {}", self.point);
                }
                self.last_device = Some(new.handover.params.device.clone());
                (self.held, self.has_warned) = (Some(new), false);
            }
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!("cannot hold {}: {error:#}", self.point)
            }
            Ok(None) | Err(_) => {}
        }
        Ok(())
    }

    /// Lets go of the connection, and unmounts if no other process is left to serve or hold the mount.
    pub fn stop(self) -> Result<()> {
        let Self { point, held, .. } = self;
        let handover: Option<Arc<Handover>> = held.map(|Held { handover, offer, .. }| {
            drop(offer);
            handover
        });
        let Some(entry) = point.entry()? else { return Ok(()) };
        let has_detached: bool = match handover.filter(|handover| handover.params.device == entry.device) {
            _ if offers::is_offered(&entry.source, point.path(), &entry.device) => false,
            Some(handover) => !handover.is_claimed() && handover.detach(),
            None => matches!(point.state()?, State::Dead) && point.detach(&entry.device),
        };
        if has_detached {
            tracing::info!("unmounted {point}, which had no server");
        }
        Ok(())
    }

    /// Fetches the handover and offers it in turn. Returns `None` if nobody offers it.
    fn take(&self) -> Result<Option<Held>> {
        let Some(entry) = &self.entry else { return Ok(None) };
        anyhow::ensure!(
            Sockets::are_in_reach(&entry.source),
            "its store {} is out of reach; give this process the store at that path, and the store's owner as its user",
            entry.source.display()
        );
        let ask = |role: &str| offers::take(&entry.source, self.point.path(), &entry.device, role);
        let is_new: bool = self.last_device.as_ref() != Some(&entry.device);
        let Some(handover) = ask(SUPERVISOR).or_else(|| is_new.then(|| ask(HOLDER))?) else { return Ok(None) };
        let handover: Arc<Handover> = Arc::new(handover?);
        let mut offer: Listener = offers::offer(&handover, HOLDER, drop);
        offer.renew()?;
        Ok(Some(Held { handover, offer, taken: Instant::now(), last_served: Instant::now() }))
    }

    /// False if the connection has ended, or has no server and is either unmounted or past the timeout.
    fn is_worth_holding(&mut self) -> bool {
        let is_mounted: bool = self.device().is_some();
        let Some(held) = &mut self.held else { return false };
        if held.handover.is_claimed() {
            held.last_served = Instant::now();
        } else if !is_mounted {
            return false;
        }
        if held.last_served.elapsed() > self.timeout {
            tracing::error!(
                "nobody has taken over {} in {}, so its clients fail from now on; run `providerfs mount`",
                self.point,
                units::write_duration(self.timeout)
            );
            return false;
        }
        !held.handover.has_ended()
    }
}
