//! The checks of how the clients are set up.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Level, Verdict, fine, or_fine};
use crate::control::live_mount;
use crate::control::mount_options::PRIVATE_RULE;
use crate::fetch::remote::Mirror;
use crate::package::executable::Target;
use crate::store::Store;
use crate::store::import::{self, Form};
use crate::terraform::address::Platform;
use crate::terraform::config::{self, Client, Config, Location, MAY_BREAK_VARIABLE};
use crate::terraform::programs;
use crate::text::progress::Silent;
use crate::{sys, text, wrapper};

fn resolved(path: &Path) -> PathBuf {
    sys::files::resolve(path).unwrap_or_else(|_| path.to_owned())
}

/// Returns the client's plugin cache directory, and the name of the setting that chose it.
pub fn cache(config: Option<&Config>) -> Option<(PathBuf, &'static str)> {
    let variable = config::path_variable("TF_PLUGIN_CACHE_DIR").map(|path| (resolved(&path), "TF_PLUGIN_CACHE_DIR"));
    variable.or_else(|| Some((resolved(config?.plugin_cache_dir.as_ref()?), "plugin_cache_dir")))
}

/// Warns if a plugin cache is configured with no mount: clients that bypass the wrapper would share it unsafely.
pub fn plain_cache() -> Verdict {
    match cache(Config::load(Client::installed()).ok().as_ref()) {
        None => fine("no plain cache is set"),
        Some((path, setting)) => (
            Level::Warning,
            format!(
                "{setting} is {}, which the wrapper ignores but a client that misses it would share unsafely; unset it",
                path.display()
            ),
        ),
    }
}

fn filesystem_mirrors(client: Client, config: &Config) -> Vec<PathBuf> {
    let Some(methods) = &config.methods else { return config::implicit_mirrors(client, [Path::new(".")].into_iter()) };
    let paths = methods.iter().filter_map(|method| match &method.location {
        Location::Directory(path) => Some(path.clone()),
        _ => None,
    });
    paths.collect()
}

/// Warns of each provider whose build in an unpacked mirror differs from the store's. A plain cache links to the
/// mirror, but the store has a copy, so a client that trusts its cache would run the old build.
pub fn rebuilt_providers(store: &Path) -> Vec<Verdict> {
    let Some(generation) = Store::id_at(store).and_then(|_| Store::open(store).ok()?.current().ok()) else {
        return Vec::new();
    };
    let of_client = |client: Client| Config::load(client).map(|config| filesystem_mirrors(client, &config));
    let mirrors: BTreeSet<PathBuf> =
        [Client::Terraform, Client::OpenTofu].into_iter().flat_map(of_client).flatten().collect();
    let plain = mirrors
        .iter()
        .filter(|mirror| sys::filesystem_of(&resolved(mirror)).is_none_or(|found| found.served_store.is_none()));
    let sources =
        plain.flat_map(|mirror| import::scan_mirror(mirror)).flatten().filter(|source| source.form == Form::Unpacked);
    let rebuilt = sources.filter_map(|source| {
        let stored = generation.packages.get(&source.id)?;
        let difference: String = stored.difference(&import::unpack(&source, stored.origin.clone(), None, &Silent).ok()?.package)?;
        let message: String = format!(
            "the store has another build of {} than its mirror ({difference}), which a bare client runs with no word if it is \
             Terraform before 1.4 or has {MAY_BREAK_VARIABLE}; use the wrapper, or run `providerfs import --replace {}`",
            source.id,
            text::shell_path(&source.path)
        );
        Some((Level::Warning, message))
    });
    rebuilt.collect()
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
        // Terraform cannot read a method that only OpenTofu has, which is no fault where OpenTofu is the client.
        faults.extend(config.faults().filter(|_| client == Client::installed()).map(ToString::to_string));
        let Some((cache, setting)) = cache(Some(&config)) else { continue };
        for mirror in filesystem_mirrors(client, &config) {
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

/// Warns if this user has providers that need credentials, which a shared mount leaves each user to download.
pub fn credentials(point: &Path) -> Option<Verdict> {
    live_mount::summary(point).filter(live_mount::Summary::keeps_private_out)?;
    let has_login = |config: Config| {
        let is_closed = |location: &Location| match location {
            Location::Network(url) => Mirror::new(&config, url).is_ok_and(|mirror| mirror.has_credentials()),
            // An OCI registry asks for its login only later, and the private store then shows it.
            Location::Oci(_) | Location::Direct | Location::Directory(_) | Location::Faulty(_) => false,
        };
        config.methods.iter().flatten().any(|method| is_closed(&method.location))
    };
    let is_affected: bool = Config::load(Client::installed()).is_ok_and(has_login)
        || wrapper::private_store().is_ok_and(|path| Store::id_at(&path).is_some());
    Some(match is_affected {
        true => (Level::Warning, format!("some of your providers are kept apart from the mount: {PRIVATE_RULE}")),
        false => fine("what needs credentials stays out of this shared mount, unless it has --share-authenticated"),
    })
}

pub fn terragrunt(point: &Path) -> Verdict {
    let Some((_, switch)) = config::terragrunt_variable("PROVIDER_CACHE").filter(|(value, _)| config::is_true(value))
    else {
        return fine("its provider cache server is off");
    };
    let remedy: String = format!("unset {switch}: providerfs replaces that server");
    match config::terragrunt_variable("PROVIDER_CACHE_DIR")
        .filter(|(path, _)| resolved(Path::new(path)).starts_with(point))
    {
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
    let misfits = programs::NAMES.into_iter().chain(["terragrunt"]).filter_map(|name| {
        let path: PathBuf = config::program_on_path(name)?;
        let path: PathBuf = wrapper::in_place::script::read(&path).map_or(path, |script| script.client);
        let target: Target =
            Target::of_file(&File::open(&path).ok()?).filter(|target| !target.suits(&native.os, &native.arch))?;
        let effect: &str =
            "it and its providers run under emulation, which ends in \"timeout while waiting for plugin to start\"";
        Some((
            Level::Problem,
            format!("{} is built for {target}, so {effect}; install its {native} build", path.display()),
        ))
    });
    or_fine(misfits, "each on PATH is built for this processor")
}
