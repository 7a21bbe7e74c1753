// A limiter's name, which stands in its keys.

export interface Name {
  text: string;
  /** Made up for a limiter that has no `name`. */
  derived: boolean;
}

export function displayName(name: Name): string {
  return name.derived ? `@${name.text}` : name.text;
}
