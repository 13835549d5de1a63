//! Directories above packages that hold no package: they live in memory only.
//!
//! A client makes them before its download, or finds them there and relies on them afterwards. So a
//! directory that has lost its purpose leaves the listings first, and goes on resolving for
//! installers for a good while.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::Reason;
use crate::package;

const LISTED_FOR: Duration = Duration::from_secs(600);
const VACATED_FOR: Duration = Duration::from_secs(3600);
const MAX_DIRECTORIES: usize = 20_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Listed,
    Vacated,
}

#[derive(Default)]
pub struct Scaffold(Mutex<BTreeMap<String, (Standing, Instant)>>);

impl Scaffold {
    pub fn make(&self, path: &str) -> Result<(), Reason> {
        let mut directories = self.0.lock();
        if directories.len() >= MAX_DIRECTORIES {
            directories.retain(|_, (standing, _)| *standing == Standing::Listed);
        }
        if directories.len() >= MAX_DIRECTORIES {
            return Err(Reason::Overloaded);
        }
        for directory in super::ancestors(path).chain([path]) {
            directories.insert(directory.to_owned(), (Standing::Listed, Instant::now()));
        }
        Ok(())
    }

    pub fn vacate(&self, path: &str) {
        self.0.lock().insert(path.to_owned(), (Standing::Vacated, Instant::now()));
    }

    pub fn standing(&self, path: &str) -> Option<Standing> {
        self.0.lock().get(path).map(|(standing, _)| *standing)
    }

    pub fn children(&self, directory: &str) -> Vec<String> {
        let directories = self.0.lock();
        let below = directories.range(directory.to_owned()..).take_while(|(path, _)| path.starts_with(directory));
        let listed = below.filter(|(_, (standing, _))| *standing == Standing::Listed).map(|(path, _)| path);
        package::children(directory, listed).map(str::to_owned).collect()
    }

    pub fn age(&self) {
        self.0.lock().retain(|_, (standing, since)| {
            if *standing == Standing::Listed && since.elapsed() > LISTED_FOR {
                (*standing, *since) = (Standing::Vacated, Instant::now());
            }
            since.elapsed() < VACATED_FOR
        });
    }
}
