//! The mounts that make up the pods' volumes.
//!
//! ```text
//! TARGET          a read-only tmpfs, or under SELinux a ramfs, whose source in the mount table is the volume's `Label`
//! TARGET/bin      links to the wrapper, under the clients' names
//! TARGET/wrapper  a read-only bind of the node's copy of this program
//! TARGET/cache    a bind of the node's mount, which is read-only unless the volume may install
//! ```
//!
//! An unmount propagates to the copies of its *parent* mount, and each volume has its own tmpfs as that parent. So
//! nothing done to one volume reaches another, or the node's mount. The mount table is the only record, and nothing
//! here makes a call on the cache, which may be dead or waiting for a server.

use std::collections::BTreeSet;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use crate::mount::MountPoint;
use crate::package::digest::Digest;
use crate::sys::binds::{self, Bind};
use crate::sys::mounts::{self, MountEntry};
use crate::sys::volumes::CSI_MARK;

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("this node's cache is not mounted yet; if this lasts, read the logs of the node's providerfs pods")]
    NoMount,
    #[error("{0:?} has another mount already, or this volume with other settings; unpublish that first")]
    Taken(PathBuf),
    #[error("the parent directory of {0:?} is missing, so its pod has gone")]
    NoPod(PathBuf),
    #[error("cannot {action} {path:?}: {error}")]
    Io { action: &'static str, path: PathBuf, error: io::Error },
}

fn failure(action: &'static str, path: &Path) -> impl Fn(io::Error) -> VolumeError {
    move |error: io::Error| VolumeError::Io { action, path: path.to_owned(), error }
}

/// A volume as the kubelet asks for it.
pub struct Order<'a> {
    pub id: &'a str,
    pub is_read_only: bool,
    /// The driver's own setting for the pod's namespace. Not hashed into the label, so a change causes no conflict.
    pub may_install: bool,
    pub clients: BTreeSet<String>,
}

/// What a later driver must know of a volume, as `DRIVER:ID:SETTINGS:rw` or `…:ro`, and then [`CSI_MARK`].
struct Label {
    /// `id` and `settings` are hashes.
    id: String,
    settings: String,
    is_writable: bool,
}

fn hash(text: &str) -> String {
    format!("{:016x}", Digest::of(text.as_bytes()).prefix())
}

impl Label {
    fn of(order: &Order<'_>) -> Self {
        let clients: Vec<&str> = order.clients.iter().map(String::as_str).collect();
        let settings: String = hash(&format!("{} {}", order.is_read_only, clients.join(" ")));
        Self { id: hash(order.id), settings, is_writable: order.may_install && !order.is_read_only }
    }

    fn write(&self, driver: &str) -> String {
        format!("{driver}:{}:{}:{}:{CSI_MARK}", self.id, self.settings, if self.is_writable { "rw" } else { "ro" })
    }

    /// `None` for any mount but a volume of this driver's.
    fn read(entry: &MountEntry, driver: &str) -> Option<Self> {
        let fields: Vec<&str> = entry.source.to_str()?.split(':').collect();
        let is_in_memory: bool = ["tmpfs", "ramfs"].contains(&entry.kind.as_str());
        match fields.as_slice() {
            [name, id, settings, access, ..] if *name == driver && is_in_memory && entry.root == Path::new("/") => {
                Some(Self { id: (*id).to_owned(), settings: (*settings).to_owned(), is_writable: *access == "rw" })
            }
            _ => None,
        }
    }
}

/// One reading of the mount table.
struct Table(Vec<MountEntry>);

impl Table {
    fn read() -> Result<Self, VolumeError> {
        mounts::table().map(Self).map_err(failure("read the mount table in", Path::new("/proc")))
    }

    fn top(&self, path: &Path) -> Option<&MountEntry> {
        self.0.iter().rfind(|entry| entry.point == path)
    }

    /// Whether the tmpfs is filled: the wrapper is bound last. No container has the volume before then.
    fn is_finished(&self, target: &Path) -> bool {
        self.top(&target.join("wrapper")).is_some()
    }
}

pub struct Volumes {
    driver: String,
    /// The kubelet's directory of pods, resolved as the mount table has it.
    pods: PathBuf,
    point: MountPoint,
    wrapper: PathBuf,
    /// The device of the node's mount, if that mount is known to be alive.
    device: Option<String>,
    /// Whether every volume is bound to the mount with that device.
    are_fixed: bool,
}

impl Volumes {
    pub fn new(driver: &str, pods: &Path, point: &MountPoint, wrapper: &Path) -> anyhow::Result<Self> {
        let pods: PathBuf = pods.canonicalize().with_context(|| format!("cannot resolve {}", pods.display()))?;
        ensure!(
            mounts::containing(&pods).is_some_and(|mount| mount.is_shared),
            "no pod would see what is mounted in {}; give this container that directory with `mountPropagation: Bidirectional`",
            pods.display()
        );
        Bind::of(wrapper, false)
            .context("cannot bind a directory; the driver needs a privileged container, and Linux 5.12 or later")?;
        let (driver, point, wrapper) = (driver.to_owned(), point.clone(), wrapper.to_owned());
        Ok(Self { driver, pods, point, wrapper, device: None, are_fixed: false })
    }

    pub fn set_device(&mut self, device: Option<&str>) {
        if self.device.as_deref() != device {
            (self.device, self.are_fixed) = (device.map(str::to_owned), false);
        }
    }

    /// Mounts the volume at `target`, which is relative to the directory of pods. Returns whether the volume is new.
    pub fn publish(&self, target: &Path, order: &Order<'_>) -> Result<bool, VolumeError> {
        let (table, wanted) = (Table::read()?, Label::of(order));
        let target: PathBuf = self.resolve(target).ok_or_else(|| VolumeError::NoPod(self.pods.join(target)))?;
        if let Some(entry) = table.top(&target) {
            let found: Label = Label::read(entry, &self.driver)
                .filter(|found| found.id == wanted.id && found.settings == wanted.settings)
                .ok_or_else(|| VolumeError::Taken(target.clone()))?;
            if table.is_finished(&target) {
                return self.bind_cache(&table, &target, &found).map(|_| false);
            }
            mounts::unmount(&target, true).map_err(failure("unmount", &target))?;
        }
        if self.device.is_none() {
            return Err(VolumeError::NoMount);
        }
        match std::fs::create_dir(&target) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && !target.is_symlink() => {}
            outcome => outcome.map_err(failure("make", &target))?,
        }
        let has_selinux: bool = table.0.iter().any(|entry| entry.has_labels);
        if has_selinux {
            // A policy that refuses this, as Bottlerocket's does, lets containers run the node's files as they are.
            let paths: [&Path; 2] = [&self.wrapper, &self.wrapper.join("providerfs")];
            let _refused = paths.into_iter().try_for_each(binds::label_for_containers);
        }
        binds::mount_memory(&wanted.write(&self.driver), &target, has_selinux).map_err(failure("mount on", &target))?;
        let filled = self.fill(&target, &order.clients).map_err(failure("fill", &target));
        let outcome = filled.and_then(|()| self.bind_cache(&Table::read()?, &target, &wanted));
        if outcome.is_err() {
            // Clean up, because the kubelet does not unpublish a volume whose publishing has failed for good.
            let _ = mounts::unmount(&target, true).and_then(|()| std::fs::remove_dir(&target));
        }
        outcome.map(|_| true)
    }

    fn fill(&self, target: &Path, clients: &BTreeSet<String>) -> io::Result<()> {
        for directory in ["bin", "cache", "wrapper"].map(|name| target.join(name)) {
            std::fs::create_dir(&directory)?;
            std::fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        }
        for name in clients.iter().map(String::as_str).chain(["providerfs"]) {
            symlink("../wrapper/providerfs", target.join("bin").join(name))?;
        }
        binds::freeze(target)?;
        Bind::of(&self.wrapper, false)?.attach(&target.join("wrapper"))
    }

    /// Gives the volume the node's present mount, in place of any earlier one. Returns whether that was needed.
    fn bind_cache(&self, table: &Table, target: &Path, label: &Label) -> Result<bool, VolumeError> {
        let cache: PathBuf = target.join("cache");
        let bound: Option<&String> = table.top(&cache).map(|entry| &entry.device);
        if bound.is_some() && (self.device.is_none() || bound == self.device.as_ref()) {
            return Ok(false);
        }
        let bind: Bind = Bind::of(self.point.path(), label.is_writable).map_err(failure("bind", self.point.path()))?;
        // If the mount has just gone, `bind` is of the bare directory underneath.
        if !self.device.as_ref().is_some_and(|device| self.point.has(device)) {
            return Err(VolumeError::NoMount);
        }
        if bound.is_some() {
            mounts::unmount(&cache, true).map_err(failure("unmount", &cache))?;
        }
        bind.attach(&cache).map_err(failure("mount on", &cache)).map(|()| true)
    }

    fn targets<'a>(&self, table: &'a Table) -> BTreeSet<&'a Path> {
        let is_volume =
            |entry: &&MountEntry| entry.point.starts_with(&self.pods) && Label::read(entry, &self.driver).is_some();
        table.0.iter().filter(is_volume).map(|entry| entry.point.as_path()).collect()
    }

    pub fn exist(&self) -> bool {
        Table::read().is_ok_and(|table| !self.targets(&table).is_empty())
    }

    /// Once the node has a new mount, binds that into every volume. A fault in one does not hold up the others.
    pub fn fix(&mut self) -> anyhow::Result<()> {
        if self.are_fixed || self.device.is_none() {
            return Ok(());
        }
        let table: Table = Table::read()?;
        let fix_one = |target: &Path| {
            let label: Label = Label::read(table.top(target)?, &self.driver).filter(|_| table.is_finished(target))?;
            Some(self.bind_cache(&table, target, &label))
        };
        let outcomes: Vec<Result<bool, VolumeError>> = self.targets(&table).into_iter().filter_map(fix_one).collect();
        let fixed: usize = outcomes.iter().filter(|outcome| matches!(outcome, Ok(true))).count();
        if fixed > 0 {
            tracing::warn!("gave the node's new mount to {}", crate::text::count(fixed, "volume"));
        }
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        self.are_fixed = true;
        Ok(())
    }

    /// Removes the volume, if it exists. The unmount is lazy, so a lingering process cannot keep a pod from ending.
    pub fn unpublish(&self, target: &Path, id: &str) -> Result<(), VolumeError> {
        let Some(target) = self.resolve(target) else { return Ok(()) };
        while let Some(entry) = Table::read()?.top(&target) {
            if Label::read(entry, &self.driver).is_none_or(|label| label.id != hash(id)) {
                return Ok(());
            }
            mounts::unmount(&target, true).map_err(failure("unmount", &target))?;
        }
        match std::fs::remove_dir(&target) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.map_err(failure("remove", &target)),
        }
    }

    /// The target as the mount table has it. `None` if its parent is missing, or resolves outside the pods' directory.
    fn resolve(&self, target: &Path) -> Option<PathBuf> {
        let parent: PathBuf = self.pods.join(target.parent()?).canonicalize().ok()?;
        Some(parent.join(target.file_name()?)).filter(|path| path.starts_with(&self.pods))
    }
}
