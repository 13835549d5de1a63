//! The CSI driver, which gives unprivileged pods their node's mount. CSI is the kubelet's protocol for volumes.
//!
//! The driver mounts no cache itself. It binds the server's mount into each volume ([`volumes`]), answers the kubelet
//! ([`service`]), and holds the mount's connection while the server is replaced. `docs/csi.md` has the design.
//!
//! A node has two drivers during a rolling update. Both hold the connection, but only the *leader*, which has a file
//! lock, answers the kubelet and changes volumes.

mod messages;
mod service;
mod volumes;

use std::collections::BTreeSet;
use std::fs::{File, Permissions, TryLockError};
use std::io;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use globset::GlobSet;
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

use crate::mount::{self, Holder, MountPoint};
use crate::{sys, wrapper};
use service::Service;
use volumes::Volumes;

pub struct Settings {
    /// The name by which pods ask for this driver.
    pub name: String,
    pub node: String,
    pub point: MountPoint,
    /// The kubelet's root directory, at the same path as on the node.
    pub kubelet: PathBuf,
    /// A directory on the node, for the copy of this program that pods run as their wrapper.
    pub wrapper: PathBuf,
    pub install_namespaces: GlobSet,
    pub ready_port: Option<u16>,
    pub takeover_timeout: Duration,
}

/// The socket on which the leader answers, which is removed when this is dropped.
struct Endpoint {
    path: PathBuf,
    inode: u64,
    server: JoinHandle<()>,
}

struct Driver {
    service: Arc<Service>,
    endpoint: Option<Endpoint>,
    /// The file that the leader locks. Declared after `endpoint`, so that the socket is removed before the unlock.
    leadership: File,
    is_leader: bool,
    /// Open while this driver is ready.
    ready_port: Option<TcpListener>,
}

/// Runs the driver until a stop signal, and leaves the volumes mounted.
///
/// Kubernetes ends an unready pod without waiting for its successor, and a kubelet restart makes both the driver and
/// the server unready. So while volumes exist, the driver stays until another holds the connection, or the timeout.
pub fn run(settings: Settings) -> Result<()> {
    let mut signals = sys::daemon::stop_signals()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let timeout: Duration = settings.takeover_timeout;
    let mut holder: Holder = Holder::new(&settings.point, timeout)?;
    let mut driver: Driver = Driver::new(settings)?;
    runtime.block_on(async {
        let (mut last_problem, mut stopped): (Option<String>, Option<Instant>) = (None, None);
        loop {
            if stopped.is_none() && signals.pending().next().is_some() {
                tracing::info!("stopping as soon as no volume needs this driver");
                stopped = Some(Instant::now());
            }
            let is_needed = || holder.is_alone() && driver.service.volumes.lock().exist();
            if stopped.is_some_and(|since| since.elapsed() > timeout || !is_needed()) {
                break;
            }
            // This process may be all that keeps the mount alive, so no fault ends it.
            let outcome: Result<()> = holder.tick().and_then(|()| driver.tick(holder.device()));
            let problem: Option<String> = outcome.err().map(|error| format!("{error:#}"));
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::error!("{problem}");
            }
            last_problem = problem;
            tokio::time::sleep(Holder::TICK).await;
        }
    });
    drop(driver);
    holder.stop()
}

impl Driver {
    /// Checks the settings, so that a mistake fails before a rolling update ends the previous driver.
    fn new(settings: Settings) -> Result<Self> {
        for directory in ["pods", "plugins_registry"].map(|name| settings.kubelet.join(name)) {
            ensure!(
                directory.is_dir(),
                "there is no directory {}; give --kubelet-dir the kubelet's --root-dir, and mount that at the same path",
                directory.display()
            );
        }
        let wrapper: &Path = &settings.wrapper;
        let open_to_all = |()| std::fs::set_permissions(wrapper, Permissions::from_mode(0o755));
        std::fs::create_dir_all(wrapper).and_then(open_to_all).with_context(|| {
            format!("cannot make {}; give --wrapper-dir a directory that the driver may write to", wrapper.display())
        })?;
        // No pod can reach this file to lock it, and the kubelet ignores a name that starts with a dot.
        let lock: PathBuf = settings.kubelet.join(format!("plugins_registry/.{}.lock", settings.name));
        let leadership: File =
            File::create(&lock).with_context(|| format!("cannot make {}; run the driver as root", lock.display()))?;
        let volumes: Volumes = Volumes::new(&settings.name, &settings.kubelet.join("pods"), &settings.point, wrapper)?;
        let service: Arc<Service> = Arc::new(Service { settings, volumes: Mutex::new(volumes) });
        Ok(Self { service, endpoint: None, leadership, is_leader: false, ready_port: None })
    }

    /// Updates readiness and, as the leader, the socket and the volumes. `device` is the held mount's device.
    fn tick(&mut self, device: Option<&str>) -> Result<()> {
        self.service.volumes.lock().set_device(device);
        self.show_readiness(device.is_some())?;
        if !self.try_to_lead()? {
            return Ok(());
        }
        if !self.endpoint.as_ref().is_some_and(Endpoint::is_in_place) {
            self.endpoint = None;
            self.endpoint = Some(Endpoint::listen(&self.service)?);
        }
        self.service.volumes.lock().fix()
    }

    fn try_to_lead(&mut self) -> Result<bool> {
        if self.is_leader {
            return Ok(true);
        }
        let directory: &Path = &self.service.settings.wrapper;
        match self.leadership.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(false),
            outcome => outcome.context("cannot take the drivers' lock")?,
        }
        // On a full disk, the previous driver's copy of the wrapper is better than no volumes.
        match wrapper::install(directory, &BTreeSet::new(), true) {
            Err(error) if directory.join("providerfs").exists() => {
                tracing::warn!("pods keep the old wrapper: {error:#}")
            }
            outcome => outcome?,
        }
        self.is_leader = true;
        Ok(true)
    }

    /// Opens or closes the ready port. A rolling update ends the previous driver when the probe of this port passes.
    fn show_readiness(&mut self, is_ready: bool) -> Result<()> {
        let Some(port) = self.service.settings.ready_port.filter(|_| is_ready) else {
            self.ready_port = None;
            return Ok(());
        };
        match &self.ready_port {
            Some(listener) => while listener.accept().is_ok() {},
            None => {
                let listener: TcpListener = mount::open_ready_port(port)?;
                listener.set_nonblocking(true)?;
                self.ready_port = Some(listener);
            }
        }
        Ok(())
    }
}

impl Endpoint {
    /// Serves on a new socket. The kubelet watches the directory, and registers the driver whenever one appears.
    fn listen(service: &Arc<Service>) -> Result<Self> {
        let path: PathBuf = service.socket_path();
        let bind = || -> io::Result<(UnixListener, u64)> {
            let _left_by_a_killed_driver = std::fs::remove_file(&path);
            let listener: UnixListener = UnixListener::bind(&path)?;
            std::fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            Ok((listener, path.metadata()?.ino()))
        };
        let (listener, inode) = bind().with_context(|| format!("cannot listen on {}", path.display()))?;
        tracing::info!("answering the kubelet on {}", path.display());
        Ok(Self { path, inode, server: tokio::spawn(Arc::clone(service).serve(listener)) })
    }

    fn is_in_place(&self) -> bool {
        !self.server.is_finished() && self.path.metadata().is_ok_and(|socket| socket.ino() == self.inode)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.server.abort();
        let _ = std::fs::remove_file(&self.path);
    }
}
