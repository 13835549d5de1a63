//! What a mount and the programs around it say to each other: its flags, its status, and the packages that wrappers hand in.

pub mod inbox;
pub mod live_mount;
pub mod mount_options;
pub mod remembered;
#[cfg(target_os = "linux")]
pub mod status;
