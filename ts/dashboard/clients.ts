// One client, as the page shows it: what `explain` says, and what activity and the rules have of it.
import type { Report } from "../admin/activity/report.js";
import { type ReadClient, readWord } from "../admin/clients.js";
import { type Entry, type Filter, readCounters, resetCounters } from "../admin/counters.js";
import { explain, type FullExplanation } from "../admin/explain.js";
import { argument, type Given } from "../options/read.js";
import type { Backend } from "../store/backend.js";
import type { Blindness, Calls, ClientView, Count, Span, Verdict } from "./protocol.js";
import type { Reports } from "./reports.js";
import {
  CHANGES_A_PAGE,
  clientOf,
  clientsIn,
  keySelector,
  listedId,
  RULES_A_PAGE,
  RuleIndex,
} from "./rule-index.js";

const MOST_NAMESAKES = 10;
/** The report of two days gives a look-up only names, so it may be this old. */
const NAMES_REST_MS = 60_000;

function countsOf({ limiter, client, lockedMs, tiers, headings }: Entry): Count[] {
  const [, part] = client.split(" ");
  const counts = tiers.flatMap(({ used }, place) => {
    const tier = headings[place];
    return tier && used > 0 ? [{ limiter, tier, ...(part && { part }), used }] : [];
  });
  return lockedMs > 0 ? [...counts, { limiter, tier: "lockout", used: 0 }] : counts;
}

function verdictOf(explanation: FullExplanation, index: RuleIndex): Verdict {
  const { limiter, allowed, refusedBy, lockedUntil, lockStep, missingParts, shadow, fullTiers } = explanation;
  return {
    limiter,
    allowed,
    refusedBy: refusedBy ? index.cause(refusedBy) : undefined,
    lockedUntil: lockedUntil && Number(lockedUntil),
    lockStep,
    rules: explanation.rules.map(index.shown),
    tiers: explanation.tiers.map(({ name, used, limit, resetsAt, reserved }) => ({
      name,
      used,
      limit,
      resetsAt: resetsAt && Number(resetsAt),
      isPeriod: reserved !== undefined,
      isFull: fullTiers.includes(name),
    })),
    missingParts,
    shadow,
  };
}

const usedBy = ({ tiers }: FullExplanation): number => Math.max(0, ...tiers.map((tier) => tier.used));
const refuses = ({ allowed, shadow }: FullExplanation): number => Number(allowed === false && !shadow);

/** Those whose label is the text come before those whose label only holds it. */
function labelled(text: string, reports: Report[]): ClientView["namesakes"] {
  const part = text.trim().toLowerCase();
  const labels = new Map(
    reports.flatMap(clientsIn).flatMap(({ id, label }) => (label ? [[id, label] as const] : [])),
  );
  return [...labels]
    .filter(([, label]) => part !== "" && label.toLowerCase().includes(part))
    .map(([id, label]) => ({ id, label }))
    .sort((a, b) => a.label.length - b.label.length);
}

export class Clients {
  constructor(
    private readonly backend: Backend,
    private readonly reports: Reports,
  ) {}

  async lookUp(word: Given, span: Span, question: { ip: unknown; by: unknown }): Promise<ClientView> {
    const reports = await this.#reportsOf(span);
    const namesakes = labelled(String(word.value), reports);
    let client: ReadClient;
    try {
      client = readWord(word);
    } catch (error) {
      // A label may look like a broken address or id.
      if (namesakes.length === 0) throw error;
      client = readWord(argument("client", keySelector(String(word.value))));
    }
    const [{ selector, explanations, blindness }, allRules, rules, history] = await Promise.all([
      this.#explain(client, reports, question),
      this.backend.rules.list(),
      this.backend.rules.list(client.selector),
      this.backend.rules.history(),
    ]);
    const index = new RuleIndex(allRules, reports);
    const counted = client.isAddress ? explanations.map((each) => each.client) : [];
    const [id = client.id] = counted;
    const isOwn = (each: { id: string }): boolean => [id, ...counted].includes(listedId(each.id));
    const places = reports.flatMap(clientsIn).filter(isOwn);
    const refusals = reports[1].limiters.flatMap(({ limiter, mostRefused }) => {
      const last = mostRefused.find(isOwn)?.lastRefusal;
      return last ? [{ limiter, ...index.refusal(last) }] : [];
    });
    const refusedAt = ({ limiter }: FullExplanation): number =>
      refusals.find((each) => each.limiter === limiter)?.at ?? 0;
    explanations.sort((a, b) => refuses(b) - refuses(a) || refusedAt(b) - refusedAt(a));
    return {
      id,
      selector: client.isAddress ? id : selector,
      label: places.findLast((each) => each.label)?.label,
      isAddress: client.isAddress,
      isRange: client.isAddress && explanations.length === 0 && id.includes("/"),
      isSeen:
        places.length > 0 ||
        explanations.some((each) => usedBy(each) > 0 || each.lockedUntil || each.lockStep),
      blindness,
      namesakes: namesakes.filter((each) => !isOwn(each)).slice(0, MOST_NAMESAKES),
      verdicts: explanations.map((each) => verdictOf(each, index)),
      refusals: refusals.sort((a, b) => b.at - a.at),
      rules: rules.slice(-RULES_A_PAGE).reverse().map(index.shown),
      ruleCount: rules.length,
      history: history
        .filter(({ rule }) => clientOf(rule) === id)
        .slice(0, CHANGES_A_PAGE)
        .map(index.change),
    };
  }

  async parts({ selector }: ReadClient): Promise<Calls["parts"]["output"]> {
    const { entries, unread } = await readCounters(this.backend.actions, { client: selector });
    return { parts: entries.flatMap(countsOf).filter((count) => count.part), unread };
  }

  async reset(client: ReadClient, filter: Filter): Promise<Calls["reset"]["output"]> {
    const { selector, blindness } = await this.#explain(client, await this.#reportsOf("15m"), {});
    const { entries, unread, periodsLeft } = await resetCounters(
      this.backend.actions,
      { client: selector },
      filter,
    );
    return { cleared: entries.flatMap(countsOf), unread, periodsLeft, blindness };
  }

  /** The report of two days, and then the span's, which is newer. */
  async #reportsOf(span: Span): Promise<[Report, Report]> {
    const [long, recent] = await Promise.all([
      this.reports.read("2d", NAMES_REST_MS),
      this.reports.read(span),
    ]);
    return [long.report, recent.report];
  }

  /** A digest finds no counter that is stored under the key's text, unless activity has that text. */
  async #explain(client: ReadClient, reports: [Report, Report], question: object) {
    const isDigest = (id: string): boolean => id.startsWith("#");
    const hasText = ({ id }: { id: string }): boolean => !isDigest(id) && listedId(id) === client.id;
    const inActivity = isDigest(client.selector) ? reports.flatMap(clientsIn).find(hasText) : undefined;
    const selector = inActivity?.id ?? client.selector;
    const { known } = reports[1];
    const unreached = isDigest(selector)
      ? known.filter((each) => !each.hashKeys).map((each) => each.limiter)
      : [];
    const explanations = (await explain(this.backend.actions, { id: selector }, question))
      .filter(({ limiter }) => !unreached.includes(limiter))
      .sort((a, b) => refuses(b) - refuses(a) || usedBy(b) - usedBy(a));
    let blindness: Blindness | undefined;
    if (explanations.length === 0 && known.length === 0) blindness = "noLimiters";
    else if (unreached.length > 0 || (explanations.length === 0 && isDigest(selector)))
      blindness = "needsKey";
    return { selector, explanations, blindness };
  }
}
