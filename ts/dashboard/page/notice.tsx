// Says what a change did, and offers its next step, such as an undo. A notice stays until it is dismissed.
import { useEffect, useRef, useState } from "preact/hooks";
import type { Outcome } from "./changes.js";

const MOST_OUTCOMES = 20;

/** Each client keeps its latest outcome. One that needs attention stays when others follow. */
export function useOutcomes() {
  const [{ all, last }, setState] = useState<{ all: Outcome[]; last?: Outcome }>({ all: [] });
  const isKept = (old: Outcome, next: Outcome): boolean =>
    old.needsAttention === true || old.client !== next.client;
  return {
    latest: all.filter((outcome) => outcome === last || outcome.needsAttention),
    of: (client: string | undefined) =>
      all.filter((outcome) => client !== undefined && outcome.client === client),
    add: (next: Outcome) =>
      setState(({ all }) => ({
        all: [...all.filter((old) => isKept(old, next)), next].slice(-MOST_OUTCOMES),
        last: next,
      })),
    dismiss: (outcome: Outcome) =>
      setState((state) => ({ ...state, all: state.all.filter((each) => each !== outcome) })),
  };
}

interface NoticeProps {
  onOutcome(outcome: Outcome): void;
  onDismiss(outcome: Outcome): void;
  isDown: boolean;
}

const announced = new WeakSet<Outcome>();

function Notice({ outcome, isDown, onOutcome, onDismiss }: NoticeProps & { outcome: Outcome }) {
  const { text, warnings, next, client, needsAttention } = outcome;
  const [busyWith, setBusyWith] = useState<Outcome>();
  const section = useRef<HTMLElement>(null);
  const focusedBefore = useRef<HTMLElement>(null);

  // A new notice takes the focus, so that its buttons are one Tab away. Dismissing it gives the focus back.
  useEffect(() => {
    if (announced.has(outcome)) return;
    announced.add(outcome);
    if (!section.current?.contains(document.activeElement))
      focusedBefore.current = document.activeElement as HTMLElement;
    section.current?.focus({ preventScroll: true });
  }, [outcome]);
  function dismiss(): void {
    focusedBefore.current?.focus({ preventScroll: true });
    onDismiss(outcome);
  }

  async function go({ verb, perform }: NonNullable<Outcome["next"]>): Promise<void> {
    if (busyWith === outcome) return;
    setBusyWith(outcome);
    const result = await perform().catch(
      ({ message }: Error): Outcome => ({
        text: `${verb}: that did not succeed.`,
        warnings: [message],
        next,
        needsAttention: true,
      }),
    );
    onDismiss(outcome);
    onOutcome({ ...result, client });
  }
  return (
    <section ref={section} class={needsAttention ? "notice attention" : "notice"} tabindex={-1}>
      <div>
        <p>{text}</p>
        {warnings?.map((warning) => (
          <p key={warning} class="warning">
            {warning}
          </p>
        ))}
      </div>
      {next && (
        <button type="button" disabled={isDown} aria-disabled={busyWith === outcome} onClick={() => go(next)}>
          {next.verb}
        </button>
      )}
      <button type="button" onClick={dismiss}>
        {next && needsAttention ? "Leave it" : "Dismiss"}
      </button>
    </section>
  );
}

export function Notices({ outcomes, ...props }: NoticeProps & { outcomes: Outcome[] }) {
  // A screen reader announces only a region that was there before its text.
  return (
    <div class="notices" role="status">
      {outcomes.map((outcome, place) => (
        <Notice key={place} outcome={outcome} {...props} />
      ))}
    </div>
  );
}
