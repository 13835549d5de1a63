//! The latest bytes of the file that an install is staging, which wait in the journal.
//!
//! Clients write 32 KiB at a time, and waiting for a worker to wake takes longer than such a write. So a request thread puts
//! the bytes in a ring buffer, where they outlive the server. A worker moves them to staging in the background, and before
//! any other change to the install. A full disk is therefore reported by a later write, or by the `chmod` that follows the last.

use std::ops::Range;

use crate::fs::error::Reason;
use crate::fs::ids::InstallNo;
use crate::fs::journal::{BUFFER_SIZE, Journal, Key, Record, TailRecord};

/// A worker starts when this much is waiting, so that it has finished before the client has unzipped its next write. It is also
/// the most that is copied at once, because the allocator would give a larger piece back to the kernel each time.
const PIECE: usize = BUFFER_SIZE / 8;

#[derive(Default)]
pub struct Tail {
    /// The serial number of the one writer that may add to it.
    pub writer: Option<u64>,
    /// `None` while it has no buffer.
    pub record: Option<TailRecord>,
}

impl Tail {
    /// Says which bytes it holds, if it holds any.
    pub fn waiting(&self) -> Option<&TailRecord> {
        self.record.as_ref().filter(|record| record.length > 0)
    }

    /// Whether a worker should be sent to it.
    pub fn is_due(&self) -> bool {
        self.waiting().is_some_and(|record| record.length >= PIECE)
    }

    /// Adds bytes if they fit and follow those that it holds, and returns whether it did.
    pub fn push(&mut self, journal: &Journal, install: InstallNo, path: &str, offset: u64, bytes: &[u8]) -> bool {
        let empty = |page: u64| TailRecord { install, page, path: path.to_owned(), offset, length: 0 };
        if self.waiting().is_none() {
            let page: Option<u64> = self.record.as_ref().map(|record| record.page);
            self.record = page.or_else(|| journal.add_buffer(install)).map(empty);
        }
        let Some(record) = &mut self.record else { return false };
        let longer = TailRecord { length: record.length + bytes.len(), ..record.clone() };
        let write = |(start, positions): (u64, Range<usize>)| {
            let piece: Option<&[u8]> =
                bytes.get((start - offset) as usize..).and_then(|rest| rest.get(..positions.len()));
            piece.is_some_and(|piece| journal.write_buffer(longer.page, positions.start, piece))
        };
        let is_added: bool = record.offset + record.length as u64 == offset
            && longer.length <= BUFFER_SIZE
            && pieces(offset, bytes.len()).all(write)
            && journal.put(&Record::Tail(longer.clone()));
        if is_added {
            *record = longer;
        }
        is_added
    }

    /// Drops its first bytes. Call this once the journal says where else they are.
    pub fn pop(&mut self, journal: &Journal, length: usize) {
        let Some(record) = &mut self.record else { return };
        (record.offset, record.length) = (record.offset + length as u64, record.length.saturating_sub(length));
        // This replaces a record in the page that it has, so it needs no memory and cannot fail.
        journal.put(&Record::Tail(record.clone()));
    }

    pub fn free(&mut self, journal: &Journal) {
        if let Some(record) = std::mem::take(self).record {
            journal.remove(&Key::Tail(record.install));
        }
    }
}

/// The bytes that this record names, each piece with its offset in the file. They stay as they are until they are popped.
pub fn read(journal: &Journal, record: &TailRecord) -> impl Iterator<Item = Result<(u64, Vec<u8>), Reason>> {
    pieces(record.offset, record.length).map(|(offset, positions)| {
        Ok((offset, journal.read_buffer(record.page, positions).ok_or(Reason::Interrupted)?))
    })
}

/// Splits a part of a file into pieces, none of which goes round the buffer's end. Each has its offset in the file and its
/// positions in the buffer.
fn pieces(offset: u64, length: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
    let (piece, end): (u64, u64) = (PIECE as u64, offset + length as u64);
    (offset / piece..end.div_ceil(piece)).map(move |index| {
        let (start, stop): (u64, u64) = (offset.max(index * piece), end.min((index + 1) * piece));
        let position: usize = (start % BUFFER_SIZE as u64) as usize;
        (start, position..position + (stop - start) as usize)
    })
}
