//! The installs in progress: at most one for each process and package.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::callers::Caller;
use super::error::Reason;
use super::install::Install;
use super::journal::{Journal, Key, Record};
use crate::package::PackageId;
use crate::sys::process::Process;

const MAX_INSTALLS: usize = 4096;

#[derive(Default)]
pub struct Installs(Mutex<HashMap<PackageId, Vec<Arc<Install>>>>);

impl Installs {
    /// Every install of the package at this position.
    pub fn at(&self, position: &str) -> Vec<Arc<Install>> {
        self.0.lock().get(position).cloned().unwrap_or_default()
    }

    pub fn of(&self, caller: Caller, position: &str) -> Option<Arc<Install>> {
        self.at(position).into_iter().find(|install| caller.belongs_to(&install.owner))
    }

    pub fn owned_by(&self, process: &Arc<Process>) -> Vec<Arc<Install>> {
        self.0.lock().values().flatten().filter(|install| Arc::ptr_eq(&install.owner, process)).cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Install>> {
        self.0.lock().values().flatten().cloned().collect()
    }

    /// Adds the install, unless another thread of its process has just added one.
    pub fn add(&self, journal: &Journal, install: Install) -> Result<Arc<Install>, Reason> {
        let mut table = self.0.lock();
        if table.values().map(Vec::len).sum::<usize>() >= MAX_INSTALLS {
            return Err(Reason::Overloaded);
        }
        let rivals: &mut Vec<Arc<Install>> = table.entry(install.id.clone()).or_default();
        match rivals.iter().find(|rival| Arc::ptr_eq(&rival.owner, &install.owner)) {
            Some(own) => Ok(Arc::clone(own)),
            None if !journal.put(&Record::Install {
                pid: install.owner.pid,
                uid: install.uid,
                package: install.id.clone(),
            }) =>
            {
                Err(Reason::Overloaded)
            }
            None => Ok(Arc::clone(rivals.push_mut(Arc::new(install)))),
        }
    }

    pub fn remove(&self, journal: &Journal, install: &Arc<Install>) {
        let mut table = self.0.lock();
        if let Some(rivals) = table.get_mut(&install.id) {
            rivals.retain(|rival| !Arc::ptr_eq(rival, install));
            if !rivals.iter().any(|rival| rival.owner.pid == install.owner.pid) {
                journal.remove(&Key::Install(install.owner.pid, install.id.clone()));
            }
            if rivals.is_empty() {
                table.remove(&install.id);
            }
        }
    }
}
