// The arguments of one call of `fetch`.

export type FetchInput = Parameters<typeof fetch>[0];

/** It may be another library's `Request`, so `instanceof` would not do. */
const isRequest = (input: unknown): input is Request => typeof Object(input).url === "string";

const isStream = (body: unknown): boolean => Symbol.asyncIterator in Object(body);

export class Call {
  readonly url: URL;
  readonly signal: AbortSignal | undefined;
  readonly #input: Request | string;
  readonly #init: RequestInit | undefined;

  /** A caller may change its URL, options and headers as soon as `fetch` returns, while this call still waits. */
  constructor(input: FetchInput, init: RequestInit | undefined) {
    this.#input = isRequest(input) ? input : String(input);
    this.#init =
      init && !isRequest(init)
        ? { ...init, ...(init.headers && { headers: new Headers(init.headers) }) }
        : init;
    const request = isRequest(input) ? input : undefined;
    this.url = new URL(request?.url ?? String(input));
    this.signal = (init?.signal === undefined ? request?.signal : init.signal) ?? undefined;
  }

  get isHttp(): boolean {
    return this.url.protocol === "http:" || this.url.protocol === "https:";
  }

  send(through: typeof fetch): Promise<Response> {
    return through(this.#input, this.#init);
  }

  /** For a user's function. A stream in `init.body` can be read only once, so the copy has no body then. */
  copy(): Request {
    const request = isRequest(this.#input) ? this.#input : undefined;
    const { method = request?.method, headers = request?.headers, body } = this.#init ?? {};
    const copied = isStream(body) ? null : (body ?? (request?.body && request.clone().body));
    // Bun and Deno can fetch a URL with a password in it, but the standard lets no `Request` have one.
    const url = Object.assign(new URL(this.url), { username: "", password: "" });
    return new Request(url, { method, headers, body: copied, duplex: "half" });
  }
}

/** Runs a user's function. A copy that it left unread is cancelled, or the whole upload would pile up in it. */
export async function lend<T>(copy: Request, use: (copy: Request) => T | PromiseLike<T>): Promise<T> {
  try {
    return await use(copy);
  } finally {
    discard(copy);
  }
}

export function discard(copy: Request): void {
  if (!copy.bodyUsed) copy.body?.cancel().catch(() => {});
}
