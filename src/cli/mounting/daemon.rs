//! The hidden command that a mount's supervisor and server run as.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::cli::log::Style;
use crate::cli::places::StorePlace;
use crate::control::mount_options::{Impossible, MountOptions};
use crate::mount::{self, Handover, MountPoint, MountSpec, Role};
use crate::store::Store;
use crate::sys;

#[derive(clap::Args)]
pub struct Daemon {
    role: Role,
    dir: PathBuf,
    #[arg(long)]
    log: Option<PathBuf>,
    /// Standard input is a socket with a handover of this version
    #[arg(long)]
    handover: Option<u32>,
    #[command(flatten)]
    options: MountOptions,
}

impl Daemon {
    pub fn log_style(&self) -> Style {
        Style::Mount(self.log.clone())
    }

    pub fn run(self, store: &StorePlace) -> Result<()> {
        sys::daemon::name_this_process();
        if matches!(self.role, Role::Supervisor) {
            sys::daemon::detach();
        }
        // Abort on a panic: a server that has lost a thread would hang some requests, but a dead one is replaced.
        std::panic::set_hook(Box::new(|panic| {
            tracing::error!("{panic}");
            std::process::abort();
        }));
        let mut started: bool = false;
        let serving = || {
            started = true;
            mount::report_start(Ok(()));
        };
        let run = || -> Result<()> {
            let spec: MountSpec = MountSpec {
                store: Store::open(&store.own_path()?)?,
                point: MountPoint::new(&self.dir)?,
                options: self.options,
                log: self.log,
                is_rolling: false,
            };
            let handover = self.handover.map(|_| Handover::receive(std::io::stdin())).transpose()?;
            match self.role {
                Role::Supervisor => mount::supervise(&spec, handover, serving),
                Role::Server => mount::serve(
                    &spec,
                    handover.context("its supervisor gave this server no mount; unmount, and mount again")?,
                    serving,
                ),
            }
        };
        match run() {
            Err(error) if !started => {
                mount::report_start(Err(format!("{error:#}")));
                if error.is::<Impossible>() {
                    std::process::exit(mount::CANNOT_MOUNT);
                }
                Err(crate::cli::Reported.into())
            }
            outcome => outcome,
        }
    }
}
