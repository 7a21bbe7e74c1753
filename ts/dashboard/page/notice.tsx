// Says what the last change did, and offers to undo it. It stays until it is dismissed.
import { useState } from "preact/hooks";
import type { CallFailed } from "./api.js";
import type { Outcome } from "./changes.js";

interface NoticeProps {
  outcome: Outcome | undefined;
  onUndone(outcome: Outcome): void;
  onDismiss(): void;
}

export function Notice({ outcome, onUndone, onDismiss }: NoticeProps) {
  const [undoing, setUndoing] = useState<Outcome>();
  function undo(): void {
    if (undoing === outcome) return;
    setUndoing(outcome);
    outcome
      ?.undo?.()
      .then(onUndone, ({ message }: CallFailed) =>
        onUndone({ ...outcome, text: "The change was not undone.", warnings: [message] }),
      );
  }
  // A screen reader announces only a region that was there before its text.
  return (
    <div class="notices" role="status">
      {outcome && (
        <section class="notice" tabindex={-1}>
          <div>
            <p>{outcome.text}</p>
            {outcome.warnings?.map((warning) => (
              <p key={warning} class="warning">
                {warning}
              </p>
            ))}
          </div>
          {outcome.undo && (
            <button type="button" aria-disabled={undoing === outcome} onClick={undo}>
              Undo
            </button>
          )}
          <button type="button" onClick={onDismiss}>
            Dismiss
          </button>
        </section>
      )}
    </div>
  );
}
