//! The mount as an ordinary, read-only tree.

use std::io::Read;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

tests![
    ordinary_tools_see_an_ordinary_tree: ALL,
    a_cached_listing_is_never_another_readers: ANY,
    statfs_gives_the_stores_disk: ANY,
    descriptors_do_not_grow_with_open_files: BOTH,
    forgotten_inodes_are_freed: BOTH,
    the_fallback_reads_a_file_from_the_server_once: FALLBACK,
    use_is_recorded_but_a_scan_is_no_use: BOTH,
    a_missing_blob_is_an_error_that_names_the_remedy: BOTH,
    the_store_and_the_mount_are_private_by_default: ANY,
];

fn ordinary_tools_see_an_ordinary_tree() {
    let package = Package::small("demo", "1.0.0").with("a/b/c", 0o444, noise(1, 700_001)).with("e", 0o644, "").import();
    mount("");
    let copies = "cp -r cache copied && mkdir untarred && tar -C cache -cf all.tar . && tar -C untarred -xf all.tar";
    assert_eq!(sh(copies).exits(0).err, "");
    package.unpack_into("plain");
    for copy in ["cache", "copied", "untarred"] {
        assert_eq!(tree(copy), tree("plain"));
    }
    assert_eq!(sh(package.executable()).ok(), "demo 1.0.0");
    let inode = || fs::metadata(package.executable()).unwrap().ino();
    assert_eq!(fs::File::open(package.executable()).unwrap().metadata().unwrap().ino(), inode());
    sh(format!("test -x {0} && test -w {0} && ! test -x {1}/LICENSE", package.executable(), package.directory())).ok();
    // Coder deletes what is older than 30 days.
    assert_eq!(sh("find cache -type d -mtime +1").ok(), "");
}

fn a_cached_listing_is_never_another_readers() {
    let open = || fs::read_dir(format!("cache/{HOST}/acme")).unwrap();
    Package::small("a", "1.0.0").import();
    mount("");
    for (expected, next) in [(1, "b"), (2, "c"), (3, "d")] {
        // This one is read last, and must not leave what it saw for later readers.
        let early = (expected != 2).then(open);
        assert_eq!([open().count(), open().count()], [expected; 2]);
        Package::small(next, "1.0.0").import();
        assert_eq!(open().count(), expected + 1);
        assert!(early.is_none_or(|early| early.count() == expected));
        wait_until("all are closed", || status()["open_files"] == 0);
        assert_eq!([open().count(), open().count()], [expected + 1; 2]);
    }
}

fn statfs_gives_the_stores_disk() {
    small_store("8m");
    Package::new("demo", "1.0.0", noise(1, 1 << 20)).import();
    mount("");
    let space = |path| sh(format!("stat -f -c '%S %b %a' {path}")).ok();
    assert_eq!(space("cache"), space("store"));
}

fn many_files() -> Package {
    (0..400).fold(Package::small("demo", "1.0.0"), |package, n| package.with(&n.to_string(), 0o644, format!("{n}")))
}

fn descriptors_do_not_grow_with_open_files() {
    let package = many_files().import();
    mount("");
    let files: Vec<_> = (0..400).map(|n| fs::File::open(format!("{}/{n}", package.directory())).unwrap()).collect();
    for (index, mut file) in files.iter().enumerate() {
        let mut text = String::new();
        file.read_to_string(&mut text).unwrap();
        assert_eq!(text, index.to_string());
    }
    assert!(fs::read_dir(format!("/proc/{}/fd", server_pid())).unwrap().count() < 100);
}

fn forgotten_inodes_are_freed() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    assert!((0..5000).all(|_| fs::exists(package.executable()).unwrap()));
    wait_until("the inodes are freed", || status()["inodes"].as_u64().unwrap() < 20);
}

fn the_fallback_reads_a_file_from_the_server_once() {
    let bytes = noise(1, 8 << 20);
    let package = Package::new("demo", "1.0.0", bytes.clone()).import();
    mount("");
    let io = format!("/proc/{}/io", server_pid());
    let server_has_read = || read(&io).split_whitespace().nth(1).unwrap().parse::<u64>().unwrap();
    // Other tests may push the pages out, so one quiet pair of reads is enough.
    let second_read_is_cached = (0..5).any(|_| {
        assert!(fs::read(package.executable()).unwrap() == bytes);
        let before = server_has_read();
        assert!(fs::read(package.executable()).unwrap() == bytes);
        server_has_read() - before < 1 << 20
    });
    assert!(second_read_is_cached && server_has_read() > 8 << 20);
    // A filesystem in memory has nowhere else to keep the blob.
    let is_in_memory = sh("stat -f -c %T store").ok() == "tmpfs";
    let cached = || sh(format!("fincore --bytes --noheadings --output res store/blobs/{}", sha256(&bytes))).ok();
    wait_until("the blob's own pages are dropped", || is_in_memory || cached().trim() == "0");
}

fn use_is_recorded_but_a_scan_is_no_use() {
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    sh("ls -lR cache").ok();
    assert!(list()[0]["last_used"].is_null());
    let file = fs::File::open(package.executable()).unwrap();
    assert!(list()[0]["last_used"].is_string() && list()[0]["open"] == true);
    drop(file);
    wait_until("it is closed", || list()[0]["open"] == false);
}

fn a_missing_blob_is_an_error_that_names_the_remedy() {
    let (damaged, sound) = (Package::small("damaged", "1.0.0").import(), Package::small("sound", "1.0.0").import());
    mount("");
    fs::remove_file(format!("store/blobs/{}", sha256(&damaged.entries[1].2))).unwrap();
    sh(format!("cat {}", damaged.executable())).fails(&["Input/output error"]);
    assert_logged(&["acme/damaged", "install it again"]);
    assert_eq!(sh(sound.executable()).ok(), "sound 1.0.0");
}

fn the_store_and_the_mount_are_private_by_default() {
    need_root();
    let package = Package::small("demo", "1.0.0").import();
    mount("");
    for script in ["ls store", "ls cache", "providerfs list"] {
        assert_has(&sh(as_user(1001, script)).err, &["Permission denied"]);
    }
    sh(as_user(1001, "providerfs status")).fails(&["belongs to another user", "--allow-other"]);
    unmount();
    mount("--allow-other");
    assert_eq!(sh(as_user(1001, &package.executable())).ok(), "demo 1.0.0");
    assert_eq!(Puppet::named_as("terraform", 1001).install(&Package::small("new", "1.0.0")), Err(libc::EROFS));
}
