//! Decides what happens to an arriving package, above all when the store has one of that name already.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::{Candidate, Generation, Store, StoreError};
use crate::package::blocks::{Blocked, Rules};
use crate::package::{Origin, Package, PackageId, Rank, Voucher};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Added,
    /// The package has replaced the stored one, because the owner asked for that with `--replace`.
    Replaced,
    /// The stored package has given way, by the rules of rank. The text gives its rank, and how it differed.
    Superseded(String),
    /// The store has the same contents already.
    Present,
    /// The store has other contents under this name, in the way described, and keeps them.
    Conflict(String),
    Blocked(Blocked),
}

/// What to do when the store has a package of the same name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    /// Keep the stored package, unless its rank makes it give way to the new one.
    Keep,
    Replace,
}

impl Store {
    /// Returns a package's rank. An import with no recorded rank is `Adopted` if it came from under a mount point.
    pub fn rank(&self, package: &Package) -> Rank {
        let was_adopted = || {
            let mountpoint: Option<&str> = package.origin.source.strip_suffix(package.id.path());
            mountpoint.is_some_and(|path| self.has_adopted_from(Path::new(path).components().as_path()))
        };
        match package.origin.rank(package.zh.is_some()) {
            Rank::Imported if package.origin.rank.is_none() && was_adopted() => Rank::Adopted,
            rank => rank,
        }
    }

    /// Whether a package with other contents, from the origin `new`, would replace `old`. A pinned one never gives way.
    pub fn gives_way(&self, old: &Package, new: &Origin, has_zip: bool) -> Result<bool, StoreError> {
        Ok(self.is_outranked(old, new, has_zip) && !self.pins()?.contains(&old.id))
    }

    fn is_outranked(&self, old: &Package, new: &Origin, has_zip: bool) -> bool {
        let new = Voucher { origin: new, rank: new.rank(has_zip) };
        Voucher { origin: &old.origin, rank: self.rank(old) }.gives_way_to(new, self.owner)
    }

    /// Returns each candidate's outcome, and those that change the store. Of two with one name, the first wins.
    pub(super) fn sift(
        &self,
        base: &Generation,
        candidates: &[Candidate],
        existing: Existing,
    ) -> Result<(Vec<Outcome>, Vec<Candidate>), StoreError> {
        let mut fresh: BTreeMap<&PackageId, Candidate> = BTreeMap::new();
        let mut outcomes: Vec<Outcome> = Vec::with_capacity(candidates.len());
        let rules: Rules = self.blocks()?;
        for candidate in candidates {
            let new: &Package = &candidate.package;
            let old: Option<&Arc<Package>> = base.packages.get(&new.id);
            // An adopted package is not a new install, so holds do not apply to it.
            if let Err(blocked) =
                if new.origin.rank == Some(Rank::Adopted) { rules.check(&new.id) } else { rules.check_install(&new.id) }
            {
                outcomes.push(Outcome::Blocked(blocked));
                continue;
            }
            if let Some(first) = fresh.get(&new.id) {
                outcomes.push(first.package.difference(new).map_or(Outcome::Present, Outcome::Conflict));
                continue;
            }
            let outcome: Outcome = match old {
                None => Outcome::Added,
                Some(_) if existing == Existing::Replace => Outcome::Replaced,
                Some(old) => self.judge(old, new)?,
            };
            let entry: Option<Candidate> = match (&outcome, old) {
                (Outcome::Added | Outcome::Replaced | Outcome::Superseded(_), _) => Some(candidate.clone()),
                (Outcome::Present, Some(old)) => {
                    self.annotated(old, new).map(|package| Candidate { package: Arc::new(package), blobs: Vec::new() })
                }
                _ => None,
            };
            fresh.extend(entry.map(|entry| (&new.id, entry)));
            outcomes.push(outcome);
        }
        Ok((outcomes, fresh.into_values().collect()))
    }

    fn judge(&self, old: &Package, new: &Package) -> Result<Outcome, StoreError> {
        let difference: Option<String> = old.difference(new);
        // A difference in modes alone is never a conflict, but a more trusted package may fix it.
        let Some(change) = difference.clone().or_else(|| old.difference_in_modes(new)) else {
            return Ok(Outcome::Present);
        };
        if self.gives_way(old, &new.origin, new.zh.is_some())? {
            return Ok(Outcome::Superseded(format!("the {} package ({change})", self.rank(old))));
        }
        Ok(difference.map_or(Outcome::Present, Outcome::Conflict))
    }

    /// Returns `old` updated with the rank, zip, zip ids and installers of `new`, whose files are the same, or `None`
    /// if that changes nothing.
    fn annotated(&self, old: &Package, new: &Package) -> Option<Package> {
        let mut package: Package = self.with_better_origin(old, new).unwrap_or_else(|| old.clone());
        package.origin.zip_ids = old.origin.zip_ids.clone().into_iter().chain(new.origin.zip_ids.clone()).collect();
        package.origin.installers = &old.origin.installers | &new.origin.installers;
        // The package stops being private once the same files arrive in a public zip.
        package.origin.is_private = old.origin.is_private && (new.origin.is_private || new.zh.is_none());
        // If a private package now has another user's origin, its earlier user keeps access as an installer.
        if package.origin.is_private && package.origin.uid != old.origin.uid {
            package.origin.installers.insert(old.origin.uid.unwrap_or(self.owner));
        }
        // Whoever brings the same files may read a private package. Two users can finish one at the same moment.
        let is_owners = |uid: u32| package.origin.uid.is_none() && uid == self.owner && !new.origin.is_from_guest;
        if let Some(uid) = new.origin.uid
            && package.origin.is_private
            && !package.origin.is_known_to(uid)
            && !is_owners(uid)
        {
            package.origin.installers.insert(uid);
        }
        (package != *old).then_some(package)
    }

    fn with_better_origin(&self, old: &Package, new: &Package) -> Option<Package> {
        let (old_rank, new_rank): (Rank, Rank) = (self.rank(old), self.rank(new));
        let rises: bool = new_rank > old_rank
            && (new_rank == Rank::Verified || self.is_outranked(old, &new.origin, new.zh.is_some()));
        if !rises && !tells_more(new, old) {
            return None;
        }
        let zip: &Package = if new.zh.is_some() { new } else { old };
        let (files, directories) = (old.files.clone(), old.directories.clone());
        let mut package = Package { files, directories, added: old.added, origin: new.origin.clone(), ..zip.clone() };
        if !rises {
            (package.origin.rank, package.origin.uid) = (Some(old_rank), old.origin.uid);
        }
        if !new.origin.is_fetch() && is_same_download(new, old) {
            package.origin.uids.extend(&old.origin.uids);
        }
        Some(package)
    }
}

/// Whether to record the zip and the origin of `new` for `old`, which has the same files. Another user's claim never
/// replaces what the owner has checked.
fn tells_more(new: &Package, old: &Package) -> bool {
    if new.zh.is_none() || old.zh.is_none() {
        return new.zh.is_some();
    }
    if new.origin.is_import() {
        return old.checksums.is_empty() && !new.checksums.is_empty();
    }
    match (new.origin.is_fetch(), old.origin.is_fetch()) {
        (true, false) => true,
        (true, true) => !is_same_download(new, old) || new.checksums != old.checksums,
        (false, true) => false,
        (false, false) if !old.checksums.is_empty() => false,
        (false, false) => !is_same_download(new, old) || !new.origin.uids.is_subset(&old.origin.uids),
    }
}

fn is_same_download(new: &Package, old: &Package) -> bool {
    new.zh == old.zh && new.origin.source == old.origin.source
}
