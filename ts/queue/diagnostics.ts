// What is reported to whoever watches: on diagnostics channels, and for outages on stderr too.
import { channel } from "node:diagnostics_channel";
import { native } from "../binary/native.js";
import { reasonOf, report, shown, warnOnce } from "../common/errors.js";
import { displayName, type Name } from "../common/name.js";
import type { OutageMessage } from "../types.js";

export const decisions = channel("cooper-rate-limit:decision");
const outages = channel("cooper-rate-limit:outage");

export type Fault = Omit<Extract<OutageMessage, { type: "down" }>, "type">;
export type StoreEvent =
  | OutageMessage
  | ({ type: "key" } & Fault)
  | { type: "late"; server: string; timeoutMs: number }
  | { type: "full"; maxKeys: number }
  | { type: "lapsed"; limiter: Name }
  | { type: "lost"; charged: number; refunded: number }
  | { type: "countsLost"; accounts: number; units: number }
  | DataLost
  | LedgerEvent
  | RuleEvent;

type LedgerEvent =
  | { type: "ledgerFull"; entries: number }
  | { type: "ledgerDropped"; charged: number; refunded: number }
  | { type: "ledgerBypassed" }
  | { type: "ledgerWentBack"; writes: number };

type RuleEvent =
  | { type: "rulesUnread"; fault: Fault | null }
  | { type: "rulesUnknown"; count: number }
  | { type: "overrideUnusable"; rule: string; limiter: Name; problem: "tier" | "max" };

interface DataLost {
  type: "dataLost";
  rules: number;
  lifts: number;
  repair: "done" | "pending" | "tooOld" | "noCopy";
}

const CAUSES: Record<Fault["cause"], string> = {
  unreachable: "cannot be reached",
  timeout: "does not answer in time",
  dropped: "dropped the connection",
  password: "rejected the username or password",
  acl: "denied a command or a key by its ACL",
  certificate: "failed the TLS certificate check",
  refused: "refuses to count",
};

/** By words of rustls's error. The last is for any other. */
const CERTIFICATE_REMEDIES: [RegExp, string][] = [
  [/fatal alert/, "Redis wants a client certificate that it trusts: set tls.cert and tls.key"],
  [/not valid for name|NotValidForName/, "Set tls.servername to a name that the certificate has"],
  [
    /[Ee]xpired|not valid yet/,
    "Renew the certificate, or turn the check off with tls.rejectUnauthorized: false",
  ],
  [/^/, "Give its CA as tls.ca, or turn the check off with tls.rejectUnauthorized: false"],
];

export function describeFault({ server, cause, detail }: Fault): string {
  const what = detail.startsWith("the password function") ? "cannot be logged in to" : CAUSES[cause];
  const remedy = cause === "certificate" && CERTIFICATE_REMEDIES.find(([words]) => words.test(detail));
  return `Redis at ${server} ${what} (${detail.trim()})${remedy ? `. ${remedy[1]}` : ""}`;
}

/** The fault that a native call has thrown as JSON. Any other error is thrown on. */
export function faultIn(error: unknown): Fault {
  if (!reasonOf(error).startsWith("{")) throw error;
  return JSON.parse(reasonOf(error));
}

const rulesText = (count: number): string => (count === 1 ? "1 rule" : `${count} rules`);

function announceLoss({ rules, lifts, repair }: DataLost): void {
  const parts = [rules > 0 && rulesText(rules), lifts > 0 && `the lift of ${rulesText(lifts)}`];
  const lost = `Redis has lost ${parts.filter(Boolean).join(" and ") || "its rules"}.`;
  const outcome = {
    done: "This process has put that back from its copy.",
    pending: "This process keeps to its copy, and will put that back when Redis takes writes.",
    tooOld:
      "This process's copy is over an hour old, so it puts nothing back. List the rules to see what is left.",
    noCopy: "This process has no copy. Any running process that has one will put it back.",
  }[repair];
  const message = `${lost} ${outcome}`;
  if (repair === "pending") warnOnce("WARN_RATE_LIMIT_DATA_LOST", message, message);
  else report("WARN_RATE_LIMIT_DATA_LOST", message);
}

function announceOfRules(event: RuleEvent): void {
  if (event.type === "rulesUnread") {
    const cause = event.fault
      ? describeFault(event.fault)
      : "Their list takes longer than timeout. Raise that, or lift some";
    warnOnce(
      "WARN_RATE_LIMIT_RULES_UNREAD",
      `The rules cannot be read, so the last copy stays in force. ${cause}.`,
    );
  } else if (event.type === "rulesUnknown") {
    const message = `This process passes over ${rulesText(event.count)} that it cannot use, perhaps from a later release.`;
    warnOnce("WARN_RATE_LIMIT_RULE_UNUSABLE", `${message} The others hold.`);
  } else {
    const limiter = shown(displayName(event.limiter));
    const fault = {
      tier: `does not name one tier of the limiter ${limiter}, as it is set up here, and so is passed over here`,
      max: `has a larger max than the limiter ${limiter} takes, and is cut to ${native.LARGEST_LOG}`,
    }[event.problem];
    warnOnce("WARN_RATE_LIMIT_RULE_UNUSABLE", `The override ${event.rule} ${fault}.`, fault);
  }
}

const isOfLedger = (event: StoreEvent): event is LedgerEvent => event.type.startsWith("ledger");

function announceOfLedger(event: LedgerEvent): void {
  if (event.type === "ledgerWentBack") {
    const cause = "as after a failover or a restored backup. Invoices will lack what those charged";
    report(
      "WARN_RATE_LIMIT_DATA_LOST",
      `The ledger has lost ${event.writes} writes of this process, ${cause}.`,
    );
  } else if (event.type === "ledgerBypassed") {
    warnOnce(
      "WARN_RATE_LIMIT_CHARGES_LOST",
      "A process that has no ledger has charged a quota since Redis lost its count, so invoices lack those charges. " +
        "Give the ledger to every process.",
    );
  } else if (event.type === "ledgerFull") {
    const message = `${event.entries} totals and jobs wait for the ledger, which is the most that a process keeps.`;
    report(
      "WARN_RATE_LIMIT_CHARGES_LOST",
      `${message} Further ones are dropped until it takes writes again.`,
    );
  } else {
    const refunds = event.refunded > 0 ? `, and refunds of ${event.refunded} units,` : "";
    report(
      "WARN_RATE_LIMIT_CHARGES_LOST",
      `Quota charges of ${event.charged} units${refunds} were dropped before the ledger confirmed them, so invoices ` +
        "may lack them. If you have your own records, correct the counts with restore.",
    );
  }
}

export function announce(event: StoreEvent): void {
  if (isOfLedger(event)) {
    announceOfLedger(event);
    return;
  }
  if (event.type === "dataLost") {
    announceLoss(event);
    return;
  }
  if (event.type === "rulesUnread" || event.type === "rulesUnknown" || event.type === "overrideUnusable") {
    announceOfRules(event);
    return;
  }
  if (event.type === "full") {
    report(
      "WARN_RATE_LIMIT_STORE_FULL",
      `The counters in memory have reached their limit of ${event.maxKeys} clients. To count newcomers, the store ` +
        "now forgets others early, those who have used the least first. Raise maxKeys, or count in Redis.",
    );
    return;
  }
  if (event.type === "lapsed") {
    const name = displayName(event.limiter);
    warnOnce(
      "WARN_RATE_LIMIT_HOLD_LOST",
      `A hold of the limiter ${shown(name)} lapsed while its work went on, so more than concurrent may have run. ` +
        "This process was stalled or cut off for longer than ttl, or Redis lost its data. If it was a stall, raise ttl.",
      name,
    );
    return;
  }
  if (event.type === "lost") {
    const refunds = event.refunded > 0 ? `, and refunds of ${event.refunded} units,` : "";
    report(
      "WARN_RATE_LIMIT_CHARGES_LOST",
      `Quota charges of ${event.charged} units${refunds} from an outage may never have reached Redis. ` +
        "They will not be sent again. If you have your own records, correct the counts with restore.",
    );
    return;
  }
  if (event.type === "countsLost") {
    const quotas = event.accounts === 1 ? "1 quota" : `${event.accounts} quotas`;
    report(
      "WARN_RATE_LIMIT_DATA_LOST",
      `Redis has lost the count of ${quotas}, as after an eviction, a restart or a failover. This process puts back ` +
        `the ${event.units} units that it remembers. A count that no running process remembers stays lost.`,
    );
    return;
  }
  if (event.type === "key") {
    const message = `A key in Redis at ${event.server} cannot be counted in (${event.detail}).`;
    warnOnce("WARN_RATE_LIMIT_BAD_KEY", `${message} Its checks follow onStoreError.`, event.server);
    return;
  }
  if (event.type === "late") {
    report(
      "WARN_RATE_LIMIT_STORE_LATE",
      `Redis at ${event.server} answers, but some checks could not be counted within ${event.timeoutMs} ms, and ` +
        "followed onStoreError. A check needs a second trip when its slot moves or its window ends on the way. " +
        "If this goes on, raise timeout.",
    );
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
