//! Loads the earlier generations that journal records name, but only where the current one cannot stand in.

use std::collections::HashMap;
use std::sync::Arc;

use crate::package::{Package, PackageId};
use crate::store::{Generation, Store};

/// The most earlier generations to load. More would make a restart slow, and the server large.
const MAX_EARLIER: usize = 16;

pub struct Generations<'a> {
    store: &'a Store,
    current: Arc<Generation>,
    earlier: HashMap<u64, Arc<Generation>>,
    /// No generation after this one has withdrawn a package. Cached because each client's record names several
    /// generations, and each would need the manifests read again.
    whole_since: u64,
    has_found_withdrawal: bool,
}

impl<'a> Generations<'a> {
    pub fn new(store: &'a Store, current: Arc<Generation>) -> Self {
        Self { store, whole_since: current.number, current, earlier: HashMap::new(), has_found_withdrawal: false }
    }

    /// A generation with every name that generation `number` had. Falls back to the current one if that cannot be read.
    pub fn with_names_of(&mut self, number: u64) -> Arc<Generation> {
        while number < self.whole_since && !self.has_found_withdrawal {
            self.has_found_withdrawal = self.store.may_have_withdrawn(self.whole_since);
            self.whole_since -= u64::from(!self.has_found_withdrawal);
        }
        let is_needed: bool = number < self.whole_since;
        is_needed.then(|| self.earlier(number)).flatten().unwrap_or_else(|| Arc::clone(&self.current))
    }

    pub fn package(&mut self, number: u64, id: &PackageId, h1: &str) -> Option<Arc<Package>> {
        let find = |generation: &Generation| generation.packages.get(id).filter(|package| package.h1 == h1).cloned();
        find(&self.current).or_else(|| find(&*self.earlier(number)?))
    }

    fn earlier(&mut self, number: u64) -> Option<Arc<Generation>> {
        if !self.earlier.contains_key(&number) && self.earlier.len() < MAX_EARLIER {
            self.earlier.insert(number, self.store.generation_once_current(number).ok()?);
        }
        self.earlier.get(&number).cloned()
    }
}
