//! Provider packages: made-up ones, and the real ones from `tests/tools.txt`.

use std::fs::{self, File, Permissions};
use std::io::{self, Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::harness::tool_prefix;
use super::{sh, write};

pub const PLATFORM: &str = if cfg!(target_arch = "aarch64") { "linux_arm64" } else { "linux_amd64" };
pub const MAC: &str = "darwin_arm64";
pub const WINDOWS: &str = "windows_amd64";
pub const HOST: &str = "registry.terraform.io";

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Bytes that do not compress, the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let blocks = (0..).map(|index: u64| Sha256::digest([seed.to_le_bytes(), index.to_le_bytes()].concat()));
    blocks.flatten().take(length).collect()
}

/// A real executable, which is a [`super::Puppet`] when it runs. `mark` makes its bytes differ.
pub fn program(mark: &str) -> Vec<u8> {
    [fs::read("/tmp/bin/it").unwrap(), mark.into()].concat()
}

#[derive(Clone)]
pub struct Package {
    pub address: String,
    pub version: String,
    /// Name, mode and contents, in the order of the zip. A name that ends in `/` is a directory.
    pub entries: Vec<(String, u32, Vec<u8>)>,
}

impl Package {
    /// `acme/NAME`: a licence, then an executable with these bytes.
    pub fn new(name: &str, version: &str, executable: impl Into<Vec<u8>>) -> Self {
        let package = Self { address: format!("{HOST}/acme/{name}"), version: version.into(), entries: vec![] };
        package.with("LICENSE", 0o644, "Use freely.\n").with(&format!("terraform-provider-{name}"), 0o755, executable)
    }

    /// One whose executable is a small script.
    pub fn small(name: &str, version: &str) -> Self {
        Self::new(name, version, format!("#!/bin/sh\necho {name} {version}\n"))
    }

    pub fn with(mut self, name: &str, mode: u32, contents: impl Into<Vec<u8>>) -> Self {
        self.entries.push((name.into(), mode, contents.into()));
        self
    }

    pub fn name(&self) -> &str {
        self.address.rsplit('/').next().unwrap()
    }

    /// Under the root of a cache.
    pub fn path(&self) -> String {
        format!("{}/{}/{PLATFORM}", self.address, self.version)
    }

    pub fn directory(&self) -> String {
        format!("/tmp/cache/{}", self.path())
    }

    pub fn executable(&self) -> String {
        format!("{}/terraform-provider-{}", self.directory(), self.name())
    }

    pub fn zip_name(&self) -> String {
        format!("terraform-provider-{}_{}_{PLATFORM}.zip", self.name(), self.version)
    }

    /// A `#` in a name becomes `_`, which is how a name can be there twice.
    pub fn zip(&self) -> Vec<u8> {
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, mode, contents) in &self.entries {
            let options = SimpleFileOptions::default().unix_permissions(*mode).compression_level(Some(1));
            if name.ends_with('/') {
                zip.add_directory(name, SimpleFileOptions::default()).unwrap();
            } else if mode & libc::S_IFMT == libc::S_IFLNK {
                zip.add_symlink(name, str::from_utf8(contents).unwrap(), SimpleFileOptions::default()).unwrap();
            } else {
                zip.start_file(name, options).unwrap();
                zip.write_all(contents).unwrap();
            }
        }
        let mut bytes = zip.finish().unwrap().into_inner();
        for (name, ..) in self.entries.iter().filter(|(name, ..)| name.contains('#')) {
            while let Some(at) = bytes.windows(name.len()).position(|window| window == name.as_bytes()) {
                bytes[at + name.find('#').unwrap()] = b'_';
            }
        }
        bytes
    }

    pub fn zh(&self) -> String {
        format!("zh:{}", sha256(&self.zip()))
    }

    /// What selects it on the command line.
    pub fn selector(&self) -> String {
        format!("{}@{}", self.address, self.version)
    }

    /// Adds it to a packed mirror, and returns the zip's path.
    pub fn pack_into(&self, root: &str) -> String {
        let path = format!("{root}/{}/{}", self.address, self.zip_name());
        write(&path, self.zip());
        path
    }

    /// Adds it to an unpacked mirror or a plain cache, and returns its directory.
    pub fn unpack_into(&self, root: &str) -> String {
        let directory = format!("{root}/{}", self.path());
        for (name, mode, contents) in &self.entries {
            let path = format!("{directory}/{name}");
            if name.ends_with('/') {
                fs::create_dir_all(path).unwrap();
            } else {
                write(&path, contents);
                fs::set_permissions(path, Permissions::from_mode(*mode)).unwrap();
            }
        }
        directory
    }

    #[track_caller]
    pub fn import(self) -> Self {
        sh(format!("providerfs import '{}'", self.pack_into("/tmp/imported"))).ok();
        self
    }
}

/// A provider that HashiCorp wrote.
#[derive(Clone, Copy)]
pub struct Real {
    pub name: &'static str,
    pub version: &'static str,
}

pub const NULL: Real = Real { name: "null", version: "3.3.0" };
pub const RANDOM: Real = Real { name: "random", version: "3.9.0" };
pub const AWS: Real = Real { name: "aws", version: "6.46.0" };

impl Real {
    pub fn path(self) -> String {
        format!("{HOST}/hashicorp/{}/{}/{PLATFORM}", self.name, self.version)
    }

    pub fn file_name(self) -> String {
        format!("terraform-provider-{}_v{}", self.name, self.version)
    }

    /// An unpacked mirror that holds it alone.
    pub fn mirror(self) -> PathBuf {
        tool_prefix(&format!("terraform-provider-{}-{}", self.name, self.version)).join("plugins")
    }

    pub fn executable(self) -> PathBuf {
        self.mirror().join(self.path()).join(self.file_name())
    }

    /// Laid out like a release. It is kept beside the tools, if this user may write there.
    pub fn zip(self) -> PathBuf {
        let name = format!("terraform-provider-{}_{}_{PLATFORM}.zip", self.name, self.version);
        let places = [Path::new("/tmp/tools"), Path::new("/tmp/home")];
        if let Some(made) = places.iter().map(|place| place.join(&name)).find(|path| path.exists()) {
            return made;
        }
        let mut executable = File::open(self.executable()).unwrap();
        let mut file = places.iter().find_map(|place| tempfile::NamedTempFile::new_in(place).ok()).unwrap();
        let options = SimpleFileOptions::default().compression_level(Some(2));
        let mut zip = ZipWriter::new(&mut file);
        zip.start_file("LICENSE.txt", options.unix_permissions(0o644)).unwrap();
        zip.write_all(b"Mozilla Public License, version 2.0\n").unwrap();
        zip.start_file(self.file_name(), options.unix_permissions(0o755)).unwrap();
        io::copy(&mut executable, &mut zip).unwrap();
        zip.finish().unwrap();
        let path = file.path().with_file_name(name);
        file.as_file().set_permissions(Permissions::from_mode(0o644)).unwrap();
        file.persist(&path).unwrap();
        path
    }
}
