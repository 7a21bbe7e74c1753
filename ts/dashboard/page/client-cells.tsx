// The parts of a client's row.
import type { Client, Counted, Figures } from "../protocol.js";
import { shortId } from "./format.js";
import { type Subject, useIntents } from "./intents.js";
import { isReadOnly } from "./settings.js";
import { isNow, since, until } from "./steps.js";
import { nameOf, type Who } from "./words.js";

export const ACTIONS = { ban: "Ban", exempt: "Exempt", override: "Override", reset: "Reset" } as const;

/** A client can choose its label, so the id is always beside it. */
export function ClientLink({ who }: { who: Who }) {
  const { lookUp } = useIntents();
  return (
    <button type="button" class="client" title={`Look up ${who.id}`} onClick={() => lookUp(who)}>
      {who.label && <bdi>{nameOf(who)}</bdi>} <code>{shortId(who.id)}</code>
    </button>
  );
}

export function RuleBadge({ type, text = type }: { type: string; text?: string | undefined }) {
  return <span class={`badge ${type in ACTIONS ? type : ""}`}>{text}</span>;
}

const STATES: Record<string, string> = { ban: "banned", exempt: "exempt", override: "overridden" };

export function ClientCell({ client }: { client: Client }) {
  return (
    <th scope="row">
      <ClientLink who={client} />
      {client.ruleTypes.map((type) => (
        <RuleBadge key={type} type={type} text={STATES[type]} />
      ))}
    </th>
  );
}

export function When({ seen, figures }: { seen: Counted; figures: Figures }) {
  const start = since(seen.firstAt, figures);
  return isNow(seen.lastAt, figures) ? (
    <span class="ongoing">Since {start}</span>
  ) : (
    <span class="muted">
      {start} to {until(seen.lastAt, figures)}
    </span>
  );
}

interface ActionsProps extends Subject {
  who: Who;
  /** Offered only for an exemption or an override, which need a limiter. */
  likelyLimiter?: string | undefined;
}

export function ClientActions({ likelyLimiter, ...subject }: ActionsProps) {
  const { propose } = useIntents();
  if (isReadOnly) return null;
  return (
    <div class="actions">
      {(Object.keys(ACTIONS) as (keyof typeof ACTIONS)[]).map((kind) => (
        <button
          type="button"
          key={kind}
          class={kind}
          aria-label={`${ACTIONS[kind]} ${nameOf(subject.who)}`}
          onClick={() =>
            propose({
              kind,
              limiter: kind === "exempt" || kind === "override" ? likelyLimiter : undefined,
              ...subject,
            })
          }
        >
          {ACTIONS[kind]}
        </button>
      ))}
    </div>
  );
}

export function ActionsHeading() {
  return (
    <th>
      <span class="unseen">Actions</span>
    </th>
  );
}
