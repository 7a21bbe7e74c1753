// Calls the user's password function: when Rust opens a connection, and now and then for those that are open.
import { clearInterval, setInterval } from "node:timers";
import { kindOf, reasonOf, warnOnce } from "./errors.js";

export type PasswordFunction = () => unknown;

/** Token libraries hand out a cached token until 2 to 5 minutes before it ends, so it must be asked for more often. */
const RENEW_EVERY_MS = 60_000;

export class PasswordSource {
  readonly #timer: NodeJS.Timeout;

  /** `give` says whether a connection was waiting, which then reports a failure as an outage. */
  constructor(
    private readonly from: PasswordFunction,
    private readonly give: (text: string, failed: boolean) => boolean,
  ) {
    this.#timer = setInterval(() => void this.ask(), RENEW_EVERY_MS).unref();
  }

  /** It never rejects. */
  async ask(): Promise<void> {
    let failure: string;
    try {
      const password = await this.from.call(undefined);
      if (typeof password === "string" && password !== "") return void this.give(password, false);
      failure = `returned ${password === "" ? "an empty string" : `${kindOf(password)}, not a string`}`;
    } catch (error) {
      failure = `failed: ${reasonOf(error)}`;
    }
    if (this.give(failure, true)) return;
    warnOnce(
      "WARN_RATE_LIMIT_HOOK_FAILED",
      `The login to Redis was not renewed, since the password function ${failure}`,
      "password",
    );
  }

  stop(): void {
    clearInterval(this.#timer);
  }
}
