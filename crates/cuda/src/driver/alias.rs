//! Gives a library that is already loaded a second name.
//!
//! cudarc asks the dynamic loader for `libcuda.so` before it asks for `libcuda.so.1`, and cannot be told otherwise. The
//! bare name is often the toolkit's stub. The loader answers with a loaded library of that name before it searches, and
//! looks for symbols in a library's dependencies too. So an empty library of that name, which needs the real one, steers it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

const ELF_HEADER_BYTES: u64 = 64;
const PROGRAM_HEADER_BYTES: u64 = 56;
const SYMBOL_BYTES: u64 = 24;
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
const LARGEST_PAGE: u64 = 1 << 16;

const ET_DYN: u16 = 3;
const PT_LOAD: u64 = 1;
const PT_DYNAMIC: u64 = 2;
/// Without it, the loader would make the stacks executable.
const PT_GNU_STACK: u64 = 0x6474_E551;
/// The flags share a word with the type.
const READ_WRITE: u64 = 6 << 32;
const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SONAME: u64 = 14;

/// From now on, `alias` loads the symbols of `target`, for as long as the result lives.
pub(super) fn load(alias: &str, target: &str) -> io::Result<(File, Library)> {
    let mut file = File::from(memfd_create(alias, MemfdFlags::CLOEXEC)?);
    file.write_all(&empty_library(alias, target))?;
    // SAFETY: it has no code, and its one dependency is already loaded.
    let library = unsafe { Library::new(format!("/proc/self/fd/{}", file.as_raw_fd())) };
    Ok((file, library.map_err(io::Error::other)?))
}

/// A 64-bit little-endian ELF file: its headers, a dynamic section, the null symbol and two strings.
fn empty_library(name: &str, needed: &str) -> Vec<u8> {
    const SEGMENTS: u16 = 3;
    const DYNAMIC_ENTRIES: usize = 6;
    let strings = format!("\0{name}\0{needed}\0");
    let dynamic_start = ELF_HEADER_BYTES + u64::from(SEGMENTS) * PROGRAM_HEADER_BYTES;
    let symbols_start = dynamic_start + size_of::<[[u64; 2]; DYNAMIC_ENTRIES]>() as u64;
    let strings_start = symbols_start + SYMBOL_BYTES;
    let end = strings_start + strings.len() as u64;

    let segment = |kind: u64, start: u64, end: u64, alignment: u64| {
        [kind | READ_WRITE, start, start, start, end - start, end - start, alignment]
    };
    let segments = [
        segment(PT_LOAD, 0, end, LARGEST_PAGE),
        segment(PT_DYNAMIC, dynamic_start, symbols_start, size_of::<u64>() as u64),
        segment(PT_GNU_STACK, 0, 0, 0),
    ];
    let dynamic: [[u64; 2]; DYNAMIC_ENTRIES] = [
        [DT_SONAME, 1],
        [DT_NEEDED, name.len() as u64 + 2],
        [DT_SYMTAB, symbols_start],
        [DT_STRTAB, strings_start],
        [DT_STRSZ, strings.len() as u64],
        [DT_NULL, 0],
    ];
    let kind_and_version: [u16; 4] = [ET_DYN, MACHINE, 1, 0];
    let entry_and_tables: [u64; 3] = [0, ELF_HEADER_BYTES, 0];
    let flags_and_sizes: [u16; 8] = [0, 0, ELF_HEADER_BYTES as u16, PROGRAM_HEADER_BYTES as u16, SEGMENTS, 0, 0, 0];
    let parts: [&[u8]; 8] = [
        b"\x7FELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        bytemuck::bytes_of(&kind_and_version),
        bytemuck::bytes_of(&entry_and_tables),
        bytemuck::bytes_of(&flags_and_sizes),
        bytemuck::cast_slice(segments.as_flattened()),
        bytemuck::cast_slice(dynamic.as_flattened()),
        &[0; SYMBOL_BYTES as usize],
        strings.as_bytes(),
    ];
    parts.concat()
}
