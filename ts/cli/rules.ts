// ban, override, exempt, rules and lift.

import { userInfo } from "node:os";
import { typedClient } from "../admin/clients.js";
import { type CommandResult, Exit, span, table, UsageError } from "../common/command.js";
import { printable } from "../common/errors.js";
import { argument } from "../options/read.js";
import type { Backend } from "../store/backend.js";
import type { Rule, RuleChangeOptions } from "../types.js";
import type { Flags } from "./target.js";

type RuleFlags = Flags & Partial<Record<"limiter" | "tier" | "max" | "for" | "note", string>>;

/** A container may run under a user id that has no name. Its changes then have no author. */
export function asThisUser(): RuleChangeOptions {
  try {
    return { author: userInfo().username };
  } catch {
    return {};
  }
}

/** For a POSIX shell. */
const quoted = (word: string): string =>
  /^[\w@%+:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

const clientOf = ({ client }: Rule): string | undefined => client && ("ip" in client ? client.ip : client.id);
const isUnder = (rule: Rule, limiter: string | undefined): boolean =>
  !limiter || (rule.limiter ?? limiter.trim()) === limiter.trim();
const timeLeft = ({ endsAt }: Rule): string | undefined =>
  endsAt && span(Math.max(Number(endsAt) - Date.now(), 1));

/** A URL may hold a password, so the flags that say where Redis is are not repeated. */
function commandLine(words: string[], options: Record<string, string | number | undefined>): string {
  const given = Object.entries(options).filter(([, value]) => value !== undefined);
  const flags = given.map(
    ([name, value]) => `--${name}${String(value).startsWith("-") ? "=" : " "}${quoted(String(value))}`,
  );
  return ["npx cooper-rate-limit", ...words.map(quoted), ...flags].join(" ");
}

function commandToAdd(rule: Rule, { prefix }: Flags): string {
  const { type, limiter, tier, max, note } = rule;
  const client = clientOf(rule);
  return commandLine([String(type), ...(client ? [client] : [])], {
    limiter,
    tier,
    max,
    for: timeLeft(rule),
    note,
    prefix,
  });
}

function describe(rule: Rule): string {
  const { type, limiter, tier, max, endsAt, addedAt } = rule;
  const what =
    { ban: "A ban of", exempt: "An exemption of", override: `A max of ${max} for` }[type] ?? "A rule for";
  const where =
    limiter === undefined ? "every limiter" : `the limiter ${limiter}${tier ? `, tier ${tier}` : ""}`;
  const length = endsAt
    ? `for ${span(Number(endsAt) - Number(addedAt))}, until ${endsAt.toISOString()}`
    : "until it is lifted";
  return `${what} ${clientOf(rule) ?? "everyone"}, under ${where}, ${length}.`;
}

const undoLine = (undo: string, { url }: Flags): string =>
  `To undo${url ? ", with the same flags for Redis" : ""}: ${undo}`;

export const inForce = (rule: Rule): string => `Rule ${rule.id} is in force. ${describe(rule)}`;

/** The rules that name one of these clients. Counters alone do not explain why a banned client is refused. */
export async function rulesNaming(backend: Backend, clients: string[], limiter?: string): Promise<string[]> {
  return (await backend.rules.list())
    .filter((rule) => clients.some((client) => client === clientOf(rule)) && isUnder(rule, limiter))
    .map(inForce);
}

/** Why a rule may match nobody. */
async function hintsOn(backend: Backend, rule: Rule, typed: unknown): Promise<string[]> {
  const { known, limiters } = await backend.activity({ since: "1h", limiter: rule.limiter });
  if (known.length === 0)
    return ["No app has written activity under this prefix. If one should have, check --url and --prefix."];
  const clients = limiters.flatMap(({ busiest, mostRefused }) => [...busiest, ...mostRefused]);
  const others = clients.filter(
    ({ id, label }) => label === typed && id.startsWith("#") && id !== clientOf(rule),
  );
  const [labelled] = typeof typed === "string" ? others : [];
  return labelled
    ? [`That is the label of ${labelled.id}, and not its key. To match that client, give its id, in quotes.`]
    : [];
}

export async function addRule(
  backend: Backend,
  type: Rule["type"],
  typed: string | undefined,
  flags: RuleFlags,
): Promise<CommandResult> {
  if (type === "ban" && !typed?.trim())
    throw new UsageError("ban needs a key, an address or a range. Quote an id that starts with #.");
  const { limiter, tier, max, note, prefix } = flags;
  const client = typed === undefined ? {} : { client: typedClient(argument("The client", typed)) };
  const { rule, replaced, warnings } = await backend.rules.add(
    {
      type,
      ...client,
      limiter,
      tier,
      max,
      note,
      for: flags.for,
    },
    asThisUser(),
  );
  const hints = await hintsOn(backend, rule, client.client).catch(() => []);
  const undo = replaced ? commandToAdd(replaced, flags) : commandLine(["lift", rule.id], { prefix });
  const lines = [
    `Added rule ${rule.id}. ${describe(rule)}`,
    ...(typeof client.client === "string"
      ? [`That id is the digest of the key ${quoted(client.client)}.`]
      : []),
    ...(replaced ? [`It replaces rule ${replaced.id}. ${describe(replaced)}`] : []),
    ...(hints.length > 0 || warnings.length > 0 ? hints : ["Running apps follow it within a second."]),
    undoLine(undo, flags),
  ];
  return { exit: Exit.done, json: { rule, replaced, warnings: [...warnings, ...hints], undo }, lines };
}

export async function lift(backend: Backend, id: string | undefined, flags: Flags): Promise<CommandResult> {
  if (id === undefined) throw new UsageError("lift needs a rule's id. The command rules lists them.");
  const rule = await backend.rules.remove(id, asThisUser());
  if (!rule) {
    const line = "There is no such rule. It may have ended. If the app sets a prefix, pass it as --prefix.";
    return { exit: Exit.finding, json: { rule: null }, lines: [line] };
  }
  const undo = commandToAdd(rule, flags);
  const lines = [
    `Lifted rule ${rule.id}. ${describe(rule)}`,
    "Running apps follow that within a second.",
    undoLine(undo, flags),
  ];
  return { exit: Exit.done, json: { rule, undo }, lines };
}

const RULE_HEAD = ["ID", "TYPE", "CLIENT", "LIMITER", "TIER", "MAX"];

function ruleCells(rule: Rule): unknown[] {
  return [rule.id, rule.type, clientOf(rule) ?? "everyone", rule.limiter ?? "all", rule.tier, rule.max];
}

/** A cell is escaped before it is measured, so that an author's name cannot shift the columns. */
const tableOf = (head: string[], rows: unknown[][]): string[] =>
  table([head, ...rows.map((row) => row.map((cell) => printable(String(cell ?? "-"))))]);

export async function listRules(backend: Backend, { limiter }: RuleFlags): Promise<CommandResult> {
  const rules = (await backend.rules.list()).filter((rule) => isUnder(rule, limiter));
  const rows = rules.map((rule) => [...ruleCells(rule), timeLeft(rule) ?? "never", rule.author, rule.note]);
  const lines = rules.length > 0 ? tableOf([...RULE_HEAD, "ENDS IN", "AUTHOR", "NOTE"], rows) : ["No rules."];
  return { exit: Exit.done, json: { rules }, lines };
}

export async function listHistory(backend: Backend, { limiter }: RuleFlags): Promise<CommandResult> {
  const history = (await backend.rules.history()).filter(({ rule }) => isUnder(rule, limiter));
  const rows = history.map(({ at, author, action, rule }) => [
    at.toISOString(),
    author,
    action,
    ...ruleCells(rule),
    rule.endsAt && span(Number(rule.endsAt) - Number(rule.addedAt)),
    rule.note,
  ]);
  const head = ["AT", "AUTHOR", "ACTION", ...RULE_HEAD, "FOR", "NOTE"];
  return {
    exit: Exit.done,
    json: { history },
    lines: history.length > 0 ? tableOf(head, rows) : ["No changes."],
  };
}
