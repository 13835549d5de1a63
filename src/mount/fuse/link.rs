//! The core's [`Kernel`] trait, implemented on the real FUSE device.

use std::fs::File;
use std::io;

use super::connection::InitParams;
use super::pinner;
use crate::fs::{BackingId, Blocking, InodeNo, Kernel};
use crate::sys;

pub struct Link {
    device: File,
    fallback_reason: Option<String>,
    may_cache_dentries: bool,
}

impl Link {
    pub fn new(device: File, params: &InitParams) -> Self {
        let may_cache_dentries: bool = sys::daemon::kernel_version() >= Some((5, 11));
        Self { device, fallback_reason: params.fallback_reason.clone(), may_cache_dentries }
    }
}

impl Kernel for Link {
    fn invalidate_attributes(&self, inode: InodeNo) {
        // This fails only if the kernel has forgotten the inode already.
        let _ = sys::fuse::invalidate_attributes(&self.device, inode.0);
    }

    fn pin_inode(&self, _: Blocking, name: String) {
        pinner::ask_to_pin(name);
    }

    fn open_backing(&self, blob: &File) -> io::Result<BackingId> {
        fuser::BackingId::create_raw(&self.device, blob).map(BackingId)
    }

    fn close_backing(&self, backing: BackingId) {
        let _ = sys::fuse::close_backing(&self.device, backing.0);
    }

    fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    fn may_cache_dentries(&self) -> bool {
        self.may_cache_dentries
    }
}
