// What a form shows before a change: the range as it will be stored, the rule in its place, and what will still refuse.
import type { Calls, ClientView, RuleInput, ShownRule, Verdict } from "../protocol.js";
import { call } from "./api.js";
import { count, exactTime, percent, plural, visible } from "./format.js";
import { fullRuleText, ruleText, usageText } from "./words.js";

export type Foresight = Calls["preview"]["output"] & { view: ClientView | undefined };

/** A limit, a duration and a note change nothing that is foreseen, so `rule` needs none. */
export async function foresee(rule: RuleInput): Promise<Foresight> {
  const warnings: string[] = [];
  function unread({ message }: Error): undefined {
    warnings.push(`What else may refuse this client is not known. ${message}`);
  }
  const [preview, view] = await Promise.all([
    call("preview", rule.type === "override" ? { ...rule, max: 0 } : rule),
    // A rule can still be made when the client's counts cannot be read, as when one shard is down.
    rule.client === undefined ? undefined : call("lookUp", { client: rule.client }).catch(unread),
  ]);
  return { ...preview, warnings: [...preview.warnings, ...warnings], view };
}

export const verdictsUnder = (view: ClientView | undefined, limiter: string | undefined): Verdict[] =>
  view?.verdicts.filter((verdict) => (limiter ?? verdict.limiter) === verdict.limiter) ?? [];

/** A key's look-up has no address, so a ban of its range is known only from its last refusal. */
export function bansOn(view: ClientView | undefined, limiter: string | undefined): ShownRule[] {
  const met = view?.refusals.filter((refusal) => (limiter ?? refusal.limiter) === refusal.limiter) ?? [];
  const rules = [...(view?.rules ?? []), ...met.flatMap((refusal) => refusal.rule ?? [])];
  const bans = rules.filter(
    (rule) => rule.type === "ban" && (limiter ?? rule.limiter) === (rule.limiter ?? limiter),
  );
  return [...new Map(bans.map((ban) => [ban.id, ban])).values()];
}

function sizeText(range: string): string {
  const prefix = Number(range.split("/")[1]);
  if (range.includes(":"))
    return prefix <= 64
      ? `${plural(2 ** (64 - prefix), "network")} of size /64`
      : `2^${128 - prefix} addresses`;
  const size = `${count(2 ** (32 - prefix))} addresses`;
  return prefix <= 8 ? `${size}, or ${percent(1, 2 ** prefix)} of all IPv4` : size;
}

function remarksOnClient(typed: string, { client = "", view }: Foresight): string[] {
  if (client.includes("/")) {
    const stored =
      client === typed
        ? `${client} is a range of`
        : `${visible(typed)} will be stored as ${client}, a range of`;
    return [`${stored} ${sizeText(client)}.`];
  }
  if (view?.isAddress && view.id !== client)
    return [
      `Limiters count this address as part of ${view.id}. To cover that whole client, enter ${view.id}.`,
    ];
  if (!view || view.isSeen || view.isAddress || view.blindness) return [];
  const [namesake] = view.namesakes;
  const hint = namesake
    ? ` A label is not a key: for ${visible(namesake.label)}, enter ${visible(namesake.id)}.`
    : "";
  return [`No client with this key has been seen.${hint}`];
}

function remarksOnOverride({ tier, max }: RuleInput, { tiers, rules, missingParts }: Verdict): string[] {
  const own = tiers.find(({ name }) => name === (tier ?? name));
  const full = tiers.filter((each) => each !== own && each.isFull);
  const exemption = rules.find((rule) => rule.type === "exempt");
  return [
    ...full.map(
      (each) => `The tier ${visible(each.name)} will still refuse it: it has used ${usageText(each)}.`,
    ),
    own &&
      own.used > 0 &&
      Number(max) <= own.used &&
      `It has already used ${count(own.used)}, so this limit leaves it no room.`,
    exemption && `No limit applies while the ${ruleText(exemption)}, stands.`,
    missingParts.length > 0 && `Tiers that count by ${visible(missingParts.join(", "))} were not checked.`,
  ].filter((remark) => typeof remark === "string");
}

export function remarksOn(rule: RuleInput, foresight: Foresight): string[] {
  const { standing, warnings, view } = foresight;
  const verdicts = rule.type === "override" ? verdictsUnder(view, rule.limiter) : [];
  const named = standing && { ...standing, label: view?.label };
  return [
    ...remarksOnClient(rule.client ?? "", foresight),
    ...(named ? [`It will replace the ${fullRuleText(named)}`] : []),
    ...warnings,
    ...verdicts.flatMap((verdict) => remarksOnOverride(rule, verdict)),
  ];
}

/** Something that will still refuse the client, and that can be lifted with the change. */
export interface Obstacle {
  id: string;
  text: string;
  offer: string;
  /** Missing for a lockout. */
  ban?: ShownRule;
}

export function banObstacle(ban: ShownRule): Obstacle {
  const text = `It will still be refused by the ${fullRuleText(ban)}`;
  return { id: ban.id, text, offer: "Lift that ban too", ban };
}

/** A ban comes before any other rule. An exemption passes a lockout, and an override does not. */
export function obstaclesTo({ type, limiter }: RuleInput, view: ClientView | undefined): Obstacle[] {
  if (type === "ban") return [];
  const locked =
    type === "override" ? verdictsUnder(view, limiter).find((each) => each.lockedUntil) : undefined;
  const lock = locked?.lockedUntil && {
    id: "lock",
    text: `It will still be locked out, until ${exactTime(locked.lockedUntil)}.`,
    offer: "End the lockout too. That resets its counts, apart from billing periods",
  };
  return [...bansOn(view, limiter).map(banObstacle), ...(lock ? [lock] : [])];
}

interface RemarksProps {
  remarks: string[];
  obstacles: Obstacle[];
  /** The ids of the obstacles to lift. */
  chosen: string[];
  onChoose(chosen: string[]): void;
}

export function Remarks({ remarks, obstacles, chosen, onChoose }: RemarksProps) {
  const toggle = (id: string): void =>
    onChoose(chosen.includes(id) ? chosen.filter((each) => each !== id) : [...chosen, id]);
  return (
    <div class="remarks" aria-live="polite">
      {remarks.map((remark) => (
        <p key={remark}>{remark}</p>
      ))}
      {obstacles.map(({ id, text, offer }) => (
        <div key={id}>
          <p>{text}</p>
          <label>
            <input type="checkbox" checked={chosen.includes(id)} onChange={() => toggle(id)} /> {offer}
          </label>
        </div>
      ))}
    </div>
  );
}
