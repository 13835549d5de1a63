//! The commands that need a mount, and what `run` and `env` ask of one.
//!
//! `no_mounting.rs` takes the place of this module on other systems than Linux.

#[cfg(feature = "csi")]
mod csi;
mod daemon;
mod fstab;
mod hold;
mod mount;
mod originals;
mod ps;
mod status;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::places::{self, StorePlace};
use super::progress::Bars;
use super::{Arguments, log};
use crate::control::live_mount::{self, STATUS_FILE};
use crate::control::mount_options::{Impossible, MountOptions};
use crate::control::remembered::Remembered;
use crate::mount::{Mode, MountPoint, State};
use crate::store::Store;
use crate::terraform::config::{self, TFLINT_PLUGINS};
use crate::{sys, text};

#[derive(clap::Subcommand)]
pub enum Command {
    Mount(mount::Mount),
    Unmount(mount::Unmount),
    Reload(mount::Reload),
    Hold(hold::Hold),
    #[cfg(feature = "csi")]
    Csi(csi::Csi),
    Status(status::Status),
    Ps(ps::Ps),
    Originals(originals::Originals),
    #[command(hide = true)]
    Daemon(daemon::Daemon),
    #[command(hide = true)]
    Fstab(fstab::Fstab),
    /// What a server runs to read an unpacked mirror for a client
    #[command(hide = true)]
    ReadMirror {
        pid: u32,
        uid: u32,
        package: PathBuf,
    },
}

impl Command {
    pub fn log_style(&self) -> log::Style {
        match self {
            Self::Daemon(daemon) => daemon.log_style(),
            Self::Mount(mount) if mount.foreground => log::Style::Mount(None),
            Self::Hold(_) => log::Style::Mount(None),
            #[cfg(feature = "csi")]
            Self::Csi(_) => log::Style::Mount(None),
            _ => log::Style::Command,
        }
    }

    pub fn run(self, store: &StorePlace) -> Result<()> {
        match self {
            Self::Mount(command) => command.run(store),
            Self::Unmount(command) => command.run(store),
            Self::Originals(command) => command.run(store),
            Self::Reload(command) => command.run(),
            Self::Hold(command) => command.run(),
            #[cfg(feature = "csi")]
            Self::Csi(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Ps(command) => command.run(store),
            Self::Daemon(command) => command.run(store),
            Self::ReadMirror { pid, uid, package } => Ok(crate::sys::mirror_reader::send(pid, uid, &package)?),
            // `translate` has turned every other call into `mount`. What is left is `-f`, which only checks options.
            Self::Fstab(_) => Ok(()),
        }
    }
}

/// Turns the arguments from mount(8) into a `mount` command. Returns any other command unchanged.
pub(super) fn translate(arguments: Arguments) -> Result<Arguments, clap::Error> {
    let super::Command::Mounting(Command::Fstab(fstab)) = &arguments.command else { return Ok(arguments) };
    let mut definition: clap::Command = <Arguments as clap::CommandFactory>::command();
    let mount: clap::Command = <mount::Mount as clap::Args>::augment_args(clap::Command::new("mount"));
    let flags: Vec<&str> = mount.get_arguments().filter_map(clap::Arg::get_long).collect();
    let words: Result<Vec<OsString>, String> = fstab.arguments(|name| name == "log-format" || flags.contains(&name));
    let translated: Arguments = clap::Parser::try_parse_from(
        words.map_err(|message| definition.error(clap::error::ErrorKind::InvalidValue, message))?,
    )?;
    Ok(if fstab.fake { arguments } else { translated })
}

/// Returns the flags that a `mount` command line would give its server, or `None` for any other command line.
#[cfg(any(test, fuzzing))]
pub fn mount_flags(words: impl IntoIterator<Item = String>) -> Option<Vec<String>> {
    match clap::Parser::try_parse_from(words).and_then(translate).ok()?.command {
        super::Command::Mounting(Command::Mount(mount)) => Some(mount.options.arguments()),
        _ => None,
    }
}

/// Sets the log format of any supervisor and server that this process starts.
pub fn pass_on(format: log::Format) {
    let _ = crate::mount::LOG_FORMAT.set(if format == log::Format::Json { "json" } else { "text" });
}

/// Mounts if need be. Returns the mount point, and the store that is served there. The error may be [`Impossible`].
pub fn provide(store: &StorePlace, dir: Option<PathBuf>, options: &MountOptions) -> Result<(PathBuf, PathBuf)> {
    let point: MountPoint = point(dir)?;
    // If no mount flags are given and nothing is mounted, reuse the flags of the mount from before a reboot.
    let before = Remembered::at(point.path()).filter(|_| options.arguments().is_empty() && !is_live(point.path()));
    let earlier = match before.and_then(|before| MountOptions::from_arguments(&before.options).ok()) {
        Some(options) => mount::ensure(store, &point, &options, Mode::Again)?,
        None => mount::ensure(store, &point, options, Mode::Background)?,
    };
    let served: PathBuf =
        earlier.map_or_else(|| store.path_to_mount(point.path()), |status| Ok(status.mount.store.into()))?;
    Ok((point.path().to_owned(), served))
}

fn is_live(point: &Path) -> bool {
    point.join(STATUS_FILE).exists()
}

/// Restores a mount that this user had until a reboot or a crash. The clients work without one, so failure only warns.
pub fn mount_again(dir: Option<PathBuf>) {
    let Ok(point) = point(dir) else { return };
    let Some(Remembered { store, options, .. }) = Remembered::at(point.path()).filter(|_| !is_live(point.path()))
    else {
        return;
    };
    let store: StorePlace = StorePlace::new(Some(store));
    let options = MountOptions::from_arguments(&options).map_err(anyhow::Error::from);
    if let Err(error) = options.and_then(|options| mount::ensure(&store, &point, &options, Mode::Again)) {
        let word: String = text::shell_path(point.path());
        tracing::warn!("cannot mount {point} again (`providerfs unmount {word}` ends these attempts): {error:#}");
    }
}

/// Imports the plugins in TFLint's default directory into the store mounted at `point`, if this user owns that store.
pub fn adopt_plugins(point: &Path) {
    let Some(plugins) = config::home().map(|home| home.join(TFLINT_PLUGINS)).filter(|path| path.is_dir()) else {
        return;
    };
    let store: Option<PathBuf> = sys::filesystem_of(point).and_then(|found| found.served_store);
    let is_in_reach =
        |store: &PathBuf| Store::id_at(store) == live_mount::summary(point).and_then(|mount| mount.store_id);
    let Some(store) = store.filter(|store| Store::id_at(store).is_some() && is_in_reach(store)) else { return };
    let Some(store) = StorePlace::new(None).open_at(&store).ok().filter(|store| store.require_owner().is_ok()) else {
        return;
    };
    let is_shared: bool = sys::filesystem_of(point).is_none_or(|found| found.private_to.is_none());
    if let Err(error) = crate::mount::adopt_plugins(&store, &plugins, is_shared, &Bars) {
        tracing::warn!("cannot import the plugins in {}: {error:#}", plugins.display());
    }
}

/// Returns the mount point and, if it does not serve, why. Fails with [`Impossible`] if nothing can be mounted here.
pub fn find(dir: Option<PathBuf>) -> Result<(PathBuf, Option<String>)> {
    let point: MountPoint = point(dir)?;
    let state: State = point.state()?;
    if !matches!(state, State::Serving(_)) {
        crate::mount::check_device()?;
        crate::mount::check_helper()?;
    }
    Ok((point.path().to_owned(), point.problem(&state)))
}

/// Works out the mount point. With no home there is no default one; if FUSE is unusable too, the error says that.
fn point(dir: Option<PathBuf>) -> Result<MountPoint> {
    let impossible = || crate::mount::check_device().err().map(|error: Impossible| error.into());
    MountPoint::new(&places::mount_point(dir).map_err(|error| impossible().unwrap_or(error))?)
}
