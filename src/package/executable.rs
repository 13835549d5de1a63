//! What the headers of an ELF, Mach-O or PE file say about its length and its machine.
//!
//! A killed installer leaves the first part of a provider behind, and no client notices until it runs it. The `object`
//! crate's parsers report such a file and a foreign one with the same error, so only its structures are used here.

mod target;

use std::io;

use object::pod::{self, Pod};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{BigEndian as BE, Endianness, LittleEndian as LE, U32, elf, macho, pe};

pub use target::Target;

/// No real program has a header table with more entries than this, so such a file counts as an unknown format.
const MAX_ENTRIES: u64 = 4096;

/// Fills the buffer from the given offset.
pub type ReadAt<'a> = &'a dyn Fn(&mut [u8], u64) -> io::Result<()>;

/// The least length that the file's own headers allow. Scripts and unknown formats give 0.
pub fn declared_length(read_at: ReadAt<'_>, length: u64) -> io::Result<u64> {
    let mut reader = Reader { read_at, length, needed: 0 };
    let outcome: Result<(), Stop> = identify(&mut reader).and_then(|format| match format {
        Format::Elf32(endian) => require_elf::<elf::FileHeader32<Endianness>>(&mut reader, endian),
        Format::Elf64(endian) => require_elf::<elf::FileHeader64<Endianness>>(&mut reader, endian),
        Format::MachO { commands_at } => require_mach_o(&mut reader, commands_at),
        Format::Universal => {
            slices(&mut reader)?.iter().try_for_each(|slice| reader.require(slice.offset.get(BE), slice.size.get(BE)))
        }
        Format::Pe { header_at } => require_pe(&mut reader, header_at),
    });
    match outcome {
        Ok(()) | Err(Stop::PastEnd) => Ok(reader.needed),
        Err(Stop::Foreign) => Ok(0),
        Err(Stop::Io(error)) => Err(error),
    }
}

enum Stop {
    PastEnd,
    Foreign,
    Io(io::Error),
}

/// Reads structures, and notes how far into the file they and their contents reach.
struct Reader<'a> {
    read_at: ReadAt<'a>,
    length: u64,
    needed: u64,
}

impl Reader<'_> {
    /// Notes that the file must hold this range, and fails if not. After success, offsets in the range cannot overflow.
    fn require(&mut self, offset: impl Into<u64>, size: impl Into<u64>) -> Result<(), Stop> {
        let size: u64 = size.into();
        if size > 0 {
            self.needed = self.needed.max(offset.into().saturating_add(size));
        }
        if self.needed > self.length { Err(Stop::PastEnd) } else { Ok(()) }
    }

    fn read<T: Pod>(&mut self, offset: u64) -> Result<T, Stop> {
        self.require(offset, size::<T>())?;
        let mut bytes: Vec<u8> = vec![0; size_of::<T>()];
        (self.read_at)(&mut bytes, offset).map_err(Stop::Io)?;
        pod::from_bytes(&bytes).map(|(value, _)| *value).map_err(|()| Stop::Foreign)
    }

    fn table<T: Pod>(&mut self, offset: u64, count: u64, entry_size: u64) -> Result<Vec<T>, Stop> {
        self.require(offset, plausible(count)? * entry_size)?;
        (0..count).map(|index| self.read(offset.saturating_add(index * entry_size))).collect()
    }
}

fn size<T>() -> u64 {
    size_of::<T>() as u64
}

fn plausible(count: u64) -> Result<u64, Stop> {
    if count <= MAX_ENTRIES { Ok(count) } else { Err(Stop::Foreign) }
}

enum Format {
    Elf32(Endianness),
    Elf64(Endianness),
    MachO { commands_at: u64 },
    Universal,
    Pe { header_at: u64 },
}

fn identify(reader: &mut Reader<'_>) -> Result<Format, Stop> {
    if reader.length < 4 {
        return Err(Stop::Foreign);
    }
    let magic: [u8; 4] = reader.read(0)?;
    match u32::from_be_bytes(magic) {
        _ if magic == elf::ELFMAG => identify_elf(reader),
        macho::MH_CIGAM => Ok(Format::MachO { commands_at: size::<macho::MachHeader32<LE>>() }),
        macho::MH_CIGAM_64 => Ok(Format::MachO { commands_at: size::<macho::MachHeader64<LE>>() }),
        macho::FAT_MAGIC => Ok(Format::Universal),
        // `MZ` alone is too weak a signature, so a file that ends before the PE signature is foreign, not truncated.
        _ if magic.starts_with(b"MZ") => identify_pe(reader).map_err(|_| Stop::Foreign),
        _ => Err(Stop::Foreign),
    }
}

fn identify_elf(reader: &mut Reader<'_>) -> Result<Format, Stop> {
    let [class, encoding, version]: [u8; 3] = reader.read(elf::ELFMAG.len() as u64)?;
    let endian: Endianness = match elf::DataEncoding(encoding) {
        elf::ELFDATA2LSB => Endianness::Little,
        elf::ELFDATA2MSB => Endianness::Big,
        _ => return Err(Stop::Foreign),
    };
    match (elf::FileClass(class), elf::FileVersion(version)) {
        (elf::ELFCLASS32, elf::EV_CURRENT) => Ok(Format::Elf32(endian)),
        (elf::ELFCLASS64, elf::EV_CURRENT) => Ok(Format::Elf64(endian)),
        _ => Err(Stop::Foreign),
    }
}

fn identify_pe(reader: &mut Reader<'_>) -> Result<Format, Stop> {
    let signature_at: u64 = reader.read::<pe::ImageDosHeader>(0)?.e_lfanew.get(LE).into();
    let is_pe: bool = reader.read::<U32<LE>>(signature_at)?.get(LE) == pe::IMAGE_NT_SIGNATURE;
    if is_pe { Ok(Format::Pe { header_at: signature_at + size::<u32>() }) } else { Err(Stop::Foreign) }
}

fn require_elf<H: FileHeader>(reader: &mut Reader<'_>, endian: H::Endian) -> Result<(), Stop> {
    let header: H = reader.read(0)?;
    let (section_count, section_size) = (header.e_shnum(endian).into(), header.e_shentsize(endian).into());
    let sections: Vec<H::SectionHeader> = reader.table(header.e_shoff(endian).into(), section_count, section_size)?;
    let (segment_count, segment_size) = (header.e_phnum(endian).into(), header.e_phentsize(endian).into());
    for segment in reader.table::<H::ProgramHeader>(header.e_phoff(endian).into(), segment_count, segment_size)? {
        reader.require(segment.p_offset(endian), segment.p_filesz(endian))?;
    }
    // The loader ignores sections, so a tool can garble them unnoticed, as patchelf does in Go
    // programs. A sound table starts with a null entry.
    if sections.first().is_none_or(|first| first.sh_type(endian) != elf::SHT_NULL) {
        return Ok(());
    }
    // Check the sections too: Go puts the section table first and the symbols last, outside every segment.
    for section in sections {
        if !matches!(section.sh_type(endian), elf::SHT_NULL | elf::SHT_NOBITS) {
            reader.require(section.sh_offset(endian), section.sh_size(endian))?;
        }
    }
    Ok(())
}

fn require_mach_o(reader: &mut Reader<'_>, commands_at: u64) -> Result<(), Stop> {
    // The 64-bit header starts with the fields of the 32-bit one.
    let header: macho::MachHeader32<LE> = reader.read(0)?;
    let mut at: u64 = commands_at;
    for _ in 0..plausible(header.ncmds.get(LE).into())? {
        let command: macho::LoadCommand<LE> = reader.read(at)?;
        if command.cmd.get(LE) == macho::LC_SEGMENT {
            let segment: macho::SegmentCommand32<LE> = reader.read(at)?;
            reader.require(segment.fileoff.get(LE), segment.filesize.get(LE))?;
        } else if command.cmd.get(LE) == macho::LC_SEGMENT_64 {
            let segment: macho::SegmentCommand64<LE> = reader.read(at)?;
            reader.require(segment.fileoff.get(LE), segment.filesize.get(LE))?;
        }
        at += u64::from(command.cmdsize.get(LE));
    }
    Ok(())
}

/// The Mach-O files inside a universal one.
fn slices(reader: &mut Reader<'_>) -> Result<Vec<macho::FatArch32>, Stop> {
    let count: u64 = reader.read::<macho::FatHeader>(0)?.nfat_arch.get(BE).into();
    // A Java class has the same magic number, then a version of 45 or more.
    if count >= 45 {
        return Err(Stop::Foreign);
    }
    reader.table(size::<macho::FatHeader>(), count, size::<macho::FatArch32>())
}

fn require_pe(reader: &mut Reader<'_>, header_at: u64) -> Result<(), Stop> {
    let header: pe::ImageFileHeader = reader.read(header_at)?;
    let table_at: u64 = header_at + size::<pe::ImageFileHeader>() + u64::from(header.size_of_optional_header.get(LE));
    let count: u64 = header.number_of_sections.get(LE).into();
    for section in reader.table::<pe::ImageSectionHeader>(table_at, count, size::<pe::ImageSectionHeader>())? {
        reader.require(section.pointer_to_raw_data.get(LE), section.size_of_raw_data.get(LE))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_cut(bytes: &[u8]) -> bool {
        let read_at = |buffer: &mut [u8], offset: u64| {
            buffer.copy_from_slice(&bytes[offset as usize..][..buffer.len()]);
            Ok(())
        };
        declared_length(&read_at, bytes.len() as u64).unwrap() > bytes.len() as u64
    }

    fn file(fields: &[(usize, &[u8])]) -> Vec<u8> {
        let mut bytes = vec![0; 1000];
        for (offset, value) in fields {
            bytes[*offset..][..value.len()].copy_from_slice(value);
        }
        bytes
    }

    #[test]
    fn every_format_notices_a_missing_tail() {
        let (start, size) = (&400u32.to_le_bytes(), &600u32.to_le_bytes());
        let (start_be, size_be) = (&400u32.to_be_bytes(), &600u32.to_be_bytes());
        let files = [
            std::fs::read("/proc/self/exe").unwrap(),
            file(&[(0, b"\x7fELF\x01\x02\x01"), (31, &[52]), (43, &[32, 0, 1]), (56, start_be), (68, size_be)]),
            file(&[(0, b"\xcf\xfa\xed\xfe"), (16, &[1]), (32, &[0x19]), (72, start), (80, size)]),
            file(&[(0, b"\xca\xfe\xba\xbe"), (7, &[1]), (16, start_be), (20, size_be)]),
            file(&[(0, b"MZ"), (60, &[64]), (64, b"PE"), (70, &[1]), (104, size), (108, start)]),
        ];
        for (index, bytes) in files.iter().enumerate() {
            assert!(!is_cut(bytes), "whole file {index}");
            for length in [bytes.len() - 1, bytes.len() / 2, 70] {
                assert!(is_cut(&bytes[..length]), "file {index} cut at {length}");
            }
        }
    }

    #[test]
    fn sections_count_only_in_a_sound_table() {
        let sound = [(0, &b"\x7fELF\x02\x01\x01"[..]), (40, &[64]), (58, &[64, 0, 2]), (132, &[1]), (161, &[9])];
        assert!(is_cut(&file(&sound)));
        assert!(!is_cut(&file(&[&sound[..], &[(68, &[6])]].concat())));
    }

    #[test]
    fn other_files_are_not_judged() {
        for bytes in [&b""[..], b"#!/bin/sh\n", b"MZ is how this text starts", b"\x7fELF but not really"] {
            assert!(!is_cut(bytes));
        }
    }
}
