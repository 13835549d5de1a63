//! What the headers of an ELF, Mach-O or PE file say about its length and its machine.
//!
//! A killed installer leaves the first part of a provider behind, and no client notices until it
//! runs it. Object-file crates report such a file and a foreign one with the same error, so the few
//! fields that tell them apart are read here.

mod target;

use std::io;

pub use target::Target;

/// Headers with more entries than this are no real program's, and are left unjudged.
const MAX_ENTRIES: u64 = 4096;

/// Fills the buffer from the given offset.
pub type ReadAt<'a> = &'a dyn Fn(&mut [u8], u64) -> io::Result<()>;

/// The least length that the file's own headers allow. Scripts and unknown formats give 0.
pub fn declared_length(read_at: ReadAt<'_>, length: u64) -> io::Result<u64> {
    let mut reader: Reader<'_> = Reader { read_at, length, big_endian: true, needed: 0 };
    if length < 4 {
        return Ok(0);
    }
    let outcome: Result<(), Stop> = reader.number(0, 4).and_then(|magic| match magic {
        0x7f45_4c46 => elf(&mut reader),
        0xcefa_edfe => mach_o(&mut reader, 28),
        0xcffa_edfe => mach_o(&mut reader, 32),
        0xcafe_babe => universal(&mut reader),
        _ if magic >> 16 == 0x4d5a => pe(&mut reader),
        _ => Ok(()),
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

struct Reader<'a> {
    read_at: ReadAt<'a>,
    length: u64,
    big_endian: bool,
    needed: u64,
}

impl Reader<'_> {
    /// Notes that the file must hold this range. Once it passes, offsets within it cannot overflow.
    fn require(&mut self, offset: u64, size: u64) -> Result<(), Stop> {
        if size > 0 {
            self.needed = self.needed.max(offset.saturating_add(size));
        }
        if self.needed > self.length { Err(Stop::PastEnd) } else { Ok(()) }
    }

    fn number(&mut self, offset: u64, size: u64) -> Result<u64, Stop> {
        self.require(offset, size)?;
        let mut buffer: [u8; 8] = [0; 8];
        let bytes: &mut [u8] = buffer.get_mut(..size as usize).ok_or(Stop::Foreign)?;
        (self.read_at)(bytes, offset).map_err(Stop::Io)?;
        if !self.big_endian {
            bytes.reverse();
        }
        Ok(bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    fn entries(&mut self, offset: u64, size: u64) -> Result<u64, Stop> {
        Some(self.number(offset, size)?).filter(|count| *count <= MAX_ENTRIES).ok_or(Stop::Foreign)
    }

    /// Requires the range whose offset and size are stored at these two places.
    fn extent(&mut self, offset_at: u64, size_at: u64, word: u64) -> Result<(), Stop> {
        let (offset, size) = (self.number(offset_at, word)?, self.number(size_at, word)?);
        self.require(offset, size)
    }
}

fn elf(reader: &mut Reader<'_>) -> Result<(), Stop> {
    let (word, big_endian): (u64, bool) = match reader.number(4, 3)? {
        0x01_01_01 => (4, false),
        0x01_02_01 => (4, true),
        0x02_01_01 => (8, false),
        0x02_02_01 => (8, true),
        _ => return Err(Stop::Foreign),
    };
    reader.big_endian = big_endian;
    let segments_at: u64 = reader.number(24 + word, word)?;
    let sections_at: u64 = reader.number(24 + 2 * word, word)?;
    let sizes: u64 = 30 + 3 * word;
    let (segment_size, segments) = (reader.number(sizes, 2)?, reader.entries(sizes + 2, 2)?);
    let (section_size, sections) = (reader.number(sizes + 4, 2)?, reader.entries(sizes + 6, 2)?);
    reader.require(sections_at, sections * section_size)?;
    reader.require(segments_at, segments * segment_size)?;
    for index in 0..segments {
        let at: u64 = segments_at.saturating_add(index * segment_size).min(reader.length);
        reader.extent(at + word, at + 4 * word, word)?;
    }
    const NULL: u64 = 0;
    const NO_BITS: u64 = 8;
    // The loader ignores sections, so a tool can garble them unnoticed, as patchelf does in Go
    // programs. A sound table starts with a null entry.
    if sections == 0 || reader.number(sections_at.min(reader.length) + 4, 4)? != NULL {
        return Ok(());
    }
    // Go puts the section table first and symbols last, outside every segment.
    for index in 1..sections {
        let at: u64 = sections_at.saturating_add(index * section_size).min(reader.length);
        if !matches!(reader.number(at + 4, 4)?, NULL | NO_BITS) {
            reader.extent(at + 8 + 2 * word, at + 8 + 3 * word, word)?;
        }
    }
    Ok(())
}

fn mach_o(reader: &mut Reader<'_>, header_size: u64) -> Result<(), Stop> {
    const SEGMENT: u64 = 0x1;
    const SEGMENT_64: u64 = 0x19;
    reader.big_endian = false;
    let mut at: u64 = header_size;
    for _ in 0..reader.entries(16, 4)? {
        match reader.number(at, 4)? {
            SEGMENT => reader.extent(at + 32, at + 36, 4)?,
            SEGMENT_64 => reader.extent(at + 40, at + 48, 8)?,
            _ => {}
        }
        at += reader.number(at + 4, 4)?;
    }
    Ok(())
}

fn slices(reader: &mut Reader<'_>) -> Result<u64, Stop> {
    // A Java class has the same magic number, then a version of 45 or more.
    Some(reader.number(4, 4)?).filter(|count| *count < 45).ok_or(Stop::Foreign)
}

fn universal(reader: &mut Reader<'_>) -> Result<(), Stop> {
    (0..slices(reader)?).try_for_each(|index| reader.extent(16 + index * 20, 20 + index * 20, 4))
}

fn pe_header(reader: &mut Reader<'_>) -> Result<u64, Stop> {
    reader.big_endian = false;
    // Two letters are too weak a signature to call a short file cut off.
    let header: u64 = reader.number(60, 4).map_err(|_| Stop::Foreign)?;
    if reader.number(header, 4).map_err(|_| Stop::Foreign)? == 0x4550 { Ok(header) } else { Err(Stop::Foreign) }
}

fn pe(reader: &mut Reader<'_>) -> Result<(), Stop> {
    let header: u64 = pe_header(reader)?;
    let table: u64 = header + 24 + reader.number(header + 20, 2)?;
    let sections: u64 = reader.entries(header + 6, 2)?;
    (0..sections).try_for_each(|index| reader.extent(table + index * 40 + 20, table + index * 40 + 16, 4))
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
