#!/usr/bin/env node
import { parseArgs } from "node:util";
import type { Backend } from "../backend.js";
import { printable, RateLimitError, reasonOf, shown } from "../errors.js";
import { argument, whole } from "../options/read.js";
import { type Handle, handleOf, openRedisStore } from "../store.js";
import { activity } from "./activity.js";
import { reset, show, top } from "./commands.js";
import { Counters, Unreachable } from "./counters.js";
import { doctor } from "./doctor.js";
import { Exit, type Report, UsageError } from "./report.js";
import { addRule, lift, listRules } from "./rules.js";
import { FLAGS, storeOptions } from "./target.js";

const HELP = `Usage: cooper-rate-limit <command> [options]

Commands:
  run [-- <command>]
                  In place of cooper run: start Cooper with this limiter, behind the front
  activity        Who is being refused, by what, and since when
  dashboard       The same in a browser, with buttons for the commands below
  ban <client>    Refuse a key, an address or a range
  override [client] --limiter <name> --max <n>
                  Give a client, or everyone, another max
  exempt [client] Let a client, or everyone under one --limiter, through
  rules           The bans, overrides and exemptions in force
  lift <id>       End a rule
  top             The heaviest clients of each limiter
  show <key>      One client's counters, and when they end
  reset <key>     Make a client's budgets whole, and lift its lockouts. It leaves periods
  doctor [dir]    Check a store, and find what silently turns limiting off in a Cooper app
  front           A proxy before Cooper that adds the client's address and Retry-After

A <key> is an address, the text that a key function returns, or a client as top prints it.
A <client> may also be a range. Quote an id that starts with #, and put = before a key that looks like an address.
Put -- before a key that starts with a dash.

Options:
  --url <url>         Redis, or any node of a cluster. Default: COOPER_VALKEY_URL, else COOPER_CACHE_URL,
                      else the Redis of the app that run is serving from this folder
  --sentinel <name>   The primary's name. --url is then a sentinel, and may be repeated
  --prefix <prefix>   Default: cooper:rl
  --limiter <name>    Only this limiter, as top prints it
  --tier <name>       Only this named tier. reset clears a period only if it is named here
  --for <time>        How long a rule lasts, such as 1h. Default: until it is lifted
  --note <text>       Why the rule is there
  --since <time>      activity: how far back, up to 2d. Default: 15m
  --read-only         dashboard: show everything, and change nothing
  --count <n>         Clients that top lists for each limiter. Default: 10
  --username <name>   The password comes from the URL, else from REDISCLI_AUTH
  --tls               TLS, as with a rediss URL. Each of the next three implies it
  --ca <file>         Trust this CA. With --cert <file> and --key <file>, show a client certificate
  --servername <name> The name that the certificate has
  --insecure          Accept any certificate
  --sharded           --url is a proxy that routes by key, such as twemproxy
  --timeout <time>    doctor: the store's timeout in your app. Default: 250ms
  --fix               doctor: write the file that gets a global limiter loaded
  --to <url or port>  front: where Cooper listens
  --port <port>       run, front, dashboard: where to listen. run's default: 4000
  --host <address>    run, front: the address to listen on. Default: every interface
  --trust-proxy <n>   run: the proxies before Cooper, the front included, or their ranges. Default: 1
  --json              Print JSON
  -h, --help          Print this
  --version           Print the version

Exit codes:
  0  Done
  1  The client has no counters, there is no such rule, doctor found a problem, or Cooper failed under run
  2  The command line is wrong
  3  Redis cannot be used`;

const OPTIONS = {
  ...FLAGS,
  limiter: { type: "string" },
  tier: { type: "string" },
  count: { type: "string", default: "10" },
  for: { type: "string" },
  note: { type: "string" },
  max: { type: "string" },
  since: { type: "string" },
  "read-only": { type: "boolean" },
  timeout: { type: "string" },
  fix: { type: "boolean" },
  to: { type: "string" },
  port: { type: "string" },
  host: { type: "string" },
  json: { type: "boolean" },
  help: { type: "boolean", short: "h" },
  version: { type: "boolean" },
} as const;

async function run(args: string[]): Promise<Report> {
  if (args[0] === "run") {
    const wantsHelp = parseArgs({ args, options: OPTIONS, strict: false }).values.help;
    return wantsHelp ? run(["help"]) : (await import("../run/command.js")).run(args.slice(1));
  }
  const { values, positionals } = parseArgs({ args, options: OPTIONS, allowPositionals: true });
  const [command, operand, ...extra] = positionals;
  if (values.version) {
    const { version } = require("../../package.json");
    return { exit: Exit.done, json: { version }, lines: [version] };
  }
  if (values.help || command === "help")
    return { exit: Exit.done, json: { help: HELP }, lines: HELP.split("\n") };
  if (command === "run") throw new UsageError("Put run before its flags.");
  if (extra.length > 0) throw new UsageError("There are too many arguments. Quote a key that has spaces.");
  if (command === "doctor") return doctor(operand ?? ".", values);
  if (command === "front") {
    if (operand !== undefined) throw new UsageError("front takes no argument. Give Cooper's port as --to.");
    return (await import("../front/command.js")).front(values);
  }
  const backend = (): Backend => (handleOf(openRedisStore(storeOptions(values))) as Handle).backend;
  if (command === "ban" || command === "override" || command === "exempt")
    return addRule(backend(), command, operand, values);
  if (command === "lift") return lift(backend(), operand, values);
  if (operand !== undefined && /^(rules|activity|dashboard)$/.test(String(command)))
    throw new UsageError(`${command} takes no argument.`);
  if (command === "dashboard") return (await import("./dashboard.js")).dashboard(values);
  if (command === "rules") return listRules(backend(), values);
  if (command === "activity") return activity(backend(), values);
  const counters = (): Counters => new Counters(storeOptions(values), values);
  if (command === "top") {
    if (operand !== undefined)
      throw new UsageError("top takes no argument. Choose a limiter with --limiter.");
    const count = whole(argument("--count", values.count), 10, 1, 10_000);
    return top(counters(), count);
  }
  if (command !== "show" && command !== "reset") {
    throw new UsageError(
      command === undefined ? "No command was given." : `${shown(command)} is not a command.`,
    );
  }
  if (!operand) throw new UsageError(`${command} needs an address or a key.`);
  return (command === "show" ? show : reset)(counters(), operand);
}

function failure(error: unknown): Report {
  // The argument parser quotes what it refuses, which may be a flag and a URL in one argument.
  const message =
    error instanceof TypeError
      ? error.message
          .replace(/(\w+:\/\/|\S*:\S*@).*/s, "(a URL)")
          .replaceAll("\n", " ")
          .replace(/ To specify a positional.*/, "")
      : reasonOf(error).replace(/^(for|note|max|since|limiter|tier)(?= is )/, "--$1");
  const isOfRedis = error instanceof Unreachable || Object(error).code === "ERR_RATE_LIMIT_UNAVAILABLE";
  const exit = isOfRedis ? Exit.redis : Exit.usage;
  // A bad option has been written to stderr already.
  if (!(error instanceof RateLimitError && error.code.endsWith("_OPTION"))) {
    console.error(
      "%s",
      `cooper-rate-limit: ${printable(message)}${exit === Exit.usage ? " See --help." : ""}`,
    );
  }
  return { exit, json: { error: message }, lines: [] };
}

/** JSON leaves some characters as they are that a terminal would act on. */
function toJson(value: unknown): string {
  const escaped = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(/[\u007f-\uffff]/g, escaped);
}

async function main(args: string[]): Promise<void> {
  const { exit, json, lines } = await run(args).catch(failure);
  const wantsJson = parseArgs({ args, options: OPTIONS, strict: false }).values.json;
  const output = wantsJson ? [toJson(json)] : lines.map(printable);
  // A reader such as `head` may close the pipe early.
  process.stdout.on("error", () => {});
  process.stdout.write(output.map((line) => `${line}\n`).join(""));
  process.exitCode = exit;
}

void main(process.argv.slice(2));
