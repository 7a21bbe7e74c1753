// A stand-in for next/navigation. The digest is the one that Next 16 gives in an action.
export function redirect(url: string): never {
  throw Object.assign(new Error("NEXT_REDIRECT"), { digest: `NEXT_REDIRECT;push;${url};307;` });
}
