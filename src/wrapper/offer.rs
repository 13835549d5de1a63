//! Which packages the client finds in its private cache. Nothing here changes the project.
//!
//! The packages that the lock file or the hint names are checked first, and downloaded if need be. Some other stored
//! ones are offered unchecked, because the state or a remote module can name any provider. Whichever of those the
//! client takes is checked after it has run, and no provider runs before that.

use std::collections::HashSet;

use super::cache::{Cache, Reserved};
use super::decide::{Inputs, Need, Want};
use super::session::{Offline, Session};
use super::supply::{Supplied, Supplier, SupplyError};
use crate::fetch::{self, Demand, FetchError, Sources, Wanted};
use crate::package::PackageId;
use crate::package::blocks::{Blocked, Rules};
use crate::sys::parallel;
use crate::terraform::address::{Address, Version};
use crate::terraform::config::{Location, Method};

/// The most packages that are offered unchecked. Each costs the wrapper and the client a fraction of a millisecond.
const MOST_UNCHECKED: usize = 64;
/// The most bytes of shared copies that one `init` makes for unchecked packages, which it may not need. Without a
/// mount, a package can be offered only once it has a shared copy.
const COPY_BUDGET: u64 = 256 << 20;

/// A package that may be offered unchecked, and where it is.
type Recent<'a> = (PackageId, &'a Cache);

#[derive(Default)]
pub struct Offer {
    pub checked: Vec<Supplied>,
    pub unchecked: Vec<Reserved>,
    /// The providers that the client must get by itself.
    pub left: Vec<(Address, SupplyError)>,
    /// Set if a source is down, and the checked packages are all that the project is known to need.
    pub offline: Option<Offline>,
}

impl Offer {
    fn has(&self, id: &PackageId) -> bool {
        self.checked.iter().any(|supplied| supplied.wanted.id == *id)
    }
}

pub struct Offerer<'a> {
    pub inputs: &'a Inputs,
    pub rules: &'a Rules,
    pub supplier: Supplier<'a>,
}

impl Offerer<'_> {
    /// Prepares the packages to offer. Fails if the client is sure to take a blocked release.
    pub fn offer(&self, wants: &[Want]) -> Result<Offer, Blocked> {
        let Inputs { init, release, .. } = self.inputs;
        // With a read-only lock file, the client would not record which unchecked packages it took.
        let may_trust: bool = self.supplier.sources.is_some() && !init.readonly;
        let caches = self.supplier.caches.all().filter(|_| may_trust);
        let mut recent: Vec<Recent<'_>> =
            caches.flat_map(|cache| cache.recent().into_iter().map(move |id| (id, cache))).collect();
        let platform: String = release.platform.to_string();
        recent.retain(|(id, _)| id.platform() == Some(&platform));

        let mut offer = Offer::default();
        for (want, outcome) in
            wants.iter().zip(parallel::map(wants, |want| fetch::contain(|| self.prepare(want, &recent))))
        {
            match outcome {
                Ok(Some(supplied)) if offer.has(&supplied.wanted.id) => {}
                Ok(checked) => offer.checked.extend(checked),
                Err(SupplyError::Fetch(FetchError::Blocked(blocked))) => {
                    if want.need == Need::Named && (want.is_locked || self.inputs.is_hint_final()) {
                        return Err(blocked);
                    }
                }
                Err(error) => offer.left.push((want.address.clone(), error)),
            }
        }
        if let Some(sources) = &self.supplier.sources {
            offer.offline = self.way_offline().filter(|way| self.is_outage(*way, sources, wants, &offer));
            if offer.offline.is_none() {
                self.add_unchecked(sources, wants, recent, &mut offer);
            }
        }
        Ok(offer)
    }

    fn prepare(&self, want: &Want, recent: &[Recent<'_>]) -> Result<Option<Supplied>, SupplyError> {
        let Some(wanted) = self.guess(want, recent)? else { return Ok(None) };
        let is_installed: bool = want.is_locked && self.supplier.session.workdir.path_of(&wanted.id).exists();
        if is_installed { self.rules.check(&wanted.id) } else { self.rules.check_install(&wanted.id) }
            .map_err(FetchError::from)?;
        if want.need == Need::Unlikely && self.supplier.caches.find(&wanted.id, |_| true).is_none() {
            return Ok(None);
        }
        let hashes: &[String] = self.inputs.hashes(&wanted.address, &wanted.version);
        match self.supplier.supply(&wanted, hashes)? {
            Some(supplied) if self.inputs.init.readonly && !hashes.contains(&supplied.h1) => {
                Err(SupplyError::ReadOnlyLock)
            }
            supplied => Ok(supplied),
        }
    }

    /// The version that the client will probably choose.
    fn guess(
        &self,
        Want { address, constraint, .. }: &Want,
        recent: &[Recent<'_>],
    ) -> Result<Option<Wanted>, FetchError> {
        let demand = Demand { address: address.clone(), constraint: constraint.clone(), lock: None };
        let chosen: Option<Version> = match &self.supplier.sources {
            Some(sources) => Some(sources.choose(&demand)?),
            None => constraint.exact().cloned(),
        };
        let of = |version: &Version| Wanted::new(address, version, &self.inputs.release.platform);
        let Some(newest) = chosen.as_ref().map(of).transpose()? else { return Ok(None) };
        if self.inputs.hint.is_complete || self.supplier.caches.find(&newest.id, |_| true).is_some() {
            return Ok(Some(newest));
        }
        // An unread module may need an older version, so prefer a stored one that fits to downloading the newest.
        let name: String = address.to_string();
        let stored: Vec<Version> = recent
            .iter()
            .map(|(id, _)| id)
            .filter(|id| id.address() == name)
            .flat_map(|id| id.version()?.parse().ok())
            .collect();
        Ok(Some(constraint.pick(&stored).map_or(Ok(newest), of)?))
    }

    fn way_offline(&self) -> Option<Offline> {
        let session: &Session = self.supplier.session;
        // `XDG_DATA_DIRS` names the implied mirrors. It is joined by colons, and means nothing on macOS.
        if self.inputs.config.methods.is_none()
            && cfg!(target_os = "linux")
            && std::env::join_paths([session.path()]).is_ok()
        {
            return Some(Offline::Mirror);
        }
        // The client records `-plugin-dir` in `plugin_path`, so use that flag only if the user has no record there.
        (!session.workdir.plugin_path().exists()).then_some(Offline::PluginDir)
    }

    /// Whether a source is down and the client should run offline. The client lists versions even when everything is
    /// locked and cached, and runs only once, so the wrapper makes those requests first.
    fn is_outage(&self, way: Offline, sources: &Sources, wants: &[Want], offer: &Offer) -> bool {
        let is_locked = |wanted: &Wanted| !self.inputs.hashes(&wanted.address, &wanted.version).is_empty();
        let locked: Vec<&Wanted> =
            offer.checked.iter().map(|supplied| &supplied.wanted).filter(|one| is_locked(one)).collect();
        let named: Vec<&Address> =
            wants.iter().filter(|want| want.need == Need::Named).map(|want| &want.address).collect();
        let has_all: bool = named.iter().all(|address| locked.iter().any(|wanted| wanted.address == **address));
        if self.inputs.init.upgrade || !has_all {
            return false;
        }
        let ask = |wanted: &&Wanted| fetch::contain(|| sources.require_listed(&wanted.address, &wanted.version));
        let answers: Vec<(&Wanted, Result<(), FetchError>)> =
            locked.iter().copied().zip(parallel::map(&locked, ask)).collect();
        let failures: Vec<(&Wanted, FetchError)> =
            answers.into_iter().filter_map(|(one, answer)| Some((one, answer.err()?))).collect();
        // Say that a remote module has moved from `old.example/a` to `new.example/a`, and the old registry has closed. The lock
        // file still has the old provider, but the client will drop it and pass. `-plugin-dir` would cut it off from the new
        // registry. So a provider that the `.tf` files do not name counts only if going offline loses no working source.
        let is_only_source = |method: &Method| match method.location {
            Location::Network(_) | Location::Oci(_) => true,
            Location::Direct | Location::Directory(_) | Location::Faulty(_) => false,
        };
        let methods: &[Method] = self.inputs.config.methods.as_deref().unwrap_or_default();
        let is_harmless: bool = way == Offline::Mirror || matches!(methods, [method] if is_only_source(method));
        let matters: bool = (is_harmless && failures.len() == locked.len())
            || failures.iter().any(|(wanted, _)| named.contains(&&wanted.address));
        !failures.is_empty() && matters && failures.iter().all(|(_, failure)| failure.is_outage())
    }

    fn add_unchecked(&self, sources: &Sources, wants: &[Want], mut recent: Vec<Recent<'_>>, offer: &mut Offer) {
        let guessed: Vec<String> =
            wants.iter().filter(|want| !want.is_locked).map(|want| want.address.to_string()).collect();
        // Put other versions of the guessed providers first, since a remote module may need an older one.
        recent.sort_by_key(|(id, _)| !guessed.iter().any(|address| address == id.address()));
        let mut budget: u64 = if self.inputs.locked.is_empty() || !guessed.is_empty() { COPY_BUDGET } else { 0 };
        let may_offer = |id: &PackageId| {
            let (Ok(address), Some(Ok(version))) = (id.address().parse::<Address>(), id.version().map(str::parse))
            else {
                return false;
            };
            // A client that is told to trust the cache fails on a package whose `h1:` its lock entry lacks.
            self.inputs.hashes(&address, &version).is_empty()
                && self.inputs.locked_version(&address).is_none_or(|locked| *locked == version)
                && !offer.has(id)
                && !offer.left.iter().any(|(left, _)| *left == address)
                && self.rules.check_install(id).is_ok()
                // A cached package would win over the one in a filesystem mirror.
                && sources.is_remote(&address)
                && !self.supplier.is_vendored(id)
        };
        let mut seen: HashSet<PackageId> = HashSet::new();
        let chosen = recent.into_iter().filter(|(id, _)| may_offer(id) && seen.insert(id.clone())).take(MOST_UNCHECKED);
        offer.unchecked = chosen.filter_map(|(id, cache)| cache.reserve(id, &mut budget)).collect();
    }
}
