//! Whether this machine lets this process mount.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::control::mount_options::{Impossible, MountOptions};
use crate::sys;
use crate::terraform::config;

pub fn check_device() -> Result<(), Impossible> {
    let device: &str = sys::mounts::FUSE_DEVICE;
    if let Err(error) = File::options().read(true).write(true).open(device) {
        let remedy: &str = match error.kind() {
            io::ErrorKind::PermissionDenied => "give it mode 0666, as the fuse3 package does, or run as root",
            _ => "load the fuse module with `modprobe fuse`",
        };
        return Err(Impossible(format!(
            "cannot open {device}: {error}; {remedy} (a container needs --device {device} and --cap-add SYS_ADMIN)"
        )));
    }
    Ok(())
}

/// Returns the setuid helper to mount with, or `None` if this process needs none. Mounting may still fail.
pub fn check_helper() -> Result<Option<PathBuf>, Impossible> {
    if sys::process::is_admin() {
        return Ok(None);
    }
    check_privileges()?;
    let on_path = || ["fusermount3", "fusermount"].into_iter().find_map(config::program_on_path);
    let helper: PathBuf = config::path_variable("FUSERMOUNT_PATH").or_else(on_path).ok_or_else(|| {
        Impossible(
            "mounting without CAP_SYS_ADMIN needs fusermount3, which is not on PATH; install the fuse3 package"
                .to_owned(),
        )
    })?;
    if helper.metadata().is_ok_and(|file| file.uid() == 0 && file.mode() & libc::S_ISUID != 0) {
        return Ok(Some(helper));
    }
    Err(Impossible(format!(
        "{} is not setuid root, so it cannot mount; install the fuse3 package again",
        helper.display()
    )))
}

pub fn check(options: &MountOptions) -> Result<()> {
    check_device()?;
    ensure!(
        options.is_read_only() || sys::process::proc_is_ours(),
        Impossible(
            "/proc belongs to another PID namespace, so installers cannot be recognised; mount this namespace's own \
             /proc, or use --read-only"
                .to_owned()
        )
    );
    Ok(())
}

pub fn check_privileges() -> Result<(), Impossible> {
    if sys::process::has_no_new_privileges() && !sys::process::is_admin() {
        return Err(Impossible(
            "this process has no_new_privs set, so fusermount3 cannot gain the privilege to mount; mount from outside this \
             sandbox, or turn off NoNewPrivileges or allow privilege escalation"
                .to_owned(),
        ));
    }
    Ok(())
}
