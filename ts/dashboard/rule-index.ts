// Pages the rules and their history, and shows them with the labels that activity has for their clients.
import type { Report, SeenClient } from "../admin/activity/report.js";
import { readClient } from "../admin/clients.js";
import { argument } from "../options/read.js";
import type { RefusedBy, Rule, RuleChange } from "../types.js";
import type { Cause, Page, Refusal, ShownChange, ShownRule } from "./protocol.js";

export const RULES_A_PAGE = 25;
export const CHANGES_A_PAGE = 10;

export const clientOf = ({ client }: Rule): string | undefined =>
  client && ("ip" in client ? client.ip : client.id);

/** A client as a rule lists it. With `hashKeys: false`, activity has a key's text where a rule has its digest. */
export const listedId = (id: string): string =>
  id.startsWith("=") ? readClient(argument("client", { id })).id : id;

export const keySelector = (key: string): string => `=${key.replaceAll("%", "%25")}`;

export const clientsIn = (report: Report): SeenClient[] =>
  report.limiters.flatMap(({ busiest, mostRefused }) => [...busiest, ...mostRefused]);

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

export function shownChange({ at, author, action, rule }: RuleChange, label?: string): ShownChange {
  return { at: Number(at), author: author ?? undefined, action, rule: shownRule(rule, label) };
}

/** A page past the end gives the last one. */
function pageOf<Row>(all: Row[], matching: Row[], wanted: number, pageSize: number): Page<Row> {
  const page = Math.max(Math.min(wanted, Math.ceil(matching.length / pageSize) - 1), 0);
  const rows = matching.slice(page * pageSize, (page + 1) * pageSize);
  return { total: all.length, matching: matching.length, page, pageSize, rows };
}

export class RuleIndex {
  readonly #byId = new Map<string, Rule>();
  readonly #byClient = new Map<string | undefined, Rule[]>();
  readonly #labels = new Map<string | undefined, string>();

  /** `rules` has the oldest first. */
  constructor(
    private readonly rules: Rule[],
    reports: Report[],
  ) {
    for (const rule of rules) {
      this.#byId.set(rule.id, rule);
      this.#byClient.set(clientOf(rule), [...(this.#byClient.get(clientOf(rule)) ?? []), rule]);
    }
    for (const { id, label } of reports.flatMap(clientsIn)) if (label) this.#labels.set(listedId(id), label);
  }

  shown = (rule: Rule): ShownRule => shownRule(rule, this.#labels.get(clientOf(rule)));
  change = (change: RuleChange): ShownChange => shownChange(change, this.#labels.get(clientOf(change.rule)));

  cause({ cause, tier, rule: id = "" }: RefusedBy): Cause {
    const rule = this.#byId.get(id);
    return { cause, tier, rule: rule && this.shown(rule) };
  }

  refusal({ at, refusedBy }: NonNullable<SeenClient["lastRefusal"]>): Refusal {
    return { ...this.cause(refusedBy), at: Number(at) };
  }

  typesOn(id: string, limiter: string): string[] {
    const rules = this.#byClient.get(listedId(id)) ?? [];
    return [
      ...new Set(rules.filter((rule) => (rule.limiter ?? limiter) === limiter).map((rule) => rule.type)),
    ];
  }

  switchedOff(): ShownRule[] {
    return (this.#byClient.get(undefined) ?? []).filter((rule) => rule.type === "exempt").map(this.shown);
  }

  page(filter: string, wanted: number): Page<ShownRule> {
    const page = pageOf(this.rules, this.rules.filter(this.#matcher(filter)).reverse(), wanted, RULES_A_PAGE);
    return { ...page, rows: page.rows.map(this.shown) };
  }

  historyPage(history: RuleChange[], filter: string, wanted: number): Page<ShownChange> {
    const matches = this.#matcher(filter);
    const matching = history.filter(({ rule, author }) => matches({ ...rule, ...(author && { author }) }));
    const page = pageOf(history, matching, wanted, CHANGES_A_PAGE);
    return { ...page, rows: page.rows.map(this.change) };
  }

  /** `filter` is a part of any field, or a whole key. */
  #matcher(filter: string): (rule: Rule) => boolean {
    if (filter === "") return () => true;
    const [part, digest] = [filter.toLowerCase(), listedId(keySelector(filter))];
    return (rule) => {
      const client = clientOf(rule);
      const fields = [rule.id, rule.type, client ?? "everyone", this.#labels.get(client)];
      const text = [...fields, rule.limiter, rule.tier, rule.note, rule.author].join("\n");
      return client === digest || text.toLowerCase().includes(part);
    };
  }
}
