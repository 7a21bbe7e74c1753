// The parts of a client's row.
import type { Client, Counted, Figures, Refusal } from "../protocol.js";
import { exactTime, shortId, time } from "./format.js";
import { type Subject, useIntents } from "./intents.js";
import { isReadOnly } from "./settings.js";
import { since, until } from "./steps.js";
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

interface WhenProps {
  seen: Counted;
  figures: Figures;
  isNow?: boolean;
  last?: Refusal | undefined;
}

export function When({ seen, figures, isNow, last }: WhenProps) {
  const start = since(seen.firstAt, figures);
  if (isNow) {
    return (
      <span>
        <span class="ongoing">Since {start}</span>{" "}
        {last && <small class="last">last at {exactTime(last.at)}</small>}
      </span>
    );
  }
  const end = last ? time(last.at) : until(seen.lastAt, figures);
  return <span class="muted">{start === end ? `At ${end}` : `From ${start} to ${end}`}</span>;
}

interface ActionsProps extends Subject {
  who: Who;
  /** Offered for all but a ban, which is more often meant for every limiter. */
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
              limiter: kind === "ban" ? undefined : likelyLimiter,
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
