// What is told to whoever watches: on diagnostics channels, and for outages on stderr too.
import { channel } from "node:diagnostics_channel";
import { report, warnOnce } from "./errors.js";
import type { OutageMessage } from "./types.js";

export const decisions = channel("cooper-rate-limit:decision");
const outages = channel("cooper-rate-limit:outage");

export type Fault = Omit<Extract<OutageMessage, { type: "down" }>, "type">;
export type StoreEvent = OutageMessage | ({ type: "key" } & Fault) | { type: "full"; maxKeys: number };

const CAUSES: Record<Fault["cause"], string> = {
  unreachable: "cannot be reached",
  timeout: "does not answer in time",
  dropped: "dropped the connection",
  password: "rejected the username or password",
  acl: "denied a command or a key by its ACL",
  certificate: "failed the TLS certificate check",
  refused: "refuses to count",
};

export function describeFault(fault: Fault): string {
  return `Redis at ${fault.server} ${CAUSES[fault.cause]} (${fault.detail.trim()})`;
}

export function announce(event: StoreEvent): void {
  if (event.type === "full") {
    report(
      "WARN_RATE_LIMIT_STORE_FULL",
      `The counters in memory have reached their limit of ${event.maxKeys} clients. To count newcomers, the store ` +
        "now forgets others early, those who have used the least first. Raise maxKeys, or count in Redis.",
    );
    return;
  }
  if (event.type === "key") {
    const message = `A key in Redis at ${event.server} cannot be counted in (${event.detail}).`;
    warnOnce("WARN_RATE_LIMIT_BAD_KEY", `${message} Its checks follow onStoreError.`, event.server);
    return;
  }
  if (event.type === "down") {
    report(
      "WARN_RATE_LIMIT_STORE_DOWN",
      `${describeFault(event)}. Checks follow onStoreError until it is back.`,
    );
  } else {
    const seconds = (event.downMs / 1000).toFixed(1);
    report("WARN_RATE_LIMIT_STORE_UP", `The outage of Redis at ${event.server} is over, after ${seconds} s.`);
  }
  outages.publish(event);
}
