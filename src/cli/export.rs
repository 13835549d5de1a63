use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::places::StorePlace;
use super::progress::Bars;
use super::{Reported, output};
use crate::package::{Package, PackageId};
use crate::store::{Generation, Store, export};
use crate::terraform::address::Platform;
use crate::terraform::lockfile::{self, Locked};
use crate::text;

/// Copy packages to a plain directory, as a cache or a mirror
///
/// Each package appears whole, and a second run copies only what is missing. The files are copies or
/// reflinks, so writing to them cannot harm the store.
#[derive(clap::Args)]
#[command(override_usage = "providerfs export [OPTIONS] <DIR>")]
pub struct Export {
    /// Made if it does not exist
    #[arg(required_unless_present = "lock")]
    dir: Option<PathBuf>,

    /// Only what these lock files name; a directory is searched for .terraform.lock.hcl
    #[arg(long, value_name = "PATH", num_args = 1..)]
    lock: Vec<PathBuf>,

    /// Only this platform; may repeat [default: every one in the store]
    #[arg(long, value_name = "OS_ARCH", value_delimiter = ',')]
    platform: Vec<Platform>,

    /// The generation to write [default: the current one]
    #[arg(long, value_name = "N")]
    generation: Option<u64>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Export {
    pub fn run(mut self, store: &StorePlace) -> Result<()> {
        // `--lock` swallows every argument that follows it, so its last value may be the directory.
        let Some(dir) = self.dir.take().or_else(|| (self.lock.len() > 1).then(|| self.lock.pop()).flatten()) else {
            let message: &str = "<DIR> is missing; write `providerfs export --lock PATH DIR`\n";
            clap::Error::raw(clap::error::ErrorKind::MissingRequiredArgument, message).exit();
        };
        let store: Store = store.open()?;
        let number: u64 = self.generation.map_or_else(|| store.current_number(), Ok)?;
        let _kept_from_gc = store.keep_generation(number)?;
        let generation: Arc<Generation> = store.generation(number)?;
        let mut errors: Vec<Value> = Vec::new();
        let mut fail = |source: String, message: String| {
            tracing::error!("{message}");
            errors.push(json!({ "source": source, "error": message }));
        };
        let mut target: export::Export<'_> = export::Export::new(&store, &dir)?;
        let mut packages: Vec<Value> = Vec::new();
        let mut copied: usize = 0;
        for package in self.choose(&generation, &mut fail) {
            match target.add(package, &Bars) {
                Ok(is_new) => {
                    copied += usize::from(is_new);
                    packages.push(output::package_with(package, "outcome", if is_new { "copied" } else { "present" }));
                }
                Err(error) => fail(package.id.to_string(), format!("cannot export {}: {error:#}", package.id)),
            }
        }
        let present: usize = packages.len() - copied;
        tracing::info!("copied {} to {}; {present} there already", text::count(copied, "package"), dir.display());
        if self.json {
            output::json(&json!({ "generation": number, "packages": packages, "errors": errors }))?;
        }
        if errors.is_empty() { Ok(()) } else { Err(Reported.into()) }
    }

    fn choose<'a>(&self, generation: &'a Generation, fail: &mut impl FnMut(String, String)) -> Vec<&'a Package> {
        let is_wanted =
            |platform: &str| self.platform.is_empty() || self.platform.iter().any(|one| one.to_string() == platform);
        let all =
            generation.packages.values().map(Arc::as_ref).filter(|package| package.id.platform().is_none_or(is_wanted));
        if self.lock.is_empty() {
            return all.collect();
        }
        let (files, errors) = lockfile::read_all(&self.lock);
        errors.iter().for_each(|error| fail(error.path().display().to_string(), error.to_string()));
        let mut chosen: BTreeMap<&PackageId, &Package> = BTreeMap::new();
        for file in &files {
            let mut unmatched: Vec<&Package> = Vec::new();
            for Locked { address, version, hashes, .. } in &file.providers {
                let name: String = format!("{address}@{version}");
                let builds: Vec<&Package> = all.clone().filter(|package| package.id.selector() == name).collect();
                if builds.len() < self.platform.len().max(1) {
                    let remedy: String = format!("run `providerfs fetch --lock {}`", text::shell_path(&file.path));
                    fail(name.clone(), format!("the store lacks {name} for a wanted platform; {remedy}"));
                }
                // A client cannot check a directory against `zh:` hashes, and accepts it if the entry has no `h1:`.
                let has_h1: bool = hashes.iter().any(|hash| hash.starts_with("h1:"));
                unmatched.extend(builds.iter().filter(|package| has_h1 && !hashes.contains(&package.h1)));
                chosen.extend(builds.into_iter().map(|package| (&package.id, package)));
            }
            warn_of_unmatched(&file.path, &unmatched);
        }
        chosen.into_values().collect()
    }
}

fn warn_of_unmatched(lock_file: &Path, packages: &[&Package]) {
    let platforms: BTreeSet<&str> = packages.iter().filter_map(|package| package.id.platform()).collect();
    if !platforms.is_empty() {
        tracing::warn!(
            "{} lacks the h1: of {}, so `init` will fail with this export as its mirror; run `providerfs lock --platform {} \
             {}`, or use `providerfs run` in place of an export",
            lock_file.display(),
            text::some_of(packages.iter().map(|package| &package.id), 3),
            Vec::from_iter(platforms).join(","),
            text::shell_path(lock_file)
        );
    }
}
