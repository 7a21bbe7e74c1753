// Cross-builds the binaries into native/: all seven, or the targets given. It needs rustup, and zig on PATH.
import { manifest } from "./binaries.mjs";
import { crossBuild } from "./cross.mjs";

await crossBuild(manifest.napi.targets);
