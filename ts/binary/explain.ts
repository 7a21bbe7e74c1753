// Finds why napi's loader failed. Its own message always blames a bug in npm, and the real cause is
// somewhere in a chain of errors, one for each file or package that it tried.
import { readdirSync } from "node:fs";
import { join } from "node:path";

const PACKAGE_ROOT = join(__dirname, "..", "..");

/** What the loader and the runtimes say about a candidate that is not there. */
const ABSENT = /^(Cannot (find|require) (module|package|native binding)|Unsupported (OS|architecture))/;

/** The first line of each error in the chain. */
function messagesOf(error: unknown): string[] {
  if (!(error instanceof Object && "message" in error)) return [];
  const firstLine = String(error.message).split(/\r?\n/, 1).join("");
  return [firstLine, ...messagesOf("cause" in error ? error.cause : undefined)];
}

function namesIn(folder: string): string[] {
  try {
    return readdirSync(folder);
  } catch {
    return [];
  }
}

/** The platforms with a binary in this package, or in a platform package inside or beside it. */
function installedPlatforms(): string[] {
  const folders = ["native", "node_modules/@cooper-rate-limit", "../@cooper-rate-limit"];
  const platforms = folders
    .flatMap((folder) => namesIn(join(PACKAGE_ROOT, folder)))
    .flatMap((name) => /^(?:cooper-rate-limit\.|binding-)([\w-]+)(?:\.node)?$/.exec(name)?.[1] ?? []);
  return [...new Set(platforms)].sort();
}

function explainMissing(platform: string): string {
  // In a bundle, the folders searched are those of the machine that bundled it.
  const others = installedPlatforms().filter((other) => other !== platform);
  return (
    `There is no native binary for ${platform}${others.length > 0 ? `, only for ${others.join(", ")}` : ""}. ` +
    "Install the package on the machine or in the image that runs the app, with optional dependencies on, " +
    "or from a tarball that holds this platform's binary. If the app is bundled, bundle it again after that."
  );
}

export function explainLoadFailure(error: unknown): string {
  const messages = messagesOf(error);
  // The names that the loader tried tell whether it chose glibc or musl.
  const machine = `${process.platform}-${process.arch}`;
  const platform = new RegExp(`${machine}-(gnu|musl|msvc)\\w*`).exec(messages.join())?.[0] ?? machine;

  const reason = messages.findLast((message) => !ABSENT.test(message));
  if (reason === undefined) return explainMissing(platform);

  const denied = /^Requires (\w+) access/.exec(reason);
  if (denied) {
    return (
      `Deno denied ${denied[1]} access while the native binary was loading. ` +
      "Run it with --allow-ffi, --allow-env and --allow-read."
    );
  }
  if (/addons? is disabled/.test(reason)) {
    return "Native addons are turned off in this process. Drop --no-addons, or add --allow-addons to --permission.";
  }
  // The system names the first version that it lacks, and the binary may need a later one still.
  const glibc = /version .GLIBC_([\d.]+). not found/.exec(reason);
  if (glibc) {
    return (
      `This machine's glibc is too old for the ${platform} binary: it lacks version ${glibc[1]}. ` +
      "Use one built for glibc 2.17, as `npm run build:linux` does, or build it on this machine."
    );
  }
  return `The native binary for ${platform} could not be loaded: ${reason.replace(/\.$/, "")}.`;
}
