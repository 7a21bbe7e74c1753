// All that the handles of one store share: the engine's queue, the rules and the activity.
import { type Archive, type Known, MemoryArchive, RedisArchive } from "./activity/archive.js";
import { Recorder } from "./activity/recorder.js";
import { type Report, readQuery, readReport } from "./activity/report.js";
import { Actions } from "./admin/actions.js";
import type { MemorySettings, RedisSettings } from "./options/store.js";
import { Queue } from "./queue.js";
import { RuleKeeper } from "./rules/keeper.js";
import { MemoryList, RedisList } from "./rules/lists.js";

export class Backend {
  readonly queue: Queue;
  readonly rules: RuleKeeper;
  readonly actions: Actions;
  readonly archive: Archive;
  readonly #recorder: Recorder;

  constructor(
    memory: MemorySettings,
    readonly redis?: RedisSettings,
  ) {
    const queue = new Queue(memory, redis);
    this.queue = queue;
    this.actions = new Actions(queue);
    this.archive = redis
      ? new RedisArchive(this.actions, redis.prefix)
      : new MemoryArchive(() => queue.now());
    this.#recorder = new Recorder(queue, this.archive, redis?.hashKeys);
    const list = redis
      ? new RedisList(queue, this.actions, redis.prefix, redis.rules)
      : new MemoryList(queue);
    this.rules = new RuleKeeper(list, () => this.known());
    if (redis?.activity !== false) queue.setUp((channel) => channel.countActivity());
  }

  /** The limiters that activity has seen, in this process too. */
  async known(): Promise<Known[]> {
    await this.#recorder.flush();
    return (await this.archive.index()).known;
  }

  async activity(options: unknown): Promise<Report> {
    const query = readQuery(options);
    await this.#recorder.flush();
    return readReport(this.archive, query);
  }

  /** Resolves when this process's activity and its changes of rules have been sent. */
  async flush(): Promise<void> {
    await Promise.all([this.#recorder.flush(), this.rules.settled()]);
  }

  async clear(): Promise<void> {
    await this.queue.clear(() => this.#recorder.forget());
  }

  close(): void {
    this.#recorder.stop();
    this.queue.close();
    this.actions.abandon();
  }
}
