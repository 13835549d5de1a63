//! A mount's life. Three processes share the work:
//!
//! - the command ([`start`]) checks, imports what the directory held, and waits until it serves;
//! - the supervisor ([`supervisor`]) starts the server, and starts it again if it dies;
//! - the server ([`server`]) holds the FUSE connection.
//!
//! With `--foreground` the command is the supervisor.

mod adopt;
mod collector;
mod launch;
mod metrics;
mod options;
mod point;
mod server;
mod start;
mod supervisor;
mod unmount;

pub use launch::{LOG_FORMAT, Plan, Role, report_start};
pub use options::MountOptions;
pub use point::{MountPoint, State};
pub use server::serve;
pub use start::{Started, check_device, start};
pub use supervisor::supervise;
pub use unmount::unmount;
