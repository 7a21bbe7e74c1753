// Adds, lists and removes a store's rules, for `store.rules`, the command line and the dashboard.

import { native } from "../../binary/native.js";
import { RateLimitError, shown, unavailable, warnOnce } from "../../common/errors.js";
import type { Rule } from "../../types.js";
import { ActionFailed, type Actions } from "../actions.js";
import { type ListedRule, MOST_RULES, type NewRule, readRule, readRuleId, ruleIn } from "./rule.js";

export interface Added {
  rule: Rule;
  replaced: Rule | undefined;
  /** Why it may not do what was meant. Each has gone to stderr too. */
  warnings: string[];
}

const MOST_WAITING = 2 * MOST_RULES;

/** `ClientRules` of src/admin/rules/review.rs, by each client's id. */
export type Matches = Record<string, { storedId: string; own: string[]; unrelated: string[] }>;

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

function doubtAboutKey(client: unknown): string | undefined {
  return typeof client === "string" && native.cleanAddress(client) !== null
    ? "Its client is a string, which is a key and not an address. For the address, write client: { ip }."
    : undefined;
}

export class RuleKeeper {
  /** Calls go one at a time, so that many of them keep their order, and none waits in Redis. */
  #last: Promise<unknown> = Promise.resolve();
  #waiting = 0;

  constructor(private readonly actions: Actions) {}

  async add(given: unknown): Promise<Added> {
    const draft = readRule(given);
    return this.#inTurn("stored", async () => {
      const added = await this.actions.perform<{ rule: ListedRule; replaced: ListedRule | null } | null>({
        action: "addRule",
        rule: draft,
      });
      if (!added)
        throw tooMany(`There are ${MOST_RULES} rules, which is the most. Remove some, or ban a range`);
      const rule = ruleIn(added.rule);
      const doubts = [
        await this.#doubtAbout(draft).catch(() => undefined),
        doubtAboutKey(Object(given).client),
      ];
      const warnings = doubts
        .filter((doubt) => doubt !== undefined)
        .map((doubt) => `${doubt} The rule is stored.`);
      for (const warning of warnings) warnOnce("WARN_RATE_LIMIT_RULE_TARGET", warning, warning);
      return { rule, replaced: added.replaced ? ruleIn(added.replaced) : undefined, warnings };
    });
  }

  /** The rule that was removed. */
  async remove(given: unknown): Promise<Rule | undefined> {
    const id = readRuleId(given);
    const rule = await this.#inTurn("removed", () =>
      this.actions.perform<ListedRule | null>({ action: "removeRule", id }),
    );
    return rule ? ruleIn(rule) : undefined;
  }

  /** All rules, or those that are about the client with this selector. */
  async list(about?: string): Promise<Rule[]> {
    return (
      await this.#inTurn(undefined, () => this.actions.perform<ListedRule[]>({ action: "listRules", about }))
    ).map(ruleIn);
  }

  /** `clients` and `causes` are ids from activity, of clients and of the rules that refused someone. */
  async match(clients: string[], causes: string[]): Promise<Matches> {
    return this.#inTurn(undefined, () => this.actions.perform({ action: "matchRules", clients, causes }));
  }

  /** Resolves when every call so far has ended. */
  settled(): Promise<unknown> {
    return this.#last;
  }

  async #doubtAbout(rule: NewRule): Promise<string | undefined> {
    if (rule.limiter === undefined) return undefined;
    const doubt = await this.actions.perform<Doubt | null>({ action: "reviewRule", rule });
    return doubt ? describeDoubt(doubt, rule) : undefined;
  }

  #inTurn<Result>(verb: string | undefined, work: () => Promise<Result>): Promise<Result> {
    if (this.#waiting >= MOST_WAITING)
      throw tooMany(`${MOST_WAITING} calls about rules are waiting. Await some first`);
    this.#waiting++;
    const result = this.#last.then(work).catch((error) => {
      if (!(error instanceof ActionFailed)) throw error;
      if (verb === undefined) throw unavailable(`The rules cannot be read. ${error.message}.`);
      const outcome = error.mayHaveRun
        ? `Redis did not confirm the change, so the rule may or may not have been ${verb}. List the rules to see`
        : `The rule was not ${verb}`;
      throw unavailable(`${outcome}. ${error.message}.`);
    });
    this.#last = result.catch(() => {}).then(() => this.#waiting--);
    return result;
  }
}

const tooMany = (message: string): Error => new RateLimitError("ERR_RATE_LIMIT_TOO_LARGE", `${message}.`);
