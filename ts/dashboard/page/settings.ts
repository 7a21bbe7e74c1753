// What the handler says of itself in the document, and the command's token.
const { dataset } = document.documentElement;

/** This only hides the buttons. The handler refuses the changes. */
export const isReadOnly = dataset.readOnly === "true";

const STORED_AS = "cooper-rate-limit:token";

/**
 * Moves the token out of the address bar, where a shared screen would show it. Session storage lasts through a reload
 * and belongs to one port. A cookie would go to every server on this machine.
 */
export function token(): string | null {
  if (dataset.usesToken !== "true") return null;
  const given = /^#token=([\w-]+)/.exec(location.hash)?.[1];
  try {
    if (given) {
      sessionStorage.setItem(STORED_AS, given);
      history.replaceState(null, "", location.pathname);
    }
    return sessionStorage.getItem(STORED_AS);
  } catch {
    // The browser has storage turned off, so the token stays in the URL.
    return given ?? null;
  }
}
