// Hands a client, as a program or a person names it, to the reader in src/selector.rs.
import { native } from "../binary/native.js";
import { keyText } from "../options/amounts.js";
import { fields, type Given, text } from "../options/read.js";
import type { RuleClient } from "../types.js";

/** Actions take `selector`. A rule lists the client as `id`. */
export type ReadClient = Extract<ReturnType<typeof native.readClient>, { id: string }>;

const CLIENT_FORM = '"acme", { ip: "10.0.0.0/8" }, or { id } as activity gives it';

function read(given: Given, ...[form, value]: Parameters<typeof native.readClient>): ReadClient {
  const client = native.readClient(form, value);
  return "id" in client ? client : given.refuse(client.reason, client.advice);
}

/** A client in the API: a key, `{ ip }` or `{ id }`. */
export function readClient(given: Given): ReadClient {
  const key = keyText(given.value);
  if (key !== undefined) return read(given, "key", key);
  const { ip, id } = fields(given, { names: ["ip", "id"], example: CLIENT_FORM });
  if (ip.absent === id.absent) given.refuse("it needs one of ip and id", `Write ${CLIENT_FORM}`);
  return ip.absent
    ? read(id, "id", text(id, "an id as activity gives it"))
    : read(ip, "ip", text(ip, '"10.0.0.0/8"'));
}

/** One word on the command line or in the dashboard. */
export const readWord = (given: Given): ReadClient =>
  read(given, "word", text(given, "a key, an address or a range"));

/** The same, in the form that the API takes. A key that has no `=` stays a string. */
export function typedClient(given: Given): RuleClient {
  const { selector } = readWord(given);
  const word = String(given.value).trim();
  return selector.startsWith("=") && !word.startsWith("=") ? word : { id: selector };
}
