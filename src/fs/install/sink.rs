//! Where the bytes of one file of an install go.

use crate::fs::blobs::{Blobs, OpenBlob};
use crate::fs::error::Reason;
use crate::fs::host::Blocking;
use crate::fs::path::PublishedFile;
use crate::store::{BlobWriter, StagedBlob};

pub enum Sink {
    /// A new package: into staging.
    Stage(BlobWriter),
    /// A rewrite: compared with the published blob, then dropped.
    Compare(OpenBlob),
    /// Nowhere. The bytes differ from the published ones, or the install is over.
    Discard,
}

/// The bytes of a file that an install has written.
pub enum Written {
    Staged(StagedBlob),
    Published(PublishedFile),
}

impl Sink {
    pub fn write(&mut self, blocking: Blocking, blobs: &Blobs, offset: u64, data: &[u8]) -> Result<(), Reason> {
        match self {
            Self::Stage(writer) => writer.write(data)?,
            Self::Compare(blob) if blobs.read(blocking, blob, offset, data.len())? != data => *self = Self::Discard,
            Self::Compare(_) | Self::Discard => {}
        }
        Ok(())
    }

    /// `None` if these `length` bytes are not the published ones that they were compared with.
    pub fn finish(&mut self, length: u64) -> Result<Option<Written>, Reason> {
        Ok(match self {
            Self::Stage(writer) => Some(Written::Staged(writer.finish()?)),
            Self::Compare(blob) if blob.file.entry.size == length => Some(Written::Published(blob.file.clone())),
            Self::Compare(_) | Self::Discard => None,
        })
    }
}
