//! Ubuntu's AppArmor profile for `fusermount3`, which since 25.04 lets it mount only in some places.

use std::path::{Path, PathBuf};

use crate::sys;
use crate::terraform::config;

const PROFILE: &str = "/etc/apparmor.d/fusermount3";
/// Administrators put their own rules here.
const LOCAL_RULES: &str = "/etc/apparmor.d/local/fusermount3";
const PLACES: [&str; 4] = ["/mnt", "/media", "/tmp", "/run/user"];

/// Returns the cause and the remedy if the profile is likely to refuse `point`. Only root can list the loaded profiles.
pub fn obstacle(point: &Path) -> Option<String> {
    let is_enabled = std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"));
    let is_confined: bool =
        is_enabled && Path::new(PROFILE).exists() && !Path::new("/etc/apparmor.d/disable/fusermount3").exists();
    let has_own_rule: bool =
        std::fs::read_to_string(LOCAL_RULES).is_ok_and(|rules| rules.contains(&*point.to_string_lossy()));
    let is_allowed: bool =
        PLACES.map(PathBuf::from).into_iter().chain(config::home()).any(|place| point.starts_with(place));
    (is_confined && !is_allowed && !has_own_rule && !sys::process::is_admin()).then(|| {
        format!(
            "AppArmor's profile {PROFILE} lets fusermount3 mount only under your home, {}; mount in one of those, or as \
             root, or allow {} in {LOCAL_RULES}",
            PLACES.join(", "),
            point.display()
        )
    })
}
