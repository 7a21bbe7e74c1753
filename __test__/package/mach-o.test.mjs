// The checks that a macOS binary gets when it is cross-built, on small files with one fault each.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { test } from "node:test";
import { runTool } from "../../scripts/run.mjs";

const machOProblems = (file, target) => runTool("mach-o", [target], file);

const [ARM, INTEL] = ["aarch64-apple-darwin", "x86_64-apple-darwin"];
const [PAGE, TRIE_AT, SIGNATURE_AT] = [4096, 1024, 5000];

const little = (...words) => Buffer.from(Uint32Array.from(words).buffer);
const big = (...words) => little(...words).swap32();
const command = (kind, body) => Buffer.concat([little(kind, 8 + body.length), body]);
const dylib = (kind, path) => command(kind, Buffer.concat([little(24, 0, 0, 0), Buffer.from(`${path}\0`)]));

/** The root leads to "_napi_", and that to the rest of the name. */
const trieOf = (rest) =>
  Buffer.from(`\0\x01_napi_\0\x0a\0\x01${rest}\0${String.fromCharCode(14 + rest.length)}\x02\0\0\0`);

function signatureOf(code) {
  const hashes = [0, PAGE].map((at) =>
    createHash("sha256")
      .update(code.subarray(at, at + PAGE))
      .digest(),
  );
  const directory = [
    big(0xfade0c02, 104, 0, 0, 40, 0, 0, 2, code.length),
    Buffer.of(32, 2, 0, 12),
    ...hashes,
  ];
  return Buffer.concat([big(0xfade0cc0, 124, 1, 0, 20), ...directory]);
}

function addon({
  cpu = 0x0100000c,
  name = "@rpath/addon.node",
  library = "/usr/lib/libSystem.B.dylib",
  exported = "register_module_v1",
  signed = true,
} = {}) {
  const trie = trieOf(exported);
  const commands = [dylib(0xd, name), dylib(0xc, library), command(0x80000033, little(TRIE_AT, trie.length))];
  if (signed) commands.push(command(0x1d, little(SIGNATURE_AT, 124)));
  const code = Buffer.concat(
    [little(0xfeedfacf, cpu, 0, 6, commands.length, Buffer.concat(commands).length, 0, 0), ...commands],
    SIGNATURE_AT,
  );
  trie.copy(code, TRIE_AT);
  return signed ? Buffer.concat([code, signatureOf(code)]) : code;
}

test("a sound addon passes, and only Apple silicon needs a signature", () => {
  assert.deepEqual(machOProblems(addon(), ARM), []);
  assert.deepEqual(machOProblems(addon({ cpu: 0x01000007, signed: false }), INTEL), []);
});

test("each fault is named", () => {
  for (const [file, problem] of [
    [addon({ cpu: 0x01000007 }), /^is not for aarch64$/],
    [
      addon({ library: "/opt/homebrew/lib/libssl.dylib" }),
      /^needs \/opt\/homebrew\S+ which is not part of macOS$/,
    ],
    [addon({ name: "/home/me/target/addon.dylib" }), /^has a path of the build machine as its name, \S+$/],
    [addon({ exported: "other" }), /^does not export _napi_register_module_v1$/],
    [addon({ signed: false }), /^has no signature, which Apple silicon needs$/],
    [addon().fill(1, SIGNATURE_AT - 1, SIGNATURE_AT), /^does not match its signature$/],
    [addon().subarray(0, PAGE), /^is cut short or damaged/],
    [Buffer.alloc(64, "\x7fELF"), /^is cut short or damaged/],
  ])
    assert.match(machOProblems(file, ARM).join("\n"), problem);
});
