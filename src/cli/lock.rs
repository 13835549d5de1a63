use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::places::StorePlace;
use super::progress::Bars;
use super::{Reported, output};
use crate::fetch::Sources;
use crate::fetch::relock::{self, Lack, Relock, Survey};
use crate::fetch::remote::Mirror;
use crate::store::Store;
use crate::terraform::address::Platform;
use crate::terraform::config::{Client, Location};
use crate::terraform::lockfile::LockFile;
use crate::text;

/// Add the hashes for other platforms to lock files
///
/// The result is that of `terraform providers lock`, but a zip is downloaded once for all the files, and not at all if its
/// hash is known. Versions, other hashes, comments and line ends stay as they are.
#[derive(clap::Args)]
pub struct Lock {
    /// Lock files, and directories to search for .terraform.lock.hcl
    #[arg(value_name = "PATH", default_value = ".")]
    paths: Vec<PathBuf>,

    /// A platform that the lock files must cover; may repeat [default: this machine's]
    #[arg(long, value_name = "OS_ARCH", value_delimiter = ',')]
    platform: Vec<Platform>,

    /// Change no lock file, and exit 1 if one lacks a hash
    #[arg(long)]
    check: bool,

    /// Ask this network mirror or directory instead of each provider's own registry
    #[arg(long, value_name = "URL|DIR", value_parser = mirror)]
    mirror: Option<Location>,

    /// Whose credentials and rules to follow [default: as for fetch]
    #[arg(long)]
    client: Option<Client>,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn mirror(text: &str) -> Result<Location, String> {
    if text.contains("://") {
        return Mirror::check_url(text).map(|url| Location::Network(url.to_string()));
    }
    let path = PathBuf::from(text);
    if path.is_dir() {
        Ok(Location::Directory(path))
    } else {
        Err("give a directory, or a URL that starts with https://".to_owned())
    }
}

impl Lock {
    pub fn run(mut self, store: &StorePlace) -> Result<()> {
        // The store only caches hashes here, so fall back to the user's own if the mount's is out of reach.
        let store: Store = store.open_at(&store.path().or_else(|_| store.own_path())?)?;
        if self.platform.is_empty() {
            self.platform.push(Platform::native());
        }
        self.platform.sort();
        self.platform.dedup();
        let (files, unread) = super::fetch::read_lock_files(&self.paths);
        let mut errors: Vec<(String, String)> = unread;
        let sources = Sources::new(self.client, Some(self.mirror.clone().unwrap_or(Location::Direct)));
        let relock = Relock { store: &store, sources: &sources, progress: &Bars, platforms: &self.platform };
        let survey: Survey = relock.survey(&files)?;
        errors
            .extend(survey.failures.iter().map(|(what, error)| (what.clone(), format!("cannot lock {what}: {error}"))));

        let mut incomplete: Vec<Value> = Vec::new();
        for file in &files {
            let path: String = file.path.display().to_string();
            match relock.lacks(&survey, file).and_then(|lacks| self.settle(file, &lacks).map(|()| lacks)) {
                Ok(lacks) if lacks.is_empty() => {}
                Ok(lacks) => incomplete
                    .push(json!({ "path": path, "providers": lacks.iter().map(to_json).collect::<Vec<Value>>() })),
                Err(cause) => errors.push((path.clone(), format!("cannot complete {path}: {cause}"))),
            }
        }
        for (_, message) in &errors {
            tracing::error!("{message}");
        }
        self.summarise(incomplete.len(), files.len(), errors.is_empty());
        let has_failed: bool = !errors.is_empty() || (self.check && !incomplete.is_empty());
        if self.json {
            let errors: Vec<Value> =
                errors.iter().map(|(source, error)| json!({ "source": source, "error": error })).collect();
            output::json(&json!({ "check": self.check, "files": incomplete, "errors": errors }))?;
        }
        if has_failed { Err(Reported.into()) } else { Ok(()) }
    }

    /// Adds the missing hashes to one lock file, unless `--check` is given, and logs what was missing.
    fn settle(&self, file: &LockFile, lacks: &[Lack]) -> Result<(), String> {
        if lacks.is_empty() {
            return Ok(());
        }
        if !self.check {
            relock::complete(file, lacks)
                .map_err(|error| format!("{error}; check the file and its directory, and run this again"))?;
        }
        let describe = |lack: &Lack| match lack.platforms.as_slice() {
            [] => format!("{} (checksums)", lack.address),
            platforms => format!("{} ({})", lack.address, text::some_of(platforms, 10)),
        };
        let verb: &str = if self.check { "lacks" } else { "gained" };
        tracing::info!("{} {verb} {}", file.path.display(), text::some_of(lacks.iter().map(describe), 10));
        Ok(())
    }

    fn summarise(&self, incomplete: usize, total: usize, is_sound: bool) {
        let files: String = text::count(total, "lock file");
        if incomplete > 0 && self.check {
            tracing::error!("hashes are missing from {incomplete} of {files}; run this command without --check");
        } else if incomplete > 0 {
            tracing::info!("changed {incomplete} of {files}; review and commit the changes");
        } else if total > 0 && is_sound {
            tracing::info!("nothing is missing from {files}");
        }
    }
}

fn to_json(Lack { address, hashes, platforms }: &Lack) -> Value {
    let platforms: Vec<String> = platforms.iter().map(Platform::to_string).collect();
    json!({ "address": address.to_string(), "platforms": platforms, "hashes": hashes })
}
