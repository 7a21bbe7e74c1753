// Starts the proxy, which is in src/front, and words what it reports.

import { native } from "../binary/native.js";
import { UsageError } from "../common/command.js";
import { reasonOf, shown } from "../common/errors.js";
import { runtimeRoots } from "../options/tls.js";
import { type FrontSettings, urlOf } from "./flags.js";
import { log } from "./log.js";

export interface Front {
  url: string;
  /** Stops listening, lets requests in flight finish, and cuts what is still open after `limitMs`. */
  drain(limitMs: number): void;
  /** Resolves at the end of a drain, to the number of connections that were cut. */
  closed: Promise<number>;
}

type FrontProblem =
  { kind: "unanswered" | "notAccepted"; code: string } | { kind: "full"; connections: number };
type Event = FrontProblem | { kind: "closed"; cut: number };

function describe(trouble: FrontProblem, { target }: FrontSettings): string {
  switch (trouble.kind) {
    case "unanswered":
      return `Cooper at ${urlOf(target)} did not answer (${trouble.code}). Clients get 502 until it does.`;
    case "notAccepted":
      return `Could not accept a connection (${trouble.code}).`;
    case "full":
      return `All ${trouble.connections} connections are in use. New clients get 503 until some close.`;
  }
}

function cannotListen(code: string, { port, host }: FrontSettings): UsageError {
  if (code === "EADDRINUSE") return new UsageError(`Port ${port} is in use. Choose another --port.`);
  if (code === "EACCES") return new UsageError(`This user may not listen on port ${port}.`);
  const advice = host === undefined ? "" : ` Is --host, ${shown(host)}, an address of this machine?`;
  return new UsageError(`Cannot listen on port ${port} (${code}).${advice}`);
}

/** Tests shorten the `limits` of src/front/limits.rs. */
export function startFront(
  settings: FrontSettings,
  limits: Record<string, number> = {},
  logTrouble = log,
): Front {
  const { target } = settings;
  const isTls = target.protocol === "https:";
  const json = JSON.stringify({
    ...settings,
    target: { ...target, authority: new URL(urlOf(target)).host },
    tls: isTls ? { rejectUnauthorized: process.env.NODE_TLS_REJECT_UNAUTHORIZED !== "0" } : undefined,
    roots: isTls ? runtimeRoots() : "",
    limits,
  });
  let close: (cut: number) => void;
  const closed = new Promise<number>((resolve) => {
    close = resolve;
  });
  function report(text: string): void {
    const event: Event = JSON.parse(text);
    if (event.kind === "closed") close(event.cut);
    else logTrouble(describe(event, settings));
  }
  try {
    const front = new native.Front(json, report);
    return { url: front.url, drain: (limitMs) => front.drain(limitMs), closed };
  } catch (error) {
    throw cannotListen(reasonOf(error), settings);
  }
}
