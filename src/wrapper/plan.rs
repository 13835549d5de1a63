//! Deciding which packages an `init` will want, and getting them ready. Nothing here touches the lock file.

use std::io::Write;
use std::process::Output;

use anyhow::Result;

use super::arguments::Init;
use super::client::Program;
use super::release::{self, Release};
use super::supply::{Supplied, Supplier, SupplyError};
use super::workdir::Workdir;
use crate::address::{Address, Constraint, DEFAULT_HOST, DEFAULT_NAMESPACE, Version};
use crate::blocks::Rules;
use crate::config::Client;
use crate::fetch::{self, Demand, FetchError, Wanted};
use crate::inbox::InboxError;
use crate::lockfile::Locked;
use crate::package::PackageId;
use crate::parallel;
use crate::project::{Project, Requirements};

/// A package that is in the store and has been vouched for.
pub struct Ready {
    pub id: PackageId,
    pub address: Address,
    pub version: Version,
    /// Whether the lock file has hashes for this version. If not, it is a guess at what the client will choose.
    pub is_locked: bool,
    pub supplied: Supplied,
}

#[derive(Default)]
pub struct Plan {
    pub ready: Vec<Ready>,
    /// The providers that the client must get by itself.
    pub left: Vec<(Address, SupplyError)>,
    /// Whether the modules have been upgraded already, so that `init` need not do it again.
    pub has_upgraded_modules: bool,
    /// Some provider comes from an unpacked mirror. In a cache of its own, the client links to that, and so runs each rebuild.
    pub has_unpacked: bool,
}

impl Plan {
    /// A client takes a cached package that is not locked only if it is told to take any. It is then given
    /// a cache of its own, which holds nothing but what has been vouched for.
    ///
    /// `is_trusting` says that it would take any package from the mount too.
    pub fn needs_private_cache(&self, is_trusting: bool) -> bool {
        let is_left_for = |matches: fn(&SupplyError) -> bool| self.left.iter().any(|(_, error)| matches(error));
        // A client that downloads a version which was published again with other bytes meets the mount's
        // refusal. A trusting one would run the stored bytes instead.
        if is_left_for(|error| matches!(error, SupplyError::Inbox(InboxError::Conflict(_)))) {
            return is_trusting;
        }
        self.has_unpacked
            || self.ready.iter().any(|ready| !ready.is_locked)
            || is_left_for(|error| matches!(error, SupplyError::Inbox(InboxError::Full)))
            || (is_trusting && is_left_for(|error| matches!(error, SupplyError::ReadOnlyLock)))
    }
}

pub struct Planner<'a> {
    pub program: &'a Program,
    pub init: &'a Init,
    pub project: &'a Project,
    pub workdir: &'a Workdir,
    pub locked: &'a [Locked],
    pub overridden: &'a [Address],
    pub rules: &'a Rules,
    pub supplier: Supplier<'a>,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::default();
        let mut requirements: Requirements = self.project.requirements()?;
        if requirements.has_remote_modules && !self.init.keeps_modules && self.must_guess(&requirements) {
            self.install_modules()?;
            plan.has_upgraded_modules = self.init.upgrade;
            requirements = self.project.requirements()?;
        }
        let is_unlocked =
            |address: &&Address| self.locked_version(address).is_none() && !self.overridden.contains(address);
        if let Some(address) = requirements.providers.keys().find(is_unlocked).filter(|_| self.init.readonly) {
            anyhow::bail!("the lock file lacks {address}, and -lockfile=readonly forbids adding it");
        }
        let demands: Vec<Demand> = self.demands(&requirements);
        for (demand, outcome) in
            demands.iter().zip(parallel::map(&demands, |demand| fetch::contain(|| self.prepare(demand))))
        {
            match outcome {
                Ok(ready) => plan.ready.extend(ready),
                Err(SupplyError::Unpacked) => plan.has_unpacked = true,
                Err(SupplyError::Blocked(blocked)) if requirements.providers.contains_key(&demand.address) => {
                    return Err(blocked.into());
                }
                // The client may be about to drop this entry from the lock file.
                Err(SupplyError::Blocked(_)) => {}
                Err(error) => plan.left.push((demand.address.clone(), error)),
            }
        }
        Ok(plan)
    }

    fn release(&self) -> &Release {
        self.supplier.release
    }

    fn entry(&self, address: &Address) -> Option<&Locked> {
        self.locked.iter().find(|locked| locked.address == *address)
    }

    /// A lock file that names every provider in sight is taken to name those of remote modules too.
    fn must_guess(&self, requirements: &Requirements) -> bool {
        let is_unlocked: bool =
            self.locked.is_empty() || requirements.providers.keys().any(|address| self.entry(address).is_none());
        !self.init.readonly && (self.init.upgrade || is_unlocked)
    }

    /// Has the client download the modules now, since they can add providers and constraints.
    fn install_modules(&self) -> Result<()> {
        let mut arguments = self.init.other_command("get");
        arguments.extend(self.init.upgrade.then(|| "-update".into()));
        arguments.extend(self.init.module_flags.iter().map(Into::into));
        let output: Output = release::quiet_command(self.program, &arguments).output()?;
        anyhow::ensure!(output.status.success(), "`get` could not install the modules");
        // These are the lines that `init` would have printed for the modules.
        if !self.init.json {
            let _ = std::io::stdout().write_all(&output.stdout).and_then(|()| std::io::stdout().flush());
        }
        Ok(())
    }

    fn demands(&self, requirements: &Requirements) -> Vec<Demand> {
        let mut wanted: Vec<(&Address, Constraint)> = Vec::new();
        for (address, constraint) in &requirements.providers {
            match self.locked_version(address).filter(|_| !self.init.upgrade) {
                Some(version) if constraint.allows(version) => {
                    wanted.push((address, Constraint::exactly(version.clone())))
                }
                None => wanted.push((address, constraint.clone())),
                // The client will fail, and say why.
                Some(_) => {}
            }
        }
        // The state, or a module that is not installed yet, may need the other entries.
        for Locked { address, version, .. } in self.locked {
            let is_terraforms: bool =
                self.release().client == Client::OpenTofu && address.host.as_str() == DEFAULT_HOST;
            if !requirements.providers.contains_key(address) && !is_terraforms {
                wanted.push((address, Constraint::exactly(version.clone())));
            }
        }
        wanted.retain(|(address, _)| !self.overridden.contains(address));
        wanted
            .into_iter()
            .map(|(address, constraint)| Demand { address: address.clone(), constraint, lock: None })
            .collect()
    }

    fn locked_version(&self, address: &Address) -> Option<&Version> {
        let may_inherit: bool = self.release().has_new_installer()
            && address.host.as_str() == Client::OpenTofu.default_host()
            && address.namespace == DEFAULT_NAMESPACE;
        let inherited =
            || self.entry(&Address::new(DEFAULT_HOST, DEFAULT_NAMESPACE, &address.name).ok().filter(|_| may_inherit)?);
        self.entry(address).or_else(inherited).map(|locked| &locked.version)
    }

    /// Returns `None` for a provider that the working directory has a copy of already.
    fn prepare(&self, demand: &Demand) -> Result<Option<Ready>, SupplyError> {
        let want = |version: Version| {
            Wanted::new(&demand.address, &version, &self.release().platform).map_err(FetchError::from)
        };
        let mut wanted: Wanted = want(self.supplier.sources.choose(demand)?)?;
        // The release that mends a blocked one may be newer than the list that is remembered.
        if self.rules.check(&wanted.id).is_err() {
            wanted = want(self.supplier.sources.choose_afresh(demand)?)?;
        }
        let version: Version = wanted.version.clone();
        self.rules.check(&wanted.id)?;
        let entry: Option<&Locked> = self.entry(&demand.address).filter(|locked| locked.version == version);
        let hashes: &[String] = entry.map_or(&[], |locked| &locked.hashes);
        let is_stored: bool = self.supplier.cache.record(&wanted.id)?.is_some();
        if !is_stored
            && !hashes.is_empty()
            && self.workdir.installed_h1(&wanted.id).is_some_and(|h1| hashes.contains(&h1))
        {
            return Ok(None);
        }
        let supplied: Supplied = self.supplier.supply(&wanted, hashes)?;
        if self.init.readonly && !hashes.contains(&supplied.h1) {
            return Err(SupplyError::ReadOnlyLock);
        }
        Ok(Some(Ready { id: wanted.id, address: wanted.address, version, is_locked: !hashes.is_empty(), supplied }))
    }
}
