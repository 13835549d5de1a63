//! Where a provider comes from, by the rules of the client that will use it.
//!
//! The versions are those of every method that covers the provider, and a package comes from the
//! first method that has it. Any failure but "not found" is final.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::FetchError;
use super::demand::{Demand, Lock, Wanted};
use super::found::{Found, Place};
use crate::address::{Address, Host, OPENTOFU_HOST, Version};
use crate::config::{self, Client, Config, ConfigError, Location, Method};
use crate::import::{self, Source};
use crate::remote::{Http, Lookup, Mirror, Offer, Registry, RemoteError};
use crate::text;

/// Works each answer out once, however many threads ask at the same moment.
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

/// Each version with its platforms, as far as the source tells them beforehand.
type Versions = BTreeMap<Version, BTreeSet<String>>;

type Listing = Result<Option<Arc<Versions>>, RemoteError>;

enum Supplier {
    Registry(Arc<Registry>),
    Mirror(Box<Mirror>),
    Directory(Arc<Vec<Source>>),
}

struct Stock {
    name: String,
    supplier: Supplier,
    /// `None` if it does not have the provider.
    versions: Option<Arc<Versions>>,
}

pub struct Sources {
    /// What the user has chosen, if anything.
    client: Option<Client>,
    /// A source that replaces every configured method.
    only: Option<Location>,
    configs: Memo<Client, Result<Arc<Config>, ConfigError>>,
    registries: Memo<Host, Result<Arc<Registry>, RemoteError>>,
    directories: Memo<PathBuf, Result<Arc<Vec<Source>>, RemoteError>>,
    versions: Memo<(String, Address), Listing>,
}

impl Sources {
    pub fn new(client: Option<Client>, only: Option<Location>) -> Self {
        let (configs, registries, directories, versions) = (Memo::new(), Memo::new(), Memo::new(), Memo::new());
        Self { client, only, configs, registries, directories, versions }
    }

    /// With a configuration that the caller has loaded, and may have changed.
    pub fn configured(client: Client, config: Config) -> Self {
        let sources: Self = Self::new(Some(client), None);
        let _stored = sources.configs.get(client, || Ok(Arc::new(config)));
        sources
    }

    pub fn client_for(&self, host: &str) -> Client {
        self.client.unwrap_or_else(|| if host == OPENTOFU_HOST { Client::OpenTofu } else { Client::installed() })
    }

    fn config(&self, address: &Address) -> Result<Arc<Config>, ConfigError> {
        let client: Client = self.client_for(address.host.as_str());
        self.configs.get(client, || Config::load(client).map(Arc::new))
    }

    fn stocks(&self, address: &Address, locks: &[Lock]) -> Result<Vec<Stock>, FetchError> {
        let config: Arc<Config> = self.config(address)?;
        let stock = |location: &Location| self.stock(&config, location, address);
        if let Some(location) = &self.only {
            return Ok(vec![stock(location)?]);
        }
        if let Some(methods) = &config.methods {
            let covering: Vec<&Method> = methods.iter().filter(|method| method.covers(address)).collect();
            return if covering.is_empty() {
                Err(FetchError::NoMethod)
            } else {
                covering.iter().map(|one| stock(&one.location)).collect()
            };
        }
        // A provider that is in an implicit mirror is not looked up in its registry.
        let projects = locks.iter().map(Lock::project).chain(locks.is_empty().then_some(Path::new(".")));
        let mut local: Vec<Stock> = Vec::new();
        for path in config::implicit_mirrors(self.client_for(address.host.as_str()), projects) {
            local.extend(Some(stock(&Location::Directory(path))?).filter(|stock| stock.versions.is_some()));
        }
        Ok(if local.is_empty() { vec![stock(&Location::Direct)?] } else { local })
    }

    fn stock(&self, config: &Config, location: &Location, address: &Address) -> Result<Stock, FetchError> {
        let (name, supplier): (String, Supplier) = match location {
            Location::Direct => {
                let discover = || Registry::discover(config, self.client_for(address.host.as_str()), &address.host);
                let registry = self.registries.get(address.host.clone(), || discover().map(Arc::new))?;
                (address.host.to_string(), Supplier::Registry(registry))
            }
            Location::Network(url) => {
                let mirror: Mirror = Mirror::new(config, url)?;
                (mirror.name(), Supplier::Mirror(Box::new(mirror)))
            }
            Location::Directory(path) => {
                let scan =
                    || import::scan_mirror(path).map(Arc::new).map_err(|error| RemoteError::Other(error.to_string()));
                let name: PathBuf = std::path::absolute(path).unwrap_or_else(|_| path.clone());
                (name.display().to_string(), Supplier::Directory(self.directories.get(path.clone(), scan)?))
            }
            Location::Oci => return Err(FetchError::Oci),
        };
        let versions =
            self.versions.get((name.clone(), address.clone()), || Ok(supplier.versions(address)?.map(Arc::new)))?;
        Ok(Stock { name, supplier, versions })
    }

    /// A constraint that names one version needs no source.
    pub fn choose(&self, demand: &Demand) -> Result<Version, FetchError> {
        if let Some(version) = demand.constraint.exact() {
            return Ok(version.clone());
        }
        let stocks: Vec<Stock> = self.stocks(&demand.address, demand.lock.as_slice())?;
        demand.constraint.pick(all_versions(&stocks)).cloned().ok_or_else(|| nothing_matches(&demand.address, &stocks))
    }

    /// Asks for the list of versions, as a client does even for a provider that is locked and cached.
    pub fn require_listed(&self, address: &Address, version: &Version) -> Result<(), FetchError> {
        let stocks: Vec<Stock> = self.stocks(address, &[])?;
        if all_versions(&stocks).contains(version) { Ok(()) } else { Err(nothing_matches(address, &stocks)) }
    }

    pub fn find(&self, wanted: &Wanted) -> Result<Found, FetchError> {
        let Wanted { id, address, version, platform, locks } = wanted;
        let stocks: Vec<Stock> = self.stocks(address, locks)?;
        let http: Http = Http::new(&*self.config(address)?);
        let mut platforms: Option<BTreeSet<String>> = None;
        for Stock { name, supplier, versions } in &stocks {
            let Some(listed) = versions.as_ref().and_then(|versions| versions.get(version)) else { continue };
            let lookup: Lookup<Offer> = match supplier {
                Supplier::Registry(registry) => registry.offer(address, version, platform)?,
                Supplier::Mirror(mirror) => mirror.offer(address, version, platform)?,
                Supplier::Directory(sources) => match sources.iter().find(|source| source.id == *id) {
                    Some(source) => {
                        return Ok(Found { id: id.clone(), name: name.clone(), place: Place::Local(source.clone()) });
                    }
                    None => Lookup::OnlyFor(BTreeSet::new()),
                },
            };
            match lookup {
                Lookup::Found(offer) => {
                    return Ok(Found {
                        id: id.clone(),
                        name: name.clone(),
                        place: Place::Remote(http, Box::new(offer)),
                    });
                }
                Lookup::OnlyFor(others) => {
                    platforms.get_or_insert_default().extend(others.into_iter().chain(listed.clone()))
                }
            }
        }
        Err(match platforms {
            Some(platforms) if platforms.is_empty() => {
                FetchError::NoPlatform { platforms: "none that is listed".to_owned() }
            }
            Some(platforms) => FetchError::NoPlatform { platforms: text::some_of(platforms, 20) },
            None => nothing_matches(address, &stocks),
        })
    }
}

impl Supplier {
    fn versions(&self, address: &Address) -> Result<Option<Versions>, RemoteError> {
        match self {
            Self::Registry(registry) => registry.versions(address),
            Self::Mirror(mirror) => Ok(mirror
                .versions(address)?
                .map(|all| all.into_iter().map(|version| (version, BTreeSet::new())).collect())),
            Self::Directory(sources) => {
                let (address, mut versions): (String, Versions) = (address.to_string(), Versions::new());
                for id in sources.iter().map(|source| &source.id).filter(|id| id.address() == address) {
                    if let (Some(Ok(version)), Some(platform)) = (id.version().map(str::parse), id.platform()) {
                        versions.entry(version).or_default().insert(platform.to_owned());
                    }
                }
                Ok(Some(versions).filter(|versions| !versions.is_empty()))
            }
        }
    }

    /// The providers that it is known to have and that may have been meant. A mirror cannot be listed.
    fn similar(&self, address: &Address) -> Vec<String> {
        match self {
            Self::Registry(registry) => registry.suggestion(address).iter().map(Address::to_string).collect(),
            Self::Mirror(_) => Vec::new(),
            Self::Directory(sources) => sources.iter().map(|source| source.id.address().to_owned()).collect(),
        }
    }
}

fn all_versions(stocks: &[Stock]) -> BTreeSet<&Version> {
    stocks.iter().filter_map(|stock| stock.versions.as_ref()).flat_map(|versions| versions.keys()).collect()
}

fn nothing_matches(address: &Address, stocks: &[Stock]) -> FetchError {
    let asked: String = text::some_of(stocks.iter().map(|stock| &stock.name), 5);
    let versions: BTreeSet<&Version> = all_versions(stocks);
    if versions.is_empty() {
        let similar: BTreeSet<String> = stocks.iter().flat_map(|stock| stock.supplier.similar(address)).collect();
        return FetchError::NoProvider { asked, similar: text::some_of(similar, 10) };
    }
    FetchError::NoVersion { asked, versions: text::some_of(versions.iter().rev(), 15) }
}
