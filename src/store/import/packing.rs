//! Writing a directory as a zip, which is the one form in which a mount takes a package from a wrapper.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use walkdir::WalkDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// Writes `directory` to `output` as an uncompressed zip.
pub fn pack(directory: &Path, output: impl Write) -> io::Result<()> {
    let mut zip = ZipWriter::new_stream(BufWriter::with_capacity(1 << 20, output));
    for entry in WalkDir::new(directory).min_depth(1) {
        let entry: walkdir::DirEntry = entry?;
        let name = entry.path().strip_prefix(directory).map_err(io::Error::other)?.to_string_lossy();
        let options: SimpleFileOptions = SimpleFileOptions::default().unix_permissions(entry.metadata()?.mode());
        if entry.file_type().is_dir() {
            zip.add_directory(name, options)?;
        } else {
            zip.start_file(name, options.compression_method(CompressionMethod::Stored))?;
            io::copy(&mut File::open(entry.path())?, &mut zip)?;
        }
    }
    zip.finish()?.flush()
}
