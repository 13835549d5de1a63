use std::sync::Arc;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::places::StorePlace;
use super::progress::Bars;
use super::{output, withdrawal};
use crate::package::{Package, Rank};
use crate::store::git_mirrors::GitMirror;
use crate::store::{Check, Store, Verdict};
use crate::text;

/// Check the store for damage; --repair fixes it
///
/// The exit status is 1 if there is damage that was not repaired.
#[derive(clap::Args)]
pub struct Verify {
    /// Withdraw the damaged packages, so that the next install or fetch restores them, replace the
    /// damaged shared copies, and delete the damaged git mirrors
    #[arg(long)]
    repair: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let store: Store = store.open()?;
        let was_rebuilt: bool = self.repair && store.repair_current()?;
        if was_rebuilt {
            tracing::warn!(
                "the current generation was damaged, and is rebuilt from the manifests that can be read; what the \
                 others added or removed is undone, so check `providerfs list`"
            );
        }
        let verdict: Verdict = store.verify(&Bars)?;
        let Verdict { generation, checked: (count, size), blobs, packages, copies, history } = &verdict;
        packages.iter().for_each(|(package, damage)| tracing::warn!("{} is damaged: {damage}", package.id));
        for (blob, damage) in blobs.iter().filter(|(blob, _)| !generation.blobs().any(|needed| needed == **blob)) {
            tracing::warn!("the blob {blob}, which only earlier generations need, {damage}");
        }
        for (package, damage) in copies {
            tracing::warn!("the shared copy of {} is damaged: {damage}", package.id);
        }
        history.iter().for_each(|error| tracing::warn!("{error}"));
        let (sound_mirrors, mirrors): (Vec<GitMirror>, Vec<GitMirror>) =
            store.git_mirrors().into_iter().partition(GitMirror::is_sound);
        let urls: Vec<String> = mirrors.iter().map(GitMirror::name).collect();
        urls.iter().for_each(|url| tracing::warn!("the git mirror of {url} is damaged"));
        let has_sound_blobs: bool = !was_rebuilt && blobs.is_empty() && packages.is_empty() && history.is_empty();
        let is_sound: bool = has_sound_blobs && copies.is_empty() && mirrors.is_empty();
        if self.repair && !has_sound_blobs {
            withdrawal::announce(&store, &store.repair(&verdict)?);
            tracing::info!("repaired; the next `init` or `providerfs fetch` restores what was removed");
        }
        for (package, _) in copies.iter().filter(|_| self.repair) {
            store.ensure_copy(generation, package, Check::Thorough)?;
            tracing::info!("replaced the shared copy of {}", package.id);
        }
        for (mirror, url) in mirrors.iter().zip(&urls).filter(|_| self.repair) {
            mirror.delete()?;
            tracing::info!("deleted the git mirror of {url}; the next `init` makes it again");
        }
        if self.json {
            let describe = |damaged: &[(Arc<Package>, String)]| -> Vec<Value> {
                damaged.iter().map(|(package, how)| output::package_with(package, "damage", how.as_str())).collect()
            };
            output::json(&json!({
                "sound": is_sound, "repaired": self.repair && !is_sound, "blobs": count, "size": size,
                "damaged": describe(packages), "damaged_copies": describe(copies),
                "damaged_blobs": blobs.keys().collect::<Vec<_>>(), "damaged_modules": urls,
            }))?;
        }
        if is_sound {
            let of_mirrors: String = match sound_mirrors.len() {
                0 => String::new(),
                count => format!(", and {}", text::count(count, "git mirror")),
            };
            tracing::info!(
                "all is sound: {}, {}{of_mirrors}",
                text::count(generation.packages.len(), "package"),
                text::size(*size)
            );
            let adopted = generation.packages.values().filter(|package| store.rank(package) == Rank::Adopted);
            let adopted: String = text::some_of(adopted.map(|package| package.id.selector()), 3);
            if !adopted.is_empty() {
                tracing::warn!(
                    "what came from a plain cache may have been damaged there: {adopted}; the next `init` or `providerfs \
                     fetch` that downloads such a package checks and heals it"
                );
            }
        } else if !self.repair {
            bail!("the store is damaged; run `providerfs verify --repair`");
        }
        Ok(())
    }
}
