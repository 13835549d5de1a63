//! Tells from a process's mount table whether it was given the cache read-only.
//!
//! A container's *volume* is the directory that holds the mount, since a bind of the mount itself would not follow a
//! restart. Runtimes apply `readOnly` to the volume's own mount and to none below it, so the server must honour it.

use std::path::{Path, PathBuf};

use super::mounts::MountEntry;

/// The last field in the source of a CSI volume. It promises that only a runtime sets this mount's read-only flag.
pub const CSI_MARK: &str = "flagless";

/// Whether a process with this `table` has the mount read-only, or in a read-only volume. The server has it at `point`
/// in `own`. A request does not say by which path it came, so if the paths differ, `cache_dir` tells which one counts.
pub fn is_read_only_in(
    table: &[MountEntry],
    own: &[MountEntry],
    point: &Path,
    cache_dir: impl FnOnce() -> Option<PathBuf>,
) -> bool {
    let Some(served) = own.iter().rfind(|entry| entry.point == point && entry.is_providerfs()) else { return false };
    let has_same_root: bool = root_of(table) == root_of(own);
    let is_in_read_only_volume = |view: &MountEntry| {
        // A service with a read-only sandbox has the server's own paths, and no volume.
        if has_same_root && view.point == point {
            return false;
        }
        parent_of(table, view).is_some_and(|volume| {
            let is_csi: bool = volume.source.to_string_lossy().rsplit(':').next() == Some(CSI_MARK);
            let is_directly_inside: bool = view.point.parent() == Some(&volume.point);
            // A mount that was put inside some other read-only volume, such as a Secret, is meant to be writable.
            volume.is_read_only && is_directly_inside && (is_csi || covered(table, view) == covered(own, served))
        })
    };
    let views = table.iter().filter(|entry| entry.device == served.device);
    let (read_only, writable): (Vec<&MountEntry>, Vec<&MountEntry>) =
        views.partition(|view| view.is_read_only || is_in_read_only_volume(view));
    if read_only.is_empty() || writable.is_empty() {
        return !read_only.is_empty();
    }
    cache_dir().is_some_and(|used| {
        writable.iter().all(|view| view.point != used) && read_only.iter().any(|view| view.point == used)
    })
}

fn root_of(table: &[MountEntry]) -> Option<(&str, &Path)> {
    table.iter().rfind(|entry| entry.point == Path::new("/")).map(|entry| (entry.device.as_str(), entry.root.as_path()))
}

fn parent_of<'a>(table: &'a [MountEntry], mount: &MountEntry) -> Option<&'a MountEntry> {
    table.iter().find(|entry| entry.id == mount.parent)
}

/// The directory that a mount covers, as a device and a path on it. That is the same in every mount namespace.
fn covered<'a>(table: &'a [MountEntry], mount: &MountEntry) -> Option<(&'a str, PathBuf)> {
    let parent: &MountEntry = parent_of(table, mount)?;
    Some((&parent.device, parent.root.join(mount.point.strip_prefix(&parent.point).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::super::mounts::parse;
    use super::*;

    /// Takes lines of `ID PARENT DEVICE ROOT POINT FLAGS SOURCE`. Device 0:9 is the cache.
    fn table(lines: &[&str]) -> Vec<MountEntry> {
        let full = |line: &&str| {
            let (start, source) = line.rsplit_once(' ').unwrap();
            format!("{start} - {} {source} rw\n", if line.contains("0:9") { "fuse.providerfs" } else { "ext4" })
        };
        parse(lines.iter().map(full).collect::<String>().as_bytes())
    }

    #[test]
    fn only_the_mounts_own_volume_makes_it_read_only() {
        let own = table(&["1 0 8:1 / / rw disk", "2 1 8:2 / /srv rw disk", "3 2 0:9 / /srv/cache rw store"]);
        let (image, inside) = ("1 0 0:5 / / ro image", "3 2 0:9 / /v/cache rw store");
        for (name, expected, lines) in [
            ("hostPath", true, vec![image, "2 1 8:2 / /v ro disk", inside]),
            ("writable hostPath", false, vec![image, "2 1 8:2 / /v rw disk", inside]),
            ("CSI", true, vec![image, "2 1 0:7 / /v ro d:1:2:rw:flagless", inside]),
            ("an earlier driver's", false, vec![image, "2 1 0:7 / /v ro d:1:2:rw", inside]),
            ("Secret", false, vec![image, "2 1 0:7 / /v ro tmpfs", inside]),
            ("both ways", true, vec![image, "2 1 8:2 / /v ro disk", inside, "4 1 0:9 / /cache rw store"]),
            (
                "both ways, using the other",
                false,
                vec![image, "2 1 8:2 / /v rw disk", inside, "4 1 0:9 / /cache ro store"],
            ),
            ("read-only bind", true, vec![image, "4 1 0:9 / /cache ro store"]),
            ("sandbox", false, vec!["1 0 8:1 / / ro disk", "2 1 8:2 / /srv ro disk", "3 2 0:9 / /srv/cache rw store"]),
            ("unreadable", false, vec![]),
        ] {
            let found = is_read_only_in(&table(&lines), &own, "/srv/cache".as_ref(), || Some("/v/cache".into()));
            assert_eq!(found, expected, "{name}");
        }
    }
}
