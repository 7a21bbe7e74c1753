// The commands, the flags that each one takes, and the text of --help.

import { UsageError } from "../common/command.js";
import { shown } from "../common/errors.js";
import { FLAGS } from "./target.js";

export const OPTIONS = {
  ...FLAGS,
  limiter: { type: "string" },
  tier: { type: "string" },
  ip: { type: "string" },
  by: { type: "string", multiple: true },
  count: { type: "string" },
  for: { type: "string" },
  note: { type: "string" },
  max: { type: "string" },
  since: { type: "string" },
  history: { type: "boolean" },
  "read-only": { type: "boolean" },
  timeout: { type: "string" },
  fix: { type: "boolean" },
  to: { type: "string" },
  port: { type: "string" },
  host: { type: "string" },
  "trust-proxy": { type: "string" },
  json: { type: "boolean" },
  help: { type: "boolean", short: "h" },
  version: { type: "boolean" },
} as const;

type Flag = keyof typeof OPTIONS;

const REDIS = Object.keys(FLAGS) as Flag[];

/** Each command's flags, besides --json, --help and --version. `run` reads its own, in ts/run/flags.ts. */
const COMMANDS = {
  run: ["port", "host", "trust-proxy"],
  activity: [...REDIS, "limiter", "since"],
  dashboard: [...REDIS, "port", "read-only"],
  ban: [...REDIS, "limiter", "for", "note"],
  override: [...REDIS, "limiter", "tier", "max", "for", "note"],
  exempt: [...REDIS, "limiter", "for", "note"],
  rules: [...REDIS, "limiter", "history"],
  lift: REDIS,
  top: [...REDIS, "limiter", "tier", "count"],
  show: [...REDIS, "limiter", "tier", "ip", "by"],
  reset: [...REDIS, "limiter", "tier"],
  doctor: [...REDIS, "timeout", "fix"],
  front: ["to", "port", "host"],
} satisfies Record<string, Flag[]>;

type Command = keyof typeof COMMANDS;

const takes = (command: string, flag: string): boolean =>
  COMMANDS[command as Command].some((own) => own === flag);
const takers = (flag: Flag): string =>
  Object.keys(COMMANDS)
    .filter((command) => takes(command, flag))
    .join(", ");

/** A flag of another command is refused: `ban --timeout 1h` would otherwise ban for ever. */
export function readCommand(word: string | undefined, flags: Partial<Record<Flag, unknown>>): Command {
  if (word === undefined) throw new UsageError("No command was given.");
  if (word === "unban") throw new UsageError("To end a ban, find its id with rules, and give that to lift.");
  if (!Object.hasOwn(COMMANDS, word)) throw new UsageError(`${shown(word)} is not a command.`);
  if (word === "run") throw new UsageError("Put run before its flags.");
  if (word === "dashboard" && flags.host !== undefined)
    throw new UsageError("dashboard listens only on 127.0.0.1. From another machine, use an SSH tunnel.");
  const stray = (Object.keys(flags) as Flag[]).find((flag) => flag !== "json" && !takes(word, flag));
  if (stray) throw new UsageError(`${word} does not take --${stray}, which is for ${takers(stray)}.`);
  return word as Command;
}

export const HELP = `Usage: cooper-rate-limit <command> [options]

Commands:
  run [-- <command>]
                  In place of cooper run: start Cooper with this limiter, behind a proxy, the front
  activity        Who is being refused, by what, and since when
  dashboard       The same in a browser, with buttons for the commands below
  ban <client>    Refuse a key, an address or a range
  override [client] --limiter <name> --max <n>
                  Give a client, or everyone, another max
  exempt [client] Let a client, or everyone under one --limiter, through
  rules           The bans, overrides and exemptions in force
  lift <id>       End a ban, override or exemption. rules lists the ids
  top             The heaviest clients of each limiter
  show <key>      Whether a client would be refused now, and why: its usage, limits, lock and rules
  reset <key>     Clear a client's counters and lockouts. Its quotas and rules stay
  doctor [dir]    Check a store, and find what silently turns limiting off in a Cooper app
  front           Only the proxy of run, which adds the client's address and Retry-After

A <key> is an address, the text that a key function returns, or a client as top prints it.
A <client> may also be a range. Quote an id that starts with #, and put = before a key that looks like an address.
Put -- before a key that starts with a dash.

Options that say where Redis is, for every command but run and front:
  --url <url>         Redis, or any node of a cluster. Default: COOPER_VALKEY_URL, else COOPER_CACHE_URL,
                      else the Redis of the app that run is serving from this folder
  --sentinel <name>   The primary's name. --url is then a sentinel, and may be repeated
  --prefix <prefix>   Default: cooper:rl
  --username <name>   The password comes from the URL, else from REDISCLI_AUTH
  --tls               TLS, as with a rediss URL. Each of the next three implies it
  --ca <file>         Trust this CA. With --cert <file> and --key <file>, show a client certificate
  --servername <name> The name that the certificate has
  --insecure          Accept any certificate
  --sharded           --url is a proxy that routes by key, such as twemproxy

Other options. A command refuses those that are not its own:
  --limiter <name>    ${takers("limiter")}:
                      only this limiter, as top prints it
  --tier <name>       ${takers("tier")}: only this tier. reset clears a quota only if it is named here
  --ip <address>      ${takers("ip")}: the address that a key calls from, to meet the rules for addresses
  --by <part>=<key>   ${takers("by")}: a part of the key, such as user=ann. It may be repeated
  --max <n>           ${takers("max")}: the max to give
  --for <time>        ${takers("for")}: how long the rule lasts, such as 1h. Default: until it is lifted
  --note <text>       ${takers("note")}: why the rule is there
  --history           ${takers("history")}: the last 1,000 changes, and who made each
  --since <time>      ${takers("since")}: how far back, up to 2d. Default: 15m
  --read-only         ${takers("read-only")}: show everything, and change nothing
  --count <n>         ${takers("count")}: the clients to list for each limiter. Default: 10
  --timeout <time>    ${takers("timeout")}: the store's timeout in your app. Default: 250ms
  --fix               ${takers("fix")}: write the file that gets a global limiter loaded
  --to <url or port>  ${takers("to")}: where Cooper listens
  --port <port>       ${takers("port")}: where to listen. run's default: 4000
  --host <address>    ${takers("host")}: the address to listen on. Default: every interface
  --trust-proxy <n>   ${takers("trust-proxy")}: the proxies before Cooper, the front included, or their ranges. Default: 1
  --json              Every command but run: print JSON
  -h, --help          Print this
  --version           Print the version

Exit codes:
  0  Done
  1  The client has no counters, there is no such rule, doctor found a problem, or Cooper failed under run
  2  The command line is wrong
  3  Redis cannot be used`;
