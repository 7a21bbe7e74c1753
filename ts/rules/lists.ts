// Where rules are kept, as lines: in Redis, by src/store/redis/rules.lua, or in this process.
import { randomBytes } from "node:crypto";
import type { Actions } from "../admin/actions.js";
import { announce } from "../diagnostics.js";
import type { Queue } from "../queue.js";
import { type Draft, lineOf, MOST_RULES } from "./rule.js";

export interface RuleList {
  /** The new line, and the one that it replaced. Nothing if the list is full. */
  add(draft: Draft, id: string): Promise<(string | undefined)[]>;
  remove(id: string): Promise<string | undefined>;
  lines(): Promise<string[]>;
}

const endOf = (line: string): number => Number(line.split("\t", 3)[2]) || Number.POSITIVE_INFINITY;

export class RedisList implements RuleList {
  readonly #keys: [version: string, list: string];
  #isRemoving = false;

  constructor(
    private readonly queue: Queue,
    private readonly actions: Actions,
    prefix: string,
    isFollowed: boolean,
  ) {
    this.#keys = [`${prefix}:rules:{all}:version`, `${prefix}:rules:{all}:list`];
    if (isFollowed) queue.setUp((channel) => channel.followRules());
    queue.listeners.rulesGone = (event) => this.#isRemoving || announce(event);
  }

  add({ slot, lengthMs, json }: Draft, id: string): Promise<string[]> {
    return this.#change("add", [slot, id, String(lengthMs), json]);
  }

  async remove(id: string): Promise<string | undefined> {
    this.#isRemoving = true;
    const [line] = await this.#change("remove", [id]).finally(() => {
      this.#isRemoving = false;
    });
    return line;
  }

  async lines(): Promise<string[]> {
    const [head = "", ...lines] = await this.#run(["list"]);
    const now = Number.parseInt(head, 10);
    return lines.filter((line) => endOf(line) > now);
  }

  async #change(action: string, args: string[]): Promise<string[]> {
    const [, ...lines] = await this.#run([action, randomBytes(8).toString("hex"), ...args]);
    if (lines.length > 0) this.queue.use((channel) => channel.distrustRules());
    return lines;
  }

  async #run(args: string[]): Promise<string[]> {
    const reply = await this.actions.run("rules", this.#keys, args);
    return reply.toString().split("\n").filter(Boolean);
  }
}

export class MemoryList implements RuleList {
  /** By slot. */
  readonly #lines = new Map<string, string>();
  #firstEnd = Number.POSITIVE_INFINITY;

  constructor(private readonly queue: Queue) {}

  async add(draft: Draft, id: string): Promise<(string | undefined)[]> {
    const line = lineOf(draft, id, this.#prune());
    const replaced = this.#lines.get(draft.slot);
    if (!replaced && this.#lines.size >= MOST_RULES) return [];
    this.#change(line, replaced ? [replaced] : []);
    return [line, replaced];
  }

  async remove(id: string): Promise<string | undefined> {
    const line = (await this.lines()).find((line) => line.includes(`\t${id}\t`));
    if (line) this.#change(undefined, [line]);
    return line;
  }

  async lines(): Promise<string[]> {
    this.#prune();
    return [...this.#lines.values()];
  }

  /** It gives the time. */
  #prune(): number {
    const now = this.queue.now();
    if (now < this.#firstEnd) return now;
    this.#change(
      undefined,
      [...this.#lines.values()].filter((line) => endOf(line) <= now),
    );
    this.#firstEnd = Math.min(...[...this.#lines.values()].map(endOf));
    return now;
  }

  #change(added: string | undefined, removed: string[]): void {
    const slotOf = (line: string): string => line.slice(0, line.indexOf("\t"));
    for (const line of removed) this.#lines.delete(slotOf(line));
    if (added) {
      this.#lines.set(slotOf(added), added);
      this.#firstEnd = Math.min(this.#firstEnd, endOf(added));
    }
    this.queue.use((channel) => channel.changeRules(added, removed));
  }
}
