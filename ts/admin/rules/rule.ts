// Reads the options of a rule, and shapes a listed rule for the caller. src/admin/rules does the rest.

import { argument, choice, duration, fields, type Given, label, text, whole } from "../../options/read.js";
import type { Rule } from "../../types.js";
import { readClient } from "../clients.js";

export const MOST_RULES = 10_000;
/** For a note, and for an author. */
const LONGEST_TEXT = 200;

/** `NewRule` of src/admin/rules. */
export interface NewRule {
  type: Rule["type"];
  client: string | undefined;
  limiter: string | undefined;
  tier: string | undefined;
  max: number | undefined;
  noteJson: string | undefined;
  lengthMs: number;
}

/** `ListedRule` of src/admin/rules. */
export interface ListedRule {
  id: string;
  addedAt: number;
  endsAt: number | null;
  authorJson: string | null;
  json: string;
}

/** As JSON it has no tab, newline or half of a surrogate pair. Empty text counts as none. */
export function readTextAsJson(given: Given, example: string): string | undefined {
  const value = text(given, example);
  if (value.length > LONGEST_TEXT) given.refuse(`it is over ${LONGEST_TEXT} characters`, "Shorten it");
  return value ? JSON.stringify(value) : undefined;
}

/** `name` is for messages about a rule in a list. */
export function readRule(value: unknown, name = ""): NewRule {
  const options = fields(argument(name, value), {
    names: ["type", "client", "limiter", "tier", "max", "for", "note"],
    example: '{ type: "ban", client: { ip: "10.0.0.0/8" }, for: "1h" }',
    hints: { key: "client", ip: "client: { ip }", id: "client: { id }", duration: "for", ttl: "for" },
  });
  const { client, limiter, tier, max } = options;
  const type = choice(options.type, ["ban", "override", "exempt"]);
  // A lookup that found nothing must not make a rule for everyone.
  if (client.absent && Object.hasOwn(value as object, "client"))
    client.refuse("it names nobody", "For a rule that is for everyone, leave client out");
  const whom = client.or(undefined, readClient);
  if (type === "ban" && !whom) client.refuse("", "A ban needs one. To refuse everyone, override max with 0");
  if (type === "override" && limiter.absent) limiter.refuse("", "An override needs the name of one");
  if (type === "exempt" && limiter.absent && !whom?.isAddress)
    limiter.refuse(
      "",
      whom
        ? "Exempting a key needs one, since on a login route the client types the key"
        : "Give a client, a limiter or both",
    );
  for (const given of [tier, max].filter((given) => type !== "override" && !given.absent))
    given.refuse("only an override has that", "Leave it out");
  return {
    type,
    client: whom?.selector,
    limiter: limiter.or(undefined, (given) => label(given, '"api"')),
    tier: tier.or(undefined, (given) => label(given, '"quota"')),
    max: type === "override" ? whole(max, 50_000) : undefined,
    noteJson: options.note.or(undefined, (given) => readTextAsJson(given, '"scraper"')),
    lengthMs: options.for.or(0, (given) => duration(given, "100ms", "366d")),
  };
}

export function readRuleId(given: Given): string {
  const id = text(given, "the id of a rule").trim().toLowerCase();
  return /^[\da-f]{12}$/.test(id)
    ? id
    : given.refuse(
        "it is not a rule's id",
        'Give one from the list of rules, such as "3f9a1c07b2e4", and not a client',
      );
}

function parsed(json: string): unknown {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}

export function authorIn(json: string | null): string | undefined {
  const author = json && parsed(json);
  return typeof author === "string" ? author : undefined;
}

/** A rule of a later release is listed with the fields that this one knows, so that it can be lifted. */
export function ruleIn({ id, json, authorJson, ...times }: ListedRule): Rule {
  const { type, key, range, limiter, tier, max, note } = Object(parsed(json));
  const client = range === undefined ? key && { id: key } : { ip: range };
  const endsAt = times.endsAt === null ? undefined : new Date(times.endsAt);
  const author = authorIn(authorJson);
  const rule = {
    id,
    type,
    client,
    limiter,
    tier,
    max,
    note,
    author,
    addedAt: new Date(times.addedAt),
    endsAt,
  };
  return Object.fromEntries(
    Object.entries(rule).filter(([, value]) => value !== undefined),
  ) as unknown as Rule;
}
