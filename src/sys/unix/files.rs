//! File locks, durability and free space.

use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use walkdir::{DirEntry, WalkDir};

/// The prefix of the temporary name under which [`set_link`] makes a link.
pub const LINK_PREFIX: &str = ".link-";

/// Reads a generated file, such as one in `/proc`. Unlike `std::fs::read`, this does not ask for the size, and reads a
/// typical file in one call.
pub fn read_unsized(file: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes: Vec<u8> = Vec::with_capacity(8 << 10);
    file.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Takes an exclusive `flock`, or gives up with `TimedOut`. `announce` runs once if the wait is long.
pub fn lock_within(file: &File, limit: Duration, announce: impl FnOnce()) -> io::Result<()> {
    retry_within(limit, announce, || Ok(file.try_lock()?))
}

/// Like [`lock_within`], for an exclusive lock on one byte.
pub fn lock_byte_within(file: &File, offset: i64, limit: Duration, announce: impl FnOnce()) -> io::Result<()> {
    retry_within(limit, announce, || lock_byte(file, offset, ByteLock::Exclusive))
}

fn retry_within(limit: Duration, announce: impl FnOnce(), try_lock: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let start: Instant = Instant::now();
    let mut announce = Some(announce);
    loop {
        match try_lock() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        if start.elapsed() > limit {
            return Err(io::ErrorKind::TimedOut.into());
        }
        if let Some(announce) = announce.take_if(|_| start.elapsed() > Duration::from_secs(2)) {
            announce();
        }
        std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(10)));
    }
}

#[derive(Clone, Copy)]
pub enum ByteLock {
    Shared,
    Exclusive,
    Unlocked,
}

impl ByteLock {
    fn kind(self) -> libc::c_short {
        match self {
            Self::Shared => libc::F_RDLCK as libc::c_short,
            Self::Exclusive => libc::F_WRLCK as libc::c_short,
            Self::Unlocked => libc::F_UNLCK as libc::c_short,
        }
    }
}

/// Calls `fcntl` on one byte, or on the whole file for `None`. Returns the lock type that the kernel writes back.
fn ask_about_byte(file: &File, command: libc::c_int, offset: Option<i64>, lock: ByteLock) -> io::Result<libc::c_short> {
    // SAFETY: `flock` is plain integers, with padding that differs between targets.
    let mut range: libc::flock = unsafe { std::mem::zeroed() };
    range.l_type = lock.kind();
    range.l_start = offset.unwrap_or(0) as libc::off_t;
    range.l_len = offset.is_some().into();
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`. nix has them for Linux only.
    let result: libc::c_int = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(range.l_type) }
}

/// Locks one byte without waiting. The lock belongs to the open file, not to the process, so that
/// closing another descriptor of the same file does not drop it.
pub fn lock_byte(file: &File, offset: i64, lock: ByteLock) -> io::Result<()> {
    ask_about_byte(file, libc::F_OFD_SETLK, Some(offset), lock).map(drop)
}

pub fn unlock_all_bytes(file: &File) -> io::Result<()> {
    ask_about_byte(file, libc::F_OFD_SETLK, None, ByteLock::Unlocked).map(drop)
}

/// Whether another open file holds a lock on this byte.
pub fn byte_is_locked(file: &File, offset: i64) -> io::Result<bool> {
    Ok(ask_about_byte(file, libc::F_OFD_GETLK, Some(offset), ByteLock::Exclusive)? != ByteLock::Unlocked.kind())
}

/// Whether `access(X_OK)` is refused. Unlike the mode, that reveals a filesystem that is mounted `noexec`.
pub fn forbids_running(path: &Path) -> bool {
    nix::unistd::access(path, nix::unistd::AccessFlags::X_OK) == Err(nix::Error::EACCES)
}

pub fn keep_across_exec(file: &File) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
}

/// Whether the modes let every user read all that is at a path, and reach it from the directory `top`.
pub fn is_public(path: &Path, top: &Path) -> bool {
    let allows = |path: &Path, bits: u32| path.metadata().is_ok_and(|found| found.mode() & bits == bits);
    let Ok(path) = path.canonicalize() else { return false };
    let top: &Path = if path.starts_with(top) { top } else { Path::new("/") };
    let is_readable = |entry: DirEntry| allows(entry.path(), if entry.path().is_dir() { 0o005 } else { 0o004 });
    path.ancestors().skip(1).take_while(|above| above.starts_with(top)).all(|above| allows(above, 0o001))
        && WalkDir::new(&path).into_iter().all(|entry| entry.is_ok_and(is_readable))
}

/// Whether `path` was last modified at least `age` ago.
pub fn is_older(path: &Path, age: Duration) -> bool {
    path.symlink_metadata()
        .and_then(|found| found.modified())
        .is_ok_and(|time| time.elapsed().is_ok_and(|passed| passed >= age))
}

/// Makes a directory and its parents with mode 0755, as the clients do, even if the umask would allow more.
fn make_directories(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)
}

/// Makes or replaces a symlink in one step, so that nobody finds it missing.
pub fn set_link(link: &Path, target: &Path) -> io::Result<()> {
    if link.read_link().is_ok_and(|found| found == target) {
        return Ok(());
    }
    let directory: &Path = link.parent().unwrap_or(link);
    make_directories(directory)?;
    let temporary = tempfile::Builder::new().prefix(LINK_PREFIX).make_in(directory, |path| symlink(target, path))?;
    Ok(temporary.persist(link)?)
}

/// A temporary directory that is locked while its process lives, so that others can recognise an abandoned one.
pub struct LockedDirectory {
    path: PathBuf,
    _lock: File,
}

impl LockedDirectory {
    pub fn create(parent: &Path, prefix: &str) -> io::Result<Self> {
        loop {
            make_directories(parent)?;
            let path: PathBuf = tempfile::Builder::new().prefix(prefix).tempdir_in(parent)?.keep();
            let opened: io::Result<File> = File::open(&path);
            // Ignore a failure: where directories cannot be locked, `abandoned` cannot lock and take this one either.
            let _ = opened.as_ref().map(File::lock);
            // Before we had the lock, another process may have deleted the directory as abandoned.
            if path.try_exists()? {
                return Ok(Self { path, _lock: opened? });
            }
        }
    }

    /// Locks and returns each directory in `parent` with this prefix whose process has ended.
    pub fn abandoned(parent: &Path, prefix: &str) -> Vec<Self> {
        let entries = parent.read_dir().into_iter().flatten().flatten();
        let named = entries.filter(|entry| {
            entry.file_name().to_string_lossy().starts_with(prefix) && entry.file_type().is_ok_and(|kind| kind.is_dir())
        });
        let take =
            |path: PathBuf| Some(Self { _lock: File::open(&path).ok().filter(|file| file.try_lock().is_ok())?, path });
        named.filter_map(|entry| take(entry.path())).collect()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Deletes the directory. Dropping the value only unlocks it.
    pub fn delete(&self) -> io::Result<()> {
        std::fs::remove_dir_all(&self.path)
    }
}

/// The filesystem that a path is on.
pub struct Filesystem {
    /// Such as `ext4` or `fuse.sshfs`.
    pub kind: String,
    pub mount_point: PathBuf,
    /// The store, if this is a providerfs mount.
    pub served_store: Option<PathBuf>,
    /// The only uid and gid that it lets in, if it is a private FUSE mount.
    pub private_to: Option<(u32, u32)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub block_size: u64,
    pub blocks: u64,
    pub free_blocks: u64,
    pub available_blocks: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Space {
    pub fn available_bytes(&self) -> u64 {
        self.available_blocks.saturating_mul(self.block_size)
    }
}

#[allow(clippy::useless_conversion, reason = "these fields have 32 bits on some targets")]
pub fn space(path: &Path) -> io::Result<Space> {
    let stat = nix::sys::statvfs::statvfs(path)?;
    Ok(Space {
        block_size: stat.fragment_size().into(),
        blocks: stat.blocks().into(),
        free_blocks: stat.blocks_free().into(),
        available_blocks: stat.blocks_available().into(),
        inodes: stat.files().into(),
        free_inodes: stat.files_free().into(),
    })
}

/// The absolute path without symlinks, even if its end is missing or is a dead mount.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    resolve_within(&std::path::absolute(path)?, 40)
}

fn resolve_within(path: &Path, links: u8) -> io::Result<PathBuf> {
    let Some(parent) = path.parent() else {
        return Ok(path.to_owned());
    };
    let mut resolved: PathBuf = resolve_within(parent, links)?;
    let Some(name) = path.file_name() else {
        resolved.pop();
        return Ok(resolved);
    };
    // Unlike `stat`, `readlink` of a mount point sends the mount no request.
    match std::fs::read_link(resolved.join(name)) {
        Ok(_) if links == 0 => Err(io::Error::from_raw_os_error(libc::ELOOP)),
        Ok(target) => resolve_within(&resolved.join(target), links - 1),
        Err(_) => Ok(resolved.join(name)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolves_links_and_missing_ends() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("a/b")).unwrap();
        std::os::unix::fs::symlink("a/b", root.join("link")).unwrap();
        std::os::unix::fs::symlink("loop", root.join("loop")).unwrap();
        assert_eq!(resolve(&root.join("link/./new/deeper/")).unwrap(), root.join("a/b/new/deeper"));
        assert_eq!(resolve(&root.join("link/../c")).unwrap(), root.join("a/c"));
        assert_eq!(resolve(&root.join("loop")).unwrap_err().raw_os_error(), Some(libc::ELOOP));
    }
}
