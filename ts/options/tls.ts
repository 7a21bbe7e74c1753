// The `tls` option, and the roots that the runtime trusts.
import { existsSync, readFileSync } from "node:fs";
import { fields, flag, type Given, text } from "./read.js";

/** Windows tools may start a file with a byte order mark, and `>` in Windows PowerShell writes UTF-16. */
function decode(file: Uint8Array): string {
  return Buffer.from(file).toString(file[0] === 0xff && file[1] === 0xfe ? "utf16le" : "utf8");
}

const unmarked = (pem: string): string => pem.replaceAll("\ufeff", "");

function readPem(given: Given): string {
  const pem = (part: unknown): string =>
    part instanceof Uint8Array ? decode(part) : text(given.part("", part), "PEM text");
  // An environment variable often holds a certificate with its line breaks spelled out.
  return unmarked([given.value].flat().map(pem).join("\n")).replace(/(\\r)?\\n/g, "\n");
}

export function readTls(given: Given): object | undefined {
  if (typeof given.value !== "object") return flag(given) ? {} : undefined;
  const names = ["ca", "cert", "key", "servername", "rejectUnauthorized"] as const;
  const { ca, cert, key, servername, rejectUnauthorized } = fields(given, { names, example: "tls: { ca }" });
  return {
    ca: ca.or(undefined, readPem),
    cert: cert.or(undefined, readPem),
    key: key.or(undefined, readPem),
    servername: servername.or(undefined, (name) => text(name, "a host name").trim() || undefined),
    rejectUnauthorized: rejectUnauthorized.or(undefined, flag),
  };
}

/** As PEM text. A slim image has no roots but these. */
export function runtimeRoots(): string {
  // Loaded only for a store with TLS. Node before 22.15 lists only the roots that it was built with.
  const tls: typeof import("node:tls") & { getCACertificates?(): string[] } = require("node:tls");
  const files = [process.env.NODE_EXTRA_CA_CERTS, "Deno" in globalThis ? process.env.DENO_CERT : undefined];
  const extra = files.flatMap((file) =>
    file && existsSync(file) ? unmarked(decode(readFileSync(file))) : [],
  );
  return [...(tls.getCACertificates?.() ?? tls.rootCertificates), ...extra].join("\n");
}
