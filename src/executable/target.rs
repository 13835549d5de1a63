//! The system and processor that an executable was built for, in Go's names.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::{ReadAt, Reader, Stop};

#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    format: &'static str,
    /// A universal Mach-O file has several.
    architectures: Vec<&'static str>,
}

const UNKNOWN: &str = "an unknown processor";

impl Target {
    /// `None` for a script, or anything else that names no machine.
    pub fn read(read_at: ReadAt<'_>, length: u64) -> Option<Self> {
        identify(&mut Reader { read_at, length, big_endian: true, needed: 0 }).ok()
    }

    pub fn of_file(file: &File) -> Option<Self> {
        Self::read(&|buffer, offset| file.read_exact_at(buffer, offset), file.metadata().ok()?.len())
    }

    /// Whether it runs there without emulation.
    pub fn suits(&self, os: &str, arch: &str) -> bool {
        let format: &str = match os {
            "darwin" | "ios" => "Mach-O",
            "windows" => "PE",
            _ => "ELF",
        };
        let runs = |own: &&str| *own == arch || matches!((*own, arch), ("386", "amd64") | ("arm", "armv6" | "armv7"));
        // A processor that has no name here may well be the right one, unless that has a name.
        let is_named: bool = ["386", "amd64", "arm", "arm64"].contains(&arch);
        format == self.format && (self.architectures.iter().any(runs) || (self.architectures == [UNKNOWN] && !is_named))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.architectures.join(" and "), self.format)
    }
}

fn identify(reader: &mut Reader<'_>) -> Result<Target, Stop> {
    let (format, machines): (&str, Vec<u64>) = match reader.number(0, 4)? {
        0x7f45_4c46 => {
            reader.big_endian = reader.number(5, 1)? == 2;
            ("ELF", vec![reader.number(18, 2)?])
        }
        0xcefa_edfe | 0xcffa_edfe => {
            reader.big_endian = false;
            ("Mach-O", vec![reader.number(4, 4)?])
        }
        0xcafe_babe => {
            ("Mach-O", (0..super::slices(reader)?).map(|at| reader.number(8 + at * 20, 4)).collect::<Result<_, _>>()?)
        }
        magic if magic >> 16 == 0x4d5a => {
            let header: u64 = super::pe_header(reader)?;
            ("PE", vec![reader.number(header + 4, 2)?])
        }
        _ => return Err(Stop::Foreign),
    };
    let name = |machine: u64| match (format, machine) {
        ("ELF", 3) | ("Mach-O", 7) | ("PE", 0x14c) => "386",
        ("ELF", 62) | ("Mach-O", 0x0100_0007) | ("PE", 0x8664) => "amd64",
        ("ELF", 40) | ("Mach-O", 12) | ("PE", 0x1c0 | 0x1c4) => "arm",
        ("ELF", 183) | ("Mach-O", 0x0100_000c) | ("PE", 0xaa64) => "arm64",
        ("ELF", 21) if reader.big_endian => "ppc64",
        ("ELF", 21) => "ppc64le",
        ("ELF", 22) => "s390x",
        ("ELF", 243) => "riscv64",
        ("ELF", 258) => "loong64",
        _ => UNKNOWN,
    };
    Ok(Target { format, architectures: machines.into_iter().map(name).collect() })
}
