// show: what `explain` says of one client, and the counters that it does not cover.
import type { Report } from "../admin/activity/report.js";
import { type Entry, type Filter, isLive, readCounters } from "../admin/counters.js";
import { explain, explanationOf, type FullExplanation } from "../admin/explain.js";
import { native } from "../binary/native.js";
import { type CommandResult, Exit, UsageError } from "../common/command.js";
import { isUnavailable, shown } from "../common/errors.js";
import type { Fault } from "../queue/diagnostics.js";
import type { Backend } from "../store/backend.js";
import type { RedisStoreOptions } from "../types.js";
import { asJson, byLimiterThenWeight, usageTable } from "./commands.js";
import { findKeys, Unreachable } from "./counters.js";
import { causeText, explanationLines, isInUse, timeText } from "./explanation.js";
import { inForce, rulesNaming } from "./rules.js";
import { backendAt } from "./target.js";

interface ShowFlags extends Filter {
  ip?: string | undefined;
  by?: string[] | undefined;
}

/** A row of `top` for a part, as in `=acme user:=ann`. */
const PART_ROW = /^\S+ [^\s:]+:[=#]\S*$/;
const NOT_SEEN =
  "Not seen: that client has no counters. Check its spelling. If the app sets a prefix, pass it as --prefix.";

function readParts(words: string[]): Record<string, string> {
  const parts = new Map<string, string>();
  for (const word of words) {
    const [, name, key] = /^\s*([^=\s]+)\s*=(.+)$/s.exec(word) ?? [];
    if (!name || !key) throw new UsageError("--by needs a part's name and its key, as in --by user=ann.");
    if (parts.has(name)) throw new UsageError(`--by names ${shown(name)} twice.`);
    parts.set(name, key.trim());
  }
  return Object.fromEntries(parts);
}

/** The client's keys, or the error of a Redis that answers and has no SCAN for this user. */
function scan(options: RedisStoreOptions, search: Filter & { client: string }): string[] | Error {
  try {
    return [...findKeys(options, search)].flat();
  } catch (error) {
    const cause = error instanceof Unreachable && (error.cause as Fault).cause;
    if (options.sharded || cause === "acl" || cause === "refused") return error as Error;
    throw error;
  }
}

/** A failure of Redis leaves a note, so that what could be read is still shown. */
async function orNote<T>(notes: string[], reading: Promise<T>): Promise<T | undefined> {
  try {
    return await reading;
  } catch (error) {
    if (!isUnavailable(error)) throw error;
    notes.push(error.message);
    return undefined;
  }
}

/** The one client that a word names, or why it gets no verdict. A search for counters is less strict. */
function clientIn(word: string): { id: string; selector: string } | string {
  if (PART_ROW.test(word)) return "A part has no verdict of its own. Name its client, and add --by.";
  const client = native.readClient("word", word);
  return "id" in client ? client : `That client gets no verdict, since ${client.reason}. ${client.advice}.`;
}

function covers({ limiter, client, tiers, lockedUntil }: FullExplanation, entry: Entry): boolean {
  const hasTier = (heading: string | null): boolean => !heading || tiers.some(({ name }) => name === heading);
  const hasLock = entry.lockedMs === 0 || lockedUntil !== null;
  return limiter === entry.limiter && client === entry.client && hasLock && entry.headings.every(hasTier);
}

/** What activity has of the client, which outlasts its counters. */
function recentLines({ limiters, now }: Report, ids: string[]): string[] {
  return limiters.flatMap(({ limiter, mostRefused, busiest }) => {
    const seen = [...mostRefused, ...busiest].find(({ id }) => ids.includes(id));
    const last = seen?.lastRefusal;
    if (!last) return [];
    return [`${limiter} last refused it at ${timeText(last.at, now)} UTC, by ${causeText(last.refusedBy)}.`];
  });
}

function labelLines({ limiters }: Report, word: string): string[] {
  const clients = limiters.flatMap(({ mostRefused, busiest }) => [...mostRefused, ...busiest]);
  const labelled = clients.filter(({ label }) => label?.toLowerCase() === word.toLowerCase());
  return [...new Set(labelled.map(({ id }) => `That is the label of '${id}'. Give show that id.`))];
}

async function countersOf(backend: Backend, among: Parameters<typeof readCounters>[1], filter: Filter) {
  const { entries } = await readCounters(backend.actions, among, filter);
  return entries.filter(isLive).sort(byLimiterThenWeight);
}

export async function show(
  options: RedisStoreOptions,
  { ip, by, ...filter }: ShowFlags,
  word: string,
): Promise<CommandResult> {
  const question = { limiter: filter.limiter, ip, by: by && readParts(by) };
  const keys = scan(options, { ...filter, client: word });
  const [backend, named] = [backendAt(options), clientIn(word.trim())];
  const client = typeof named === "string" ? undefined : named;
  const notes = typeof named === "string" ? [named] : [];
  const all = client && (await orNote(notes, explain(backend.actions, { id: client.selector }, question)));
  const explanations = (all ?? []).filter(
    ({ tiers, missingParts }) =>
      !filter.tier || missingParts.length > 0 || tiers.some(({ name }) => name === filter.tier),
  );
  if (keys instanceof Error) {
    if (!all?.length) throw keys;
    notes.push("Redis allows no SCAN here, so limiters that activity does not know are left out.");
  }
  const among = keys instanceof Error ? { client: String(client?.selector) } : { keys };
  const entries = await countersOf(backend, among, filter);
  const ids = [...(client ? [client.id] : []), ...[...entries, ...explanations].map((each) => each.client)];
  const [report, ownRules = []] = await Promise.all([
    orNote(notes, backend.activity({ since: "1h", limiter: filter.limiter })),
    orNote(notes, rulesNaming(backend, ids, filter.limiter)),
  ]);
  const rules = explanations.flatMap((each) => each.rules);
  const recent = report ? recentLines(report, ids) : [];
  const hasCounters = entries.length > 0 || explanations.some((each) => isInUse(each, filter.tier));
  const isSeen = hasCounters || recent.length + ownRules.length > 0 || rules.some((rule) => rule.client);
  // A mistyped key would be admitted everywhere, and so would look like a healthy client.
  const verdicts = explanations.filter(({ allowed }) => isSeen || allowed === false);
  const others = entries.filter((entry) => !explanations.some((each) => covers(each, entry)));
  const isKey = client !== undefined && /^[=#]/.test(client.id);
  if (isKey && ip === undefined && explanations.length > 0)
    notes.push("Rules for addresses are left out. Add --ip with the address that the client calls from.");
  const sections = [
    isSeen ? [] : [NOT_SEEN, ...(report ? labelLines(report, word.trim()) : [])],
    ...explanationLines(verdicts, report?.now ?? new Date(), filter.tier),
    others.length > 0
      ? [
          "Counters with no verdict, of parts or of limiters that activity does not know:",
          ...usageTable(others),
        ]
      : [],
    isSeen && !hasCounters && verdicts.length === 0 ? ["That client has no counters."] : [],
    [...new Set([...rules.map(inForce), ...ownRules]), ...recent, ...notes],
  ].filter((section) => section.length > 0);
  return {
    exit: hasCounters ? Exit.done : Exit.finding,
    json: { ...asJson(entries), explanations: explanations.map(explanationOf), notes },
    lines: sections.flatMap((section) => ["", ...section]).slice(1),
  };
}
