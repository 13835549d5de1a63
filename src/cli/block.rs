//! `block` and `unblock`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::places::StorePlace;
use super::{Reported, output, withdrawal};
use crate::package::blocks::{self, Rule, Rules};
use crate::package::{Package, Selector};
use crate::store::Store;
use crate::text;

/// Remove a release, and keep it from being installed again
///
/// What is running keeps its bytes, but nothing that is blocked starts again, even if it is pinned. With no
/// PACKAGE, this lists the rules, and the exit status is 1 if a block file has a mistake.
#[derive(clap::Args)]
pub struct Block {
    /// [HOST/]NAMESPACE/TYPE[@CONSTRAINT], with * for any name; what is left out matches everything
    #[arg(value_name = "PACKAGE", value_parser = blocks::parse_selector, requires = "reason")]
    packages: Vec<Selector>,

    /// What to tell whoever is refused
    #[arg(long, value_name = "TEXT", requires = "packages", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,

    /// List the rules of this block file alone, with no store; the exit status is 1 if it has a mistake
    #[arg(long, value_name = "FILE", conflicts_with = "packages")]
    check: Option<PathBuf>,

    /// Print the rules as a JSON array
    #[arg(long)]
    json: bool,
}

impl Block {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let Rules { rules, holds } = if let Some(file) = &self.check {
            let rules: Rules = Rules::of_file(file);
            rules.warn_of_holds();
            rules
        } else {
            let store: Store = store.open()?;
            self.reason.iter().try_for_each(|reason| self.add(&store, reason))?;
            store.blocks()?
        };
        if self.json {
            output::json(&rules)?;
        } else if rules.is_empty() {
            tracing::info!("nothing is blocked");
        } else if self.packages.is_empty() {
            let row = |Rule { package, reason, file }: Rule| {
                [package.to_string(), file.unwrap_or_else(|| "the store".to_owned()), reason]
            };
            output::table(["PACKAGE", "FROM", "REASON"], rules.into_iter().map(row))?;
        }
        if self.packages.is_empty() && !holds.is_empty() { Err(Reported.into()) } else { Ok(()) }
    }

    fn add(&self, store: &Store, reason: &str) -> Result<()> {
        store.change_blocks(|rules| {
            for package in &self.packages {
                rules.retain(|rule| rule.package != *package);
                rules.push(Rule { package: package.clone(), reason: reason.to_owned(), file: None });
            }
        })?;
        let withdrawn: Vec<Arc<Package>> = store.withdraw_blocked()?;
        store.notify_mounts();
        for selector in &self.packages {
            match withdrawn.iter().any(|package| selector.matches(&package.id)) {
                true => tracing::info!("blocked {selector}"),
                false => tracing::info!("blocked {selector}, which matches nothing that is in the store now"),
            }
        }
        withdrawal::announce(store, &withdrawn);
        Ok(())
    }
}

/// Allow a blocked release again
#[derive(clap::Args)]
pub struct Unblock {
    /// A rule's package and constraint, as `providerfs block` lists them
    #[arg(required = true, value_name = "PACKAGE", value_parser = blocks::parse_selector)]
    packages: Vec<Selector>,
}

impl Unblock {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let Rules { rules, .. } = store.blocks()?;
        for selector in &self.packages {
            let same: Vec<&Rule> = rules.iter().filter(|rule| rule.package == *selector).collect();
            let all: String = text::some_of(rules.iter().map(|rule| &rule.package), 5);
            ensure!(!rules.is_empty(), "nothing is blocked in {}; check --store", store.root().display());
            ensure!(!same.is_empty(), "no rule is {selector}, so nothing was unblocked; give one of these: {all}");
            if let Some(rule) = same.first().filter(|_| same.iter().all(|rule| rule.file.is_some())) {
                bail!("{selector} comes from a block file, so nothing was unblocked; {}", rule.remedy());
            }
        }
        store.change_blocks(|rules| rules.retain(|rule| !self.packages.contains(&rule.package)))?;
        store.notify_mounts();
        self.packages.iter().for_each(|selector| tracing::info!("unblocked {selector}"));
        Ok(())
    }
}
