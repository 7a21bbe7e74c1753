// The dialog round every change: it says what will happen, waits for a yes, and stays open if the change fails.
import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import type { CallFailed } from "./api.js";
import type { Outcome } from "./changes.js";
import { Modal } from "./modal.js";

export interface DialogCallbacks {
  onDone(outcome: Outcome): void;
  onClose(): void;
}

interface ConfirmationProps extends DialogCallbacks {
  title: string;
  subtitle?: string | undefined;
  effect: string;
  /** What else should be known first. */
  remarks?: ComponentChildren;
  verb: string;
  isDangerous?: boolean;
  perform(): Promise<Outcome>;
  children?: ComponentChildren;
}

export function Confirmation(props: ConfirmationProps) {
  const { title, subtitle, effect, remarks, verb, isDangerous, perform, onDone, onClose, children } = props;
  const form = useRef<HTMLFormElement>(null);
  const [isBusy, setBusy] = useState(false);
  const [error, setError] = useState<string>();

  function fail({ status, message }: CallFailed): void {
    const reason = status === 0 ? `${message} The change may or may not have been made.` : message;
    // The person may have closed the dialog meanwhile, and must still see the result.
    if (!form.current)
      onDone({ text: `${title}: that did not succeed.`, warnings: [reason], needsAttention: true });
    setError(reason);
    setBusy(false);
  }

  function submit(event: Event): void {
    event.preventDefault();
    if (isBusy) return;
    setBusy(true);
    setError(undefined);
    perform().then(onDone, fail);
  }

  return (
    <Modal title={title} subtitle={subtitle} onClose={onClose}>
      <form ref={form} onSubmit={submit}>
        {children}
        <p class="effect">{effect}</p>
        {remarks}
        {error && (
          <p class="error" role="alert">
            {error}
          </p>
        )}
        <div class="buttons">
          <button type="button" onClick={onClose}>
            {isBusy ? "Close" : "Cancel"}
          </button>
          <button type="submit" class={isDangerous ? "primary danger" : "primary"} aria-disabled={isBusy}>
            {isBusy ? "Saving…" : verb}
          </button>
        </div>
      </form>
    </Modal>
  );
}
