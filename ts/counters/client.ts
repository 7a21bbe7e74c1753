// One client's counters and rules under every limiter that activity has seen. Any store will do, and any ACL.
import type { Known } from "../activity/report.js";
import { ActionFailed, fewAtOnce } from "../admin/actions.js";
import { readClient } from "../clients.js";
import { unavailable } from "../errors.js";
import { displayName } from "../name.js";
import { native } from "../native.js";
import { argument } from "../options/read.js";
import type { Policy } from "../policy.js";
import { Form } from "../request.js";
import type { Handle } from "../store.js";
import type { Rule, RuleClient } from "../types.js";
import { CounterReader, type Entry, type Owner, tierOf } from "./reader.js";

type Whom = { key: string; range?: undefined } | { key?: undefined; range: string };

export interface TierRow {
  limiter: string;
  /** Its name, or else its label. */
  tier: string;
  /** Such as `user:#ba78…`, for a tier with `per`. */
  part?: string;
  isPeriod: boolean;
  used: number;
  resetMs: number;
  lockedMs: number;
}

export interface ClientReport {
  /** As a rule takes it. */
  client: { ip: string } | { id: string };
  /** A range has no counters. */
  isRange: boolean;
  tiers: TierRow[];
  /** Periods and parts are found by a scan, which needs `+scan` and a store in Redis. These could not be. */
  unread: { limiter: string; tier: string }[];
  /** Those that name the client, a range that it is in, or everyone. */
  rules: Rule[];
}

/** A scan looks at a thousand keys a page. */
const MOST_PAGES = 5000;

export class ClientCounters {
  readonly #whom: Whom;
  /** The key itself, where that is known. */
  #text: string | undefined;
  readonly #reader: CounterReader;

  constructor(
    private readonly store: Handle,
    client: RuleClient,
  ) {
    const { selector, id, isAddress } = readClient(argument("client", client));
    this.#whom = isAddress ? { range: id } : { key: id };
    this.#text = selector.startsWith("=") ? decodeURIComponent(selector.slice(1)) : undefined;
    this.#reader = new CounterReader(store);
  }

  async report(): Promise<ClientReport> {
    const { key, range } = this.#whom;
    const [{ owners, unread }, rules] = await Promise.all([this.#find(), this.store.backend.rules.list()]);
    const entries = await fewAtOnce(owners, (owner) => this.#reader.entry(owner));
    return {
      client: range === undefined ? { id: key } : { ip: range },
      isRange: owners.length === 0 && Boolean(range?.includes("/")),
      tiers: entries.flatMap(rowsOf),
      unread,
      rules: rules.filter((rule) => this.#isAbout(rule)),
    };
  }

  /** As the command line's `reset`: it leaves periods, unless `tier` names one. It gives what was cleared. */
  async reset(only: { limiter?: string | undefined; tier?: string | undefined }): Promise<TierRow[]> {
    const isChosen = (owner: Owner): boolean =>
      displayName(owner.name) === (only.limiter ?? displayName(owner.name)) &&
      (only.tier === undefined ? !owner.period : tierOf(owner)?.name === only.tier);
    const owners = (await this.#find()).owners.filter(isChosen);
    const entries = await fewAtOnce(owners, (owner) => this.#reader.entry(owner));
    await fewAtOnce<Owner, unknown>(owners, (owner) =>
      owner.period
        ? this.#run(owner.client, [owner.period.key], ["delete"]).catch(rethrow)
        : this.#reader.reset(owner),
    );
    return entries.flatMap(rowsOf).filter((row) => row.used > 0 || row.lockedMs > 0);
  }

  #isAbout({ client }: Rule): boolean {
    if (client === undefined || "id" in client) return (client?.id ?? this.#whom.key) === this.#whom.key;
    const first = (range: string): string => range.replace(/\/.*/, "");
    const holds = (outer: string, inner: string): boolean =>
      "id" in native.readClient("ip", outer) && new native.Ranges([outer]).contains(first(inner));
    const { range } = this.#whom;
    return range !== undefined && (holds(client.ip, range) || holds(range, client.ip));
  }

  async #find(): Promise<{ owners: Owner[]; unread: ClientReport["unread"] }> {
    const [owners, unread] = [new Map<string, Owner>(), [] as ClientReport["unread"]];
    const scans = new Map<string, Owner[] | undefined>();
    const add = (owner: Owner): unknown => owners.set(owner.period?.key ?? JSON.stringify(owner), owner);
    const { actions, redis } = this.store.backend;
    if (this.#text === undefined && this.#whom.key && !redis) {
      const key = await actions.perform<number[] | null>({ action: "keyOf", id: this.#whom.key });
      if (key) this.#text = Buffer.from(key).toString();
    }
    for (const known of await this.store.backend.known().catch(rethrow)) {
      const policy: Policy | null = JSON.parse(native.parsePolicy(known.policy) ?? "null");
      const whose = policy && this.#whose(known);
      if (!policy || !whose) continue;
      const owner = { ...whose, name: known.name, policy, part: null, period: null };
      const hidden = policy.tiers.filter((tier) => tier.period ?? tier.per);
      const direct = policy.tiers.filter((tier) => !hidden.includes(tier));
      if (direct.some((tier) => !tier.name) || policy.lockout !== null) add(owner);
      for (const tier of direct.filter((tier) => tier.name))
        add({ ...owner, policy: { tiers: [tier], lockout: null } });
      if (hidden.length === 0) continue;
      if (!scans.has(whose.client)) scans.set(whose.client, await this.#scan(whose.client));
      const found = scans.get(whose.client);
      const labels = native.policyLabels(JSON.stringify({ tiers: hidden })).slice(1);
      if (found) found.forEach(add);
      else
        unread.push(
          ...hidden.map((tier, place) => ({
            limiter: known.limiter,
            tier: tier.name ?? String(labels[place]),
          })),
        );
    }
    return { owners: [...owners.values()], unread };
  }

  /** How the client stands in this limiter's keys, if it can. */
  #whose({ ipv6Subnet, hashKeys }: Known): Pick<Owner, "client" | "inMemory"> | undefined {
    const { key, range } = this.#whom;
    const isInMemory = this.store.backend.redis === undefined;
    if (range !== undefined || key === "unknown") {
      const [address = "", length] = range?.split("/") ?? [];
      const client = native.storedAddress(address, ipv6Subnet);
      if (length !== undefined && client !== range) return undefined;
      return { client, inMemory: isInMemory ? { form: Form.address, key: address, ipv6Subnet } : undefined };
    }
    if (this.#text === undefined) return isInMemory ? undefined : { client: key };
    const client = String(native.storedForms(this.#text)[hashKeys ? 0 : 1]);
    return { client, inMemory: isInMemory ? { form: Form.text, key: this.#text, ipv6Subnet } : undefined };
  }

  /** Its periods and parts. `undefined` if they cannot be looked for. */
  async #scan(client: string): Promise<Owner[] | undefined> {
    const prefix = this.store.backend.redis?.prefix;
    if (prefix === undefined) return undefined;
    const [found, pattern] = [[] as Owner[], `${`${prefix}:{${client}}:`.replace(/[^\w]/gu, "\\$&")}*`];
    const number = (text = ""): number | undefined => (text === "" ? undefined : Number(text));
    for (let cursor = "0", page = 0; page < MOST_PAGES; page++) {
      const reply = await this.#run(client, [], ["scan", cursor, pattern]).catch((error) =>
        error.fault ? undefined : rethrow(error),
      );
      if (reply === undefined) return undefined;
      const [next = "0", ...lines] = reply.toString().split("\n");
      for (const [count, ttl, key = ""] of lines.map((line) => line.split("\t"))) {
        const owner: Owner | null = JSON.parse(native.describeKey(key, prefix, number(count), number(ttl)));
        if (owner && (owner.period ?? owner.part)) found.push(owner);
      }
      if (next === "0") return found;
      cursor = next;
    }
    return undefined;
  }

  #run(client: string, keys: string[], args: string[]): Promise<Buffer> {
    const { actions, redis } = this.store.backend;
    return actions.run("client", [`${redis?.prefix}:{${client}}`, ...keys], args);
  }
}

function rethrow(error: unknown): never {
  throw error instanceof ActionFailed ? unavailable(`${error.message}.`) : error;
}

function rowsOf({ limiter, client, lockedMs, tiers, headings }: Entry): TierRow[] {
  const [, part] = client.split(" ");
  const rows = tiers.flatMap(({ used, resetMs: wholeInMs, period, algorithm }, place) => {
    // Nobody knows when a hold will end.
    const resetMs = algorithm === "concurrent" ? 0 : wholeInMs;
    const tier = headings[place];
    return tier
      ? [{ limiter, tier, ...(part && { part }), isPeriod: Boolean(period), used, resetMs, lockedMs }]
      : [];
  });
  const lock = { limiter, tier: "lock", isPeriod: false, used: 0, resetMs: 0, lockedMs };
  return rows.length === 0 && lockedMs > 0 ? [lock] : rows;
}
