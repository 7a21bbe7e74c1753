// The ways to name a client: a key, an address or a range, or an id as `top` and `activity` print it.
import { createHash } from "node:crypto";
import { unescapeBuffer } from "node:querystring";
import { native } from "./native.js";
import { keyText } from "./options/amounts.js";
import { fields, type Given, text } from "./options/read.js";
import type { RuleClient } from "./types.js";

declare module "node:querystring" {
  export function unescapeBuffer(text: string): Buffer;
}

/** As a rule stores it. `key` is a digest, or `"unknown"`. */
export type Whom = { key: string; range?: undefined } | { key?: undefined; range: string };

const DIGEST = /^#?([\da-f]{32})$/i;
const RANGE_FORM = 'Write one such as "203.0.113.7", "10.0.0.0/8" or "2001:db8::/32"';
const CLIENT_FORM = '"acme", { ip: "10.0.0.0/8" }, or { id } as activity gives it';
/** Digits with dots, or hex digits with two colons, and then perhaps what people write ranges with. */
const LIKE_ADDRESS =
  /^\[?(\d{1,3}(\.[\d*x]+){2,}|\d{1,3}(\.[\d*]+)*(?=\/|\.\*)|[\da-f]*:[\da-f]*:)[\da-fx*.:/%[\]\s,-]*$/i;

export const digestOf = (key: string): string => String(native.storedForms(key)[0]);

/** The bytes of a text that stands in keys as it is. */
export const plainText = (id: string): Buffer => unescapeBuffer(id.slice(1));

function readRange(given: Given): Whom {
  const range = native.cleanRange(text(given, '"10.0.0.0/8"'));
  return range === null ? given.refuse("it is not an address or a range", RANGE_FORM) : { range };
}

function readId(given: Given): Whom {
  const id = text(given, "an id as activity gives it").trim();
  const [, digits] = DIGEST.exec(id) ?? [];
  if (digits) return { key: `#${digits.toLowerCase()}` };
  if (id === "unknown") return { key: id };
  if (id.startsWith("="))
    return { key: `#${createHash("sha256").update(plainText(id)).digest("hex").slice(0, 32)}` };
  if (LIKE_ADDRESS.test(id)) return readRange(given);
  return given.refuse("it is not an id", "Copy one from activity or top. For a key, give the text itself");
}

export function readClient(given: Given): Whom {
  const key = keyText(given.value);
  if (key === "") given.refuse("it is empty", `Write ${CLIENT_FORM}, or leave it out for everyone`);
  if (key?.includes("/") && LIKE_ADDRESS.test(key.trim()))
    given.refuse("a string is a key, and never a range", `Write { ip: ${JSON.stringify(key.trim())} }`);
  if (key !== undefined) return { key: digestOf(key) };
  const { ip, id } = fields(given, { names: ["ip", "id"], example: CLIENT_FORM });
  if (ip.absent === id.absent) given.refuse("it needs one of ip and id", `Write ${CLIENT_FORM}`);
  return ip.absent ? readId(id) : readRange(ip);
}

/** What a person means by one word, on the command line or in the dashboard. A leading `=` makes it a key. */
export function typedClient(given: Given): RuleClient {
  const typed = text(given, "a key, an address or a range").trim();
  if (native.cleanRange(typed) !== null) return { ip: typed };
  if (/^[#=]/.test(typed) || typed === "unknown") return { id: typed };
  if (LIKE_ADDRESS.test(typed))
    given.refuse("it is not an address or a range", `${RANGE_FORM}. If it is a key, put = before it`);
  if (DIGEST.test(typed))
    given.refuse("it could be an id or a key", "Put # before an id, in quotes, or = before a key");
  return typed;
}
