//! The flags of a mount, and the error for a machine that cannot mount.
//!
//! `run` takes the flags on every system, so that one command line works everywhere.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use globset::Glob;

use crate::text::units;

/// The remedy that every [`Impossible`] has.
pub const ALTERNATIVE: &str = "to do without a mount, use `providerfs run --no-mount -- CMD`";

/// Why a mount refuses a private package, and the remedy.
pub const PRIVATE_RULE: &str = "other users can read the mount, so it takes nothing that needs credentials or permissions; if they may \
     all have such packages, mount with --share-authenticated, which is shareAuthenticated in the chart";

/// How long clients wait for a server by default. The kubelet's first four restarts of a container fit in this.
pub const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(120);

/// Why this machine cannot mount, and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Impossible(pub String);

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Mount options")]
pub struct MountOptions {
    /// Refuse installs too: serve only what the store already has
    #[arg(long)]
    pub read_only: bool,

    /// Serve this generation and no later one (implies --read-only)
    #[arg(long, value_name = "N")]
    pub generation: Option<u64>,

    /// Let other users read and run what is in the cache
    ///
    /// Without root, this needs the line `user_allow_other` in /etc/fuse.conf.
    #[arg(long)]
    pub allow_other: bool,

    /// Let these uids install too (implies --allow-other)
    ///
    /// Root and the user who mounts always may. A client with neither the wrapper nor a lock file
    /// runs what an installer has put there, if it is told to trust its cache.
    #[arg(long, value_name = "UID,..|any", conflicts_with_all = ["read_only", "generation"])]
    pub allow_install: Vec<Installers>,

    /// Let every user of the mount read the packages that were downloaded with credentials
    ///
    /// This is for a mount with one tenant. Without it, a mount that others can read takes no such package, and the wrapper keeps
    /// it in a store of its user's own.
    #[arg(long)]
    pub share_authenticated: bool,

    /// Treat callers that are root, or the user who mounts, as any other uid
    ///
    /// This is for a mount that containers share, where anybody can choose to run as root. Such a caller may install only as
    /// --allow-install says, and what its wrapper downloads does not count as verified.
    #[arg(long)]
    pub distrust_root: bool,

    /// Treat programs whose name or path matches as clients, like terraform*, tofu* and tflint*
    #[arg(long, value_name = "GLOB", conflicts_with_all = ["read_only", "generation"])]
    pub installer: Vec<Glob>,

    /// Send reads through the server even where the kernel could read the store's files itself
    #[arg(long)]
    pub no_passthrough: bool,

    /// Keep the store within this size, as `gc --max-size` does
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub max_size: Option<u64>,

    /// With --max-size, spare what was added or used this recently [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = units::duration, requires = "max_size")]
    pub min_idle: Option<Duration>,

    /// Refuse the releases that this file names, one `PACKAGE[@CONSTRAINT] # REASON` to a line [default: $PROVIDERFS_BLOCK_FILE]
    #[arg(long, value_name = "FILE", value_parser = absolute_path)]
    pub block_file: Option<PathBuf>,

    /// Serve Prometheus metrics at http://ADDR/metrics, such as 127.0.0.1:9742 or :9742
    #[arg(long, value_name = "ADDR", value_parser = listening_address)]
    pub metrics: Option<SocketAddr>,

    /// How long clients wait while no server can be started, before the cache is unmounted [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    pub takeover_timeout: Option<Duration>,
}

fn absolute_path(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text)
}

fn listening_address(text: &str) -> Result<SocketAddr, String> {
    let full: String = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let address: Option<SocketAddr> = full.to_socket_addrs().ok().and_then(|mut all| all.next());
    address.ok_or_else(|| "write HOST:PORT, or :PORT for every interface".to_owned())
}

impl MountOptions {
    pub fn is_read_only(&self) -> bool {
        self.read_only || self.generation.is_some()
    }

    pub fn is_shared(&self) -> bool {
        self.allow_other || !self.allow_install.is_empty()
    }

    /// Whether the mount must refuse private packages, such as those that need credentials.
    pub fn keeps_private_out(&self) -> bool {
        self.is_shared() && !self.share_authenticated
    }

    /// The reverse of [`Self::arguments`].
    pub fn from_arguments(flags: &[String]) -> Result<Self, clap::Error> {
        let command: clap::Command =
            <Self as clap::Args>::augment_args(clap::Command::new("mount").no_binary_name(true));
        clap::FromArgMatches::from_arg_matches(&command.try_get_matches_from(flags)?)
    }

    pub fn takeover_timeout(&self) -> Duration {
        self.takeover_timeout.unwrap_or(TAKEOVER_TIMEOUT)
    }

    /// The flags that cannot change while the cache stays mounted.
    pub fn lasting_arguments(&self) -> Vec<String> {
        let switches = [
            ("--read-only", self.is_read_only()),
            ("--allow-other", self.is_shared()),
            ("--no-passthrough", self.no_passthrough),
        ];
        let switches = switches.into_iter().filter(|(_, set)| *set).map(|(flag, _)| flag.to_owned());
        switches.chain(self.generation.map(|number| format!("--generation={number}"))).collect()
    }

    /// The options as command-line flags, with the implied ones spelt out.
    pub fn arguments(&self) -> Vec<String> {
        self.lasting_arguments()
            .into_iter()
            .chain(self.allow_install.iter().map(|uids| format!("--allow-install={uids}")))
            .chain(self.share_authenticated.then(|| "--share-authenticated".to_owned()))
            .chain(self.distrust_root.then(|| "--distrust-root".to_owned()))
            .chain(self.installer.iter().map(|glob| format!("--installer={glob}")))
            .chain(self.max_size.map(|bytes| format!("--max-size={bytes}")))
            .chain(self.min_idle.map(|idle| format!("--min-idle={}s", idle.as_secs_f64())))
            .chain(self.block_file.iter().map(|path| format!("--block-file={}", path.display())))
            .chain(self.metrics.map(|address| format!("--metrics={address}")))
            .chain(self.takeover_timeout.map(|time| format!("--takeover-timeout={}s", time.as_secs_f64())))
            .collect()
    }
}

/// One of [`MountOptions::arguments`] as a person would write it.
pub fn readable(flag: &str) -> String {
    let (name, value): (&str, &str) = flag.split_once('=').unwrap_or_default();
    let value: Option<String> = match name {
        "--max-size" => units::size(value).ok().map(units::write_size),
        "--min-idle" | "--takeover-timeout" => units::duration(value).ok().map(units::write_duration),
        _ => None,
    };
    value.map_or_else(|| flag.to_owned(), |value| format!("{name}={value}"))
}

/// The uids that may install, besides root and the mount's owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Installers {
    Listed(BTreeSet<u32>),
    Any,
}

impl Installers {
    pub fn contains(&self, uid: u32) -> bool {
        match self {
            Self::Listed(uids) => uids.contains(&uid),
            Self::Any => true,
        }
    }
}

impl FromStr for Installers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("any") {
            return Ok(Self::Any);
        }
        let uids: Result<BTreeSet<u32>, _> = text.split(',').map(|uid| uid.trim().parse()).collect();
        uids.map(Self::Listed)
            .map_err(|_| "give numeric uids joined by commas (`id -u NAME` prints one), or `any`".to_owned())
    }
}

impl fmt::Display for Installers {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listed(uids) => {
                formatter.write_str(&uids.iter().map(u32::to_string).collect::<Vec<String>>().join(","))
            }
            Self::Any => formatter.write_str("any"),
        }
    }
}
