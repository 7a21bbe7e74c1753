// The rules in force, joined to the clients that activity names.
import type { Report } from "../activity/report.js";
import { readClient } from "../clients.js";
import { argument } from "../options/read.js";
import type { Rule } from "../types.js";
import type { RulePage, ShownRule } from "./protocol.js";

export const PAGE_SIZE = 25;

const clientOf = ({ client }: Rule): string | undefined => client && ("ip" in client ? client.ip : client.id);

export function shownRule(rule: Rule, label?: string): ShownRule {
  const { addedAt, endsAt } = rule;
  return {
    ...rule,
    client: clientOf(rule),
    label,
    addedAt: Number(addedAt),
    endsAt: endsAt && Number(endsAt),
  };
}

/** An id from activity, as a rule stores it. With `hashKeys: false` the two differ. */
export function storedId(id: string): string {
  if (!id.startsWith("=")) return id;
  return readClient(argument("client", { id })).id;
}

export class RuleIndex {
  readonly #byId = new Map<string, Rule>();
  readonly #byClient = new Map<string | undefined, Rule[]>();
  readonly #labels = new Map<string | undefined, string>();

  /** `rules` has the oldest first. */
  constructor(
    private readonly rules: Rule[],
    report: Report | undefined,
  ) {
    for (const rule of rules) {
      const others = this.#byClient.get(clientOf(rule)) ?? [];
      others.push(rule);
      this.#byClient.set(clientOf(rule), others);
      this.#byId.set(rule.id, rule);
    }
    for (const { busiest, mostRefused } of report?.limiters ?? []) {
      for (const { id, label } of [...busiest, ...mostRefused])
        if (label) this.#labels.set(storedId(id), label);
    }
  }

  withId(id: string): ShownRule | undefined {
    const rule = this.#byId.get(id);
    return rule && this.#shown(rule);
  }

  typesOn(id: string, limiter: string): string[] {
    const rules = this.#byClient.get(storedId(id)) ?? [];
    return [
      ...new Set(rules.filter((rule) => (rule.limiter ?? limiter) === limiter).map((rule) => rule.type)),
    ];
  }

  /** `filter` is a part of any field, or a whole key. A page past the end gives the last one. */
  page(filter: string, wanted: number): RulePage {
    const matching = filter === "" ? this.rules : this.#matching(filter);
    const page = Math.max(Math.min(wanted, Math.ceil(matching.length / PAGE_SIZE) - 1), 0);
    const rules = matching.toReversed().slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
    return {
      total: this.rules.length,
      matching: matching.length,
      page,
      pageSize: PAGE_SIZE,
      rules: rules.map((rule) => this.#shown(rule)),
    };
  }

  #matching(filter: string): Rule[] {
    const [part, digest] = [filter.toLowerCase(), storedId(`=${filter.replaceAll("%", "%25")}`)];
    return this.rules.filter((rule) => {
      const client = clientOf(rule);
      const fields = [rule.id, rule.type, client ?? "everyone", this.#labels.get(client)];
      const text = [...fields, rule.limiter, rule.tier, rule.note].join("\n");
      return client === digest || text.toLowerCase().includes(part);
    });
  }

  #shown(rule: Rule): ShownRule {
    return shownRule(rule, this.#labels.get(clientOf(rule)));
  }
}
