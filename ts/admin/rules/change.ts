// Reads who makes a change and on what condition, and says why a change was not made.

import { RateLimitError, shown, unavailable } from "../../common/errors.js";
import { argument, fields, type Given } from "../../options/read.js";
import type { RuleChange } from "../../types.js";
import { authorIn, type ListedRule, MOST_RULES, readRuleId, readTextAsJson, ruleIn } from "./rule.js";

/** `ListedChange` of src/admin/rules. */
export interface ListedChange {
  at: number;
  authorJson: string | null;
  action: RuleChange["action"];
  rule: ListedRule;
}

/** `NotMade` of src/admin/rules. */
export type NotMade =
  | { notMade: "full" | "noSuchRule" | "contended" }
  | { notMade: "conflict"; current: ListedRule | null; change: ListedChange | null }
  | { notMade: "sameSlot"; places: [number, number] };

/** `Expected` of src/store/rules.rs. */
type Expected = "anything" | "nothing" | { id: string };

/** `ids.map(rules.remove)` passes an index where the options go. */
function optionsIn<Name extends string>(value: unknown, names: Name[]): Record<Name, Given> {
  const options = typeof value === "number" ? {} : (value ?? {});
  return fields(argument("", options), { names, example: '{ author: "ann" }' });
}

const readAuthor = (author: Given): string | undefined =>
  author.or(undefined, (given) => readTextAsJson(given, '"ann"'));

export function readAddOptions(value: unknown): { authorJson: string | undefined; replaces: Expected } {
  const { author, replaces } = optionsIn(value, ["author", "replaces"]);
  const withNoId = replaces.value === null ? "nothing" : "anything";
  return {
    authorJson: readAuthor(author),
    replaces: replaces.or(withNoId, (id) => ({ id: readRuleId(id) })),
  };
}

/** The author, as JSON. */
export function readListOptions(value: unknown): string | undefined {
  const { author, replaces } = optionsIn(value, ["author", "replaces"]);
  if (replaces.value !== undefined)
    replaces.refuse("it is a condition on one rule, and this is a list", "Add that rule by itself");
  return readAuthor(author);
}

/** The author, as JSON. */
export const readRemoveOptions = (value: unknown): string | undefined =>
  readAuthor(optionsIn(value, ["author"]).author);

export function changeIn({ at, authorJson, action, rule }: ListedChange): RuleChange {
  return { at: new Date(at), author: authorIn(authorJson) ?? null, action, rule: ruleIn(rule) };
}

function describeLatest({ at, author, action, rule }: RuleChange, isInForce: boolean): string {
  const byWhomAndWhen = `${author === null ? "" : `by ${shown(author)} `}at ${at.toISOString()}`;
  if (action === "lifted") return `Rule ${rule.id} was lifted ${byWhomAndWhen}`;
  const verb = action === "replaced" ? "put in place of another" : "added";
  return `Rule ${rule.id} was ${verb} ${byWhomAndWhen}, and ${isInForce ? "is in force" : "has ended"}`;
}

function conflict(current: ListedRule | null, latest: ListedChange | null): RateLimitError {
  const change = latest ? changeIn(latest) : undefined;
  const cause = change ? describeLatest(change, current !== null) : "No rule is there";
  const error = new RateLimitError(
    "ERR_RATE_LIMIT_CONFLICT",
    `The rule was not stored, since its place does not hold what was expected. ${cause}.`,
  );
  return Object.assign(error, { current: current && ruleIn(current) }, change && { change });
}

export const tooMany = (message: string): RateLimitError =>
  new RateLimitError("ERR_RATE_LIMIT_TOO_LARGE", `${message}.`);

export function errorOf(reason: NotMade): RateLimitError {
  switch (reason.notMade) {
    case "conflict":
      return conflict(reason.current, reason.change);
    case "sameSlot":
      return new RateLimitError(
        "ERR_RATE_LIMIT_INVALID_ARGUMENT",
        `${reason.places.map((place) => `rules[${place}]`).join(" and ")} have the same type, client, limiter and tier, so one would replace the other. Leave one out.`,
      );
    case "full":
      return tooMany(`A store takes ${MOST_RULES} rules, so nothing was added. Remove some, or ban a range`);
    default:
      return unavailable("Nothing was changed, since other processes kept changing the rules. Try again.");
  }
}
