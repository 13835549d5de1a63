//! Which published packages a caller is shown, on a mount that several users share.
//!
//! A client that is not shown a package downloads it. If it then installs the same files, it has proved that its own
//! source gives them, and its uid sees the package from then on.

use std::sync::Arc;

use crate::fs::client::{Client, Program};
use crate::fs::error::FsError;
use crate::fs::host::Queue;
use crate::fs::request::Request;
use crate::package::{Origin, Package};

/// Whether the package is private and the caller has not obtained it itself. Its files are then hidden.
pub fn is_secret(request: &Request, package: &Package) -> bool {
    !request.parts.policy().may_read(request.caller.uid, &package.origin)
}

/// Whether the package is left out of the caller's listings. Terraform finds cached packages only by listing, and
/// before 1.4 runs whatever it finds, so it must not find a package that only another user vouches for.
pub fn is_unlisted(request: &Request, package: &Package) -> Result<bool, FsError> {
    if is_secret(request, package) {
        return Ok(true);
    }
    if !is_strangers(request, &package.origin) {
        return Ok(false);
    }
    let is_client = |client: &&Arc<Client>| request.parts.policy().program(&client.details()) == Program::Client;
    let Some(client) = request.client_at(package.id.path())?.filter(is_client) else { return Ok(false) };
    if let Some(known) = client.trusts_any_cache.get() {
        return Ok(*known);
    }
    let found: bool = request.parts.host().trusts_any_cache(request.block_in(Queue::Read)?, client.pid);
    Ok(*client.trusts_any_cache.get_or_init(|| found))
}

/// Like [`is_unlisted`], but from what is already known of the caller, so it never blocks.
pub fn was_unlisted(request: &Request, package: &Package) -> bool {
    let is_trusting = |client: &Client| client.trusts_any_cache.get() == Some(&true);
    is_secret(request, package)
        || (is_strangers(request, &package.origin)
            && request
                .parts
                .clients()
                .recall(request.caller, request.now)
                .flatten()
                .is_some_and(|one| is_trusting(&one)))
}

/// Whether neither the store's owner nor the caller vouches for a package.
fn is_strangers(request: &Request, origin: &Origin) -> bool {
    origin.uid.is_some_and(|sender| !request.parts.policy().speaks_for_owner(sender))
        && !origin.is_known_to(request.caller.uid)
}
