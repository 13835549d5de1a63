//! The blobs that are registered with the kernel for passthrough.
//!
//! All open files of one inode must use the same registration, so an inode keeps one for as long as it is open. Two
//! inodes never share one, because a repair replaces a damaged blob with another file of the same name.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::fs::host::Kernel;
use crate::fs::ids::{BackingId, InodeNo};

/// A registration, which is closed when this is dropped.
pub struct Backing {
    pub id: BackingId,
    kernel: Arc<dyn Kernel>,
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.kernel.close_backing(self.id);
    }
}

pub struct Backings {
    kernel: Arc<dyn Kernel>,
    inodes: Mutex<HashMap<InodeNo, Weak<Backing>>>,
}

impl Backings {
    pub fn new(kernel: Arc<dyn Kernel>) -> Self {
        Self { kernel, inodes: Mutex::default() }
    }

    /// The inode's registration. `register` is called if it has none.
    pub fn of(&self, inode: InodeNo, register: impl FnOnce() -> io::Result<BackingId>) -> io::Result<Arc<Backing>> {
        let mut inodes = self.inodes.lock();
        if let Some(backing) = inodes.get(&inode).and_then(Weak::upgrade) {
            return Ok(backing);
        }
        let backing = Arc::new(Backing { id: register()?, kernel: Arc::clone(&self.kernel) });
        inodes.insert(inode, Arc::downgrade(&backing));
        Ok(backing)
    }

    pub(super) fn sweep(&self) {
        let mut inodes = self.inodes.lock();
        inodes.retain(|_, backing| backing.strong_count() > 0);
        inodes.shrink_to_fit();
    }
}
