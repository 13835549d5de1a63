//! The journal's buffers, which hold bytes of clients' files.
//!
//! Each page of a buffer starts with a zero byte, so that no reader of any release can take those bytes for a record.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::{Journal, PAGE, Pages};
use crate::fs::ids::InstallNo;

pub const BUFFER_SIZE: usize = 512 << 10;
const BYTES_IN_A_PAGE: usize = PAGE as usize - 1;
const PAGES_FOR_EACH: u64 = BUFFER_SIZE.div_ceil(BYTES_IN_A_PAGE) as u64;
/// Together they take about 16 MiB. An install that gets none is only slower.
const MAX_BUFFERS: usize = 32;

/// How much of a buffer this many bytes take, with the zeros before them.
fn spaced_length(length: usize) -> usize {
    length + length.div_ceil(BYTES_IN_A_PAGE)
}

impl Pages {
    pub(super) fn take_buffer(&mut self, install: InstallNo, first: u64) {
        let run: Range<u64> = first..first + PAGES_FOR_EACH;
        self.free.retain(|page| !run.contains(page));
        self.count = self.count.max(run.end);
        self.buffers.insert(install, run);
    }
}

impl Journal {
    /// Gives an install a buffer, and returns its first page. It lasts until the install's `Key::Tail` is removed.
    pub fn add_buffer(&self, install: InstallNo) -> Option<u64> {
        let mut pages = self.pages.lock();
        if pages.buffers.len() >= MAX_BUFFERS {
            return None;
        }
        let is_free = |page: u64| page >= pages.count || pages.free.contains(&page);
        let starts_a_run = |first: &u64| (*first..first + PAGES_FOR_EACH).all(is_free);
        let first: u64 = pages.free.iter().copied().find(starts_a_run).unwrap_or(pages.count);
        // A free page may hold a record that this build does not know.
        self.erase(&(first..first + PAGES_FOR_EACH)).ok()?;
        pages.take_buffer(install, first);
        Some(first)
    }

    /// Puts bytes at this position in the buffer that starts at page `first`. Returns false if they do not fit.
    pub fn write_buffer(&self, first: u64, position: usize, bytes: &[u8]) -> bool {
        if position + bytes.len() > BUFFER_SIZE {
            return false;
        }
        let (head, rest) = bytes.split_at(bytes.len().min(position.next_multiple_of(BYTES_IN_A_PAGE) - position));
        let mut spaced: Vec<u8> = Vec::with_capacity(bytes.len() + PAGES_FOR_EACH as usize);
        spaced.extend_from_slice(head);
        for piece in rest.chunks(BYTES_IN_A_PAGE) {
            spaced.push(0);
            spaced.extend_from_slice(piece);
        }
        self.file.write_all_at(&spaced, first * PAGE + spaced_length(position) as u64).is_ok()
    }

    /// The bytes at these positions in that buffer.
    pub fn read_buffer(&self, first: u64, positions: Range<usize>) -> Option<Vec<u8>> {
        let start: usize = spaced_length(positions.start);
        let mut spaced: Vec<u8> = vec![0; spaced_length(positions.end) - start];
        self.file.read_exact_at(&mut spaced, first * PAGE + start as u64).ok()?;
        let (head, pages) = spaced.split_at(spaced.len().min(start.next_multiple_of(PAGE as usize) - start));
        let pieces: Vec<&[u8]> =
            [head].into_iter().chain(pages.chunks(PAGE as usize).filter_map(|page| page.get(1..))).collect();
        Some(pieces.concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::journal::{Key, Record, TailRecord};

    fn journal() -> Journal {
        Journal::open(crate::sys::daemon::memory_file().unwrap()).0
    }

    #[test]
    fn a_buffer_gives_back_what_was_written_in_pieces_of_any_size() {
        let bytes: Vec<u8> = (0..BUFFER_SIZE).map(|index| (index % 251) as u8).collect();
        for size in [1000, 4094, 4095, 4096, 8190, 32 << 10, BUFFER_SIZE] {
            let journal = journal();
            let first = journal.add_buffer(InstallNo(1)).unwrap();
            for (index, piece) in bytes.chunks(size).enumerate() {
                assert!(journal.write_buffer(first, index * size, piece));
                assert!(journal.read_buffer(first, index * size..index * size + piece.len()).unwrap() == piece);
            }
            assert!(!journal.write_buffer(first, BUFFER_SIZE, b"x"));
            assert!(journal.read_buffer(first, 0..BUFFER_SIZE).unwrap() == bytes);
        }
    }

    #[test]
    fn the_next_server_keeps_a_buffer_and_finds_no_record_in_it() {
        let (journal, install) = (journal(), InstallNo(1));
        let page = journal.add_buffer(install).unwrap();
        // Its length is odd, so that some copy starts at each place in a page.
        let forged = b"{\"complete\":{\"epoch\":1}}\0".repeat(20_000);
        assert!(journal.write_buffer(page, 0, &forged));
        journal.put(&Record::Tail(TailRecord { install, page, path: "a".into(), offset: 1, length: forged.len() }));

        let (next, records) = Journal::open(journal.file);
        assert_eq!(records.len(), 1);
        next.put(&Record::Complete { epoch: 2 });
        assert!(next.write_buffer(next.add_buffer(InstallNo(2)).unwrap(), 0, b"other"));
        next.trim();
        assert!(next.read_buffer(page, 0..forged.len()).unwrap() == forged);
        [Key::Tail(install), Key::Tail(InstallNo(2)), Key::Complete].iter().for_each(|key| next.remove(key));
        next.trim();
        assert_eq!(next.file.metadata().unwrap().len(), 0);
    }

    #[test]
    fn buffers_are_limited_and_their_pages_are_used_again() {
        let journal = journal();
        let firsts: Vec<u64> = (0..).map_while(|number| journal.add_buffer(InstallNo(number))).collect();
        assert_eq!(firsts.len(), MAX_BUFFERS);
        journal.remove(&Key::Tail(InstallNo(3)));
        assert_eq!(journal.add_buffer(InstallNo(99)), Some(firsts[3]));
    }
}
