// The calls that the page makes. Whoever gets here has passed the guards.
import { readWord, typedClient } from "../admin/clients.js";
import { closed, isUnavailable } from "../common/errors.js";
import { argument, choice, fields, flag, type Given, label, text, whole } from "../options/read.js";
import type { Handle } from "../store/store.js";
import { Clients } from "./clients.js";
import { figuresOf } from "./figures.js";
import type { Calls, Span } from "./protocol.js";
import { Rejection } from "./rejection.js";
import { Reports } from "./reports.js";
import { clientOf, RuleIndex, shownChange, shownRule } from "./rule-index.js";

type Output<Name extends keyof Calls> = Promise<Calls[Name]["output"]>;
/** Only a change to a rule asks for its author. */
type Author = () => Promise<string | undefined>;

const READS = ["overview", "lookUp", "parts", "preview"] as const;
const CHANGES = ["add", "lift", "reset"] as const;
const RULE_FIELDS = ["type", "client", "everyone", "limiter", "tier", "max", "for", "note"] as const;

const inputOf = <Name extends string>(input: unknown, ...names: Name[]): Record<Name, Given> =>
  fields(argument("", input), { names, example: `an object with ${names.join(", ")}` });
const nameIn = (given: Given): string | undefined => given.or(undefined, () => label(given, '"api"'));
const spanIn = (given: Given): Span => choice(given, ["15m", "1h", "2d"]);
const pageIn = (given: Given): number => given.or(0, (number) => whole(number, 0));

/** A rule in the form that the API takes. */
function ruleIn({ client, everyone, ...rest }: Record<(typeof RULE_FIELDS)[number], Given>): object {
  // A client that was left out by mistake must not make a rule for everyone.
  const whom = client.absent && everyone.or(false, flag) ? {} : { client: typedClient(client) };
  return { ...Object.fromEntries(Object.entries(rest).map(([name, given]) => [name, given.value])), ...whom };
}

export class Service {
  readonly #reports: Reports;
  readonly #clients: Clients;

  constructor(
    private readonly store: Handle,
    private readonly readOnly: boolean,
  ) {
    this.#reports = new Reports(store.backend);
    this.#clients = new Clients(store.backend, this.#reports);
  }

  answer(body: unknown, author: Author): Promise<unknown> {
    const { call, input } = inputOf(body, "call", "input");
    const name = choice(call, [...READS, ...CHANGES]);
    if (this.readOnly && !READS.some((read) => read === name))
      throw new Rejection(403, "This dashboard is read-only.");
    if (this.store.state === "closed") throw closed();
    return this[name](input.value, author);
  }

  private async overview(input: unknown): Output<"overview"> {
    const given = inputOf(input, "span", "limiter", "ruleFilter", "rulePage", "historyPage");
    const span = spanIn(given.span);
    const limiter = given.limiter.or(undefined, (name) => text(name, '"api"'));
    const filter = given.ruleFilter.or("", (words) => text(words, '"scraper"')).trim();
    const [rulePage, historyPage] = [pageIn(given.rulePage), pageIn(given.historyPage)];
    let problem: string | undefined;
    const [reading, rules, history] = await Promise.all([
      // Rules can still be changed when only activity cannot be read.
      this.#reports.read(span).catch((error) => {
        if (!isUnavailable(error)) throw error;
        problem = error.message;
        return undefined;
      }),
      this.store.backend.rules.list(),
      this.store.backend.rules.history(),
    ]);
    const index = new RuleIndex(rules, reading ? [reading.report] : []);
    return {
      figures: reading && figuresOf(reading, index, span, limiter),
      problem,
      rules: index.page(filter, rulePage),
      history: index.historyPage(history, filter, historyPage),
      switchedOff: index.switchedOff(),
    };
  }

  private async lookUp(input: unknown): Output<"lookUp"> {
    const { client, span, ip, by } = inputOf(input, "client", "span", "ip", "by");
    return this.#clients.lookUp(client, span.or("15m", spanIn), { ip: ip.value, by: by.value });
  }

  private async parts(input: unknown): Output<"parts"> {
    return this.#clients.parts(readWord(inputOf(input, "client").client));
  }

  private async preview(input: unknown): Output<"preview"> {
    const { rule, standing, warnings } = await this.store.backend.rules.preview(
      ruleIn(inputOf(input, ...RULE_FIELDS)),
    );
    return { client: clientOf(rule), standing: standing ? shownRule(standing) : undefined, warnings };
  }

  private async add(input: unknown, author: Author): Output<"add"> {
    const { replaces, ...given } = inputOf(input, "replaces", ...RULE_FIELDS);
    const options = {
      author: await author(),
      ...(replaces.value !== undefined && { replaces: replaces.value }),
    };
    const { rule, replaced, warnings } = await this.store.backend.rules.add(ruleIn(given), options);
    return { rule: shownRule(rule), replaced: replaced && shownRule(replaced), warnings };
  }

  private async lift(input: unknown, author: Author): Output<"lift"> {
    const [{ rules }, id] = [this.store.backend, inputOf(input, "id").id.value];
    const rule = await rules.remove(id, { author: await author() });
    if (rule) return { rule: shownRule(rule) };
    const change = (await rules.history()).find((each) => each.action === "lifted" && each.rule.id === id);
    return { change: change && shownChange(change) };
  }

  private async reset(input: unknown): Output<"reset"> {
    const { client, limiter, tier } = inputOf(input, "client", "limiter", "tier");
    return this.#clients.reset(readWord(client), { limiter: nameIn(limiter), tier: nameIn(tier) });
  }
}
