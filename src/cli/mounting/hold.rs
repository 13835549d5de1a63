use std::time::Duration;

use anyhow::Result;

use crate::cli::places::Directory;
use crate::control::mount_options::TAKEOVER_TIMEOUT;
use crate::mount::{self, MountPoint};
use crate::text::units;

/// Keep a mount alive while its own container restarts
///
/// This stays in the foreground. It needs the mount point and the store at the same paths as the mount has them. While the
/// mount has no server, its clients wait, and the next `mount` takes the connection over. At SIGTERM or SIGINT this
/// unmounts a mount that has no server, and leaves any other.
#[derive(clap::Args)]
pub struct Hold {
    #[command(flatten)]
    directory: Directory,

    /// How long clients wait for a server before they fail [default: 2m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    takeover_timeout: Option<Duration>,
}

impl Hold {
    pub fn run(self) -> Result<()> {
        mount::hold(&MountPoint::new(&self.directory.path()?)?, self.takeover_timeout.unwrap_or(TAKEOVER_TIMEOUT))
    }
}
