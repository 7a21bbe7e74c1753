// The page as one HTML document, and the headers that confine it.
import { createHash } from "node:crypto";
import { script, style } from "./bundle.js";

const ICON =
  "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24'%3E" +
  "%3Crect width='24' height='24' rx='6' fill='%233563e9'/%3E" +
  "%3Cpath d='M7 18v-4M12 18v-7M17 18v-7M5.5 7h13' stroke='white' stroke-width='2.4' stroke-linecap='round'/%3E%3C/svg%3E";

const hashOf = (source: string): string => `'sha256-${createHash("sha256").update(source).digest("base64")}'`;

const POLICY = [
  "default-src 'none'",
  `script-src ${hashOf(script)}`,
  `style-src ${hashOf(style)}`,
  "img-src data:",
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
];

/** Every response has these. */
export const GUARD_HEADERS = {
  "Cache-Control": "no-store",
  "Content-Security-Policy": POLICY.join("; "),
  "Cross-Origin-Opener-Policy": "same-origin",
  "Cross-Origin-Resource-Policy": "same-origin",
  "Referrer-Policy": "no-referrer",
  "X-Content-Type-Options": "nosniff",
  "X-Frame-Options": "DENY",
};

/** It holds no data, and no text from a request. */
export function documentOf({ readOnly, usesToken }: { readOnly: boolean; usesToken: boolean }): string {
  return `<!doctype html>
<html lang="en" data-read-only="${readOnly}" data-uses-token="${usesToken}">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta name="robots" content="noindex">
<title>Rate limits</title>
<link rel="icon" href="${ICON}">
<style>${style}</style>
</head>
<body>
<noscript>The dashboard needs JavaScript.</noscript>
<div id="app"></div>
<script>${script}</script>
</body>
</html>
`;
}
