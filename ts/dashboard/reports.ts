// Shares reads of activity between viewers, so that open pages cannot keep an app or its Redis busy.
import type { Report } from "../admin/activity/report.js";
import type { Backend } from "../store/backend.js";
import type { Span } from "./protocol.js";

/** A report is reused for this many times as long as it took to read. So reading takes a tenth of the time at most. */
const REST_FACTOR = 9;
/** One slow read must not freeze the page for long. */
const LONGEST_REST_MS = 20_000;

export class Reports {
  readonly #latest = new Map<Span, { report: Promise<Report>; staleAt: number }>();

  constructor(private readonly backend: Backend) {}

  read(span: Span): Promise<Report> {
    const start = performance.now();
    const latest = this.#latest.get(span);
    if (latest && start < latest.staleAt) return latest.report;
    const entry = { report: this.backend.activity({ since: span }), staleAt: Number.POSITIVE_INFINITY };
    this.#latest.set(span, entry);
    entry.report.then(
      () => {
        const end = performance.now();
        entry.staleAt = end + Math.min((end - start) * REST_FACTOR, LONGEST_REST_MS);
      },
      () => this.#latest.delete(span),
    );
    return entry.report;
  }
}
