// What the handler says of itself in the document, and the command's token.
const { dataset } = document.documentElement;

/** This only hides the buttons. The handler refuses the changes. */
export const isReadOnly = dataset.readOnly === "true";

const STORED_AS = "cooper-rate-limit:token";

let lastGiven: string | undefined;

/**
 * The command prints its token in the URL's fragment, which the page then rewrites. Session storage lasts through a
 * reload and belongs to one port. A cookie would go to every server on this machine.
 */
export function takeToken(): string | undefined {
  if (dataset.usesToken !== "true") return undefined;
  lastGiven = /^#token=([\w-]+)/.exec(location.hash)?.[1] ?? lastGiven;
  try {
    if (lastGiven) sessionStorage.setItem(STORED_AS, lastGiven);
    return sessionStorage.getItem(STORED_AS) ?? undefined;
  } catch {
    // The browser has storage turned off, so the token lasts only until a reload.
    return lastGiven;
  }
}
