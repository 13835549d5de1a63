//! The system and processor that an executable was built for, in Go's names.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use object::{BigEndian as BE, Endianness, LittleEndian as LE, elf, macho, pe};

use super::{Format, ReadAt, Reader, Stop, identify, slices};

#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    format: &'static str,
    /// A universal Mach-O file has several.
    architectures: Vec<&'static str>,
}

const UNKNOWN: &str = "an unknown processor";

impl Target {
    /// Reads the target from a file's headers. Returns `None` for a script, or anything else that names no machine.
    pub fn read(read_at: ReadAt<'_>, length: u64) -> Option<Self> {
        read_target(&mut Reader { read_at, length, needed: 0 }).ok()
    }

    pub fn of_file(file: &File) -> Option<Self> {
        Self::read(&|buffer, offset| file.read_exact_at(buffer, offset), file.metadata().ok()?.len())
    }

    /// Whether the executable runs on this platform without emulation.
    pub fn suits(&self, os: &str, arch: &str) -> bool {
        let format: &str = match os {
            "darwin" | "ios" => "Mach-O",
            "windows" => "PE",
            _ => "ELF",
        };
        let runs = |own: &&str| *own == arch || matches!((*own, arch), ("386", "amd64") | ("arm", "armv6" | "armv7"));
        // Give an unrecognised processor the benefit of the doubt, unless `arch` is one that is always recognised.
        let is_named: bool = ["386", "amd64", "arm", "arm64"].contains(&arch);
        format == self.format && (self.architectures.iter().any(runs) || (self.architectures == [UNKNOWN] && !is_named))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", self.architectures.join(" and "), self.format)
    }
}

fn read_target(reader: &mut Reader<'_>) -> Result<Target, Stop> {
    // In both ELF and Mach-O, the 32-bit and 64-bit headers have the machine in the same place.
    let (format, architectures): (&str, Vec<&str>) = match identify(reader)? {
        Format::Elf32(endian) | Format::Elf64(endian) => {
            let header: elf::FileHeader32<Endianness> = reader.read(0)?;
            ("ELF", vec![elf_name(header.e_machine.get(endian), endian)])
        }
        Format::MachO { .. } => {
            ("Mach-O", vec![mach_o_name(reader.read::<macho::MachHeader32<LE>>(0)?.cputype.get(LE))])
        }
        Format::Universal => {
            ("Mach-O", slices(reader)?.iter().map(|slice| mach_o_name(slice.cputype.get(BE))).collect())
        }
        Format::Pe { header_at } => {
            ("PE", vec![pe_name(reader.read::<pe::ImageFileHeader>(header_at)?.machine.get(LE))])
        }
    };
    Ok(Target { format, architectures })
}

fn elf_name(machine: elf::Machine, endian: Endianness) -> &'static str {
    match machine {
        elf::EM_386 => "386",
        elf::EM_X86_64 => "amd64",
        elf::EM_ARM => "arm",
        elf::EM_AARCH64 => "arm64",
        elf::EM_PPC64 if endian == Endianness::Big => "ppc64",
        elf::EM_PPC64 => "ppc64le",
        elf::EM_S390 => "s390x",
        elf::EM_RISCV => "riscv64",
        elf::EM_LOONGARCH => "loong64",
        _ => UNKNOWN,
    }
}

fn mach_o_name(machine: macho::CpuType) -> &'static str {
    match machine {
        macho::CPU_TYPE_X86 => "386",
        macho::CPU_TYPE_X86_64 => "amd64",
        macho::CPU_TYPE_ARM => "arm",
        macho::CPU_TYPE_ARM64 => "arm64",
        _ => UNKNOWN,
    }
}

fn pe_name(machine: pe::Machine) -> &'static str {
    match machine {
        pe::IMAGE_FILE_MACHINE_I386 => "386",
        pe::IMAGE_FILE_MACHINE_AMD64 => "amd64",
        pe::IMAGE_FILE_MACHINE_ARM | pe::IMAGE_FILE_MACHINE_ARMNT => "arm",
        pe::IMAGE_FILE_MACHINE_ARM64 => "arm64",
        _ => UNKNOWN,
    }
}
