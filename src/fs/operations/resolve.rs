//! What a path is for a given caller. An installer sees its own install, and everybody else the current generation.

use std::sync::Arc;

use super::visibility::is_secret;
use crate::fs::error::FsError;
use crate::fs::inode::Target;
use crate::fs::install::{Install, Phase};
use crate::fs::path::{InPackage, PublishedFile, in_package, is_above, is_published};
use crate::fs::request::Request;
use crate::fs::view::Visibility;
use crate::package::Package;
use crate::store::Generation;

pub fn resolve(request: &Request, path: &str) -> Result<Option<Target>, FsError> {
    let place: Option<InPackage> = in_package(path);
    if let Some(InPackage { package, inner }) = place
        && let Some(install) = own_install(request, package)?
    {
        return Ok(in_install(install, path, inner));
    }
    if let Some(target) = in_generation(request, &request.generation, path) {
        return Ok(Some(target));
    }
    if request.parts.locks().exists(path) {
        return Ok(Some(Target::Lock(path.to_owned())));
    }
    if place.is_none() && is_empty_directory(request, path)? {
        return Ok(Some(Target::Directory(path.into())));
    }
    Ok(generation_listed(request, path)?.and_then(|generation| in_generation(request, &generation, path)))
}

pub fn own_install(request: &Request, package: &str) -> Result<Option<Arc<Install>>, FsError> {
    Ok(request.client_at(package)?.and_then(|client| client.install(package)))
}

/// An earlier generation in which the caller has just seen this path.
pub fn generation_listed(request: &Request, path: &str) -> Result<Option<Arc<Generation>>, FsError> {
    Ok(match request.client()? {
        Some(client) => client.generation_listed(path),
        None => request.parts.view().seen_by_outsiders(path),
    })
}

/// Resolves a path in a generation. Another user's private provider is an empty directory, as its dentry is shared.
pub fn in_generation(request: &Request, generation: &Generation, path: &str) -> Option<Target> {
    match in_package(path) {
        Some(InPackage { package, inner }) => {
            let package: &Arc<Package> = generation.packages.get(package)?;
            let is_shown: bool = !is_secret(request, package) || (inner.is_empty() && package.id.is_directory());
            in_published(package, path, inner).filter(|_| is_shown)
        }
        None => is_published(generation, path).then(|| Target::Directory(path.into())),
    }
}

fn in_published(package: &Arc<Package>, path: &str, inner: &str) -> Option<Target> {
    let directory = || package.has_directory(inner).then(|| Target::Directory(path.into()));
    PublishedFile::find(package, inner).map(Target::File).or_else(directory)
}

pub fn in_install(install: Arc<Install>, path: &str, inner: &str) -> Option<Target> {
    let draft = install.draft();
    match draft.phase() {
        Phase::Hidden => None,
        Phase::Published { package, .. } => in_published(package, path, inner),
        _ if draft.tree().files.contains_key(inner) => Some(Target::Draft(Arc::clone(&install), inner.to_owned())),
        _ if inner.is_empty() => install.id.is_directory().then(|| Target::Directory(path.into())),
        _ => draft.tree().directories.contains(inner).then(|| Target::Directory(path.into())),
    }
}

fn is_empty_directory(request: &Request, path: &str) -> Result<bool, FsError> {
    match request.parts.view().empty_dirs.visibility(path) {
        Some(Visibility::Listed) => Ok(true),
        Some(Visibility::Unlisted) => Ok(request.installer()?.is_ok()),
        None => {
            let installs: Vec<Arc<Install>> = request.client()?.map(|client| client.installs()).unwrap_or_default();
            Ok(installs.iter().any(|install| is_above(path, install.id.path())))
        }
    }
}
