//! Asking a git host what it shows to a caller with no credentials.
//!
//! Git does not say whether a clone has used any, and they have many sources: the URL, `insteadOf`, a helper, a header,
//! `.netrc`, a client certificate. So this request starts from no settings at all, and takes over only the way to the host.

use std::ffi::OsStr;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::git::Git;
use super::urls::RepositoryUrl;
use crate::sys;

/// A host that takes longer counts as private, which only costs a request at each later use.
const TIMEOUT: Duration = Duration::from_secs(5);

/// The variables that git needs to start, to reach the host and to trust it.
const KEPT_VARIABLES: [&str; 14] = [
    "GIT_EXEC_PATH",
    "LD_LIBRARY_PATH",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "GIT_SSL_NO_VERIFY",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "http_proxy",
    "https_proxy",
    "HTTPS_PROXY",
    "all_proxy",
    "ALL_PROXY",
    "no_proxy",
    "NO_PROXY",
];
/// The same among git's settings, each with a variable that does its job.
const KEPT_SETTINGS: [(&str, &str); 4] = [
    ("http.proxy", "http_proxy"),
    ("http.proxy", "https_proxy"),
    ("http.sslcainfo", "GIT_SSL_CAINFO"),
    ("http.sslcapath", "GIT_SSL_CAPATH"),
];

/// Returns what `ls-remote` lists for the repository that `clone` came from, or `None` if that needs credentials.
pub fn list_refs(git: &Git, clone: &Path, url: &RepositoryUrl) -> Option<String> {
    let target: RepositoryUrl = RepositoryUrl::parse(&url.name).filter(|target| target.may_be_public)?;
    // An `insteadOf` rule may lead to a gateway that logs in for this user, so it may only add a login to the URL.
    let rewritten: String = git.run_in(clone, &["ls-remote", "--get-url", "--", &url.name]).ok()?;
    if RepositoryUrl::parse(rewritten.trim())?.name != target.name {
        return None;
    }
    // This request names no remote, so it would go around a remote's own proxy.
    if git.run_in(clone, &["config", "--get-regexp", r"^remote\..*\.proxy$"]).is_ok() {
        return None;
    }
    let settings: String = git.run_in(clone, &["config", "--get-urlmatch", "http", &target.name]).unwrap_or_default();
    let setting = |key: &str| settings.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));

    let mut command: Command = git.command();
    command.env_clear().env("PATH", git.path()).current_dir("/");
    command.envs(KEPT_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    command.envs(KEPT_SETTINGS.into_iter().filter_map(|(key, name)| Some((name, setting(key)?))));
    // A proxy's login is a credential too.
    if command
        .get_envs()
        .any(|(name, value)| is_proxy(name) && value.is_some_and(|url| url.as_encoded_bytes().contains(&b'@')))
    {
        return None;
    }
    // With no `HOME` at all, curl would look up the user's home to find `.netrc`.
    command.envs([("HOME", "/dev/null"), ("GIT_DIR", "/dev/null")]);
    command.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0")]);
    // Git's HTTP helper outlives a kill of git, so it must give up on a silent host by itself.
    command.env("GIT_HTTP_LOW_SPEED_LIMIT", "1").env("GIT_HTTP_LOW_SPEED_TIME", TIMEOUT.as_secs().to_string());
    // `emptyAuth` would use a Kerberos ticket.
    command.args(["-c", "http.emptyAuth=false", "ls-remote", "--heads", "--tags", "--refs", "--", &target.name]);
    output_within(command, clone).ok()
}

fn is_proxy(variable: &OsStr) -> bool {
    variable.to_string_lossy().to_lowercase().ends_with("_proxy")
}

/// Collects the output in a file, because git's helper could keep a pipe open after git has been killed.
fn output_within(mut command: Command, scratch: &Path) -> io::Result<String> {
    let mut output = tempfile::tempfile_in(scratch)?;
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(Stdio::null());
    let (mut child, start): (Child, Instant) = (sys::die_with_this_process(&mut command).spawn()?, Instant::now());
    while child.try_wait()?.is_none() && start.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
    if !child.kill().and_then(|()| child.wait())?.success() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut listing: String = String::new();
    output.rewind().and_then(|()| output.read_to_string(&mut listing)).map(|_| listing)
}
