// Reads the command line of `run`.
import { parseArgs } from "node:util";
import { UsageError } from "../common/command.js";
import { shown } from "../common/errors.js";
import { readHost, readPort } from "../front/flags.js";
import { readTrust } from "../http/options.js";
import { argument } from "../options/read.js";

export interface RunSettings {
  port: number;
  host: string | undefined;
  /** As `readTrust` takes it. */
  trustProxy: string | string[];
  /** What starts Cooper, without its `--port`. */
  command: [string, ...string[]];
}

const OPTIONS = {
  port: { type: "string", short: "p", default: "4000" },
  host: { type: "string" },
  "trust-proxy": { type: "string", multiple: true },
  all: { type: "boolean" },
} as const;

function readTrustProxy(values: string[] = ["1"]): string | string[] {
  const items = values.flatMap((value) => value.trim().split(/[\s,]+/));
  const value = items.length === 1 ? (items[0] as string) : items;
  const given = argument("--trust-proxy", value);
  if (readTrust(given) === 0)
    given.refuse("the front counts as a proxy, so all clients would share one budget", "Write 1 or more");
  return value;
}

export function readRunFlags(args: string[]): RunSettings {
  const end = args.includes("--") ? args.indexOf("--") : args.length;
  const { values, positionals } = parseArgs({
    args: args.slice(0, end),
    options: OPTIONS,
    allowPositionals: true,
  });
  if (positionals.length > 0)
    throw new UsageError(
      `run takes no argument, and was given ${shown(positionals[0])}. Put -- before a command.`,
    );
  const [program, ...rest] = end < args.length ? args.slice(end + 1) : ["cooper", "run"];
  if (values.all || rest.includes("--all"))
    throw new UsageError("run does not take --all, since it serves one app. Start it in each app's folder.");
  if (!program || program.startsWith("-"))
    throw new UsageError("After -- comes the command that starts Cooper, such as: -- cooper run.");
  if (rest.some((arg) => /^--port(=|$)/.test(arg)))
    throw new UsageError(
      "run chooses Cooper's own port. Put --port before the --, for where clients connect.",
    );
  return {
    port: readPort(values.port.trim()),
    host: readHost(values.host?.trim()),
    trustProxy: readTrustProxy(values["trust-proxy"]),
    command: [program, ...rest],
  };
}
