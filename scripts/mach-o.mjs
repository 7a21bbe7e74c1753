// Checks a macOS binary as far as one can without a Mac. The layouts are those of Apple's loader.h and cs_blobs.h.
import { createHash } from "node:crypto";

const MAGIC_64 = 0xfeedfacf;
const CPU = { x86_64: 0x01000007, aarch64: 0x0100000c };
const HEADER_SIZE = 32;
const LC = {
  loadDylib: 0xc,
  idDylib: 0xd,
  loadWeakDylib: 0x80000018,
  codeSignature: 0x1d,
  dyldInfoOnly: 0x80000022,
  exportsTrie: 0x80000033,
};
const CODE_DIRECTORY = 0xfade0c02;
const SHA_256 = 2;

/** Node calls this to load an addon. */
const ENTRY = "_napi_register_module_v1";
/** Where every Mac has its own libraries. Homebrew's, for one, are elsewhere. */
const SYSTEM = /^\/(usr\/lib|System\/Library)\//;

const textAt = (bytes, at) => bytes.toString("utf8", at, bytes.indexOf(0, at));

function loadCommands(file) {
  let at = HEADER_SIZE;
  return Array.from({ length: file.readUInt32LE(16) }, () => {
    const command = file.subarray(at, at + file.readUInt32LE(at + 4));
    at += command.length;
    return command;
  });
}

/** A node of the trie is the size of its symbol's data, that data, and then a list of labels and child offsets. */
function namesIn(trie, at = 0, prefix = "") {
  function leb128() {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const byte = trie.readUInt8(at++);
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
  }
  const dataSize = leb128();
  const names = dataSize > 0 ? [prefix] : [];
  at += dataSize;
  for (let children = trie.readUInt8(at++); children > 0; children--) {
    const label = textAt(trie, at);
    at += Buffer.byteLength(label) + 1;
    names.push(...namesIn(trie, leb128(), prefix + label));
  }
  return names;
}

/** A signature holds a hash of each page of the file before it. macOS kills a process that loads a changed page. */
function signatureMatches(file, start) {
  const signature = file.subarray(start);
  const directory = Array.from({ length: signature.readUInt32BE(8) }, (_, n) =>
    signature.subarray(signature.readUInt32BE(16 + 8 * n)),
  ).find((blob) => blob.readUInt32BE(0) === CODE_DIRECTORY && blob[37] === SHA_256);
  if (!directory) return false;
  const [hashesAt, pages, signedSize] = [16, 28, 32].map((at) => directory.readUInt32BE(at));
  const [signed, pageSize] = [file.subarray(0, start), 2 ** directory[39]];
  const hashes = Array.from({ length: Math.ceil(start / pageSize) }, (_, n) =>
    createHash("sha256")
      .update(signed.subarray(n * pageSize, (n + 1) * pageSize))
      .digest(),
  );
  return (
    signedSize === start && Buffer.concat(hashes).equals(directory.subarray(hashesAt, hashesAt + 32 * pages))
  );
}

function problemsOf(file, cpu) {
  const commands = loadCommands(file);
  const all = (...kinds) => commands.filter((command) => kinds.includes(command.readUInt32LE(0)));
  const paths = (...kinds) => all(...kinds).map((command) => textAt(command, command.readUInt32LE(8)));
  /** The part of the file whose offset and size are at `at` in the command. */
  const part = (command, at) =>
    file.subarray(command.readUInt32LE(at)).subarray(0, command.readUInt32LE(at + 4));
  const problems = [];

  if (file.readUInt32LE(4) !== CPU[cpu]) problems.push(`is not for ${cpu}`);
  for (const path of paths(LC.loadDylib, LC.loadWeakDylib))
    if (!SYSTEM.test(path)) problems.push(`needs ${path}, which is not part of macOS`);
  for (const path of paths(LC.idDylib))
    if (!path.startsWith("@rpath/")) problems.push(`has a path of the build machine as its name, ${path}`);

  const tries = [
    ...all(LC.dyldInfoOnly).map((command) => part(command, 40)),
    ...all(LC.exportsTrie).map((command) => part(command, 8)),
  ];
  if (!tries.some((trie) => trie.length > 0 && namesIn(trie).includes(ENTRY)))
    problems.push(`does not export ${ENTRY}`);

  const [signature] = all(LC.codeSignature);
  if (signature && !signatureMatches(file, signature.readUInt32LE(8)))
    problems.push("does not match its signature");
  if (!signature && cpu === "aarch64") problems.push("has no signature, which Apple silicon needs");
  return problems;
}

export const isMachO = (file) => file.length >= HEADER_SIZE && file.readUInt32LE(0) === MAGIC_64;

/** Why a Mac would not load this addon, or why it should not ship. Each reason follows the file's name. */
export function machOProblems(file, target) {
  try {
    return problemsOf(file, target.split("-")[0]);
  } catch (error) {
    if (error instanceof RangeError) return ["is cut short or damaged"];
    throw error;
  }
}
