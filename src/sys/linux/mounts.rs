//! The mount table, and unmounting with or without privileges.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::sys::files::read_unsized;

const TABLE: &str = "/proc/self/mountinfo";
/// The mount table shows the type as `fuse.providerfs`.
pub const SUBTYPE: &str = "providerfs";
pub const FUSE_DEVICE: &str = "/dev/fuse";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountEntry {
    pub id: u64,
    /// The id of the mount that this one is on.
    pub parent: u64,
    /// `major:minor`, which tells one FUSE connection from another.
    pub device: String,
    /// The directory of the filesystem that is mounted, which is `/` except for a bind mount.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
    /// The only uid and gid that a FUSE mount without `allow_other` lets in.
    pub private_to: Option<(u32, u32)>,
    /// Whether the mount has shared propagation, so that mounts below it appear in other mount namespaces.
    pub is_shared: bool,
    /// The flag of this one mount. The filesystem can be read-only without it.
    pub is_read_only: bool,
    /// Whether SELinux lets each file have a label of its own.
    pub has_labels: bool,
}

impl MountEntry {
    pub fn is_providerfs(&self) -> bool {
        self.kind.strip_prefix("fuse.") == Some(SUBTYPE)
    }
}

/// Every mount, the later ones on top.
pub fn table() -> io::Result<Vec<MountEntry>> {
    Ok(parse(&read_unsized(File::open(TABLE)?)?))
}

/// The mount that a resolved path is on.
pub fn containing(path: &Path) -> Option<MountEntry> {
    let above = table().ok()?.into_iter().filter(|entry| path.starts_with(&entry.point));
    above.max_by_key(|entry| entry.point.components().count())
}

pub(super) fn parse(table: &[u8]) -> Vec<MountEntry> {
    table.split(|byte| *byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<MountEntry> {
    let mut fields = line.split(|byte| *byte == b' ');
    let mut next_id = || str::from_utf8(fields.next()?).ok()?.parse::<u64>().ok();
    let (id, parent): (u64, u64) = (next_id()?, next_id()?);
    let device: String = String::from_utf8_lossy(fields.next()?).into_owned();
    let (root, point): (PathBuf, PathBuf) = (unescape(fields.next()?), unescape(fields.next()?));
    let is_read_only: bool = fields.next()?.split(|byte| *byte == b',').any(|flag| flag == b"ro");
    let optional: Vec<&[u8]> = fields.by_ref().take_while(|field| *field != b"-").collect();
    let is_shared: bool = optional.iter().any(|field| field.starts_with(b"shared:"));
    let kind: String = String::from_utf8_lossy(fields.next()?).into_owned();
    let source: PathBuf = unescape(fields.next()?);
    let options = String::from_utf8_lossy(fields.next().unwrap_or_default());
    let number = |name: &str| options.split(',').find_map(|option| option.strip_prefix(name)?.parse::<u32>().ok());
    let private_to = number("user_id=").zip(number("group_id=")).filter(|_| !options.contains("allow_other"));
    let has_labels: bool = options.split(',').any(|option| option == "seclabel");
    Some(MountEntry { id, parent, device, root, point, kind, source, private_to, is_shared, is_read_only, has_labels })
}

/// Decodes the `\ooo` escapes that the kernel writes for white space and backslashes.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes: Vec<u8> = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        };
    }
}

/// Detects changes to the mount table without reading it: a busy node has thousands of mounts.
pub struct TableWatch(File);

impl TableWatch {
    pub fn new() -> io::Result<Self> {
        File::open(TABLE).map(Self)
    }

    pub fn changed(&self) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO) != Ok(0)
    }
}

/// Tries once to unmount. A mount that is in use gives `ResourceBusy` unless `lazy` is set.
pub fn unmount(point: &Path, lazy: bool) -> io::Result<()> {
    let detach: MntFlags = if lazy { MntFlags::MNT_DETACH } else { MntFlags::empty() };
    match umount2(point, MntFlags::UMOUNT_NOFOLLOW | detach) {
        Err(Errno::EPERM) => unmount_with_helper(point, lazy),
        outcome => Ok(outcome?),
    }
}

fn unmount_with_helper(point: &Path, lazy: bool) -> io::Result<()> {
    let run = |helper: &OsStr| -> io::Result<Output> {
        Command::new(helper).env("LC_ALL", "C").arg(if lazy { "-uz" } else { "-u" }).arg("--").arg(point).output()
    };
    let chosen: OsString = std::env::var_os("FUSERMOUNT_PATH").unwrap_or("fusermount3".into());
    let output: Output = run(&chosen).or_else(|_| run("fusermount".as_ref())).map_err(|error| {
        io::Error::other(format!("only root can unmount without fusermount3, which did not start: {error}"))
    })?;
    let message: String = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    if output.status.success() {
        Ok(())
    } else if message.to_lowercase().ends_with("resource busy") {
        Err(io::ErrorKind::ResourceBusy.into())
    } else {
        Err(io::Error::other(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_optional_fields_and_escapes() {
        let line =
            br"36 35 0:52 / /my\040cache\134x rw,nosuid shared:1 master:2 - fuse.providerfs /a\011b rw,user_id=0";
        let entry = parse_line(line).unwrap();
        assert_eq!((entry.device.as_str(), entry.kind.as_str()), ("0:52", "fuse.providerfs"));
        assert_eq!((entry.point, entry.source), ("/my cache\\x".into(), "/a\tb".into()));
        assert!(entry.is_shared && !parse_line(b"36 35 0:52 / /a rw master:2 - tmpfs shared:1 rw").unwrap().is_shared);
    }
}
