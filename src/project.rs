//! Which providers a Terraform configuration needs, and with which constraints.
//!
//! The wrapper uses this to guess what to download, and to fill in a lock file's `constraints`.
//! It never selects a version: the client does that.

mod file;
mod module;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use crate::address::{Address, Constraint};
use module::Module;

/// A module that calls itself would otherwise be read for ever.
const MAX_DEPTH: usize = 32;
/// `hcl-edit` can take exponential time over a file with many unclosed brackets.
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// It also recurses for each level of nesting. Pages of the stack that are not used cost nothing.
const STACK_SIZE: usize = 256 << 20;

/// What differs between the clients' readings of a configuration.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub default_host: &'static str,
    /// Whether `NAME.tofu` is read, in place of `NAME.tf`.
    pub has_tofu_files: bool,
    /// Whether the modules that test files run count too.
    pub has_tests: bool,
}

#[derive(Clone)]
pub struct Project {
    pub directory: PathBuf,
    /// `.terraform`, or what `TF_DATA_DIR` says.
    pub data_directory: PathBuf,
    /// Relative to `directory`.
    pub test_directory: PathBuf,
    pub dialect: Dialect,
}

#[derive(Default)]
pub struct Requirements {
    pub providers: BTreeMap<Address, Constraint>,
    /// Whether it calls a module that the client must download. Those that are installed have been read.
    pub has_remote_modules: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ProjectError {
    path: PathBuf,
    cause: String,
}

impl ProjectError {
    fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// The client's `modules.json`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Manifest {
    modules: Vec<Installed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Installed {
    /// The names of the calls that lead to it, joined by dots.
    key: String,
    dir: PathBuf,
}

impl Project {
    /// Without a file, `init` succeeds at once and touches nothing.
    pub fn is_empty(&self) -> bool {
        !file::configuration_files(&self.directory, self.dialect).is_ok_and(|files| !files.is_empty())
    }

    pub fn requirements(&self) -> Result<Requirements, ProjectError> {
        let (sender, result) = std::sync::mpsc::channel();
        let project: Self = self.clone();
        let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(move || sender.send(project.read()));
        thread.map_err(|error| ProjectError::new(&self.directory, error))?;
        result
            .recv_timeout(TIME_LIMIT)
            .map_err(|_| ProjectError::new(&self.directory, "its files are too hard to parse"))?
    }

    fn read(&self) -> Result<Requirements, ProjectError> {
        let manifest: Vec<u8> = std::fs::read(self.data_directory.join("modules/modules.json")).unwrap_or_default();
        let Manifest { modules: installed } = serde_json::from_slice(&manifest).unwrap_or_default();
        let mut requirements = Requirements::default();
        // Many calls can share one module, which is parsed once.
        let mut modules: HashMap<PathBuf, Module> = HashMap::new();
        let mut pending: Vec<(String, PathBuf, usize)> = vec![(String::new(), self.directory.clone(), 0)];
        while let Some((key, directory, depth)) = pending.pop() {
            if depth > MAX_DEPTH {
                return Err(ProjectError::new(&directory, "the module calls itself"));
            }
            let directory: PathBuf = directory.canonicalize().map_err(|error| ProjectError::new(&directory, error))?;
            if !modules.contains_key(&directory) {
                modules.insert(directory.clone(), Module::read(&directory, self.dialect)?);
            }
            let Some(module) = modules.get(&directory) else { continue };
            for (address, constraint) in &module.providers {
                requirements.providers.entry(address.clone()).or_default().add(constraint.clone());
            }
            let mut calls: BTreeMap<String, Option<String>> = module.calls.clone();
            if depth == 0 && self.dialect.has_tests {
                calls.extend(module::calls_in_tests(&directory, &self.test_directory, self.dialect)?);
            }
            for (name, source) in calls {
                let child: String = if key.is_empty() { name } else { format!("{key}.{name}") };
                if let Some(path) = source.filter(|source| source.starts_with("./") || source.starts_with("../")) {
                    pending.push((child, directory.join(path), depth + 1));
                    continue;
                }
                requirements.has_remote_modules = true;
                let place =
                    installed.iter().find(|module| module.key == child).map(|module| self.directory.join(&module.dir));
                if let Some(place) = place.filter(|place| place.is_dir()) {
                    pending.push((child, place, depth + 1));
                }
            }
        }
        Ok(requirements)
    }
}
