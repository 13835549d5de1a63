//! The checks of how the clients are set up.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Level, Verdict, fine, or_fine};
use crate::address::Platform;
use crate::config::{self, Client, Config, Location};
use crate::executable::Target;
use crate::{sys, wrapper};

fn resolved(path: &Path) -> PathBuf {
    sys::files::resolve(path).unwrap_or_else(|_| path.to_owned())
}

/// Where the client keeps its cache, and the setting that says so.
pub fn cache(config: Option<&Config>) -> Option<(PathBuf, &'static str)> {
    let variable = config::path_variable("TF_PLUGIN_CACHE_DIR").map(|path| (resolved(&path), "TF_PLUGIN_CACHE_DIR"));
    variable.or_else(|| Some((resolved(config?.plugin_cache_dir.as_ref()?), "plugin_cache_dir")))
}

/// With no mount, a plain cache is shared by every client that misses the wrapper.
pub fn plain_cache() -> Verdict {
    match cache(Config::load(Client::installed()).ok().as_ref()) {
        None => fine("no plain cache is set"),
        Some((path, setting)) => (
            Level::Warning,
            format!(
                "{setting} is {}, which the wrapper passes over but a client that misses it would share unsafely; unset it",
                path.display()
            ),
        ),
    }
}

pub fn wrappers() -> Verdict {
    let names = ["terraform", "tofu", "tflint"].into_iter();
    match names.filter_map(config::program_on_path).find(|path| !wrapper::is_wrapper(path)) {
        None => fine("it is in front of each client on PATH"),
        Some(path) => (
            Level::Warning,
            format!(
                "it is not in front of {}; run `eval \"$(providerfs env)\"`, or start clients with `providerfs run`",
                path.display()
            ),
        ),
    }
}

pub fn mirrors(point: &Path) -> Vec<Verdict> {
    let mut faults: BTreeSet<String> = BTreeSet::new();
    let store_of = |path: &Path| sys::filesystem_of(path)?.served_store;
    for client in [Client::Terraform, Client::OpenTofu] {
        let config: Config = match Config::load(client) {
            Ok(config) => config,
            Err(error) => {
                faults.insert(error.to_string());
                continue;
            }
        };
        let Some((cache, setting)) = cache(Some(&config)) else { continue };
        let listed = config.methods.map(|methods| {
            let paths = methods.into_iter().filter_map(|method| match method.location {
                Location::Directory(path) => Some(path),
                _ => None,
            });
            paths.collect::<Vec<PathBuf>>()
        });
        for mirror in listed.unwrap_or_else(|| config::implicit_mirrors(client, [Path::new(".")].into_iter())) {
            if resolved(&mirror) == cache
                || store_of(&cache).is_some_and(|store| store_of(&resolved(&mirror)) == Some(store))
            {
                faults.insert(format!(
                    "{} is both the cache and a filesystem mirror, so `init` without a lock file fails with \"cannot install \
                     existing provider directory to itself\"; unset {setting}, or take the mirror out",
                    mirror.display()
                ));
            }
        }
    }
    or_fine(
        faults.into_iter().map(|fault| (Level::Problem, fault)),
        &format!("{} is not both cache and mirror", point.display()),
    )
}

pub fn terragrunt(point: &Path) -> Verdict {
    let setting = |name: &str| {
        ["TG", "TERRAGRUNT"].into_iter().find_map(|prefix| {
            let name: String = format!("{prefix}_{name}");
            Some((config::variable(&name)?, name))
        })
    };
    let is_on = |(value, _): &(String, String)| matches!(value.to_lowercase().as_str(), "1" | "t" | "true");
    let Some((_, switch)) = setting("PROVIDER_CACHE").filter(is_on) else {
        return fine("its provider cache server is off");
    };
    let remedy: String = format!("unset {switch}: providerfs replaces that server");
    match setting("PROVIDER_CACHE_DIR").filter(|(path, _)| resolved(Path::new(path)).starts_with(point)) {
        Some((_, name)) => (
            Level::Problem,
            format!("{name} points into the mount, where Terragrunt's cache server may not write; {remedy}"),
        ),
        None => (
            Level::Warning,
            format!(
                "Terragrunt's provider cache server blanks TF_PLUGIN_CACHE_DIR, and so bypasses providerfs; {remedy}"
            ),
        ),
    }
}

pub fn architectures() -> Vec<Verdict> {
    let native: Platform = Platform::native();
    let misfits = ["terraform", "tofu", "tflint", "terragrunt"].into_iter().filter_map(|name| {
        let path: PathBuf = config::program_on_path(name)?;
        let target: Target =
            Target::of_file(&File::open(&path).ok()?).filter(|target| !target.suits(&native.os, &native.arch))?;
        let effect: &str =
            "it and its providers run under emulation, which ends in \"timeout while waiting for plugin to start\"";
        Some((
            Level::Problem,
            format!("{} is built for {target}, so {effect}; install its {native} build", path.display()),
        ))
    });
    or_fine(misfits, "none on PATH needs emulation")
}
