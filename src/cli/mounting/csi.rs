use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use globset::{Glob, GlobSet};

use crate::cli::places::Directory;
use crate::control::mount_options::TAKEOVER_TIMEOUT;
use crate::csi::{self, Settings};
use crate::mount::MountPoint;
use crate::text::units;

/// Give Kubernetes pods this node's mount, as a CSI driver
///
/// This stays in the foreground, and also does what `hold` does. It needs the mount point and the store at the same paths as
/// the mount has them.
#[derive(clap::Args)]
pub struct Csi {
    #[command(flatten)]
    directory: Directory,

    /// The name of this node
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node: String,

    /// A directory of the node's, for the copy of providerfs that pods run as their wrapper
    #[arg(long, value_name = "DIR")]
    wrapper_dir: PathBuf,

    /// Let pods in these namespaces install; `*` stands for any run of characters. Other pods get a read-only cache.
    #[arg(long, value_name = "NAMESPACE,..", value_delimiter = ',', value_parser = namespace_pattern)]
    install_namespace: Vec<Glob>,

    /// The name by which pods ask for this driver
    #[arg(long, value_name = "NAME", default_value = "providerfs", value_parser = driver_name)]
    name: String,

    /// The kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,

    /// Accept TCP connections on this port while the mount's connection is held, as for a readiness probe
    #[arg(long, value_name = "PORT")]
    ready_port: Option<u16>,

    /// How long clients wait for a server before they fail, and how long this waits at SIGTERM for the next driver [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    takeover_timeout: Option<Duration>,
}

fn namespace_pattern(text: &str) -> Result<Glob, String> {
    let pattern: String = text.trim().to_ascii_lowercase();
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || ['-', '*'].contains(&character);
    let glob: Option<Glob> =
        Glob::new(&pattern).ok().filter(|_| !pattern.is_empty() && pattern.chars().all(is_allowed));
    glob.ok_or_else(|| "give a namespace's name, of letters, digits and `-`, with `*` for any run of those".to_owned())
}

fn driver_name(text: &str) -> Result<String, String> {
    let is_allowed = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '-' | '.');
    let is_valid: bool =
        (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && text.trim_matches(['-', '.']) == text;
    is_valid
        .then(|| text.to_owned())
        .ok_or_else(|| "give up to 63 lowercase letters and digits, with `-` or `.` between them".to_owned())
}

impl Csi {
    pub fn run(self) -> Result<()> {
        csi::run(Settings {
            name: self.name,
            node: self.node,
            point: MountPoint::new(&self.directory.path()?)?,
            kubelet: std::path::absolute(self.kubelet_dir)?,
            wrapper: self.wrapper_dir,
            install_namespaces: GlobSet::new(self.install_namespace)?,
            ready_port: self.ready_port,
            takeover_timeout: self.takeover_timeout.unwrap_or(TAKEOVER_TIMEOUT),
        })
    }
}
