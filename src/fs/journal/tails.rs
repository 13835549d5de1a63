//! Reads a *tail*: unstaged bytes of an install's file. This build writes none, but the journal's version allows them.
//! They are in a ring buffer, each of whose pages starts with a zero so that it is not taken for a record.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::{PAGE, TailRecord};

const RING_SIZE: usize = 512 << 10;

impl TailRecord {
    pub(super) fn pages(&self) -> Range<u64> {
        self.page..self.page + (RING_SIZE as u64).div_ceil(PAGE - 1)
    }

    pub(super) fn read(&self, journal: &File) -> Option<Vec<u8>> {
        let mut pages: Vec<u8> = vec![0; self.pages().count() * PAGE as usize];
        let length: usize = journal.read_at(&mut pages, self.page * PAGE).ok()?;
        let ring: Vec<u8> =
            pages.get(..length)?.chunks(PAGE as usize).flat_map(|page| page.iter().skip(1)).copied().collect();
        (0..self.length).map(|index| ring.get((self.offset as usize + index) % RING_SIZE).copied()).collect()
    }
}
