// Adds, lists and removes a store's rules, for `store.rules`, the command line and the dashboard.

import { native } from "../../binary/native.js";
import { shown, unavailable, warnOnce } from "../../common/errors.js";
import { argument } from "../../options/read.js";
import type { Rule, RuleChange } from "../../types.js";
import { ActionFailed, type Actions } from "../actions.js";
import {
  changeIn,
  errorOf,
  type ListedChange,
  type NotMade,
  readAddOptions,
  readListOptions,
  readRemoveOptions,
  tooMany,
} from "./change.js";
import { type ListedRule, MOST_RULES, type NewRule, readRule, readRuleId, ruleIn } from "./rule.js";

export interface Added {
  rule: Rule;
  replaced: Rule | undefined;
  /** Why it may not do what was meant. Each has gone to stderr too. */
  warnings: string[];
}

export interface Preview {
  /** As it would be stored now. It gets another id when it is added. */
  rule: Rule;
  /** The rule that it would replace. */
  standing: Rule | null;
  /** Why it may not do what was meant. */
  warnings: string[];
}

const MOST_WAITING = 2 * MOST_RULES;

/** `Doubt` of src/admin/rules/review.rs. */
interface Doubt {
  kind: "unknownLimiter" | "unknownTier" | "severalTiers";
  known: string[];
}

function describeDoubt({ kind, known }: Doubt, { limiter, tier }: NewRule): string {
  const [name, others] = [shown(limiter), known.slice(0, 30).map(shown).join(", ")];
  return {
    unknownLimiter: `Activity has seen no limiter named ${name}. It has seen ${others || "none yet"}.`,
    unknownTier: `The limiter ${name} has no tier named ${shown(tier)}. Its tiers are ${others}.`,
    severalTiers: `The limiter ${name} has several tiers, so an override must name one. Its tiers are ${others}.`,
  }[kind];
}

const KEY_LIKE_AN_ADDRESS =
  "Its client is a string, which is a key and not an address. For the address, write client: { ip }.";

function hasKeyLikeAnAddress(rule: unknown): boolean {
  const { client } = Object(rule);
  return typeof client === "string" && native.cleanAddress(client) !== null;
}

function warnOfStored(doubts: string[]): string[] {
  const warnings = doubts.map((doubt) => `${doubt} The rule is stored.`);
  for (const warning of warnings) warnOnce("WARN_RATE_LIMIT_RULE_TARGET", warning, warning);
  return warnings;
}

export class RuleKeeper {
  /** Calls go one at a time, so that many of them keep their order, and none waits in Redis. */
  #last: Promise<unknown> = Promise.resolve();
  #waiting = 0;

  constructor(private readonly actions: Actions) {}

  async add(given: unknown, options?: unknown): Promise<Added> {
    const draft = readRule(given);
    const rule = { ...draft, ...readAddOptions(options) };
    return this.#inTurn("stored", async () => {
      const added = await this.actions.perform<{ rule: ListedRule; replaced: ListedRule | null } | NotMade>({
        action: "addRule",
        rule,
      });
      if ("notMade" in added) throw errorOf(added);
      const warnings = warnOfStored(await this.#doubtsAbout([draft], [given]));
      return {
        rule: ruleIn(added.rule),
        replaced: added.replaced ? ruleIn(added.replaced) : undefined,
        warnings,
      };
    });
  }

  /** Adds all of them or none. */
  async addAll(given: readonly unknown[], options?: unknown): Promise<Rule[]> {
    const authorJson = readListOptions(options);
    if (given.length > MOST_RULES) throw errorOf({ notMade: "full" });
    const rules = Array.from(given, (rule, place) => ({ ...readRule(rule, `rules[${place}]`), authorJson }));
    if (rules.length === 0) return [];
    return this.#inTurn(
      "stored",
      async () => {
        const added = await this.actions.perform<ListedRule[] | NotMade>({ action: "addRules", rules });
        if ("notMade" in added) throw errorOf(added);
        warnOfStored(await this.#doubtsAbout(rules, given));
        return added.map(ruleIn);
      },
      "list",
    );
  }

  /** What `add` would do now. It adds nothing, and writes no warning. */
  async preview(given: unknown): Promise<Preview> {
    const draft = readRule(given);
    return this.#inTurn(undefined, async () => {
      const { rule, standing } = await this.actions.perform<{
        rule: ListedRule;
        standing: ListedRule | null;
      }>({
        action: "previewRule",
        rule: draft,
      });
      const warnings = await this.#doubtsAbout([draft], [given]);
      return { rule: ruleIn(rule), standing: standing && ruleIn(standing), warnings };
    });
  }

  /** The rule that was removed. */
  async remove(given: unknown, options?: unknown): Promise<Rule | undefined> {
    const [id, authorJson] = [readRuleId(argument("id", given)), readRemoveOptions(options)];
    const removed = await this.#inTurn("removed", () =>
      this.actions.perform<ListedRule | NotMade>({ action: "removeRule", id, authorJson }),
    );
    if (!("notMade" in removed)) return ruleIn(removed);
    if (removed.notMade === "noSuchRule") return undefined;
    throw errorOf(removed);
  }

  /** Newest first. */
  async history(): Promise<RuleChange[]> {
    const read = () => this.actions.perform<ListedChange[]>({ action: "readRuleHistory" });
    return (await this.#inTurn(undefined, read)).map(changeIn);
  }

  /** All rules, or those that are about the client with this selector. */
  async list(about?: string): Promise<Rule[]> {
    return (
      await this.#inTurn(undefined, () => this.actions.perform<ListedRule[]>({ action: "listRules", about }))
    ).map(ruleIn);
  }

  /** Resolves when every call so far has ended. */
  settled(): Promise<unknown> {
    return this.#last;
  }

  /** `given` are the same rules as the caller wrote them. Activity that cannot be read raises no doubt. */
  async #doubtsAbout(drafts: NewRule[], given: readonly unknown[]): Promise<string[]> {
    const targetOf = ({ type, limiter, tier }: NewRule): string => JSON.stringify([type, limiter, tier]);
    const named = drafts.filter(({ limiter }) => limiter !== undefined);
    const rules = [...new Map(named.map((rule) => [targetOf(rule), rule])).values()];
    const review = () => this.actions.perform<[number, Doubt][]>({ action: "reviewRules", rules });
    const doubts = rules.length > 0 ? await review().catch(() => []) : [];
    return [
      ...doubts.map(([place, doubt]) => describeDoubt(doubt, rules[place] as NewRule)),
      ...(given.some(hasKeyLikeAnAddress) ? [KEY_LIKE_AN_ADDRESS] : []),
    ];
  }

  #inTurn<Result>(verb: string | undefined, work: () => Promise<Result>, noun = "rule"): Promise<Result> {
    if (this.#waiting >= MOST_WAITING)
      throw tooMany(`${MOST_WAITING} calls about rules are waiting. Await some first`);
    this.#waiting++;
    const result = this.#last.then(work).catch((error) => {
      if (!(error instanceof ActionFailed)) throw error;
      if (verb === undefined) throw unavailable(`The rules cannot be read. ${error.message}.`);
      const outcome = error.mayHaveRun
        ? `Redis did not confirm the change, so the ${noun} may or may not have been ${verb}. List the rules to see`
        : `The ${noun} was not ${verb}`;
      throw unavailable(`${outcome}. ${error.message}.`);
    });
    this.#last = result.catch(() => {}).then(() => this.#waiting--);
    return result;
  }
}
