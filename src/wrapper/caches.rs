//! The configured cache and, if other users can read that cache, the user's private store beside it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::cache::Cache;
use super::copies::Copies;
use super::scratch;
use crate::control::inbox::{InboxError, Record};
use crate::package::PackageId;
use crate::store::{Cause, Limits, Store};
use crate::terraform::config;
use crate::text::units;

/// Limits the store's size where there is no mount.
const MAX_SIZE_VARIABLE: &str = "PROVIDERFS_MAX_SIZE";

pub struct Caches {
    pub main: Cache,
    /// `None` if the main cache takes private packages too.
    private: Option<OnceLock<Result<Cache, InboxError>>>,
    project: PathBuf,
}

impl Caches {
    pub fn new(main: Cache, keeps_private_out: bool, project: &Path) -> Self {
        let caches = Self { main, private: keeps_private_out.then(OnceLock::new), project: project.to_owned() };
        if keeps_private_out && scratch::private_store().is_ok_and(|path| Store::id_at(&path).is_some()) {
            let _opened_for_reading = caches.home(true);
        }
        caches
    }

    /// The cache that a package belongs in. Creates the private store when it is first needed.
    pub fn home(&self, is_private: bool) -> Result<&Cache, InboxError> {
        let Some(private) = self.private.as_ref().filter(|_| is_private) else { return Ok(&self.main) };
        let open = || Copies::open(Some(&scratch::private_store()?), &self.project).map(Cache::Copies);
        private
            .get_or_init(|| open().map_err(|error| InboxError::Failed(format!("{error:#}"))))
            .as_ref()
            .map_err(Clone::clone)
    }

    pub fn all(&self) -> impl Iterator<Item = &Cache> {
        self.private.iter().flat_map(OnceLock::get).flatten().chain([&self.main])
    }

    pub fn find(&self, id: &PackageId, is_wanted: impl Fn(&Record) -> bool) -> Option<(&Cache, Record)> {
        self.all().find_map(|cache| Some((cache, cache.record(id).ok()?.filter(&is_wanted)?)))
    }

    /// Rehashes a shared copy that the client may have found corrupt. Returns whether it was damaged and is repaired.
    pub fn repair(&self, id: &PackageId) -> bool {
        self.all().any(|cache| matches!(cache, Cache::Copies(copies) if copies.repair(id)))
    }

    /// Collects garbage in the stores that no mount serves: the main one by size, and the private one by age.
    pub fn close(self, has_downloaded: bool) {
        // Keep only the stores. The caches' leases would protect everything that the client was offered.
        let main: Option<Store> = into_store(self.main);
        let private: Option<Store> = self.private.and_then(|cache| into_store(cache.into_inner()?.ok()?));
        if let (Some(store), Some(size)) = (main, config::variable(MAX_SIZE_VARIABLE)) {
            let setting: String = format!("{MAX_SIZE_VARIABLE}=");
            match units::size(&size).map(|size| store.keep_within(size, None, &setting)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => tracing::warn!("nothing was collected: {error}"),
                Err(remedy) => tracing::warn!("ignoring {setting}{size}; {remedy}"),
            }
        }
        if let Some(store) = private.filter(|_| has_downloaded) {
            let limits = Limits { max_size: None, older_than: Some(Limits::STALE), ..Limits::of_size(0, None) };
            let _tried_again_next_time = store.collect(&limits, false, Cause::command("gc"));
        }
    }
}

fn into_store(cache: Cache) -> Option<Store> {
    if let Cache::Copies(copies) = cache { Some(copies.store().clone()) } else { None }
}
