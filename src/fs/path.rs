//! Paths under the mount's root, and the published files that they name. The root is the empty path.

use std::sync::Arc;

use crate::package::{self, FileEntry, Package, PackageId};
use crate::store::Generation;

/// A path at or below a package, split in two.
#[derive(Clone, Copy)]
pub struct InPackage<'a> {
    pub package: &'a str,
    /// Empty for the package itself.
    pub inner: &'a str,
}

/// Splits a path into its package and the rest. `None` for the directories above packages.
pub fn in_package(path: &str) -> Option<InPackage<'_>> {
    package::split_path(path).map(|(package, inner)| InPackage { package, inner })
}

pub fn is_package(path: &str) -> bool {
    in_package(path).is_some_and(|place| place.inner.is_empty())
}

/// The provider that OpenTofu locks with the file at this path.
pub fn locked_package(path: &str) -> Option<PackageId> {
    path.strip_suffix(".lock")?.parse().ok().filter(PackageId::is_provider)
}

/// Whether an empty file may be made here: not inside a package, and not named like a plugin or a providerfs file.
pub fn may_be_lock_file(path: &str) -> bool {
    let name: &str = path.rsplit('/').next().unwrap_or_default();
    let is_taken: bool = ["terraform-provider-", package::RULESET_PREFIX].iter().any(|prefix| name.starts_with(prefix))
        || name.contains(".providerfs")
        || path.parse::<PackageId>().is_ok();
    in_package(path).is_none_or(|place| place.inner.is_empty()) && !is_taken && name.len() <= 255
}

/// The directories above a path, nearest first and the root last.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(package::parent(path), |path| package::parent(path))
}

pub fn is_above(directory: &str, path: &str) -> bool {
    ancestors(path).any(|ancestor| ancestor == directory)
}

/// Whether a generation has a file or a directory at this path.
pub fn is_published(generation: &Generation, path: &str) -> bool {
    let Some(InPackage { package, inner }) = in_package(path) else {
        return path.is_empty() || generation.entries(path).next().is_some();
    };
    generation.packages.get(package).is_some_and(|found| found.file(inner).is_some() || found.has_directory(inner))
}

#[derive(Clone)]
pub struct PublishedFile {
    pub package: Arc<Package>,
    pub entry: FileEntry,
}

impl PublishedFile {
    pub fn find(package: &Arc<Package>, inner: &str) -> Option<Self> {
        Some(Self { entry: package.file(inner)?.clone(), package: Arc::clone(package) })
    }

    /// Whether the generation has this very file, and not another file or a later copy under its name.
    pub fn is_in(&self, generation: &Generation) -> bool {
        let package: Option<&Arc<Package>> = generation.packages.get(&self.package.id);
        package.is_some_and(|now| now.added == self.package.added && now.file(&self.entry.path) == Some(&self.entry))
    }

    pub fn path(&self) -> String {
        package::join(self.package.id.path(), &self.entry.path)
    }
}
