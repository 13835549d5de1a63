//! Reads the files that a client leaves out of its copy of an unpacked mirror: dot-files, and the targets of symlinks.
//!
//! The server must not open a path that a caller has named: the server may be root, it may see other mounts than the
//! caller, and the path may hang. So a child takes the caller's root directory and credentials, and pipes each file as
//! a line of JSON and then its bytes. The first and last lines name no file, and any line may hold an error.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use crate::sys;

const MAX_LINE: u64 = 16 << 10;

#[derive(Serialize, Deserialize)]
pub struct SkippedFile {
    /// Relative to the package.
    pub path: String,
    pub size: u64,
    pub executable: bool,
}

type Line = Result<Option<SkippedFile>, String>;

/// The server's end. After [`Reader::next_file`], read exactly that file's bytes from it.
pub struct Reader {
    child: Child,
    pipe: BufReader<ChildStdout>,
}

impl Reader {
    /// Starts the child. Fails if it cannot impersonate `pid`, or cannot list the package.
    pub fn start(pid: u32, uid: u32, package: &Path) -> io::Result<Self> {
        let mut command: Command = sys::daemon::program(sys::daemon::THIS_PROGRAM.as_ref());
        command.args(["read-mirror", "--", &pid.to_string(), &uid.to_string()]).arg(package);
        let mut child: Child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let pipe: ChildStdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let mut reader = Self { child, pipe: BufReader::new(pipe) };
        reader.next_file().map(|_| reader)
    }

    pub fn next_file(&mut self) -> io::Result<Option<SkippedFile>> {
        let mut line: String = String::new();
        self.pipe.by_ref().take(MAX_LINE).read_line(&mut line)?;
        serde_json::from_str::<Line>(&line)?.map_err(io::Error::other)
    }

    pub fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.pipe.read_exact(buffer)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs in the child: impersonates `pid`, and writes the skipped files to standard output.
pub fn send(pid: u32, uid: u32, package: &Path) -> io::Result<()> {
    sys::daemon::detach();
    let mut pipe = io::stdout().lock();
    let sent = sys::process::impersonate(pid, uid).and_then(|()| send_files(package, &mut pipe));
    write_line(&mut pipe, &sent.map(|()| None).map_err(|error| error.to_string()))
}

fn write_line(pipe: &mut impl Write, line: &Line) -> io::Result<()> {
    writeln!(pipe, "{}", serde_json::json!(line))
}

fn send_files(package: &Path, pipe: &mut impl Write) -> io::Result<()> {
    package.read_dir()?;
    write_line(pipe, &Ok(None))?;
    for entry in WalkDir::new(package).min_depth(1) {
        let entry: DirEntry = entry?;
        let failed = |cause: &dyn std::fmt::Display| io::Error::other(format!("{}: {cause}", entry.path().display()));
        let path = entry.path().strip_prefix(package).ok().and_then(Path::to_str);
        let path: &str = path.ok_or_else(|| failed(&"its name is not UTF-8"))?;
        let is_skipped: bool = entry.path_is_symlink() || path.split('/').any(|name| name.starts_with('.'));
        if !is_skipped || entry.file_type().is_dir() {
            continue;
        }
        let found: Metadata = entry.path().metadata().map_err(|error| failed(&error))?;
        if !found.is_file() {
            return Err(failed(&"it is neither a file nor a link to one"));
        }
        let file: File = File::open(entry.path()).map_err(|error| failed(&error))?;
        let (size, executable): (u64, bool) = (found.len(), found.mode() & 0o111 != 0);
        write_line(pipe, &Ok(Some(SkippedFile { path: path.to_owned(), size, executable })))?;
        // Exit on a short copy, because an error line in the middle of a file would be read as its bytes.
        if io::copy(&mut file.take(size), pipe).ok() != Some(size) {
            std::process::exit(1);
        }
    }
    Ok(())
}
