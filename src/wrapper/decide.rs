//! Pure functions that decide what the wrapper does about an `init`, and which packages it looks for.

use std::path::PathBuf;
use std::sync::Arc;

use super::arguments::Init;
use super::release::Release;
use crate::store::savings::Miss;
use crate::terraform::address::{Address, Constraint, DEFAULT_HOST, DEFAULT_NAMESPACE, Version};
use crate::terraform::config::{CACHE_VARIABLE, Client, Config, NO_MOUNT_VARIABLE};
use crate::terraform::lockfile::Locked;
use crate::terraform::project::Hint;

/// Why the wrapper asks no source in an `init`, and offers only stored packages that the lock file vouches for.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Reason {
    #[error("{CACHE_VARIABLE} is not set; set it to the mount, or set {NO_MOUNT_VARIABLE}=1")]
    NoCache,
    #[error("no providerfs of this release serves {}; run `providerfs reload`", .0.display())]
    OldMount(PathBuf),
    #[error("{0}")]
    NoStore(String),
    #[error("its `version` is not that of Terraform or OpenTofu 1.0 or later")]
    UnknownClient,
    #[error("{} is a pipe or a device, which only the client may read", .0.display())]
    Stream(PathBuf),
    #[error("{0}")]
    UnreadableConfig(String),
    #[error("{0}")]
    UnreadableLock(String),
    #[error("-plugin-dir takes providers from a directory of your own")]
    PluginDir,
    #[error("with -from-module, the configuration is not there yet")]
    FromModule,
    /// Such a provider runs before the wrapper can check it, and the client prompts only for one that it downloaded.
    #[error("a state_store provider runs during init")]
    StateStore,
    #[error("the wrapper does not follow trust_all_hashes")]
    TrustsAllHashes,
}

impl Reason {
    /// How the client's downloads are counted. `None` if it makes none, or the wrapper cannot see them.
    pub fn miss(&self) -> Option<Miss> {
        Some(match self {
            Self::NoCache => Miss::NoCache,
            Self::NoStore(_) => Miss::NoStore,
            Self::UnknownClient => Miss::UnknownClient,
            Self::Stream(_) => Miss::PipedConfig,
            Self::UnreadableConfig(_) => Miss::UnreadableConfig,
            Self::UnreadableLock(_) => Miss::UnreadableLock,
            Self::OldMount(_) | Self::PluginDir => return None,
            Self::FromModule => Miss::FromModule,
            Self::StateStore => Miss::StateStore,
            Self::TrustsAllHashes => Miss::TrustAllHashes,
        })
    }
}

/// What is known before the client runs.
#[derive(Default)]
pub struct Inputs {
    pub init: Init,
    pub has_directory: bool,
    pub release: Release,
    pub config: Arc<Config>,
    pub locked: Vec<Locked>,
    pub hint: Hint,
    /// The providers in `TF_REATTACH_PROVIDERS`, which are running already.
    pub unmanaged: Vec<Address>,
    /// Failures to open or read an input. The field for that input holds its default.
    pub faults: Vec<Reason>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// The client will fail before it installs anything.
    ExecClient,
    StandAside(Reason),
    Assist,
}

pub fn decide(Inputs { init, has_directory, release, config, hint, faults, .. }: &Inputs) -> Decision {
    if !has_directory {
        return Decision::ExecClient;
    }
    let trusts_all_hashes: bool = config.methods.iter().flatten().any(|method| method.trusts_all_hashes);
    let reasons: [(bool, Reason); 4] = [
        (init.has_plugin_dir, Reason::PluginDir),
        (init.copies_a_module, Reason::FromModule),
        (hint.has_state_store, Reason::StateStore),
        (trusts_all_hashes && release.locks_listed_hashes, Reason::TrustsAllHashes),
    ];
    let mut reasons = faults.iter().cloned().chain(reasons.into_iter().filter_map(|(holds, why)| holds.then_some(why)));
    reasons.next().map_or(Decision::Assist, Decision::StandAside)
}

/// How likely the client is to install a provider.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// The configuration names the provider.
    Named,
    /// The lock file names the provider, and a module that has not been read may need it.
    Likely,
    /// The client will drop the provider from the lock file unless the state needs it, so it is not worth a download.
    Unlikely,
}

#[derive(Debug)]
pub struct Want {
    pub address: Address,
    pub constraint: Constraint,
    pub need: Need,
    /// Whether the lock file decides the version. Otherwise the wrapper guesses it.
    pub is_locked: bool,
}

impl Inputs {
    /// The lock file's hashes for one release.
    pub fn hashes(&self, address: &Address, version: &Version) -> &[String] {
        self.entry(address).filter(|entry| entry.version == *version).map_or(&[], |entry| &entry.hashes)
    }

    fn entry(&self, address: &Address) -> Option<&Locked> {
        self.locked.iter().find(|entry| entry.address == *address)
    }

    /// The version that the client must take, if the lock file decides that.
    pub fn locked_version(&self, address: &Address) -> Option<&Version> {
        let may_inherit: bool = self.release.has_new_installer
            && address.host.as_str() == Client::OpenTofu.default_host()
            && address.namespace == DEFAULT_NAMESPACE;
        let inherited =
            || self.entry(&Address::new(DEFAULT_HOST, DEFAULT_NAMESPACE, &address.name).ok().filter(|_| may_inherit)?);
        self.entry(address).or_else(inherited).filter(|_| !self.init.upgrade).map(|entry| &entry.version)
    }

    /// Whether the hint already has every provider and constraint that the client will see.
    pub fn is_hint_final(&self) -> bool {
        self.hint.is_complete && !self.hint.has_remote_modules
    }
}

/// The packages to get ready before the client runs.
pub fn wants(inputs: &Inputs, decision: &Decision) -> Vec<Want> {
    let Inputs { init, hint, config, .. } = inputs;
    let locked = |address: &Address, version: &Version, need: Need| Want {
        address: address.clone(),
        constraint: Constraint::exactly(version.clone()),
        need,
        is_locked: true,
    };
    let mut wants: Vec<Want> = Vec::new();
    for (address, constraint) in hint.providers.iter().filter(|_| *decision == Decision::Assist) {
        match inputs.locked_version(address) {
            Some(version) if constraint.allows(version) => wants.push(locked(address, version, Need::Named)),
            None if !init.readonly => {
                let (address, constraint): (Address, Constraint) = (address.clone(), constraint.clone());
                wants.push(Want { address, constraint, need: Need::Named, is_locked: false });
            }
            // The client will fail and say why, unless a module has changed since it was installed.
            _ => {}
        }
    }
    // Offer nothing with `-plugin-dir`: a cached package would win over the one in that directory.
    for Locked { address, version, .. } in inputs.locked.iter().filter(|_| !init.has_plugin_dir) {
        let is_terraforms: bool = inputs.release.client == Client::OpenTofu && address.host.as_str() == DEFAULT_HOST;
        let is_unlikely: bool = init.upgrade || inputs.is_hint_final() || is_terraforms;
        if !wants.iter().any(|want| want.is_locked && want.address == *address) {
            wants.push(locked(address, version, if is_unlikely { Need::Unlikely } else { Need::Likely }));
        }
    }
    let is_overridden = |address: &Address| inputs.release.skips_overridden && config.overridden.contains(address);
    // With no configuration files, the client succeeds at once and touches nothing.
    wants.retain(|want| hint.has_files && !is_overridden(&want.address) && !inputs.unmanaged.contains(&want.address));
    wants
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change to a project that names `a` and `b`, and whose lock file has `a` and `c`.
    type Change = fn(&mut Inputs);

    fn inputs(change: Change) -> Inputs {
        let lock = ["a", "c"].map(|name| format!("provider \"{DEFAULT_HOST}/n/{name}\" {{\nversion = \"1.0.0\"\n}}\n"));
        let providers = ["n/a", "n/b"].map(|name| (name.parse().unwrap(), ">= 1".parse().unwrap())).into();
        let hint = Hint { providers, has_files: true, is_complete: true, ..Hint::default() };
        let locked = crate::terraform::lockfile::parse(&lock.concat()).unwrap();
        let mut inputs = Inputs { has_directory: true, locked, hint, ..Inputs::default() };
        change(&mut inputs);
        inputs
    }

    fn configure(inputs: &mut Inputs, methods: &str) {
        let text = format!("provider_installation {{\n{methods}\n}}");
        Arc::get_mut(&mut inputs.config).unwrap().add(Client::Terraform, "rc".as_ref(), &text).unwrap();
    }

    #[test]
    fn decisions() {
        const TRUSTED: &str = "network_mirror {\nurl = \"https://m/\"\ntrust_all_hashes = true\n}";
        let table: [(Change, Decision); 9] = [
            (|_| {}, Decision::Assist),
            (|i| i.hint = Hint::default(), Decision::Assist),
            (|i| i.has_directory = false, Decision::ExecClient),
            (|i| i.init.has_plugin_dir = true, Decision::StandAside(Reason::PluginDir)),
            (|i| i.init.copies_a_module = true, Decision::StandAside(Reason::FromModule)),
            (|i| i.hint.has_state_store = true, Decision::StandAside(Reason::StateStore)),
            (
                |i| (i.faults, i.init.has_plugin_dir) = (vec![Reason::NoCache], true),
                Decision::StandAside(Reason::NoCache),
            ),
            (|i| configure(i, TRUSTED), Decision::Assist),
            (
                |i| (_, i.release.locks_listed_hashes) = (configure(i, TRUSTED), true),
                Decision::StandAside(Reason::TrustsAllHashes),
            ),
        ];
        for (row, (change, expected)) in table.into_iter().enumerate() {
            assert_eq!(decide(&inputs(change)), expected, "row {row}");
        }
    }

    #[test]
    fn what_is_wanted() {
        let table: [(Change, &str); 10] = [
            (|_| {}, "a 1.0.0 Named; b >= 1.0.0 Named; c 1.0.0 Unlikely"),
            (|i| i.hint.has_remote_modules = true, "a 1.0.0 Named; b >= 1.0.0 Named; c 1.0.0 Likely"),
            (|i| i.hint = Hint { has_files: true, ..Hint::default() }, "a 1.0.0 Likely; c 1.0.0 Likely"),
            (|i| i.hint.has_files = false, ""),
            (|i| i.unmanaged = vec!["n/a".parse().unwrap()], "b >= 1.0.0 Named; c 1.0.0 Unlikely"),
            (|i| i.init.upgrade = true, "a >= 1.0.0 Named; b >= 1.0.0 Named; a 1.0.0 Unlikely; c 1.0.0 Unlikely"),
            (|i| i.init.readonly = true, "a 1.0.0 Named; c 1.0.0 Unlikely"),
            (|i| configure(i, "dev_overrides {\n\"n/b\" = \"/\"\n}"), "a 1.0.0 Named; c 1.0.0 Unlikely"),
            (|i| i.faults = vec![Reason::UnknownClient], "a 1.0.0 Unlikely; c 1.0.0 Unlikely"),
            (|i| i.init.has_plugin_dir = true, ""),
        ];
        for (change, expected) in table {
            let inputs = inputs(change);
            let show = |want: &Want| format!("{} {} {:?}", want.address.name, want.constraint, want.need);
            assert_eq!(wants(&inputs, &decide(&inputs)).iter().map(show).collect::<Vec<_>>().join("; "), expected);
        }
    }
}
