// All that the handles of one store share: the engine's queue, the rules and the activity.

import { Actions } from "../admin/actions.js";
import { Recorder } from "../admin/activity/recorder.js";
import { type Report, readReport } from "../admin/activity/report.js";
import { RuleKeeper } from "../admin/rules/keeper.js";
import type { MemorySettings, RedisSettings } from "../options/store.js";
import { notCleared, Queue } from "../queue/queue.js";
import { LedgerLink } from "./ledger.js";

export class Backend {
  readonly queue: Queue;
  readonly rules: RuleKeeper;
  readonly actions: Actions;
  readonly ledger: LedgerLink | undefined;
  readonly #recorder: Recorder;

  constructor(
    memory: MemorySettings,
    readonly redis?: RedisSettings,
  ) {
    const queue = new Queue(memory, redis);
    this.queue = queue;
    this.actions = new Actions(queue);
    this.#recorder = new Recorder(queue, this.actions, redis?.activity === true);
    this.rules = new RuleKeeper(this.actions);
    this.ledger = memory.ledger && new LedgerLink(queue, memory.ledger);
    if (redis) queue.setUp((channel) => channel.shareRules(redis.rules));
    if (redis?.activity !== false) queue.setUp((channel) => channel.countActivity());
  }

  activity(options: unknown): Promise<Report> {
    return readReport(this.actions, options);
  }

  /** Resolves when this process's activity and its changes of rules have been sent. */
  async flush(): Promise<void> {
    await Promise.all([this.#recorder.flush(), this.rules.settled()]);
  }

  async clear(): Promise<void> {
    if (this.ledger) throw notCleared("It has a ledger, which would put its quotas back. Use reset");
    await this.queue.clear(() => this.#recorder.forget());
  }

  close(): void {
    this.#recorder.stop();
    this.ledger?.close();
    this.queue.close();
    this.actions.abandon();
  }
}
