//! The script that stands in a client's place.
//!
//! It is not a symlink to providerfs: that would dangle once providerfs is removed, and an installer that wrote to the
//! client's path would overwrite providerfs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::terraform::programs;

/// The first argument with which a script starts providerfs. The client's path and its arguments follow.
pub const FLAG: &str = "--as-wrapper-of";

/// The second line, by which a script is known.
const MARK: &str =
    "# Made by `providerfs wrap --in-place`. To undo that by hand, rename the client below to this file.\n";
const CLIENT_ASSIGNMENT: &str = "providerfs_client=";
const PROGRAM_ASSIGNMENT: &str = "providerfs_program=";
/// No script is larger, so a real client is never read.
const MAX_SIZE: u64 = 32 << 10;

/// The client is looked for beside the script, so the directory may move. Only a call through a symlink forks.
///
/// A shell would take an empty providerfs, as a failed upgrade leaves, for a script that passes. With `execfail`, bash
/// goes on to the client if providerfs is being written. Bash also overwrites `SHELLOPTS` and `BASHOPTS`, from which a
/// provisioner's own bash takes options such as `errexit`, so `env` puts back what the caller had exported.
/// It cannot start a path with `=` in it.
const BODY: &str = r#"providerfs_script=$0
if [ ! -e "${providerfs_script%/*}/$providerfs_client" ]; then
    providerfs_script=$(command -p readlink -f -- "$0")
fi
set -- "${providerfs_script%/*}/$providerfs_client" "$@"
providerfs_options=
if [ -n "${BASH_VERSINFO-}" ] && shopt -s execfail extglob && compgen -e -X '!@(SHELL|BASH)OPTS' >/dev/null 2>&1; then
    while IFS= read -r -d '' providerfs_variable; do
        case $providerfs_variable in
        *[!A-Za-z0-9_:=-]*) ;;
        SHELLOPTS=* | BASHOPTS=*) providerfs_options="$providerfs_options $providerfs_variable" ;;
        esac
    done 2>/dev/null <"/proc/$$/environ"
    case $providerfs_program$1 in *=*) providerfs_options= ;; esac
fi
if [ -x "$providerfs_program" ] && [ -f "$providerfs_program" ] && [ -s "$providerfs_program" ]; then
    exec ${providerfs_options:+/usr/bin/env} $providerfs_options "$providerfs_program" --as-wrapper-of "$@"
fi
exec ${providerfs_options:+/usr/bin/env} $providerfs_options "$@"
"#;

pub struct Script {
    /// The real client, under its unwrapped name.
    pub client: PathBuf,
    pub providerfs: PathBuf,
}

/// Dash and BusyBox drop each variable that has a hyphen in its name, such as `TF_VAR_instance-type`, and the client would
/// then silently use a default. Bash passes them on, and with `-p` it reads no startup file and takes no inherited options.
fn first_line() -> Result<&'static str> {
    if Path::new("/bin/bash").exists() {
        return Ok("#!/bin/bash -p\n");
    }
    let passed_on = Command::new("/bin/sh").args(["-c", "exec env"]).env("PROVIDERFS-PROBE", "1").output();
    ensure!(
        passed_on.is_ok_and(|env| memchr::memmem::find(&env.stdout, b"PROVIDERFS-PROBE=").is_some()),
        "there is no shell for its script that passes on a variable such as TF_VAR_a-b; install bash as /bin/bash"
    );
    Ok("#!/bin/sh\n")
}

pub fn text(unwrapped_name: &OsStr, providerfs: &Path) -> Result<Vec<u8>> {
    let mut text: Vec<u8> = [first_line()?, MARK].concat().into_bytes();
    for (assignment, value) in [(CLIENT_ASSIGNMENT, unwrapped_name), (PROGRAM_ASSIGNMENT, providerfs.as_os_str())] {
        text.extend([assignment.as_bytes(), &shlex::bytes::try_quote(value.as_bytes())?, b"\n"].concat());
    }
    text.extend(BODY.as_bytes());
    Ok(text)
}

/// Reads the script at `path`, which may be a symlink to one. Returns `None` for any other file.
pub fn read(path: &Path) -> Option<Script> {
    path.metadata().ok().filter(|found| found.is_file() && found.len() <= MAX_SIZE)?;
    let text: Vec<u8> = std::fs::read(path).ok()?;
    let second_line: usize = memchr::memchr(b'\n', &text)? + 1;
    let mut words = shlex::bytes::Shlex::new(text.get(second_line..)?.strip_prefix(MARK.as_bytes())?);
    let mut value = |assignment: &str| -> Option<PathBuf> {
        Some(OsStr::from_bytes(words.next()?.strip_prefix(assignment.as_bytes())?).into())
    };
    let (name, providerfs): (PathBuf, PathBuf) = (value(CLIENT_ASSIGNMENT)?, value(PROGRAM_ASSIGNMENT)?);
    let name: &OsStr = name.file_name().filter(|name| programs::first_name(name).is_some())?;
    Some(Script { client: path.canonicalize().ok()?.with_file_name(name), providerfs })
}

/// Whether the file at `path` may be a script that starts this client: one that names it, however it has been edited,
/// or one that cannot be read.
pub fn may_start(path: &Path, unwrapped_name: &OsStr) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_SIZE)
        && std::fs::read(path).ok().is_none_or(|text| memchr::memmem::find(&text, unwrapped_name.as_bytes()).is_some())
}
