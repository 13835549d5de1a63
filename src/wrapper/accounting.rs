//! Tells the report where each provider of an `init` came from. The wrapper's own downloads are noted as they happen.

use std::sync::Arc;
use std::time::Duration;

use super::decide::{Decision, Inputs, Reason};
use super::lock;
use super::offer::Offer;
use super::report::Report;
use super::session::Session;
use super::supply::SupplyError;
use crate::fetch::Sources;
use crate::package::PackageId;
use crate::store::runs::Supply;
use crate::store::savings::Miss;
use crate::terraform::address::Address;

pub struct Accountant<'a> {
    pub report: &'a Report,
    pub inputs: &'a Inputs,
    pub decision: &'a Decision,
}

impl Accountant<'_> {
    /// Notes what the client has downloaded by itself. `before` has the providers that the project had its own copies of.
    pub fn note_downloads(&self, session: &Session, offer: &Offer, before: &[PackageId]) {
        // With no cache, the client unzips into the working directory.
        let unzipped = session.workdir.unpacked().into_iter().filter(|id| !before.contains(id));
        for id in session.installs().into_iter().map(|(id, _)| id).chain(unzipped) {
            if let Some(reason) = self.why_downloaded(&id, offer) {
                self.report.note_download(&id, reason, 0, Duration::ZERO);
            }
        }
    }

    /// Returns `None` if the client has taken the provider from a directory.
    fn why_downloaded(&self, id: &PackageId, offer: &Offer) -> Option<Miss> {
        let Inputs { init, release, config, .. } = self.inputs;
        let address: Address = id.address().parse().ok()?;
        if init.has_plugin_dir || !Sources::configured(release.client, Arc::clone(config)).is_remote(&address) {
            return None;
        }
        match (self.decision, offer.left.iter().find(|(left, _)| *left == address).map(|(_, cause)| cause)) {
            (_, Some(SupplyError::LocalBuild)) => None,
            (Decision::StandAside(reason), _) => reason.miss(),
            (_, None) => Some(Miss::Unforeseen),
            (_, Some(SupplyError::ReadOnlyLock)) => Some(Miss::ReadonlyLock),
            (_, Some(SupplyError::Store(_))) => Some(Miss::NotStored),
            (_, Some(SupplyError::Fetch(_) | SupplyError::NotLocked)) => Some(Miss::SourceFailed),
        }
    }

    /// Notes the rest of the providers of an `init` that has passed.
    pub fn note_others(&self, Session { workdir, journal, .. }: &Session, offer: &Offer) {
        // Under an earlier release's mount, the wrapper cannot see what the client did.
        if matches!(self.decision, Decision::StandAside(Reason::OldMount(_))) {
            return;
        }
        let (entries, platform) = (lock::entries_in(&workdir.project).unwrap_or_default(), &journal.release.platform);
        for id in entries.iter().flat_map(|entry| PackageId::provider(&entry.address, &entry.version, platform)) {
            match offer.checked.iter().find(|supplied| supplied.wanted.id == id && supplied.is_hit) {
                _ if journal.installed.contains(&id) => self.report.note_provider(&id, Supply::Installed, 0),
                Some(supplied) => self.report.note_provider(&id, Supply::Hit, supplied.zip_size),
                None => self.report.note_provider(&id, Supply::Local, 0),
            }
        }
    }
}
