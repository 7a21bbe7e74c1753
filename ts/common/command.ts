// What a command gives back.

export const Exit = { done: 0, finding: 1, usage: 2, redis: 3 } as const;

export interface CommandResult {
  exit: (typeof Exit)[keyof typeof Exit];
  json: unknown;
  lines: string[];
}

export class UsageError extends Error {}

export function table(rows: string[][]): string[] {
  const width = (column: number): number =>
    rows.reduce((most, row) => Math.max(most, row[column]?.length ?? 0), 0);
  const widths = (rows[0] ?? []).map((_, column) => width(column));
  return rows.map((row) =>
    row
      .map((cell, column) => cell.padEnd(widths[column] ?? 0))
      .join("  ")
      .trimEnd(),
  );
}

export function span(ms: number): string {
  const seconds = Math.ceil(ms / 1000);
  const parts = { d: seconds / 86_400, h: (seconds / 3600) % 24, m: (seconds / 60) % 60, s: seconds % 60 };
  const whole = Object.entries(parts).filter(([, count]) => count >= 1);
  return (
    whole
      .slice(0, 2)
      .map(([unit, count]) => Math.floor(count) + unit)
      .join("") || "-"
  );
}
