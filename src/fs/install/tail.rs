//! The latest bytes of the file that an install is staging, which wait in the journal.
//!
//! Clients write 32 KiB at a time, and waking a worker for each piece takes longer than writing it. So a request thread puts
//! the pieces here, where they outlive the server. A worker moves them to staging when no more fit, and before any other
//! change to the install. A full disk is therefore reported by a later write, or by the `chmod` that follows the last.

use std::sync::Arc;

use crate::fs::error::Reason;
use crate::fs::ids::InstallNo;
use crate::fs::journal::{Journal, Key, Record, TailRecord};

/// The allocator would give a much larger piece back to the kernel each time, and then fault it in again.
const PIECE: usize = 32 << 10;

pub struct Tail {
    install: InstallNo,
    journal: Arc<Journal>,
    /// `None` while it has no buffer.
    record: Option<TailRecord>,
}

impl Tail {
    pub fn new(install: InstallNo, journal: Arc<Journal>) -> Self {
        Self { install, journal, record: None }
    }

    pub fn restore(&mut self, record: TailRecord) {
        self.record = Some(record);
    }

    /// Adds bytes if they fit and follow those that it holds, and returns whether it did.
    pub fn push(&mut self, path: &str, offset: u64, bytes: &[u8]) -> bool {
        let Some(mut record) = self.record.clone().or_else(|| self.add_buffer()) else { return false };
        if record.length == 0 {
            (record.path, record.offset) = (path.to_owned(), offset);
        }
        let follows: bool = record.path == path && record.offset + record.length as u64 == offset;
        follows
            && self.journal.write_buffer(record.page, record.length, bytes)
            && self.put(TailRecord { length: record.length + bytes.len(), ..record })
    }

    /// The file whose bytes it holds, if it holds any.
    pub fn path(&self) -> Option<String> {
        self.record.as_ref().filter(|record| record.length > 0).map(|record| record.path.clone())
    }

    /// Those bytes, each piece with its offset in the file.
    pub fn pieces(&self) -> impl Iterator<Item = Result<(u64, Vec<u8>), Reason>> {
        self.record.iter().flat_map(move |record| {
            (0..record.length).step_by(PIECE).map(move |start| {
                let bytes = self.journal.read_buffer(record.page, start..record.length.min(start + PIECE));
                Ok((record.offset + start as u64, bytes.ok_or(Reason::Interrupted)?))
            })
        })
    }

    /// Call this once the journal says where else the bytes are. It keeps its buffer.
    pub fn clear(&mut self) {
        if self.record.clone().is_some_and(|record| !self.put(TailRecord { length: 0, ..record })) {
            self.free();
        }
    }

    pub fn free(&mut self) {
        self.record = None;
        self.journal.remove(&Key::Tail(self.install));
    }

    fn add_buffer(&mut self) -> Option<TailRecord> {
        let page: u64 = self.journal.add_buffer(self.install)?;
        self.record = Some(TailRecord { install: self.install, page, path: String::new(), offset: 0, length: 0 });
        self.record.clone()
    }

    fn put(&mut self, record: TailRecord) -> bool {
        let is_written: bool = self.journal.put(&Record::Tail(record.clone()));
        if is_written {
            self.record = Some(record);
        }
        is_written
    }
}
