//! Making the FUSE mount. While its connection stays open, the death of a server only makes requests wait.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};

use fuser::{BackingId, Config, Filesystem, InitFlags, KernelConfig, MountOption, Request, Session, SessionACL};
use serde::{Deserialize, Serialize};

use crate::store::Store;
use crate::sys;
use crate::sys::mounts::SUBTYPE;

pub struct Options {
    pub read_only: bool,
    pub allow_other: bool,
    pub passthrough: bool,
}

/// The capabilities that every server needs. Without `FUSE_ATOMIC_O_TRUNC`, every rewrite would begin with a request to
/// truncate the published file.
const REQUIRED: InitFlags =
    InitFlags::FUSE_ATOMIC_O_TRUNC.union(InitFlags::FUSE_PARALLEL_DIROPS).union(InitFlags::FUSE_POSIX_LOCKS);
/// The capabilities that `fuser` accepts by default if the kernel offers them.
const IMPLIED: InitFlags = InitFlags::FUSE_ASYNC_READ
    .union(InitFlags::FUSE_BIG_WRITES)
    .union(InitFlags::FUSE_MAX_PAGES)
    .union(InitFlags::FUSE_INIT_EXT);

/// What was negotiated in `FUSE_INIT`, the first request of a connection.
#[derive(Clone, Serialize, Deserialize)]
pub struct InitParams {
    version: (u32, u32),
    /// The capabilities that the kernel offered.
    capabilities: u64,
    /// The capabilities in force. No later server can add to them.
    agreed: u64,
    /// Why there is no passthrough.
    pub fallback_reason: Option<String>,
}

impl InitParams {
    /// A `FUSE_INIT` request that offers only what is in force, so that a server cannot believe that it has more.
    pub(super) fn init_request(&self) -> Vec<u8> {
        const INIT: u32 = 26;
        const WORDS: usize = 26;
        // The header holds the length, the opcode, the request's id in two words, and nothing else that matters.
        let header: [u32; 10] = [4 * WORDS as u32, INIT, 1, 1, 0, 0, 0, 0, 0, 0];
        let (low, high) = (self.agreed as u32, (self.agreed >> 32) as u32);
        let words = header.into_iter().chain([self.version.0, self.version.1, 128 << 10, low, high]).chain([0; WORDS]);
        words.take(WORDS).flat_map(u32::to_ne_bytes).collect()
    }
}

pub(super) fn negotiate(config: &mut KernelConfig) -> io::Result<()> {
    let _ = config.set_max_write(sys::buffers::MAX_WRITE);
    // The kernel queues releases beyond this limit. With a low one, many callers open files faster than they close.
    let _ = config.set_max_background(512);
    config
        .add_capabilities(REQUIRED)
        .map_err(|missing| io::Error::other(format!("this kernel's FUSE lacks {missing:?}")))
}

/// Answers `FUSE_INIT`, and nothing else.
struct Initialiser {
    passthrough: bool,
    stack_depth: u32,
    params: Sender<InitParams>,
}

impl Filesystem for Initialiser {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        negotiate(config)?;
        let mut agree = || {
            config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok()
                && config.set_max_stack_depth(self.stack_depth).is_ok()
        };
        let reason: Option<&str> = match self.passthrough {
            false => Some("--no-passthrough is set"),
            true => (!agree()).then_some("this kernel has no FUSE passthrough, which came with Linux 6.9"),
        };
        let (version, capabilities) = ((config.kernel_abi().0, config.kernel_abi().1), config.capabilities().bits());
        let passthrough: InitFlags = if reason.is_none() { InitFlags::FUSE_PASSTHROUGH } else { InitFlags::empty() };
        let agreed: u64 = capabilities & (REQUIRED | IMPLIED | passthrough).bits();
        self.params
            .send(InitParams { version, capabilities, agreed, fallback_reason: reason.map(str::to_owned) })
            .map_err(io::Error::other)
    }
}

pub struct Connection {
    pub device: File,
    pub params: InitParams,
}

impl Connection {
    pub fn mount(store: &Store, point: &Path, options: &Options) -> io::Result<Self> {
        let mut config: Config = Config::default();
        // No `default_permissions`: the kernel would refuse the rewrite of a read-only file.
        config.mount_options = vec![
            MountOption::FSName(store.root().to_string_lossy().into_owned()),
            // `MountOption::Subtype` reaches only fusermount3, and root mounts without it.
            MountOption::CUSTOM(format!("subtype={SUBTYPE}")),
            if options.read_only { MountOption::RO } else { MountOption::RW },
            MountOption::NoAtime,
        ];
        config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
        let (params, agreed) = channel::<InitParams>();
        let session: Session<Initialiser> = Session::new(
            Initialiser { passthrough: options.passthrough, stack_depth: stack_depth(store), params },
            point,
            &config,
        )?;
        let device: File = session.as_fd().try_clone_to_owned()?.into();
        let mut params: InitParams = agreed.try_recv().map_err(io::Error::other)?;
        // Dropping a session would unmount whatever is at its path by then, so the session is leaked. Its descriptor
        // is pointed at another file first, so that it does not keep the connection open.
        sys::fuse::redirect(session.as_fd(), store.sample_file()?)?;
        std::mem::forget(session);
        params.fallback_reason = params.fallback_reason.or_else(|| probe_passthrough(&device, store).err());
        Ok(Self { device, params })
    }
}

/// The stack depth to ask for: 2 if the store is on a stacked filesystem, as in a container, and otherwise 1. The
/// kernel allows two levels, so 1 leaves room for an overlay on top of the mount.
fn stack_depth(store: &Store) -> u32 {
    let kind: String = sys::filesystem_of(store.root()).map(|found| found.kind).unwrap_or_default();
    if ["overlay", "ecryptfs", "shiftfs", "fuse"].iter().any(|stacked| kind.starts_with(stacked)) { 2 } else { 1 }
}

/// Tests passthrough by registering a file. The kernel negotiates it with anybody, and refuses only at this step.
fn probe_passthrough(device: &File, store: &Store) -> Result<(), String> {
    match store.sample_file().and_then(|file| BackingId::create_raw(device, file)) {
        Ok(_) => Ok(()),
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Err("passthrough needs CAP_SYS_ADMIN".to_owned()),
        Err(error) => Err(format!("the kernel cannot pass reads through to the store's filesystem: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_server_is_offered_only_what_was_agreed() {
        let offered = |agreed: u64| {
            let params = InitParams { version: (7, 40), capabilities: u64::MAX, agreed, fallback_reason: None };
            let word = |index: usize| u32::from_ne_bytes(params.init_request()[4 * index..][..4].try_into().unwrap());
            InitFlags::from_bits_retain(u64::from(word(13)) | u64::from(word(14)) << 32)
        };
        assert_eq!(offered(REQUIRED.bits()), REQUIRED);
    }
}
