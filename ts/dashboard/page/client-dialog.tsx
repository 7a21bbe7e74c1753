// One client: what each limiter would answer it now, the rules on it, and what can be done about it.
import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import type { ClientView, ShownRule, Span } from "../protocol.js";
import { ClientActions, ClientLink } from "./client-cells.js";
import { storeTime } from "./clock.js";
import { TextField } from "./controls.js";
import { count, exactTime, visible } from "./format.js";
import { HistoryTable } from "./history.js";
import { useKeptFocus, useSettled } from "./hooks.js";
import { useIntents } from "./intents.js";
import { Modal } from "./modal.js";
import { RuleTable } from "./rule-table.js";
import { MINUTE_MS } from "./steps.js";
import { Parts, UsageTable } from "./usage-table.js";
import { usePolled } from "./use-polled.js";
import { BLINDNESS, causeText, nameOf, refusalsText, type Who } from "./words.js";

function standingOf({
  isRange,
  isSeen,
  blindness,
  verdicts,
  refusals: [last],
}: ClientView): [tone: string, title: string, more?: string] {
  const refusals = refusalsText(verdicts);
  if (isRange) return ["quiet", "A range has no counters.", "Look up one address to see its usage."];
  if (refusals) return ["bad", `Refused now by ${refusals}.`];
  if (blindness && verdicts.length === 0) return ["warn", "Its counts cannot be read."];
  if (!isSeen)
    return [
      "warn",
      "Not seen.",
      "It has used nothing, and activity does not list it. Check the spelling: a key must be exact.",
    ];
  if (verdicts.some(({ allowed, shadow }) => allowed === null && !shadow))
    return ["warn", "Whether it has room cannot be known."];
  const parts = [...new Set(verdicts.flatMap((verdict) => verdict.missingParts))].join(", ");
  const more = parts && `Tiers that count by ${visible(parts)} are left out.`;
  if (last && storeTime() - last.at < MINUTE_MS)
    return ["warn", "Its next request has room, but it was refused in the last minute.", more];
  return ["good", "Its next request has room.", more];
}

function Standing({ view }: { view: ClientView }) {
  const [tone, title, more] = standingOf(view);
  const [last] = view.refusals;
  return (
    <div class={`standing ${tone}`}>
      <p>
        <strong>{title}</strong> {more} {view.blindness && BLINDNESS[view.blindness]}
      </p>
      {last && (
        <p>
          Last refused at {exactTime(last.at)} by {visible(last.limiter)}: {causeText(last)}.
        </p>
      )}
      {view.namesakes.length > 0 && (
        <p class="namesakes">
          Clients with that in their label:{" "}
          {view.namesakes.map((who) => (
            <ClientLink key={who.id} who={who} />
          ))}
        </p>
      )}
    </div>
  );
}

function Rules({ view, named }: { view: ClientView; named(rule: ShownRule): ShownRule }) {
  // An address that was given, or the last refusal, may bring a rule that does not name the key.
  const met = [
    ...view.verdicts.flatMap((verdict) => verdict.rules),
    ...view.refusals.flatMap(({ rule }) => rule ?? []),
  ];
  const rules = [...new Map([...view.rules, ...met].map((rule) => [rule.id, named(rule)])).values()];
  return (
    <>
      <h3>Rules on this client</h3>
      {rules.length > 0 ? <RuleTable rules={rules} /> : <p class="empty">No rule applies to this client.</p>}
      {view.ruleCount > rules.length && (
        <p class="aside">
          These are the newest {rules.length} of {count(view.ruleCount)}.
        </p>
      )}
    </>
  );
}

interface ClientDialogProps {
  who: Who;
  span: Span;
  changesMade: number;
  children: ComponentChildren;
}

export function ClientDialog({ who, span, changesMade, children }: ClientDialogProps) {
  const { show, lookUp } = useIntents();
  const [ip, setIp] = useState("");
  const [parts, setParts] = useState<Record<string, string>>({});
  const by = Object.fromEntries(Object.entries(parts).filter(([, key]) => key !== ""));
  const question = useSettled({ ip: ip.trim() || undefined, by });
  const { answer: view, failure } = usePolled("lookUp", { client: who.id, span, ...question }, changesMade);
  const readAt = useMemo(storeTime, [view]);
  useKeptFocus();

  // A client chooses its own label, so a label leads to it only if no key and no other label is the same.
  const exact =
    view?.isSeen === false
      ? view.namesakes.filter(({ label }) => label.toLowerCase() === who.id.toLowerCase())
      : [];
  const owner = exact.length === 1 ? exact[0] : undefined;
  useEffect(() => (owner ? lookUp(owner) : show({ client: view?.id })), [view?.id, owner?.id]);

  const typed = view?.id.startsWith("#") && !/^[#=]/.test(who.id) ? who.id : undefined;
  const subject = { id: view?.selector ?? who.id, label: view?.label ?? who.label ?? typed };
  const named = (rule: ShownRule): ShownRule =>
    rule.client === view?.id ? { ...rule, label: subject.label } : rule;
  const [likely] = view?.verdicts ?? [];
  const last = view?.refusals.find(({ limiter }) => limiter === likely?.limiter);
  const partNames = [
    ...new Set([...Object.keys(parts), ...(view?.verdicts.flatMap((each) => each.missingParts) ?? [])]),
  ].sort();
  const close = (): void => show({ who: undefined, client: undefined });
  return (
    <Modal
      title={nameOf(subject)}
      subtitle={view && view.id !== nameOf(subject) ? view.id : undefined}
      isWide
      onClose={close}
    >
      <div class="tools corner-tools">
        <button type="button" onClick={close}>
          Close
        </button>
      </div>
      {failure && (
        <p class="error" role="alert">
          {failure.message} {view && <strong>What follows is from {exactTime(readAt)}.</strong>}
        </p>
      )}
      {(!view || owner) && !failure && <p class="empty">Loading…</p>}
      {view && !owner && (
        <section tabindex={-1} class={failure && "stale"}>
          {!failure && <Standing view={view} />}
          <fieldset disabled={failure !== undefined}>
            <ClientActions
              who={subject}
              likelyLimiter={likely?.limiter}
              tier={likely?.refusedBy?.tier ?? likely?.tiers.find(({ isFull }) => isFull)?.name ?? last?.tier}
            />
            <Rules view={view} named={named} />
          </fieldset>
          {view.verdicts.length > 0 && (
            <>
              <h3>Usage</h3>
              {view.isSeen ? <UsageTable view={view} /> : <p class="empty">None.</p>}
              <div class="pair question">
                {!view.isAddress && (
                  <TextField
                    label="From the address"
                    hint="Without it, rules for addresses are left out."
                    value={ip}
                    onChange={setIp}
                  />
                )}
                {partNames.map((name) => (
                  <TextField
                    key={name}
                    label={`For the ${visible(name)}`}
                    hint={`Without it, tiers that count by ${visible(name)} are left out.`}
                    value={parts[name] ?? ""}
                    onChange={(key) => setParts({ ...parts, [name]: key })}
                  />
                ))}
              </div>
              {partNames.length > 0 && <Parts client={view.selector} />}
            </>
          )}
          {view.history.length > 0 && (
            <>
              <h3>Latest changes</h3>
              <HistoryTable
                changes={view.history.map((change) => ({ ...change, rule: named(change.rule) }))}
              />
            </>
          )}
        </section>
      )}
      {children}
    </Modal>
  );
}
