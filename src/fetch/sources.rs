//! Where a provider comes from, by the rules of the client that will use it.
//!
//! The versions are those of every method that covers the provider, and a package comes from the
//! first method that has it. Any failure but "not found" is final.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::FetchError;
use super::demand::{Demand, Lock, Wanted};
use super::found::{Found, Place};
use super::memory::Memory;
use super::supplier::{Connected, Supplier, Versions};
use crate::address::{Address, Host, OPENTOFU_HOST, Version};
use crate::config::{self, Client, Config, ConfigError, Location, Method, OciRepository};
use crate::remote::{Http, Lookup, Mirror, Offer, Registry, RemoteError, Repository};
use crate::{import, text};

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
    /// `None` if it does not have the provider.
    versions: Option<Arc<Versions>>,
}

/// Whether an answer may come from the [`Memory`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Asking {
    Lately,
    Afresh,
}

pub struct Sources {
    /// What the user has chosen, if anything.
    client: Option<Client>,
    /// A source that replaces every configured method.
    only: Option<Location>,
    memory: Option<Memory>,
    configs: Memo<Client, Result<Arc<Config>, ConfigError>>,
    suppliers: Memo<(Client, Site), Connected>,
    versions: Memo<(Site, Address, Asking), Listing>,
}

impl Site {
    fn of(location: &Location, address: &Address) -> Result<Self, FetchError> {
        Ok(match location {
            Location::Direct => Self::Registry(address.host.clone()),
            Location::Network(url) => Self::Mirror(url.clone()),
            Location::Directory(path) => Self::Directory(std::path::absolute(path).unwrap_or_else(|_| path.clone())),
            Location::Oci(template) => Self::Repository(
                OciRepository::of(template, address)
                    .map_err(|cause| RemoteError::Other(format!("{cause}; mend the oci_mirror block")))?,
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
        Self { client, only, memory: None, configs: Memo::new(), suppliers: Memo::new(), versions: Memo::new() }
    }

    /// With a configuration that the caller has loaded, and may have changed. Its warnings are left to the client.
    pub fn configured(client: Client, config: Config, memory: Option<Memory>) -> Self {
        let sources: Self = Self { memory, ..Self::new(Some(client), None) };
        let _stored = sources.configs.get(client, || Ok(Arc::new(config)));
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

    fn supplier(&self, site: &Site, address: &Address) -> Connected {
        let config: Arc<Config> = self.config(address).map_err(|fault| RemoteError::Other(fault.to_string()))?;
        let client: Client = self.client_for(address.host.as_str());
        self.suppliers.get((client, site.clone()), || {
            Ok(Arc::new(match site {
                Site::Registry(host) => Supplier::Registry(Registry::discover(&config, client, host)?),
                Site::Mirror(url) => Supplier::Mirror(Mirror::new(&config, url)?),
                Site::Repository(name) => Supplier::Repository(Repository::new(&config, name)?),
                Site::Directory(path) => Supplier::Directory(
                    import::scan_mirror(path).map_err(|error| RemoteError::Other(error.to_string()))?,
                ),
            }))
        })
    }

    /// Puts a question about a provider to its site, unless the memory has the answer and may give it.
    fn ask<T: Serialize + DeserializeOwned>(
        &self,
        (site, address, asking): (&Site, &Address, Asking),
        question: &str,
        ask: impl FnOnce(&Supplier) -> Result<T, RemoteError>,
    ) -> Result<T, RemoteError> {
        let ask = || ask(&*self.supplier(site, address)?);
        let (Some(memory), Ok(config), Asking::Lately) = (&self.memory, self.config(address), asking) else {
            return ask();
        };
        if matches!(site, Site::Directory(_)) {
            return ask();
        }
        let rules = ["VALIDATION", "EXPIRATION"].map(|name| config::variable(&format!("OPENTOFU_ENFORCE_GPG_{name}")));
        let circumstances = (env!("CARGO_PKG_VERSION"), self.client, site, config.hosts.get(&address.host), rules);
        memory.recall(address, &format!("{question} {circumstances:?}"), ask)
    }

    fn stocks(&self, address: &Address, locks: &[Lock], asking: Asking) -> Result<Vec<Stock>, FetchError> {
        let config: Arc<Config> = self.config(address)?;
        let stock = |location: &Location| self.stock(Site::of(location, address)?, address, asking);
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

    fn stock(&self, site: Site, address: &Address, asking: Asking) -> Result<Stock, FetchError> {
        let list = |supplier: &Supplier| {
            let named =
                |all: Versions| all.into_iter().map(|(version, platforms)| (version.to_string(), platforms)).collect();
            Ok(supplier.versions(address)?.map(named))
        };
        let listing = || -> Listing {
            let named: Option<Vec<(String, BTreeSet<String>)>> =
                self.ask((&site, address, asking), "versions", list)?;
            let parse = |(version, platforms): (String, BTreeSet<String>)| Some((version.parse().ok()?, platforms));
            Ok(named.map(|all| Arc::new(all.into_iter().filter_map(parse).collect())))
        };
        Ok(Stock { versions: self.versions.get((site.clone(), address.clone(), asking), listing)?, site })
    }

    /// What the memory does not know may have been released since, so it is looked for again.
    fn with_second_look<T>(
        &self,
        address: &Address,
        look: impl Fn(Asking) -> Result<T, FetchError>,
    ) -> Result<T, FetchError> {
        let Some(memory) = &self.memory else { return look(Asking::Afresh) };
        match look(Asking::Lately) {
            Err(FetchError::NoProvider { .. } | FetchError::NoVersion { .. } | FetchError::NoPlatform { .. }) => {
                memory.forget(address);
                look(Asking::Afresh)
            }
            outcome => outcome,
        }
    }

    pub fn choose(&self, demand: &Demand) -> Result<Version, FetchError> {
        self.with_second_look(&demand.address, |asking| self.pick(demand, asking))
    }

    pub fn choose_afresh(&self, demand: &Demand) -> Result<Version, FetchError> {
        self.forget(&demand.address);
        self.pick(demand, Asking::Afresh)
    }

    /// A constraint that names one version needs no source.
    fn pick(&self, demand: &Demand, asking: Asking) -> Result<Version, FetchError> {
        if let Some(version) = demand.constraint.exact() {
            return Ok(version.clone());
        }
        let stocks: Vec<Stock> = self.stocks(&demand.address, demand.lock.as_slice(), asking)?;
        demand
            .constraint
            .pick(all_versions(&stocks))
            .cloned()
            .ok_or_else(|| self.nothing_matches(&demand.address, &stocks))
    }

    /// Asks for the list of versions, as a client does even for a provider that is locked and cached.
    pub fn require_listed(&self, address: &Address, version: &Version) -> Result<(), FetchError> {
        let stocks: Vec<Stock> = self.stocks(address, &[], Asking::Afresh)?;
        if all_versions(&stocks).contains(version) { Ok(()) } else { Err(self.nothing_matches(address, &stocks)) }
    }

    /// With a memory, what this finds may only do to check a stored package by. [`Self::find_afresh`] then gives one to download.
    pub fn find(&self, wanted: &Wanted) -> Result<Found, FetchError> {
        self.with_second_look(&wanted.address, |asking| self.look_for(wanted, asking))
    }

    pub fn find_afresh(&self, wanted: &Wanted) -> Result<Found, FetchError> {
        self.look_for(wanted, Asking::Afresh)
    }

    /// Call this when what the memory has said of a provider has proved to be out of date.
    pub fn forget(&self, address: &Address) {
        self.memory.iter().for_each(|memory| memory.forget(address));
    }

    fn look_for(&self, wanted: &Wanted, asking: Asking) -> Result<Found, FetchError> {
        let Wanted { id, address, locks, .. } = wanted;
        let stocks: Vec<Stock> = self.stocks(address, locks, asking)?;
        let mut platforms: Option<BTreeSet<String>> = None;
        for (index, stock) in stocks.iter().enumerate() {
            let mut lookup: Option<Lookup<Place>> = self.look_in(stock, wanted, asking)?;
            // A mirror may have gained the package, so the memory's word is not enough to go past it.
            if asking == Asking::Lately && index + 1 < stocks.len() && !matches!(lookup, Some(Lookup::Found(_))) {
                lookup =
                    self.look_in(&self.stock(stock.site.clone(), address, Asking::Afresh)?, wanted, Asking::Afresh)?;
            }
            match lookup {
                Some(Lookup::Found(place)) => return Ok(Found { id: id.clone(), name: stock.site.name(), place }),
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

    /// `None` if the site does not list the version.
    fn look_in(
        &self,
        Stock { site, versions }: &Stock,
        wanted: &Wanted,
        asking: Asking,
    ) -> Result<Option<Lookup<Place>>, FetchError> {
        let Wanted { id, address, version, .. } = wanted;
        let Some(listed) = versions.as_ref().and_then(|versions| versions.get(version)) else { return Ok(None) };
        if matches!(site, Site::Directory(_))
            && let Some(source) = self.supplier(site, address)?.local().iter().find(|source| source.id == *id)
        {
            return Ok(Some(Lookup::Found(Place::Local(source.clone()))));
        }
        let lookup: Lookup<Offer> = self.ask((site, address, asking), id.path(), |supplier| supplier.offer(wanted))?;
        Ok(Some(match lookup {
            Lookup::Found(offer) => Lookup::Found(Place::Remote(Http::new(&*self.config(address)?), Box::new(offer))),
            Lookup::OnlyFor(others) => Lookup::OnlyFor(&others | listed),
        }))
    }

    fn nothing_matches(&self, address: &Address, stocks: &[Stock]) -> FetchError {
        let asked: String = text::some_of(stocks.iter().map(|stock| stock.site.name()), 5);
        let versions: BTreeSet<&Version> = all_versions(stocks);
        if versions.is_empty() {
            let suppliers = stocks.iter().flat_map(|stock| self.supplier(&stock.site, address));
            let similar: BTreeSet<String> = suppliers.flat_map(|supplier| supplier.similar(address)).collect();
            return FetchError::NoProvider { asked, similar: text::some_of(similar, 10) };
        }
        FetchError::NoVersion { asked, versions: text::some_of(versions.iter().rev(), 15) }
    }
}

fn all_versions(stocks: &[Stock]) -> BTreeSet<&Version> {
    stocks.iter().filter_map(|stock| stock.versions.as_ref()).flat_map(|versions| versions.keys()).collect()
}
