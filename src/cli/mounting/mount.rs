//! `mount` and `unmount`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use crate::cli::places::{Directory, StorePlace};
use crate::cli::progress::Bars;
use crate::mount::{self, Manner, MountPoint, Started};
use crate::mount_options::{ALTERNATIVE, Impossible, MountOptions};
use crate::status::{MountInfo, Status};
use crate::{sys, text, units};

/// Mount the cache, and return once it serves
///
/// If the directory already holds a cache, that is imported first and left in place underneath, so
/// existing working directories keep working. Mounting again changes nothing.
#[derive(clap::Args)]
pub struct Mount {
    #[command(flatten)]
    directory: Directory,

    /// Stay in the foreground and log to standard error; SIGTERM or SIGINT unmounts
    #[arg(long)]
    pub foreground: bool,

    #[command(flatten)]
    pub options: MountOptions,
}

impl Mount {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        let with_alternative =
            |error: anyhow::Error| if error.is::<Impossible>() { anyhow!("{error}; {ALTERNATIVE}") } else { error };
        let manner: Manner = if self.foreground { Manner::Foreground } else { Manner::Background };
        if let Some(status) = ensure(store, &point, &self.options, manner).map_err(with_alternative)? {
            let flags: String = status.mount.options.iter().map(|flag| format!(" {flag}")).collect();
            tracing::info!("{point} is already mounted{}{flags}", if flags.is_empty() { "" } else { " with" });
        }
        Ok(())
    }
}

/// Mounts if need be. Returns the status of a mount that was there before and is what was asked for.
pub fn ensure(
    store: &StorePlace,
    point: &MountPoint,
    options: &MountOptions,
    manner: Manner,
) -> Result<Option<Box<Status>>> {
    match mount::start(&store.own_path()?, point, options, manner, &Bars)? {
        Started::Ended => Ok(None),
        Started::Background(status) => {
            let log: String = status.mount.log.unwrap_or_default();
            tracing::info!("mounted {point} with {}; the log is {log}", text::count(status.packages, "package"));
            Ok(None)
        }
        Started::Already(status) => check_match(store, point, options, &status.mount).map(|()| Some(status)),
    }
}

/// A mount that is there will do, unless it lacks something that was asked for in so many words.
fn check_match(store: &StorePlace, point: &MountPoint, options: &MountOptions, mount: &MountInfo) -> Result<()> {
    let remedy: String = format!("to change it, run `providerfs unmount {}` first", text::shell_path(point.path()));
    let wanted: PathBuf = sys::files::resolve(&store.own_path()?)?;
    if store.is_explicit() && wanted.to_string_lossy() != mount.store {
        bail!("{point} is already mounted from the store {}, not {}; {remedy}", mount.store, wanted.display());
    }
    if let Some(missing) = options.arguments().iter().find(|flag| !mount.options.contains(flag)) {
        bail!("{point} is already mounted without {missing}; {remedy}");
    }
    Ok(())
}

/// Unmount the cache, waiting a while if it is busy
#[derive(clap::Args)]
pub struct Unmount {
    #[command(flatten)]
    directory: Directory,

    /// How long to retry a busy mount before naming the processes that hold it
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = units::duration)]
    timeout: Duration,

    /// Detach at once; what is open or running is served until it ends
    #[arg(long)]
    lazy: bool,
}

impl Unmount {
    pub fn run(self) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        if !mount::unmount(&point, self.timeout, self.lazy)? {
            tracing::info!("providerfs is not mounted on {point}");
        }
        Ok(())
    }
}

/// Replace a mount's server with the providerfs that is installed now, without unmounting
///
/// Running providers go on. Installs in progress get 30 seconds to finish first.
#[derive(clap::Args)]
pub struct Reload {
    #[command(flatten)]
    directory: Directory,
}

impl Reload {
    pub fn run(self) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        let (status, is_new) = mount::reload(&point)?;
        if !is_new {
            bail!(
                "the installed providerfs did not start, so version {} serves {point} again; the log has the cause",
                status.mount.version
            );
        }
        tracing::info!("version {} serves {point}", status.mount.version);
        Ok(())
    }
}
