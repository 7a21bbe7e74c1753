// Runs before `npm pack` and `npm publish`. It lists the binaries, and fails if one is from other source.
import { binaries, binaryFor, currentRecord, defaultTarget, sourceHash } from "./binaries.mjs";

const source = sourceHash();
const present = binaries();
// `prepare` runs next, and builds this machine's binary unless a current cross-built one is there.
const own = present.length > 0 ? await binaryFor(defaultTarget()) : undefined;

for (const name of present) {
  const found = currentRecord(name, source);
  if (name === own && !found?.cross) {
    const caveat = name.includes("-gnu.")
      ? ", so it may need this glibc. `npm run build:linux` aims at 2.17"
      : "";
    console.error(`native/${name} is built for this machine${caveat}.`);
  } else if (found) {
    console.error(`native/${name} is current.`);
  } else {
    console.error(`native/${name} was not built from this source. Build it again, or delete it.`);
    process.exitCode = 1;
  }
}
