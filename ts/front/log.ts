import { printable } from "../errors.js";

export function log(message: string): void {
  console.error("%s", `cooper-rate-limit: ${printable(message)}`);
}

/** Such as ECONNREFUSED. An error's message may quote a client's request, so it is never logged. */
export function codeOf(error: unknown): string {
  return (error as NodeJS.ErrnoException | undefined)?.code ?? "no error code";
}
