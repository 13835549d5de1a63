//! Replaces `mounting.rs` on every system but Linux.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Mounting, fine};

pub fn store_at(_point: &Path) -> Result<Option<PathBuf>> {
    Ok(None)
}

pub(super) fn examine(_point: &Path) -> Result<Mounting> {
    Ok(Mounting { is_alone: true, checks: vec![("mount", fine("it needs Linux, so the wrapper works alone"))] })
}
