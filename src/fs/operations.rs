//! What each FUSE request does. These functions keep no state: they read and change the parts through a `Request`.

mod attributes;
mod changes;
mod copying;
mod directories;
mod files;
mod installing;
mod locking;
mod lookup;
mod open;
mod resolve;
mod visibility;

pub use attributes::{Attributes, Entry, access, getattr, statfs};
pub use changes::{Changes, create, mkdir, refuse_name, rmdir, setattr, unlink};
pub use copying::symlink;
pub use directories::{opendir, readdir};
pub use files::{flush, read, release, write};
pub use installing::{Io, OpenFile, refuse_change};
pub use locking::{getlk, prepare_lock, unlock};
pub use lookup::lookup;
pub use open::open;
