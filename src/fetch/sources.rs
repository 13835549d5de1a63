//! Where a provider comes from, by the rules of the client that will use it.
//!
//! The versions are those of every method that covers the provider, and a package comes from the
//! first method that has it. Any failure but "not found" is final.
//!
//! A configured method has a `Location`. For one provider that becomes a `Site`, and connecting to a site gives an
//! `Endpoint`, which speaks its protocol. The answer is a `Found`, whose `Place` is a remote `Offer` or a local package.
//! `import` calls such a package a `Source`.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::FetchError;
use super::demand::{Demand, LockEntry, Wanted};
use super::endpoint::{Connected, Endpoint, Versions};
use super::found::{Found, Place};
use crate::fetch::remote::{Http, Lookup, Mirror, Registry, RemoteError, Repository};
use crate::package::digest::Digest;
use crate::store::import;
use crate::store::import::Source;
use crate::terraform::address::{Address, Host, OPENTOFU_HOST, Version};
use crate::terraform::config::{self, Client, Config, ConfigError, Location, OciRepository};
use crate::text;

/// Computes each key's value once, however many threads ask at the same moment.
struct Memo<K, V>(Mutex<HashMap<K, Arc<OnceLock<V>>>>);

impl<K: Hash + Eq, V: Clone> Memo<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: K, work: impl FnOnce() -> V) -> V {
        let slot: Arc<OnceLock<V>> = Arc::clone(self.0.lock().entry(key).or_default());
        slot.get_or_init(work).clone()
    }
}

type Listing = Result<Option<Arc<Versions>>, RemoteError>;

/// A method's [`Location`] for one provider.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Site {
    Registry(Host),
    Mirror(String),
    Repository(OciRepository),
    Directory(PathBuf),
}

struct Stock {
    site: Site,
    /// `None` if the site does not have the provider.
    versions: Option<Arc<Versions>>,
}

pub struct Sources {
    /// The client that the user has chosen, if any.
    client: Option<Client>,
    /// A source that replaces every configured method.
    only: Option<Location>,
    configs: Memo<Client, Result<Arc<Config>, ConfigError>>,
    endpoints: Memo<(Client, Site), Connected>,
    versions: Memo<(Site, Address), Listing>,
}

impl Site {
    fn of(location: &Location, address: &Address) -> Result<Self, FetchError> {
        Ok(match location {
            Location::Direct => Self::Registry(address.host.clone()),
            Location::Network(url) => Self::Mirror(url.clone()),
            Location::Directory(path) => Self::Directory(std::path::absolute(path).unwrap_or_else(|_| path.clone())),
            Location::Oci(template) => Self::Repository(
                OciRepository::of(template, address)
                    .map_err(|cause| RemoteError::Other(format!("{cause}; fix the oci_mirror block")))?,
            ),
            Location::Faulty(fault) => return Err(fault.clone().into()),
        })
    }

    fn name(&self) -> String {
        match self {
            Self::Registry(host) => host.to_string(),
            Self::Mirror(url) => Mirror::name(url),
            Self::Repository(repository) => format!("oci://{repository}"),
            Self::Directory(path) => path.display().to_string(),
        }
    }
}

impl Sources {
    pub fn new(client: Option<Client>, only: Option<Location>) -> Self {
        Self { client, only, configs: Memo::new(), endpoints: Memo::new(), versions: Memo::new() }
    }

    /// Uses a configuration that the caller has loaded, and may have changed. Does not log its warnings.
    pub fn configured(client: Client, config: Arc<Config>) -> Self {
        let sources: Self = Self::new(Some(client), None);
        let _stored = sources.configs.get(client, || Ok(config));
        sources
    }

    pub fn client_for(&self, host: &str) -> Client {
        self.client.unwrap_or_else(|| if host == OPENTOFU_HOST { Client::OpenTofu } else { Client::installed() })
    }

    fn config(&self, address: &Address) -> Result<Arc<Config>, ConfigError> {
        let client: Client = self.client_for(address.host.as_str());
        let warn = |config: &Config| config.warnings.iter().for_each(|fault| tracing::warn!("{fault}"));
        self.configs.get(client, || Config::load(client).inspect(warn).map(Arc::new))
    }

    fn endpoint(&self, site: &Site, address: &Address) -> Connected {
        let config: Arc<Config> = self.config(address).map_err(|fault| RemoteError::Other(fault.to_string()))?;
        let client: Client = self.client_for(address.host.as_str());
        self.endpoints.get((client, site.clone()), || {
            Ok(Arc::new(match site {
                Site::Registry(host) => Endpoint::Registry(Registry::discover(&config, client, host)?),
                Site::Mirror(url) => Endpoint::Mirror(Mirror::new(&config, url)?),
                Site::Repository(name) => Endpoint::Repository(Repository::new(&config, name)?),
                Site::Directory(path) => Endpoint::Directory(
                    import::scan_mirror(path).map_err(|error| RemoteError::Other(error.to_string()))?,
                ),
            }))
        })
    }

    /// The places that may have the provider. With no `provider_installation`, its implicit mirrors or its registry.
    fn locations(&self, address: &Address, locks: &[LockEntry]) -> Result<Vec<Location>, FetchError> {
        let config: Arc<Config> = self.config(address)?;
        if let Some(location) = &self.only {
            return Ok(vec![location.clone()]);
        }
        if let Some(methods) = &config.methods {
            let covering = methods.iter().filter(|method| method.covers(address));
            let locations: Vec<Location> = covering.map(|method| method.location.clone()).collect();
            return if locations.is_empty() { Err(FetchError::NoMethod) } else { Ok(locations) };
        }
        // A provider that is in an implicit mirror is not looked up in its registry.
        let projects = locks.iter().map(LockEntry::project).chain(locks.is_empty().then_some(Path::new(".")));
        let mut local: Vec<Location> = Vec::new();
        for path in config::implicit_mirrors(self.client_for(address.host.as_str()), projects) {
            let location = Location::Directory(path);
            local.extend(self.stock(&location, address)?.versions.map(|_| location));
        }
        Ok(if local.is_empty() { vec![Location::Direct] } else { local })
    }

    fn stocks(&self, address: &Address, locks: &[LockEntry]) -> Result<Vec<Stock>, FetchError> {
        self.locations(address, locks)?.iter().map(|location| self.stock(location, address)).collect()
    }

    fn stock(&self, location: &Location, address: &Address) -> Result<Stock, FetchError> {
        let site: Site = Site::of(location, address)?;
        let listing = || -> Listing { Ok(self.list(&site, address)?.map(Arc::new)) };
        Ok(Stock { versions: self.versions.get((site.clone(), address.clone()), listing)?, site })
    }

    /// Asks a site for the provider's versions. A public registry is asked at its usual address while discovery is still
    /// under way, since each `init` waits for both before the client starts. That answer counts only if the two agree.
    fn list(&self, site: &Site, address: &Address) -> Result<Option<Versions>, RemoteError> {
        let config: Option<Arc<Config>> = self.config(address).ok().filter(|_| matches!(site, Site::Registry(_)));
        let client: Client = self.client_for(address.host.as_str());
        let presumed: Option<Registry> = config.and_then(|config| Registry::presumed(&config, client, &address.host));
        std::thread::scope(|scope| {
            let ask =
                |usual| std::thread::Builder::new().spawn_scoped(scope, move || Registry::versions(usual, address));
            let early = presumed.as_ref().and_then(|usual| Some((usual, ask(usual).ok()?)));
            let endpoint: Arc<Endpoint> = self.endpoint(site, address)?;
            let answer = early.and_then(|(usual, thread)| thread.join().ok().filter(|_| endpoint.is_at(usual)));
            answer.unwrap_or_else(|| endpoint.versions(address))
        })
    }

    /// Whether no local directory can supply the provider. This makes no request.
    pub fn is_remote(&self, address: &Address) -> bool {
        let is_remote = |location: &Location| match location {
            Location::Directory(_) => self.stock(location, address).is_ok_and(|stock| stock.versions.is_none()),
            Location::Faulty(_) => false,
            Location::Direct | Location::Network(_) | Location::Oci(_) => true,
        };
        self.locations(address, &[]).is_ok_and(|locations| locations.iter().all(is_remote))
    }

    /// The claim name for a download. Includes a hash of the sources, so nobody waits for a download from other ones.
    pub fn job_of(&self, wanted: &Wanted) -> String {
        let sources: Option<Vec<Location>> = self.locations(&wanted.address, &wanted.locks).ok();
        format!("download {} {:016x}", wanted.id.path(), key_of(&sources))
    }

    /// Picks the newest version that the demand allows. An exact constraint needs no request.
    pub fn choose(&self, demand: &Demand) -> Result<Version, FetchError> {
        if let Some(version) = demand.constraint.exact() {
            return Ok(version.clone());
        }
        let stocks: Vec<Stock> = self.stocks(&demand.address, demand.lock.as_slice())?;
        demand
            .constraint
            .pick(all_versions(&stocks))
            .cloned()
            .ok_or_else(|| self.nothing_matches(&demand.address, &stocks))
    }

    /// Fails unless a source lists the version. A client checks this even for a provider that is locked and cached.
    pub fn require_listed(&self, address: &Address, version: &Version) -> Result<(), FetchError> {
        let stocks: Vec<Stock> = self.stocks(address, &[])?;
        if all_versions(&stocks).contains(version) { Ok(()) } else { Err(self.nothing_matches(address, &stocks)) }
    }

    pub fn find(&self, wanted: &Wanted) -> Result<Found, FetchError> {
        let Wanted { id, address, locks, .. } = wanted;
        let stocks: Vec<Stock> = self.stocks(address, locks)?;
        let mut platforms: Option<BTreeSet<String>> = None;
        for stock in &stocks {
            match self.look_in(stock, wanted)? {
                Some(Lookup::Found(place)) => {
                    return Ok(Found { id: id.clone(), name: stock.site.name(), key: key_of(&stock.site), place });
                }
                Some(Lookup::OnlyFor(others)) => platforms.get_or_insert_default().extend(others),
                None => {}
            }
        }
        Err(match platforms {
            Some(platforms) if platforms.is_empty() => {
                FetchError::NoPlatform { platforms: "none that is listed".to_owned() }
            }
            Some(platforms) => FetchError::NoPlatform { platforms: text::some_of(platforms, 20) },
            None => self.nothing_matches(address, &stocks),
        })
    }

    /// Looks for the package at one site. Returns `None` if the site does not list the version.
    fn look_in(&self, Stock { site, versions }: &Stock, wanted: &Wanted) -> Result<Option<Lookup<Place>>, FetchError> {
        let Wanted { id, address, version, .. } = wanted;
        let Some(listed) = versions.as_ref().and_then(|versions| versions.get(version)) else { return Ok(None) };
        let endpoint: Arc<Endpoint> = self.endpoint(site, address)?;
        let local: Option<&Source> = endpoint.local().iter().find(|source| source.id == *id);
        if let Some(source) = local {
            return Ok(Some(Lookup::Found(Place::Local(source.clone()))));
        }
        Ok(Some(match endpoint.offer(wanted)? {
            Lookup::Found(offer) => Lookup::Found(Place::Remote(Http::new(&*self.config(address)?), Box::new(offer))),
            Lookup::OnlyFor(others) => Lookup::OnlyFor(&others | listed),
        }))
    }

    fn nothing_matches(&self, address: &Address, stocks: &[Stock]) -> FetchError {
        let asked: String = text::some_of(stocks.iter().map(|stock| stock.site.name()), 5);
        let versions: BTreeSet<&Version> = all_versions(stocks);
        if versions.is_empty() {
            let endpoints = stocks.iter().flat_map(|stock| self.endpoint(&stock.site, address));
            let similar: BTreeSet<String> = endpoints.flat_map(|endpoint| endpoint.similar(address)).collect();
            return FetchError::NoProvider { asked, similar: text::some_of(similar, 10) };
        }
        FetchError::NoVersion { asked, versions: text::some_of(versions.iter().rev(), 15) }
    }
}

fn key_of(sources: &impl std::fmt::Debug) -> u64 {
    Digest::of(format!("{sources:?}").as_bytes()).prefix()
}

fn all_versions(stocks: &[Stock]) -> BTreeSet<&Version> {
    stocks.iter().filter_map(|stock| stock.versions.as_ref()).flat_map(|versions| versions.keys()).collect()
}
