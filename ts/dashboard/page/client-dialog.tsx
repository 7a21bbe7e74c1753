// One client: its usage, the rules on it, and what can be done about it.
import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { ClientUsage } from "../protocol.js";
import { type CallFailed, call } from "./api.js";
import { ClientActions } from "./client-cells.js";
import { count, visible } from "./format.js";
import { useKeptFocus } from "./hooks.js";
import { Modal } from "./modal.js";
import { RuleTable } from "./rule-table.js";
import { UsageTable } from "./usage-table.js";
import { nameOf, type Who } from "./words.js";

interface ClientDialogProps {
  who: Who;
  /** Each change has the client read again. No timer does, since a look-up may scan Redis. */
  changesMade: number;
  onClose(): void;
  children: ComponentChildren;
}

function Rules({ usage, who }: { usage: ClientUsage; who: Who }) {
  const label = who.label ?? (usage.id.startsWith("#") && !who.id.startsWith("#") ? who.id : undefined);
  const rules = usage.rules.map((rule) => (rule.client === usage.id ? { ...rule, label } : rule));
  if (rules.length === 0) return <p class="empty">No rule applies to this client.</p>;
  return (
    <>
      <RuleTable rules={rules} />
      {usage.ruleCount > rules.length && (
        <p class="aside">
          These are the newest {rules.length} of {count(usage.ruleCount)}.
        </p>
      )}
    </>
  );
}

export function ClientDialog({ who, changesMade, onClose, children }: ClientDialogProps) {
  const [read, setRead] = useState<{ id?: string; usage?: ClientUsage; error?: string }>({});
  const [round, setRound] = useState(0);
  useKeptFocus();
  useEffect(() => {
    let isCurrent = true;
    call("lookUp", { client: who.id }).then(
      (usage) => isCurrent && setRead({ id: who.id, usage }),
      ({ message }: CallFailed) => isCurrent && setRead({ id: who.id, error: message }),
    );
    return () => {
      isCurrent = false;
    };
  }, [who.id, changesMade, round]);

  const { usage, error } = read.id === who.id ? read : {};
  const [heaviest] = usage?.tiers.filter(({ used }) => used > 0).sort((a, b) => b.used - a.used) ?? [];
  const id = usage?.id ?? who.id;
  return (
    <Modal
      title={nameOf(who)}
      subtitle={id === nameOf(who) ? undefined : visible(id)}
      isWide
      onClose={onClose}
    >
      <div class="tools corner-tools">
        <button type="button" onClick={() => setRound(round + 1)}>
          Refresh
        </button>
        <button type="button" onClick={onClose}>
          Close
        </button>
      </div>
      {error && (
        <p class="error" role="alert">
          {error}
        </p>
      )}
      {!usage && !error && <p class="empty">Loading…</p>}
      {usage && (
        <section tabindex={-1}>
          <ClientActions who={who} likelyLimiter={heaviest?.limiter} />
          <h3>Usage</h3>
          <UsageTable usage={usage} />
          <h3>Rules on this client</h3>
          <Rules usage={usage} who={who} />
        </section>
      )}
      {children}
    </Modal>
  );
}
