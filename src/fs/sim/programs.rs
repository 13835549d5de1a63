//! The packages of the simulation, and the calls that the clients make for them.

use std::rc::Rc;

use libc::{EEXIST, ENOENT};

use super::kernel::{Inode, Outcome};
use super::process::{CREATE, File, Process, READ};
use crate::package::{self, PackageId};

/// One of the two builds of one of three packages. The first two packages are providers, and the third a TFLint plugin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Build(pub usize, pub usize);

pub const PROVIDER: Build = Build(0, 0);
pub const PLUGIN: Build = Build(2, 0);

impl Build {
    pub fn path(self) -> &'static str {
        ["h/n/p/1.0.0/a_b", "h/other/p/1.0.0/a_b", "g/o/r/1.0.0/tflint-ruleset-p"][self.0]
    }

    pub fn id(self) -> PackageId {
        self.path().parse().unwrap()
    }

    pub fn parent(self) -> &'static str {
        package::parent(self.path()).unwrap()
    }

    /// The executable comes last. Both builds have the same licence.
    pub fn files(self) -> Vec<(&'static str, Vec<u8>)> {
        let executable = format!("build {} of package {}", self.1, self.0).into_bytes();
        match self.id().is_provider() {
            true => vec![("LICENSE", b"Use freely.".to_vec()), ("terraform-provider-p", executable)],
            false => vec![("", executable)],
        }
    }

    pub fn executable(self) -> String {
        package::join(self.path(), self.files().last().unwrap().0)
    }

    pub fn bytes(self) -> Vec<u8> {
        self.files().pop().unwrap().1
    }
}

impl Process {
    /// Go's `MkdirAll`.
    pub async fn mkdir_all(&self, path: &str) -> Outcome<()> {
        if self.lstat(path).await.is_ok() {
            return Ok(());
        }
        Box::pin(self.mkdir_all(package::parent(path).ok_or(libc::EINTR)?)).await?;
        match self.mkdir(path).await {
            Err(EEXIST) => Ok(()),
            outcome => outcome,
        }
    }

    /// Terraform's walk of the whole cache, which any error voids.
    pub async fn scan(&self, directory: &str) -> Outcome<()> {
        for (name, is_directory) in self.list(directory).await? {
            let path = package::join(directory, &name);
            assert_eq!(self.lstat(&path).await?.is_directory, is_directory, "{path}");
            if is_directory {
                Box::pin(self.scan(&path)).await?;
            }
        }
        Ok(())
    }

    pub async fn read_file(&self, path: &str) -> Outcome<Vec<u8>> {
        let file = self.open(path, READ).await?;
        let bytes = self.read(&file).await?;
        self.close(file).await.map(|()| bytes)
    }

    /// Creates a file, and writes it in two pieces.
    pub async fn start_file(&self, path: &str, bytes: &[u8]) -> Outcome<File> {
        self.mkdir_all(package::parent(path).unwrap()).await?;
        let file = self.open(path, CREATE).await?;
        self.write(&file, 0, &bytes[..5]).await?;
        self.write(&file, 5, &bytes[5..]).await?;
        Ok(file)
    }

    pub async fn unzip(&self, build: Build) -> Outcome<()> {
        for (name, bytes) in build.files() {
            let path = package::join(build.path(), name);
            let file = self.start_file(&path, &bytes).await?;
            self.chmod(&path).await?;
            self.close(file).await?;
        }
        Ok(())
    }

    /// Hashes the package, as a client does after it has unzipped.
    pub async fn read_back(&self, build: Build) -> Outcome<()> {
        if self.list(build.path()).await?.len() != build.files().len() {
            return Err(ENOENT);
        }
        for (name, bytes) in build.files() {
            if self.read_file(&package::join(build.path(), name)).await? != bytes {
                return Err(libc::EBADMSG);
            }
        }
        Ok(())
    }

    pub async fn install(&self, build: Build) -> Outcome<()> {
        if !build.id().is_provider() {
            return self.close(self.start_file(build.path(), &build.bytes()).await?).await;
        }
        self.unzip(build).await?;
        self.read_back(build).await
    }

    /// Opens the provider with `O_PATH` again and again, which the server takes for contention.
    pub fn find_contended(&self) -> Rc<Inode> {
        let find =
            || self.clone().on_one_thread().call(async |process| process.find(&PROVIDER.executable()).await).unwrap();
        (0..3).for_each(|_| drop(find()));
        find()
    }

    /// Opens the file with which OpenTofu locks a package.
    pub async fn open_lock(&self, build: Build) -> Outcome<File> {
        self.mkdir_all(build.parent()).await?;
        self.open(&format!("{}.lock", build.path()), libc::O_RDWR | libc::O_CREAT).await
    }
}
