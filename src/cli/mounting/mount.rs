//! `mount`, `unmount` and `reload`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use crate::cli::places::{Directory, StorePlace};
use crate::cli::progress::Bars;
use crate::control::mount_options::{ALTERNATIVE, Impossible, MountOptions, readable};
use crate::control::remembered::Remembered;
use crate::control::status::{MountInfo, Status};
use crate::mount::{self, Mode, MountPoint, Started};
use crate::store::Store;
use crate::text::units;
use crate::{sys, text};

/// Mount the cache in the background
///
/// If the directory already holds a cache, that is imported first and left in place underneath, so
/// existing working directories keep working. Mounting again changes nothing; to change a flag
/// such as --max-size, unmount first.
#[derive(clap::Args)]
pub struct Mount {
    #[command(flatten)]
    directory: Directory,

    /// Stay in the foreground and log to standard error; SIGTERM or SIGINT unmounts
    ///
    /// This takes over a mount that is there already, if that has the same store. No run fails meanwhile.
    #[arg(long)]
    pub foreground: bool,

    /// With --foreground, suit a rolling update, which starts the next process before it ends this one
    ///
    /// While another process serves the mount, this one stands by and does not exit. SIGTERM and SIGINT unmount only if nobody
    /// else has the connection, such as `hold` or the CSI driver.
    #[arg(long, requires = "foreground")]
    rolling: bool,

    /// With --rolling, accept TCP connections on this port once this process has served, as for a startup probe
    #[arg(long, value_name = "PORT", requires = "rolling")]
    ready_port: Option<u16>,

    #[command(flatten)]
    pub options: MountOptions,
}

impl Mount {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        let with_alternative =
            |error: anyhow::Error| if error.is::<Impossible>() { anyhow!("{error}; {ALTERNATIVE}") } else { error };
        let mode: Mode = match (self.foreground, self.rolling) {
            (_, true) => Mode::Rolling { ready_port: self.ready_port },
            (true, false) => Mode::Foreground,
            (false, false) => Mode::Background,
        };
        if let Some(status) = ensure(store, &point, &self.options, mode).map_err(with_alternative)? {
            let flags: String = status.mount.options.iter().map(|flag| format!(" {}", readable(flag))).collect();
            tracing::info!("{point} is already mounted{}{flags}", if flags.is_empty() { "" } else { " with" });
        }
        Ok(())
    }
}

/// Mounts if need be. Returns a status only if a matching mount was there already, and fails if one does not match.
pub fn ensure(
    store: &StorePlace,
    point: &MountPoint,
    options: &MountOptions,
    mode: Mode,
) -> Result<Option<Box<Status>>> {
    let path: PathBuf = store.path_to_mount(point.path())?;
    match mount::start(&path, point, options, mode, &Bars)? {
        Started::Ended => Ok(None),
        Started::Background(status) => {
            let MountInfo { mountpoint, store, options, .. } = status.mount.clone();
            if let Err(error) = (Remembered { mountpoint, store: store.into(), options }).save(point.path()) {
                tracing::debug!("the mount will not be made again after a reboot: {error}");
            }
            let log: String = status.mount.log.unwrap_or_default();
            tracing::info!("mounted {point} with {}; the log is {log}", text::count(status.packages, "package"));
            Ok(None)
        }
        Started::Already(status) => check_match(store, point, options, &status.mount).map(|()| Some(status)),
    }
}

/// Fails if the existing mount has another store than one that the user chose, or lacks a flag that the user gave.
fn check_match(store: &StorePlace, point: &MountPoint, options: &MountOptions, mount: &MountInfo) -> Result<()> {
    let remedy: String = format!("to change it, run `providerfs unmount {}` first", text::shell_path(point.path()));
    let wanted: PathBuf = sys::files::resolve(&store.own_path()?)?;
    if store.is_explicit() && wanted.to_string_lossy() != mount.store {
        bail!("{point} is already mounted from the store {}, not {}; {remedy}", mount.store, wanted.display());
    }
    if let Some(missing) = options.arguments().iter().find(|flag| !mount.options.contains(flag)) {
        bail!("{point} is already mounted without {}; {remedy}", readable(missing));
    }
    Ok(())
}

/// Unmount the cache; --keep-packages leaves a plain one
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

    /// Leave the packages at the same path as a plain cache, so that working directories need no new `init`
    #[arg(long)]
    keep_packages: bool,
}

impl Unmount {
    pub fn run(self, store: &StorePlace) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        if self.keep_packages {
            self.move_out(store, &point)?;
        } else if !mount::unmount(&point, self.timeout, self.lazy)? {
            tracing::info!("providerfs is not mounted on {point}");
        }
        Remembered::forget(point.path());
        Ok(())
    }

    fn move_out(&self, store: &StorePlace, point: &MountPoint) -> Result<()> {
        let path: PathBuf =
            point.entry()?.map_or_else(|| store.path_to_mount(point.path()), |mount| Ok(mount.source))?;
        anyhow::ensure!(
            Store::id_at(&path).is_some(),
            "the store {} is missing or out of reach, so nothing was changed; run this as its owner, or unmount without \
             --keep-packages",
            path.display()
        );
        let store: Store = store.open_at(&path)?;
        let packages: usize = mount::leave(&store, point, self.timeout, self.lazy, &Bars)?;
        let has_copies: bool = store.copies_directory().read_dir().is_ok_and(|mut names| names.next().is_some());
        let loss: &str = match has_copies {
            true => {
                "; each working directory that was initialised without a mount links into that, and then needs a new `init`"
            }
            false => "",
        };
        tracing::info!(
            "{point} is a plain cache with the store's {}; your projects link to it, and need a new `init` if you delete \
             it. Stop using `providerfs run` and `providerfs env`, undo any `wrap --in-place`, and then you may delete {}{loss}",
            text::count(packages, "package"),
            path.display()
        );
        Ok(())
    }
}

/// Switch a mount to a newly installed providerfs, as it runs
///
/// Running providers and installs go on. The old server makes way only when the new one has loaded.
#[derive(clap::Args)]
pub struct Reload {
    #[command(flatten)]
    directory: Directory,
}

impl Reload {
    pub fn run(self) -> Result<()> {
        let point: MountPoint = MountPoint::new(&self.directory.path()?)?;
        let status: Box<Status> = mount::reload(&point)?;
        tracing::info!("version {} serves {point}", status.mount.version);
        Ok(())
    }
}
