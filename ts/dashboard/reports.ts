// Shares reads of activity between viewers, so that open pages cannot keep an app or its Redis busy.
import { probe, type Report } from "../admin/activity/report.js";
import type { Backend } from "../store/backend.js";
import type { Span } from "./protocol.js";

/** A report is reused for this many times as long as it took to read. So reading takes a tenth of the time. */
const REST_FACTOR = 9;
/** Apps write their figures this often, so a report is never more than one write behind. */
const LONGEST_REST_MS = 5000;

/** A report has the present step too, so these give 15, 60 and 48 steps. */
const SINCE: Record<Span, string> = { "15m": "14m", "1h": "59m", "2d": "47h" };

export interface Reading {
  report: Report;
  /** Why Redis cannot count, if it answers and takes no writes. */
  cannotCount: string | undefined;
}

interface Entry {
  reading: Promise<Reading>;
  /** Both are set once the read has ended. */
  endedAt?: number;
  tookMs?: number;
}

export class Reports {
  readonly #latest = new Map<Span, Entry>();

  constructor(private readonly backend: Backend) {}

  /** A caller that shows no figure from the report may let it rest for longer. */
  read(span: Span, longestRestMs = LONGEST_REST_MS): Promise<Reading> {
    const start = performance.now();
    const { reading, endedAt = start + 1, tookMs = 0 } = this.#latest.get(span) ?? {};
    if (reading && start < endedAt + Math.min(tookMs * REST_FACTOR, longestRestMs)) return reading;
    const entry: Entry = { reading: this.#read(span) };
    this.#latest.set(span, entry);
    entry.reading.then(
      () => {
        entry.endedAt = performance.now();
        entry.tookMs = entry.endedAt - start;
      },
      () => this.#latest.delete(span),
    );
    return entry.reading;
  }

  async #read(span: Span): Promise<Reading> {
    const { backend } = this;
    const [report, cannotCount] = await Promise.all([
      backend.activity({ since: SINCE[span] }),
      probe(backend.actions),
    ]);
    return { report, cannotCount };
  }
}
