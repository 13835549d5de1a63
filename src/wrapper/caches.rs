//! The configured cache and, if other users can read that cache, the user's private store beside it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::cache::Cache;
use super::copies::Copies;
use super::scratch;
use crate::control::inbox::{InboxError, Record};
use crate::package::PackageId;
use crate::store::{Cause, Limits, Store};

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

    /// Collects stale packages from the private store, if it is open. No mount or timer runs `gc` on that store.
    pub fn bound_private_store(&self) {
        if let Some(Ok(Cache::Copies(copies))) = self.private.as_ref().and_then(OnceLock::get) {
            let limits = Limits { max_size: None, older_than: Some(Limits::STALE), ..Limits::of_size(0, None) };
            let _tried_again_next_time = copies.store().collect(&limits, false, Cause::command("gc"));
        }
    }
}
