//! The hash of a spool, which may lag behind its bytes. It catches up by reading them back.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::digest::{Digest, Hasher};

pub const CHUNK: u64 = 64 << 10;

#[derive(Default)]
pub struct Hashing(Mutex<Hashed>);

/// The hash of the first `length` bytes.
#[derive(Default)]
struct Hashed {
    hasher: Hasher,
    length: u64,
}

/// Bytes that are written and may not be hashed yet. This does not keep their spool on the disk.
pub struct Backlog {
    hashing: Arc<Hashing>,
    path: PathBuf,
    end: u64,
}

impl Hashing {
    /// Takes bytes that the spool has at this offset, if they are the next.
    pub fn add(&self, offset: u64, bytes: &[u8]) {
        let mut hashed = self.0.lock();
        if hashed.length == offset {
            hashed.add(bytes);
        }
    }

    pub fn backlog(self: &Arc<Self>, path: &Path, end: u64) -> Backlog {
        Backlog { hashing: Arc::clone(self), path: path.to_owned(), end }
    }

    /// `length` is that of the whole spool, which has stopped growing.
    pub fn finish(&self, path: &Path, length: u64) -> io::Result<Digest> {
        let mut hashed = self.0.lock();
        hashed.catch_up(path, length)?;
        Ok(hashed.hasher.digest())
    }
}

impl Backlog {
    /// Does nothing while another thread hashes the same spool, so that slow hashing ties up only one.
    pub fn hash(self) {
        if let Some(mut hashed) = self.hashing.0.try_lock() {
            // The spool may have been given up. If not, `finish` reads the same bytes again and reports the error.
            let _ = hashed.catch_up(&self.path, self.end);
        }
    }
}

impl Hashed {
    fn add(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
    }

    fn catch_up(&mut self, path: &Path, end: u64) -> io::Result<()> {
        if self.length >= end {
            return Ok(());
        }
        let (file, mut buffer): (File, Vec<u8>) = (File::open(path)?, Vec::new());
        while self.length < end {
            buffer.resize((end - self.length).min(CHUNK) as usize, 0);
            file.read_exact_at(&mut buffer, self.length)?;
            self.add(&buffer);
        }
        Ok(())
    }
}
