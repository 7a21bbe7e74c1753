// Cooper listens on every interface, and a client that reaches it directly could choose its own address.
import type { Sdk } from "../adapters/cooper-sdk.js";

/** src/front/headers.rs sets it. */
const SECRET_HEADER = "x-cooper-rate-limit-front";

interface WorkerRequest {
  headers: Record<string, string>;
}

/** The first global middleware. It refuses a call that did not come through the front at `url`. */
export function guard({ CooperError }: Sdk, secret: string, url: string) {
  return (req: WorkerRequest, next: (req: WorkerRequest) => unknown): unknown => {
    const { headers } = req;
    if (headers[SECRET_HEADER] === secret) delete headers[SECRET_HEADER];
    // WebSocket messages and pages reach the worker with no headers at all.
    else if (Object.keys(headers).length > 0)
      return Promise.reject(
        new CooperError("PERMISSION_DENIED", `This port is private. The app is at ${url}.`),
      );
    return next(req);
  };
}
