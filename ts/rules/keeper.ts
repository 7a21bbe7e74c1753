// Adds, lists and removes a store's rules, for `store.rules`, the command line and the dashboard.
import { randomBytes } from "node:crypto";
import type { Known } from "../activity/report.js";
import { ActionFailed } from "../admin/actions.js";
import { RateLimitError, shown, unavailable, warnOnce } from "../errors.js";
import { native } from "../native.js";
import type { Rule } from "../types.js";
import type { RuleList } from "./lists.js";
import { MOST_RULES, readRule, readRuleId, ruleIn } from "./rule.js";

export interface Added {
  rule: Rule;
  replaced: Rule | undefined;
  /** Why it may not do what was meant. Each has gone to stderr too. */
  warnings: string[];
}

const MOST_WAITING = 2 * MOST_RULES;

const listed = (names: string[]): string => [...new Set(names)].sort().slice(0, 30).map(shown).join(", ");

/** `known` is what activity has seen. */
function doubtAbout({ type, limiter, tier }: Rule, known: Known[]): string | undefined {
  if (limiter === undefined) return undefined;
  const policies = known.filter((each) => each.limiter === limiter).map((each) => each.tiers);
  if (policies.length === 0) {
    const others =
      known.length > 0 ? `It has seen ${listed(known.map((each) => each.limiter))}` : "It has seen none yet";
    return `Activity has seen no limiter named ${shown(limiter)}. ${others}.`;
  }
  const fits = (tiers: string[]): boolean => (tier === undefined ? tiers.length === 1 : tiers.includes(tier));
  if (type !== "override" || (tier === undefined ? policies.every(fits) : policies.some(fits)))
    return undefined;
  const fault =
    tier === undefined
      ? "has several tiers, so an override must name one"
      : `has no tier named ${shown(tier)}`;
  return `The limiter ${shown(limiter)} ${fault}. Its tiers are ${listed(policies.flat())}.`;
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

  constructor(
    private readonly lines: RuleList,
    private readonly known: () => Promise<Known[]>,
  ) {}

  async add(given: unknown): Promise<Added> {
    const draft = readRule(given);
    return this.#inTurn("stored", async () => {
      const [line, old] = await this.lines.add(draft, randomBytes(6).toString("hex"));
      if (!line)
        throw tooMany(`There are ${MOST_RULES} rules, which is the most. Remove some, or ban a range`);
      const rule = ruleIn(line);
      const known = rule.limiter === undefined ? undefined : await this.known().catch(() => undefined);
      const doubts = [known && doubtAbout(rule, known), doubtAboutKey(Object(given).client)];
      const warnings = doubts
        .filter((doubt) => doubt !== undefined)
        .map((doubt) => `${doubt} The rule is stored.`);
      for (const warning of warnings) warnOnce("WARN_RATE_LIMIT_RULE_TARGET", warning, warning);
      return { rule, replaced: old ? ruleIn(old) : undefined, warnings };
    });
  }

  /** The rule that was removed. */
  async remove(given: unknown): Promise<Rule | undefined> {
    const id = readRuleId(given);
    const line = await this.#inTurn("removed", () => this.lines.remove(id));
    return line ? ruleIn(line) : undefined;
  }

  async list(): Promise<Rule[]> {
    return (await this.#inTurn(undefined, () => this.lines.lines())).map(ruleIn);
  }

  /** Resolves when every call so far has ended. */
  settled(): Promise<unknown> {
    return this.#last;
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
