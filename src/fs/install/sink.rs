//! Where the bytes of one file of an install go.

use std::sync::Arc;

use crate::fs::blobs::{Blobs, OpenBlob};
use crate::fs::error::Reason;
use crate::fs::host::Blocking;
use crate::fs::journal::Bytes;
use crate::fs::path::PublishedFile;
use crate::store::{BlobWriter, Spooled, StagedBlob, Staging};
use crate::sys;

pub enum Sink {
    /// A new package: into staging.
    Stage(BlobWriter),
    /// A rewrite: compared with the published blob, then dropped.
    ///
    /// The `Staging` is present if this install may supersede the published package. Bytes that differ then go there.
    Compare(OpenBlob, Option<Arc<Staging>>),
    /// Nowhere. The bytes differ from the published ones, or the install is over.
    Discard,
}

/// The bytes of a file that an install has written.
pub enum Written {
    Staged(StagedBlob),
    Published(PublishedFile),
}

impl Sink {
    /// Whether the sink already has exactly these bytes at `offset`. False if finding out would need the disk.
    pub fn has_in_memory(&self, blobs: &Blobs, offset: u64, data: &[u8]) -> bool {
        let known: Option<Vec<u8>> = match self {
            Self::Stage(writer) => writer
                .file_up_to(offset.saturating_add(data.len() as u64))
                .and_then(|file| sys::daemon::read_from_page_cache(file, offset, data.len())),
            Self::Compare(blob, _) => blobs.read_from_memory(&blob.file.entry, offset, data.len()),
            Self::Discard => None,
        };
        known.is_some_and(|known| known == data)
    }

    pub fn write(&mut self, blocking: Blocking, blobs: &Blobs, offset: u64, data: &[u8]) -> Result<(), Reason> {
        if let Self::Compare(blob, _) = self
            && blobs.read(blocking, blob, offset, data.len())? != data
        {
            self.diverge(offset)?;
        }
        if let Self::Stage(writer) = self {
            writer.seek(offset);
            writer.write(data)?;
        }
        Ok(())
    }

    pub fn spooled(&self) -> Option<Spooled> {
        if let Self::Stage(writer) = self { Some(writer.spooled()) } else { None }
    }

    pub fn place(&self) -> Bytes {
        match self {
            Self::Stage(writer) => Bytes::Staged { spool: writer.spooled().name() },
            Self::Compare(blob, staging) => {
                Bytes::Compared { file: (&blob.file).into(), may_differ: staging.is_some() }
            }
            Self::Discard => Bytes::Discarded,
        }
    }

    /// Ends the file at `length`. `None` if its bytes differ from the published ones and may not replace them.
    pub fn finish(&mut self, length: u64) -> Result<Option<Written>, Reason> {
        if matches!(self, Self::Compare(blob, _) if blob.file.entry.size != length) {
            self.diverge(length)?;
        }
        Ok(match self {
            Self::Stage(writer) => {
                writer.seek(length);
                Some(Written::Staged(writer.finish()?))
            }
            Self::Compare(blob, _) => Some(Written::Published(blob.file.clone())),
            Self::Discard => None,
        })
    }

    /// Stops comparing after `agreed` matching bytes, and switches to staging if that is allowed, or else to `Discard`.
    fn diverge(&mut self, agreed: u64) -> Result<(), Reason> {
        *self = match self {
            Self::Compare(OpenBlob { file, .. }, Some(staging)) => {
                Self::Stage(staging.shared_writer_after(&file.path(), &file.entry, agreed)?)
            }
            _ => Self::Discard,
        };
        Ok(())
    }
}
