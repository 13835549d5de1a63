//! A mount's lifecycle. Three processes share the work:
//!
//! - the command ([`start`]) checks, imports what the directory held, and waits until it serves;
//! - the supervisor ([`supervisor`]) holds the mount, and starts a server whenever there is none;
//! - the server ([`server`]) answers the kernel.
//!
//! With `--foreground` the command is the supervisor. The processes pass the mount to each other as a [`Handover`],
//! which a fourth process can keep for them ([`hold`]).

mod adopt;
pub mod apparmor;
mod blocker;
mod collector;
mod fuse;
mod handover;
mod hold;
mod launch;
mod leave;
mod listener;
mod machine;
mod metrics;
mod originals;
mod point;
mod reload;
mod server;
mod start;
mod supervisor;
mod takeover;
mod unmount;

pub use adopt::adopt_plugins;
pub use handover::Handover;
#[cfg(feature = "csi")]
pub use hold::Holder;
pub use hold::hold;
pub use launch::{CANNOT_MOUNT, LOG_FORMAT, MountSpec, Role, report_start};
pub use leave::leave;
#[cfg(feature = "csi")]
pub use listener::open_ready_port;
pub use machine::{check_device, check_helper};
pub use originals::{Original, Underneath};
pub use point::{MountPoint, State, TooManyReaders};
pub use reload::reload;
pub use server::serve;
pub use start::{Mode, Started, start};
pub use supervisor::supervise;
pub use unmount::unmount;
