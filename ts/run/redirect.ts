// Makes the SDK's `rateLimit` module ours, however it is imported. No file is changed.
import { existsSync, readFileSync, realpathSync } from "node:fs";
import Module from "node:module";
import { dirname, extname, join, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { SDK_NAMES, sdkFiles } from "../adapters/cooper-sdk.js";
import { rateLimit } from "../index.js";
import { initialize, type Redirect, redirected } from "./resolve-hook.js";

declare const Bun:
  | {
      plugin(plugin: {
        name: string;
        setup(build: { onLoad(match: { filter: RegExp }, load: () => object): void }): void;
      }): void;
    }
  | undefined;

interface SyncHooks {
  registerHooks?(hooks: {
    resolve(
      specifier: string,
      context: object,
      next: (specifier: string, context: object) => { url: string },
    ): object;
  }): void;
}

/** Where no SDK is installed, Cooper writes one whose modules each only pass on a file of its own source. */
function withSource(file: string): string[] {
  const [, source] = /^export \* from "(.+)";\s*$/.exec(readFileSync(file, "utf8")) ?? [];
  return source ? [file, resolve(dirname(file), source)] : [file];
}

/** The module in the bridge's SDK and in the app's, which may be linked from anywhere. */
function builtInFiles(): string[] {
  const { bridge, roots } = sdkFiles();
  const files = [...bridge, ...roots].map((file) => join(dirname(file), `rateLimit${extname(file)}`));
  return files
    .filter(existsSync)
    .flatMap(withSource)
    .map((file) => realpathSync(file));
}

/** Matches the paths of `files`, and of the module in any other installed copy of the SDK. */
function patternOf(files: string[]): RegExp {
  const literal = (path: string): string =>
    path
      .split(/[\\/]/)
      .map((part) => part.replace(/[$()*+.?[\]^{|}]/g, "\\$&"))
      .join("[\\\\/]");
  const installed = SDK_NAMES.map((name) => `${literal(`/node_modules/${name}/dist/rateLimit.js`)}$`);
  return new RegExp([...files.map((file) => `^${literal(file)}$`), ...installed].join("|"));
}

export function redirectBuiltIn(): void {
  const files = builtInFiles();
  const filter = patternOf(files);
  if (typeof Bun !== "undefined") {
    Bun.plugin({
      name: "cooper-rate-limit",
      setup: (build) => build.onLoad({ filter }, () => ({ loader: "object", exports: { rateLimit } })),
    });
    return;
  }
  // Under tsx an app without "type": "module" requires the SDK, and `require` passes by the hooks of `register`.
  for (const file of files) require.cache[file] = require.cache[require.resolve("../index.js")];
  const data: Redirect = { filter, url: pathToFileURL(require.resolve("../index.js")).href };
  const { registerHooks } = Module as SyncHooks;
  if (registerHooks) {
    initialize(data);
    registerHooks({ resolve: (specifier, context, next) => redirected(next(specifier, context)) });
  } else {
    Module.register(pathToFileURL(require.resolve("./resolve-hook.js")), { data });
  }
}
