// As build-all.mjs, but only the four Linux binaries unless targets are given.
import { manifest } from "./binaries.mjs";
import { crossBuild } from "./cross.mjs";

await crossBuild(manifest.napi.targets.filter((target) => target.includes("-linux-")));
