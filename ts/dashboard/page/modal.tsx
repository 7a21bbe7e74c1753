// The browser's own modal dialog, which holds the focus and closes on Escape.
import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useRef } from "preact/hooks";

interface ModalProps {
  title: string;
  subtitle?: string | undefined;
  isWide?: boolean;
  onClose(): void;
  children: ComponentChildren;
}

export function Modal({ title, subtitle, isWide, onClose, children }: ModalProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  useLayoutEffect(() => {
    const opener = document.activeElement as HTMLElement;
    const [element, section] = [dialog.current, opener.closest<HTMLElement>("section, dialog")];
    element?.showModal();
    return () => {
      element?.close();
      (opener.isConnected ? opener : section)?.focus({ preventScroll: true });
    };
  }, []);
  // The event also follows the `close()` above, when another dialog may have taken this one's place.
  const closed = (): unknown => dialog.current && onClose();
  return (
    <dialog ref={dialog} class={isWide ? "wide" : undefined} aria-labelledby={titleId} onClose={closed}>
      <div class="title">
        <h2 id={titleId}>{title}</h2>
        {subtitle && <code>{subtitle}</code>}
      </div>
      {children}
    </dialog>
  );
}
