// The calls that the page makes. Whoever gets here has passed the guards.
import { readWord, typedClient } from "../admin/clients.js";
import { closed, RateLimitError } from "../common/errors.js";
import { argument, choice, fields, flag, type Given, label, text, whole } from "../options/read.js";
import type { Handle } from "../store/store.js";
import { lookUp, reset } from "./clients.js";
import { figuresOf } from "./figures.js";
import type { Calls } from "./protocol.js";
import { Rejection } from "./rejection.js";
import { Reports } from "./reports.js";
import { matchReport, RuleIndex, shownRule } from "./rule-index.js";

type Output<Name extends keyof Calls> = Promise<Calls[Name]["output"]>;

const READS = ["overview", "lookUp"] as const;
const CHANGES = ["add", "lift", "reset"] as const;

const inputOf = <Name extends string>(input: unknown, ...names: Name[]): Record<Name, Given> =>
  fields(argument("", input), { names, example: `an object with ${names.join(", ")}` });
const nameIn = (given: Given): string | undefined => given.or(undefined, () => label(given, '"api"'));

export class Service {
  readonly #reports: Reports;

  constructor(
    private readonly store: Handle,
    private readonly readOnly: boolean,
  ) {
    this.#reports = new Reports(store.backend);
  }

  answer(body: unknown): Promise<unknown> {
    const { call, input } = inputOf(body, "call", "input");
    const name = choice(call, [...READS, ...CHANGES]);
    if (this.readOnly && !READS.some((read) => read === name))
      throw new Rejection(403, "This dashboard is read-only.");
    if (this.store.state === "closed") throw closed();
    return this[name](input.value);
  }

  private async overview(input: unknown): Output<"overview"> {
    const given = inputOf(input, "span", "limiter", "ruleFilter", "rulePage");
    const span = choice(given.span, ["15m", "1h", "2d"]);
    const limiter = given.limiter.or(undefined, (name) => text(name, '"api"'));
    const filter = given.ruleFilter.or("", (words) => text(words, '"scraper"')).trim();
    const page = given.rulePage.or(0, (number) => whole(number, 0));
    let problem: string | undefined;
    function note(error: unknown): undefined {
      if (!(error instanceof RateLimitError && error.code === "ERR_RATE_LIMIT_UNAVAILABLE")) throw error;
      problem ??= error.message;
    }
    const [report, rules] = await Promise.all([
      this.#reports.read(span).catch(note),
      this.store.backend.rules.list().catch(note),
    ]);
    const matches =
      report && rules?.length ? await matchReport(this.store.backend.rules, report).catch(note) : undefined;
    const index = new RuleIndex(rules ?? [], report, matches);
    return {
      figures: report && figuresOf(report, index, span, limiter),
      rules: rules && index.page(filter, page),
      problem,
    };
  }

  private async lookUp(input: unknown): Output<"lookUp"> {
    return lookUp(this.store.backend, readWord(inputOf(input, "client").client));
  }

  private async add(input: unknown): Output<"add"> {
    const names = ["type", "client", "everyone", "limiter", "tier", "max", "for", "note"] as const;
    const { client, everyone, ...rest } = inputOf(input, ...names);
    // A client that was left out by mistake must not make a rule for everyone.
    const whom = client.absent && everyone.or(false, flag) ? {} : { client: typedClient(client) };
    const options = Object.fromEntries(Object.entries(rest).map(([name, given]) => [name, given.value]));
    const { rule, replaced, warnings } = await this.store.backend.rules.add({ ...options, ...whom });
    return { rule: shownRule(rule), replaced: replaced && shownRule(replaced), warnings };
  }

  private async lift(input: unknown): Output<"lift"> {
    const rule = await this.store.backend.rules.remove(inputOf(input, "id").id.value);
    return { rule: rule && shownRule(rule) };
  }

  private async reset(input: unknown): Output<"reset"> {
    const { client, limiter, tier } = inputOf(input, "client", "limiter", "tier");
    return reset(this.store.backend, readWord(client), { limiter: nameIn(limiter), tier: nameIn(tier) });
  }
}
