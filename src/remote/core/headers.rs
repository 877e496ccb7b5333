//! A core's ELF header and program headers. They are read from its start onwards, so that a stream will do.

use crate::arch::{self, Architecture};
use crate::remote::modules::elf::ElfSegment;
use anyhow::{Result, bail, ensure};
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, LittleEndian as Le, U16, U32, U64};
use std::io::Read;

pub const NO_CORE: &str =
    "it is not a core dump\nGive an ELF core, plain or packed with zstd, lz4, xz or gzip, or an apport report.";
pub const HEADER_SIZE: usize = size_of::<FileHeader64<Le>>();
pub const SEGMENT_SIZE: usize = size_of::<ElfSegment>();
const MOST_SEGMENTS: usize = 1 << 21;
/// Linux and gdb put the program headers right after the ELF header.
const LATEST_TABLE: u64 = 1 << 20;

pub struct Headers {
    pub architecture: Architecture,
    pub pointer_width: u8,
    pub segments: Vec<ElfSegment>,
    /// The length of the whole core.
    pub reach: u64,
}

impl Headers {
    /// Also returns the bytes that it has taken from `core`. One that ends or fails gives the headers before that.
    pub fn read(core: &mut impl Read) -> Result<(Self, Vec<u8>)> {
        let mut bytes = Vec::new();
        let mut fill = |bytes: &mut Vec<u8>, length: usize| {
            let _ = core.by_ref().take(length.saturating_sub(bytes.len()) as u64).read_to_end(bytes);
        };
        fill(&mut bytes, HEADER_SIZE);
        let (header, architecture) = check(&bytes)?;
        let pointer_width = arch::pointer_width(header.e_ident.class);
        let table = header.e_phoff(Le);
        ensure!(table <= LATEST_TABLE, "its header is damaged\nCopy it again from where it was made.");
        // The true count of so many is at the file's very end. Their table ends where the first content starts.
        let is_counted = header.e_phnum(Le) != elf::PN_XNUM;
        let count = if is_counted { header.e_phnum(Le).into() } else { MOST_SEGMENTS };
        let mut first_content = u64::MAX;
        let sections = u64::from(header.e_shnum(Le)) * u64::from(header.e_shentsize(Le));
        let mut reach = header.e_shoff(Le).saturating_add(sections);
        let mut segments = Vec::new();
        for at in (table as usize..).step_by(SEGMENT_SIZE).take(count) {
            if !is_counted && (at + SEGMENT_SIZE) as u64 > first_content {
                break;
            }
            fill(&mut bytes, at + SEGMENT_SIZE);
            let Ok((segment, _)) = object::from_bytes::<ElfSegment>(bytes.get(at..).unwrap_or_default()) else { break };
            let (offset, size) = segment.file_range(Le);
            if size > 0 {
                first_content = first_content.min(offset);
                reach = reach.max(offset.saturating_add(size));
            }
            segments.push(*segment);
        }
        Ok((Self { architecture, pointer_width, segments, reach: reach.max(bytes.len() as u64) }, bytes))
    }
}

/// Refuses all but a core from an architecture that memattach can read.
fn check(bytes: &[u8]) -> Result<(FileHeader64<Le>, Architecture)> {
    let Ok((header, _)) = object::from_bytes::<FileHeader64<Le>>(bytes) else { bail!(NO_CORE) };
    // The type and the machine have the same place in both classes.
    let Ok((common, _)) = object::from_bytes::<FileHeader32<Endianness>>(bytes) else { bail!(NO_CORE) };
    ensure!(common.e_ident.magic == elf::ELFMAG, NO_CORE);
    let order = if common.is_big_endian() { Endianness::Big } else { Endianness::Little };
    ensure!(
        common.e_type(order) == elf::ET_CORE,
        "it is a program or a library, not a core dump\nGive the core, and this file with --exe."
    );
    let pointer_width = arch::pointer_width(common.e_ident.class);
    match Architecture::of_elf(common.e_machine(order), pointer_width) {
        Ok(architecture) => Ok((*header, architecture)),
        Err(other) => bail!(
            "it is a core from {other}\nmemattach reads only those of x86-64 and 64-bit Arm programs; open this one with gdb."
        ),
    }
}

/// The ELF header, and these program headers after it.
pub fn to_bytes(architecture: Architecture, segments: &[ElfSegment]) -> Vec<u8> {
    let header = FileHeader64::<Le> {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(Le, elf::ET_CORE),
        e_machine: U16::new(Le, architecture.elf_machine()),
        e_version: U32::new(Le, elf::EV_CURRENT.0.into()),
        e_entry: U64::default(),
        e_phoff: U64::new(Le, HEADER_SIZE as u64),
        e_shoff: U64::default(),
        e_flags: Default::default(),
        e_ehsize: U16::new(Le, HEADER_SIZE as u16),
        e_phentsize: U16::new(Le, SEGMENT_SIZE as u16),
        e_phnum: U16::new(Le, segments.len().try_into().unwrap_or(elf::PN_XNUM)),
        e_shentsize: U16::default(),
        e_shnum: Default::default(),
        e_shstrndx: Default::default(),
    };
    [object::bytes_of(&header), object::bytes_of_slice(segments)].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::core::notes::Notes;
    use crate::remote::core::save::outline;
    use crate::remote::procfs::maps::Mapping;
    use crate::testing::damage;
    use proptest::prelude::*;

    const PAGE: u64 = 4096;

    fn with_pages(count: u64) -> Vec<u8> {
        let page = |index| (Mapping { range: index * PAGE..(index + 1) * PAGE, ..Mapping::default() }, PAGE);
        outline(
            crate::remote::core::tests::platform(PAGE),
            &Notes::default(),
            &(0..count).map(page).collect::<Vec<_>>(),
        )
    }

    #[test]
    fn more_segments_than_the_header_can_count_are_found_from_the_start_alone() {
        let bytes = with_pages(70_000);
        let (headers, _) = Headers::read(&mut &bytes[..]).unwrap();
        assert_eq!((headers.segments.len(), headers.reach), (70_001, bytes.len() as u64 + 70_000 * PAGE));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn damaged_headers_give_back_what_they_took(bytes in damage(with_pages(3), 20..300)) {
            let mut rest = &bytes[..];
            if let Ok((headers, taken)) = Headers::read(&mut rest) {
                prop_assert!(headers.reach >= taken.len() as u64);
                prop_assert_eq!([&taken, rest].concat(), bytes.clone());
            }
        }
    }
}
