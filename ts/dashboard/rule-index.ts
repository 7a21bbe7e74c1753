// Pages the rules, and shows them with the labels that activity has for their clients.
import type { Report } from "../admin/activity/report.js";
import { readClient } from "../admin/clients.js";
import type { Matches, RuleKeeper } from "../admin/rules/keeper.js";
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

const clientsIn = (report: Report | undefined) =>
  (report?.limiters ?? []).flatMap(({ busiest, mostRefused }) => [...busiest, ...mostRefused]);

/** Asks which rules are about the clients of the report. */
export function matchReport(keeper: RuleKeeper, report: Report): Promise<Matches> {
  const causes = report.limiters.flatMap(({ refusedBy }) => refusedBy.flatMap(({ rule }) => rule ?? []));
  return keeper.match(
    clientsIn(report).map(({ id }) => id),
    causes,
  );
}

export class RuleIndex {
  readonly #byId = new Map<string, Rule>();
  readonly #labels = new Map<string | undefined, string>();

  /** `rules` has the oldest first. */
  constructor(
    private readonly rules: Rule[],
    report: Report | undefined,
    private readonly matches: Matches = {},
  ) {
    for (const rule of rules) this.#byId.set(rule.id, rule);
    for (const { id, label } of clientsIn(report))
      if (label) this.#labels.set(matches[id]?.storedId ?? id, label);
  }

  /** False if the rule is about someone else. */
  mayHaveMet(ruleId: string, client: string): boolean {
    return !this.matches[client]?.unrelated.includes(ruleId);
  }

  withId(id: string): ShownRule | undefined {
    const rule = this.#byId.get(id);
    return rule && this.#shown(rule);
  }

  typesOn(id: string, limiter: string): string[] {
    const rules = (this.matches[id]?.own ?? []).flatMap((ruleId) => this.#byId.get(ruleId) ?? []);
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
    const part = filter.toLowerCase();
    const digest = readClient(argument("filter", { id: `=${filter.replaceAll("%", "%25")}` })).id;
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
