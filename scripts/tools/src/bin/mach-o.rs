//! Checks a macOS addon as far as one can without a Mac.
//!
//! It reads the file from stdin, and its argument is the Rust target. It prints each reason why a Mac would not load the
//! addon, or why it should not ship.

use object::macho::{self, MachHeader64};
use object::read::macho::{CodeSignature, LoadCommandVariant, MachHeader};
use object::{LittleEndian as LE, Result};
use sha2::{Digest, Sha256};
use std::io::Read;

/// Node calls this to load an addon.
const ENTRY: &str = "_napi_register_module_v1";
/// Where every Mac has its own libraries. Homebrew's, for one, are elsewhere.
const SYSTEM: [&str; 2] = ["/usr/lib/", "/System/Library/"];

/// A signature holds a hash of each page of the code before it. macOS kills a process that loads a changed page.
fn matches(signature: CodeSignature, code: &[u8]) -> Result<bool> {
    let mut blobs = signature.blobs();
    while let Some(blob) = blobs.next()? {
        let Some(directory) = blob.code_directory()? else { continue };
        if directory.header().hash_type == macho::CS_HASHTYPE_SHA256 {
            let mut pages = code.chunks(1 << directory.header().page_size).zip(0..);
            return Ok(directory.code_limit() == code.len() as u64
                && pages.all(|(page, n)| directory.code_hash(n) == Ok(&Sha256::digest(page)[..])));
        }
    }
    Ok(false)
}

fn problems_of(file: &[u8], cpu: &str) -> Result<Vec<String>> {
    let header = MachHeader64::<LE>::parse(file, 0)?;
    let (mut problems, mut exports, mut is_signed) = (Vec::new(), None, false);
    let is_arm = cpu == "aarch64";
    if header.cputype(LE) != if is_arm { macho::CPU_TYPE_ARM64 } else { macho::CPU_TYPE_X86_64 } {
        problems.push(format!("is not for {cpu}"));
    }
    let mut commands = header.load_commands(LE, file, 0)?;
    while let Some(command) = commands.next()? {
        let text = |name| command.string(LE, name).map(String::from_utf8_lossy);
        match command.variant()? {
            LoadCommandVariant::Dylib(library) => {
                let path = text(library.dylib.name)?;
                if !SYSTEM.iter().any(|folder| path.starts_with(folder)) {
                    problems.push(format!("needs {path}, which is not part of macOS"));
                }
            }
            LoadCommandVariant::IdDylib(own) => {
                let path = text(own.dylib.name)?;
                if !path.starts_with("@rpath/") {
                    problems.push(format!("has a path of the build machine as its name, {path}"));
                }
            }
            LoadCommandVariant::DyldInfo(info) => exports = Some(info.exports_trie(LE, file)?),
            LoadCommandVariant::LinkeditData(data) if command.cmd() == macho::LC_DYLD_EXPORTS_TRIE => {
                exports = Some(data.exports_trie(LE, file)?)
            }
            LoadCommandVariant::LinkeditData(data) if command.cmd() == macho::LC_CODE_SIGNATURE => {
                is_signed = true;
                if !matches(data.code_signature(LE, file)?, &file[..data.dataoff.get(LE) as usize])? {
                    problems.push("does not match its signature".into());
                }
            }
            _ => {}
        }
    }
    let exports = exports.into_iter().flatten().collect::<Result<Vec<_>>>()?;
    if !exports.iter().any(|symbol| symbol.name() == ENTRY.as_bytes()) {
        problems.push(format!("does not export {ENTRY}"));
    }
    if is_arm && !is_signed {
        problems.push("has no signature, which Apple silicon needs".into());
    }
    Ok(problems)
}

fn main() -> std::io::Result<()> {
    let (target, mut file) = (std::env::args().nth(1).expect("a target"), Vec::new());
    std::io::stdin().read_to_end(&mut file)?;
    match problems_of(&file, target.split('-').next().unwrap_or_default()) {
        Ok(problems) => problems.iter().for_each(|problem| println!("{problem}")),
        Err(error) => println!("is cut short or damaged ({error})"),
    }
    Ok(())
}
