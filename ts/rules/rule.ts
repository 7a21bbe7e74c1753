// A rule as it is given, as it is stored, and as it is listed. src/rules/mod.rs reads the stored form too.
import { createHash } from "node:crypto";
import { readClient } from "../clients.js";
import { argument, choice, duration, fields, type Given, label, text, whole } from "../options/read.js";
import type { Rule } from "../types.js";

export const MOST_RULES = 10_000;
const LONGEST_NOTE = 200;

interface Stored {
  type: Rule["type"];
  key?: string | undefined;
  range?: string | undefined;
  limiter?: string | undefined;
  tier?: string | undefined;
  max?: number | undefined;
  note?: string | undefined;
}

export interface Draft {
  /** Equal for rules of which one replaces the other. */
  slot: string;
  /** 0 for a rule with no end. */
  lengthMs: number;
  json: string;
}

function readNote(given: Given): string {
  const note = text(given, '"scraper"');
  return note.length <= LONGEST_NOTE
    ? note
    : given.refuse(`it is over ${LONGEST_NOTE} characters`, "Shorten it");
}

export function readRule(value: unknown): Draft {
  const options = fields(argument("", value), {
    names: ["type", "client", "limiter", "tier", "max", "for", "note"],
    example: '{ type: "ban", client: { ip: "10.0.0.0/8" }, for: "1h" }',
    hints: { key: "client", ip: "client: { ip }", id: "client: { id }", duration: "for", ttl: "for" },
  });
  const { client, limiter, tier, max } = options;
  const type = choice(options.type, ["ban", "override", "exempt"]);
  // A lookup that found nothing must not make a rule for everyone.
  if (client.absent && Object.hasOwn(value as object, "client"))
    client.refuse("it names nobody", "For a rule that is for everyone, leave client out");
  const read = client.or(undefined, readClient);
  const whom = read && (read.isAddress ? { range: read.id } : { key: read.id });
  if (type === "ban" && !whom) client.refuse("", "A ban needs one. To refuse everyone, override max with 0");
  if (type === "override" && limiter.absent) limiter.refuse("", "An override needs the name of one");
  if (type === "exempt" && limiter.absent && !whom?.range)
    limiter.refuse(
      "",
      whom
        ? "Exempting a key needs one, since on a login route the client types the key"
        : "Give a client, a limiter or both",
    );
  for (const given of [tier, max].filter((given) => type !== "override" && !given.absent))
    given.refuse("only an override has that", "Leave it out");
  const names = {
    type,
    ...whom,
    limiter: limiter.or(undefined, (given) => label(given, '"api"')),
    tier: tier.or(undefined, (given) => label(given, '"quota"')),
  };
  const stored: Stored = {
    ...names,
    max: type === "override" ? whole(max, 50_000) : undefined,
    note: options.note.or(undefined, readNote) || undefined,
  };
  return {
    slot: createHash("sha256").update(JSON.stringify(names)).digest("hex").slice(0, 16),
    lengthMs: options.for.or(0, (given) => duration(given, "100ms", "366d")),
    json: JSON.stringify(stored),
  };
}

export function readRuleId(value: unknown): string {
  const given = argument("id", value);
  const id = text(given, "the id of a rule").trim().toLowerCase();
  return /^[\da-f]{12}$/.test(id)
    ? id
    : given.refuse("it is not a rule's id", "Give one from the list of rules");
}

export function lineOf({ slot, lengthMs, json }: Draft, id: string, now: number): string {
  return [slot, id, lengthMs && now + lengthMs, now, json].join("\t");
}

function storedIn(json: string): Stored {
  try {
    return Object(JSON.parse(json));
  } catch {
    return {} as Stored;
  }
}

/** A rule of a later release is listed with the fields that this one knows, so that it can be lifted. */
export function ruleIn(line: string): Rule {
  const [, id = "", ends, added, json = ""] = line.split("\t");
  const { type, key, range, limiter, tier, max, note } = storedIn(json);
  const client = range === undefined ? key && { id: key } : { ip: range };
  const endsAt = Number(ends) > 0 ? new Date(Number(ends)) : undefined;
  const rule = { id, type, client, limiter, tier, max, note, addedAt: new Date(Number(added)), endsAt };
  return Object.fromEntries(
    Object.entries(rule).filter(([, value]) => value !== undefined),
  ) as unknown as Rule;
}
