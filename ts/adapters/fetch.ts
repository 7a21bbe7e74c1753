import { type Framework, Mount, type Verdict } from "../http/mount.js";
import { hasHungUp, isResponse, onHangUp, peerOf, type ServerInfo } from "../http/web.js";
import { watch } from "../http/web-ending.js";
import { Given } from "../options/read.js";
import type {
  Decision,
  GivenMiddlewareOptions,
  HttpOutcome,
  Limiter,
  Metered,
  RateLimitOptions,
} from "../types.js";

export { type ClientIpOptions, clientIp } from "../http/client-ip.js";

declare global {
  interface Request {
    /** The decision of the last limiter that the request passed. */
    rateLimit?: Decision;
  }
}

type FetchHandler<Req> = (request: Req, decision: Decision) => Response | PromiseLike<Response>;

type Wrapper<Req extends Request> = <
  Own extends Req,
  Rest extends unknown[],
  Answer extends Response | undefined,
>(
  handler: (request: Own, ...rest: Rest) => Answer | PromiseLike<Answer>,
) => (request: Own, ...rest: Rest) => Promise<Answer | Response>;

export type RateLimitConfig<Req extends Request = Request> = RateLimitOptions<
  Req,
  HttpOutcome<Response>,
  FetchHandler<Req>
> & { name: string };

/** What the host passed beside each request. */
const infos = new WeakMap<Request, ServerInfo>();

const web: Framework<Request, Response> = {
  isRequest: (request) => typeof request.headers?.get === "function",
  peer: (request) => peerOf(request, infos.get(request)),
  hungUp: (request) => hasHungUp(request, infos.get(request)),
  onHangUp: (request, leave) => onHangUp(request, infos.get(request), leave),
  header: (request, name) => request.headers.get(name) ?? undefined,
  get: (response, name) => response.headers.get(name),
  set: (response, name, value) => response.headers.set(name, value),
  outermostLast: true,
};

/**
 * Wraps a `(request, ...rest) => Response`: a route handler of Next's, or what `Bun.serve` or `Deno.serve` takes.
 * Bun takes no response for a request that has become a WebSocket.
 */
export function rateLimit<Req extends Request = Request, const Text = string>(
  config: GivenMiddlewareOptions<Req, HttpOutcome<Response>, FetchHandler<Req>, Text> &
    ({ name: string } | { limiter: Limiter }),
): Wrapper<Req> & Metered<Req> {
  const mount = new Mount<Request, Response>(config, web);
  const name = new Given("name", mount.name);
  if (name.absent) name.refuse("", 'Routes load in any order here, so write one, such as name: "login"');

  /** On a copy, since a response's headers may be immutable, or shared between requests. */
  function withHeaders(response: Response, verdict: Verdict): Response {
    if (!verdict.decision || response.status < 200) return response;
    const copy = new Response(response.body, response);
    const wait = verdict.refusal?.headers["Retry-After"];
    if (wait && !copy.headers.has("Retry-After")) copy.headers.set("Retry-After", wait);
    mount.writeHeaders(copy, verdict);
    return copy;
  }

  return mount.metered<Wrapper<Req>>((handler) => async (request, ...rest) => {
    const info: ServerInfo = Object(rest[0]);
    infos.set(request, info);
    const judged = mount.judge(request);
    const verdict = judged instanceof Promise ? await judged : judged;
    const { refusal, handle, decision } = verdict;
    if (refusal) {
      const own = await handle?.(request);
      return withHeaders(isResponse(own) ? own : new Response(refusal.body, refusal), verdict);
    }
    if (decision) request.rateLimit = decision;
    const ending = mount.ending(request, verdict);
    const answer = await (ending
      ? watch(request, info, ending, () => handler(request, ...rest))
      : handler(request, ...rest));
    return isResponse(answer) ? withHeaders(answer, verdict) : answer;
  });
}
