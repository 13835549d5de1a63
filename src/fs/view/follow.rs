//! Which generation a mount should show, also when its store has been deleted, moved or restored from a backup.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::fs::host::Blocking;
use crate::package::blocks::Rules;
use crate::store::{Generation, Lease, Leases, Store, StoreError};

pub struct Follower {
    store: Store,
    leases: Arc<Leases>,
    /// The lease on the generation, if the mount shows one fixed generation.
    fixed: Option<Lease>,
    /// The store may have been replaced, and has not yet been checked to have all its blobs.
    is_unproven: AtomicBool,
    /// Why the store cannot be served, for the status file.
    problem: Mutex<Option<String>>,
    is_damaged: AtomicBool,
    rules: Mutex<Arc<Rules>>,
}

impl Follower {
    pub fn new(store: Store, leases: Arc<Leases>, fixed: Option<u64>) -> Result<Self, StoreError> {
        let lease: Option<Lease> = fixed.map(|number| leases.hold_generation(number)).transpose()?;
        let rules = Mutex::new(Arc::new(store.blocks().unwrap_or_else(|_| store.outside_rules())));
        let (is_unproven, problem, is_damaged) = Default::default();
        Ok(Self { store, leases, fixed: lease, is_unproven, problem, is_damaged, rules })
    }

    pub fn store_id(&self) -> String {
        self.leases.store_id()
    }

    pub fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// The block rules, as last read from the store.
    pub fn rules(&self) -> Arc<Rules> {
        Arc::clone(&self.rules.lock())
    }

    /// The generation to show after `shown`, or `shown` itself if no other can be read. `known` is any loaded
    /// generation: the newer it is, the less must be read. Only one thread at a time may call this.
    pub fn next(&self, _: Blocking, shown: &Arc<Generation>, known: &Arc<Generation>) -> Arc<Generation> {
        // If the rules cannot be read or have gone with the store, the last ones stand.
        if let Ok(mut rules) = self.store.blocks() {
            if Store::id_at(self.store.root()).is_none() {
                rules.add(self.rules().rules.iter().filter(|rule| rule.file.is_none()).cloned());
            }
            *self.rules.lock() = Arc::new(rules);
        }
        let is_replaced: bool = !self.leases.is_in_place();
        if is_replaced || (self.fixed.is_none() && self.store.has_left(shown)) {
            self.is_unproven.store(true, Ordering::Relaxed);
        }
        let outcome = match (self.is_unproven.load(Ordering::Relaxed), &self.fixed) {
            (true, _) => self.prove(shown, is_replaced),
            (false, None) => self.advance(known),
            (false, Some(_)) => None,
        };
        outcome.unwrap_or_else(|| Arc::clone(shown))
    }

    /// Reads the current generation. A failure is logged once but is no `problem`, since the shown one still serves.
    fn advance(&self, known: &Arc<Generation>) -> Option<Arc<Generation>> {
        let outcome = self.store.advance(known);
        let was_damaged: bool = self.is_damaged.swap(outcome.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&outcome, was_damaged) {
            tracing::error!("still serving generation {}: {error}", known.number);
        }
        outcome.ok()
    }

    fn prove(&self, shown: &Arc<Generation>, is_replaced: bool) -> Option<Arc<Generation>> {
        let outcome = self.load_whole(shown, is_replaced);
        let problem: Option<String> = outcome.as_ref().err().map(StoreError::to_string);
        let earlier: Option<String> = std::mem::replace(&mut *self.problem.lock(), problem);
        self.is_unproven.store(outcome.is_err(), Ordering::Relaxed);
        match &outcome {
            Err(error) if earlier.is_none() => tracing::error!("{error}"),
            Ok(next) if is_replaced || earlier.is_some() || next.number < shown.number => {
                let store = self.store.root().display();
                tracing::warn!("serving generation {} of the store that is at {store} now", next.number);
            }
            _ => {}
        }
        outcome.ok()
    }

    fn load_whole(&self, shown: &Arc<Generation>, is_replaced: bool) -> Result<Arc<Generation>, StoreError> {
        self.store.reopen()?;
        if is_replaced {
            self.leases.follow()?;
        }
        if self.fixed.is_some() {
            return match self.store.generation(shown.number) {
                Ok(same) if same.packages == shown.packages => self.store.require_blobs(shown).map(|()| same),
                _ => Err(StoreError::OtherHistory { root: self.store.root().to_owned(), number: shown.number }),
            };
        }
        let mut next: Arc<Generation> = self.store.current()?;
        // A collection may have taken the blobs of a generation that was current a moment ago.
        while let Err(error) = self.store.require_blobs(&next) {
            next = Some(self.store.advance(&next)?).filter(|later| later.number != next.number).ok_or(error)?;
        }
        Ok(next)
    }
}
