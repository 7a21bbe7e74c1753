// Preloaded with `--import`, it gives the tests and the library this folder's Hono and Nest in place of the root's.
// An npm alias would not do, since Nest's packages and our guard import each other by name.
import { createRequire, registerHooks } from "node:module";

const { devDependencies } = createRequire(import.meta.url)("./package.json");
const isHere = (specifier) =>
  Object.keys(devDependencies).some((name) => `${specifier}/`.startsWith(`${name}/`));
const modules = new URL("node_modules/", import.meta.url).href;

registerHooks({
  resolve(specifier, context, next) {
    if (!isHere(specifier)) return next(specifier, context);
    // `require` ignores a changed parent, so it is given the file's path.
    if (context.conditions.includes("require") && context.parentURL !== import.meta.url)
      return next(createRequire(import.meta.url).resolve(specifier), context);
    const resolved = next(specifier, { ...context, parentURL: import.meta.url });
    if (!resolved.url.startsWith(modules)) throw new Error(`${specifier} is not installed in ${modules}`);
    return resolved;
  },
});
