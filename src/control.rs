//! What a mount and other programs say to each other: its flags, its status, and the packages that wrappers upload.

pub mod inbox;
pub mod live_mount;
pub mod mount_options;
pub mod remembered;
#[cfg(target_os = "linux")]
pub mod status;
