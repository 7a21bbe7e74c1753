import { printable } from "../common/errors.js";

export function log(message: string): void {
  console.error("%s", `cooper-rate-limit: ${printable(message)}`);
}
