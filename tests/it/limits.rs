//! Input that is meant to exhaust, and users who may not install. `installs` has the limits on installers.

use std::io::Write;

use zip::write::SimpleFileOptions;

use crate::support::*;

tests![hostile_zips_are_refused_within_a_little_memory_and_time: ANY, a_user_who_may_not_install_changes_nothing: ANY];

/// A zip whose central directory names its one entry so many times.
fn repeated(zip: &[u8], count: u64) -> Vec<u8> {
    let find = |mark: &[u8]| zip.windows(4).rposition(|window| window == mark).unwrap();
    let (start, end) = (find(b"PK\x01\x02"), find(b"PK\x05\x06"));
    let mut bytes = [&zip[..start], &zip[start..end].repeat(count as usize)].concat();
    let numbers = [count, count, (bytes.len() - start) as u64, start as u64].map(u64::to_le_bytes);
    let locator = [&b"PK\x06\x07\0\0\0\0"[..], &(bytes.len() as u64).to_le_bytes(), &[1, 0, 0, 0]].concat();
    bytes.extend(
        [&b"PK\x06\x06"[..], &44u64.to_le_bytes(), &[45, 0, 45, 0], &[0; 8], numbers.as_flattened(), &locator].concat(),
    );
    bytes.extend([&b"PK\x05\x06\0\0\0\0"[..], &[255; 12], &[0; 2]].concat());
    bytes
}

fn zeros(name: &str, mebibytes: usize) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file(name, SimpleFileOptions::default()).unwrap();
    (0..mebibytes).for_each(|_| zip.write_all(&vec![0; 1 << 20]).unwrap());
    zip.finish().unwrap().into_inner()
}

fn hostile_zips_are_refused_within_a_little_memory_and_time() {
    let bomb = zeros("terraform-provider-demo", 300);
    let mut liar = bomb.clone();
    let directory = liar.windows(4).rposition(|window| window == b"PK\x01\x02").unwrap();
    liar[directory + 24..][..4].copy_from_slice(&1000u32.to_le_bytes());
    small_store("4m");
    for (zip, cause) in [
        (repeated(&bomb, 9000), "limit of 8.0 GiB"),
        (bomb, "zip bomb"),
        (liar, "is damaged"),
        (repeated(&zeros("a", 0), 1_000_000), "limit of 10000 files"),
        (zeros(&"d/".repeat(30_000), 0), "limit of 255 bytes, or a path longer than 1024"),
        (zeros(&"d/".repeat(500), 0), "limit of 16 levels"),
    ] {
        write("hostile.zip", zip);
        sh("ulimit -d 32768 && ulimit -t 10 && providerfs import hostile.zip --as acme/demo@1").fails(&[cause]);
    }
    assert_eq!((generation(), bytes_in("store/blobs store/staging")), (0, 0));
}

fn a_user_who_may_not_install_changes_nothing() {
    need_root();
    let package = Package::small("demo", "1.0.0").import();
    let zip = Package::small("other", "1.0.0").pack_into("zips");
    mount("--allow-install 1001");
    let before =
        (tree("cache"), sh("cat store/current; ls store/blobs store/staging store/generations").ok(), server_pid());
    let commands = [
        "remove acme/demo",
        "rollback",
        "pin acme/demo",
        "gc --max-size 0 --min-idle 0",
        "verify --repair",
        "reload",
        "unmount",
        "unmount --lazy",
    ];
    let socket = sh("ls /tmp/store/mounts/*").ok();
    let others = [
        format!("providerfs import {zip}"),
        format!("test -e {socket}"),
        "echo >cache/.providerfs-status".into(),
        format!("ls /proc/{}/fd/", before.2),
    ];
    for script in commands.map(|command| format!("providerfs {command}")).into_iter().chain(others) {
        assert_ne!(sh(as_user(1002, &script)).code, 0, "{script}");
    }
    let mut client = Puppet::named_as("terraform", 1002);
    assert_eq!(
        [client.install(&package), client.install(&Package::small("new", "1.0.0"))],
        [Err(libc::EROFS), Err(libc::EROFS)]
    );
    for call in
        [["rmdir", &package.directory()], ["hold", &format!("{}.lock", package.directory())], ["mkdir", "cache/new"]]
    {
        assert_eq!(client.call(&call), Err(libc::EROFS));
    }
    assert_eq!(
        (tree("cache"), sh("cat store/current; ls store/blobs store/staging store/generations").ok(), server_pid()),
        before
    );
}
