// Calls to the handler.
import { BODY_TAKEN, CALL_HEADER, type Calls, type Conflict, type Failure } from "../protocol.js";
import { takeToken } from "./settings.js";

/** Longer than the slowest call, which is a look-up that scans a large Redis. */
const TIMEOUT_MS = 60_000;

export class CallFailed extends Error {
  constructor(
    /** 0 if there was no answer. */
    readonly status: number,
    message: string,
    /** False if something else answered, such as a proxy. */
    readonly isFromHandler = false,
    readonly conflict?: Conflict,
  ) {
    super(message);
  }
}

let hostTakesBodies = false;

function post(body: string): Promise<Response> {
  const bearer = takeToken();
  // Not `location.href`, which fetch refuses if it has a user and a password.
  return fetch(location.origin + location.pathname + location.search, {
    method: "POST",
    body,
    headers: {
      "Content-Type": "application/json",
      ...(bearer && { Authorization: `Bearer ${bearer}` }),
      ...(hostTakesBodies && { [CALL_HEADER]: encodeURIComponent(body) }),
    },
    // An app redirects to its login page when a session ends.
    redirect: "manual",
    // Under the page's own policy, no-referrer, some browsers send "Origin: null".
    referrerPolicy: "strict-origin",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new CallFailed(0, "The dashboard's server did not answer.");
  });
}

/** It rejects with a `CallFailed`. */
export async function call<Name extends keyof Calls>(
  name: Name,
  input: Calls[Name]["input"],
): Promise<Calls[Name]["output"]> {
  const body = JSON.stringify({ call: name, input });
  let response = await post(body);
  if (response.status === BODY_TAKEN) {
    hostTakesBodies = true;
    response = await post(body);
  }
  if (response.type === "opaqueredirect") throw new CallFailed(403, "Reload the page to sign in again.");
  const answer: unknown = await response.json().catch(() => undefined);
  if (response.ok && answer) return answer as Calls[Name]["output"];
  const { error, conflict } = Object(answer) as Partial<Failure>;
  const fallback = `The app or a proxy answered in the dashboard's place, with status ${response.status}.`;
  if (typeof error === "string") throw new CallFailed(response.status, error, true, conflict);
  throw new CallFailed(
    response.status,
    response.status < 500 ? `${fallback} The handler must get both GET and POST.` : fallback,
  );
}
