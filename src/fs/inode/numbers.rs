//! How inodes are numbered. An inode that several lookups share has a keyed hash of what it stands for, so every server
//! of a mount, of any release, arrives at the same number. A private inode has the next number of a counter.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::fs::choice::Kind;
use crate::fs::ids::{InodeNo, first_id};
use crate::fs::path::PublishedFile;
use crate::package::digest::Hasher;

pub const ROOT: InodeNo = InodeNo(1);
/// Set in every hashed number. The counter never reaches this bit.
const HASHED: u64 = 1 << 62;

pub fn is_hashed(number: InodeNo) -> bool {
    number.0 & HASHED != 0
}

pub struct Numbers {
    seed: u64,
    next_private: AtomicU64,
}

impl Numbers {
    pub fn new(seed: u64, epoch: u64) -> Self {
        Self { seed, next_private: AtomicU64::new(first_id(epoch) + ROOT.0 + 1) }
    }

    fn hash(&self, parts: &[&[u8]]) -> InodeNo {
        let mut hasher = Hasher::default();
        hasher.update(&self.seed.to_be_bytes());
        for part in parts {
            hasher.update(part);
            hasher.update(&[0]);
        }
        InodeNo(hasher.digest().prefix() >> 2 | HASHED)
    }

    pub fn next_private(&self) -> InodeNo {
        InodeNo(self.next_private.fetch_add(1, Ordering::Relaxed))
    }

    pub fn of_path(&self, path: &str) -> InodeNo {
        if path.is_empty() { ROOT } else { self.hash(&[path.as_bytes()]) }
    }

    /// The number of a file's shared inode. `stat` reports this one, whichever inode it goes through.
    pub fn of_file(&self, PublishedFile { package, entry }: &PublishedFile) -> InodeNo {
        let (added, blob) = (package.added.as_nanosecond().to_be_bytes(), entry.blob.prefix().to_be_bytes());
        self.hash(&[package.id.path().as_bytes(), entry.path.as_bytes(), &added, &blob])
    }

    /// A number for an inode of this kind, given that of the file's shared inode.
    pub fn of_kind(&self, shared: InodeNo, kind: Kind) -> InodeNo {
        match kind {
            Kind::Shared => shared,
            Kind::Contended | Kind::Retired => InodeNo(shared.0 ^ 1),
            Kind::Private | Kind::InUse => self.next_private(),
        }
    }

    /// The kind of an inode that an earlier server gave out.
    pub fn kind_of(&self, number: InodeNo, file: &PublishedFile, is_open: bool) -> Kind {
        match (is_hashed(number), is_open) {
            (true, _) if number == self.of_file(file) => Kind::Shared,
            (true, _) => Kind::Contended,
            (false, true) => Kind::InUse,
            (false, false) => Kind::Private,
        }
    }

    /// A value that cannot be guessed from outside.
    pub fn secret(&self) -> u64 {
        self.hash(&[]).0
    }
}
