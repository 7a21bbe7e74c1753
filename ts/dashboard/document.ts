// The page as one HTML document, and the headers that confine it.
import { createHash } from "node:crypto";
import { script } from "./bundle.js";

const ICON =
  "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24'%3E" +
  "%3Crect width='24' height='24' rx='6' fill='%233563e9'/%3E" +
  "%3Cpath d='M7 18v-4M12 18v-7M17 18v-7M5.5 7h13' stroke='white' stroke-width='2.4' stroke-linecap='round'/%3E%3C/svg%3E";

const SCRIPT_HASH = `sha256-${createHash("sha256").update(script).digest("base64")}`;

/**
 * A proxy's own policy may forbid inline scripts, and an app may route only the page's exact URL to the handler. So the
 * page has its script inline, and asks for it with this query too. Whichever copy runs first draws the page.
 */
export const SCRIPT_QUERY = "?dashboard-script";

const POLICY = [
  "default-src 'none'",
  `script-src '${SCRIPT_HASH}'`,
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

const HEAD = `<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta name="robots" content="noindex">
<title>Rate limits</title>
<link rel="icon" href="${ICON}">
</head>`;

/** It holds no data, and no text from a request. */
export function documentOf({ readOnly, usesToken }: { readOnly: boolean; usesToken: boolean }): string {
  return `<!doctype html>
<html lang="en" data-read-only="${readOnly}" data-uses-token="${usesToken}">
${HEAD}
<body>
<p id="unstarted">The dashboard has not started. It needs JavaScript, and any Content-Security-Policy must allow scripts from 'self'.</p>
<script>${script}</script>
<script type="module" src="${SCRIPT_QUERY}" integrity="${SCRIPT_HASH}"></script>
</body>
</html>
`;
}

/** What a person gets in place of the page. `sentence` is not escaped, so it must have no text from a request. */
export const refusalOf = (sentence: string): string =>
  `<!doctype html>\n<html lang="en">\n${HEAD}\n<body><p>${sentence}</p></body>\n</html>\n`;
