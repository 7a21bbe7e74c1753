// What a check says of each tier: its cost, by unit, and the part of the key that it counts.
import { shown } from "../common/errors.js";
import { isThenable, type Maybe } from "../common/maybe.js";
import type { FromRequest } from "../types.js";
import type { Policy, TierPolicy } from "../wire/policy.js";
import { NO_COST, ofTier, type Parts, type PerTier } from "../wire/request.js";
import { type Given, resultOf, whole } from "./read.js";

const REQUESTS = "requests";

/** A value, or a function of the request or the key, with the reader for what it returns. */
export type Amount<Req, T = number> = T | Derived<Req, T>;
export interface Derived<Req, T> {
  from: FromRequest<Req, unknown>;
  read(result: unknown): T;
}

export const isDerived = <Req, T>(amount: Amount<Req, T>): amount is Derived<Req, T> =>
  typeof amount === "object" && amount !== null && "from" in amount;

export function amount<Req, T = number>(given: Given, read: (given: Given) => T): Amount<Req, T> {
  if (typeof given.value !== "function") return read(given);
  const from = given.value as FromRequest<Req, unknown>;
  return { from, read: (result) => read(resultOf(given.name, result)) };
}

export function amountFor<Req, T>(amount: Amount<Req, T>, req: Req, ip: string | undefined): Maybe<T> {
  if (!isDerived(amount)) return amount;
  const result = amount.from(req, ip as string);
  return isThenable(result) ? Promise.resolve(result).then(amount.read) : amount.read(result);
}

/** A string or a number as a key's text. */
export function keyText(key: unknown): string | undefined {
  if (typeof key === "string") return key;
  return Number.isFinite(key) || typeof key === "bigint" ? String(key) : undefined;
}

const isRecord = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !Array.isArray(value);
const ownField = (record: Record<string, unknown>, name: string): unknown =>
  Object.hasOwn(record, name) ? record[name] : undefined;

export const countsRequests = (tier: TierPolicy): boolean => !tier.unit && tier.algorithm !== "concurrent";

/** Whether one number is every tier's cost. */
export function takesOneCost({ tiers }: Policy): boolean {
  return tiers.every(countsRequests);
}

/** With `charged`, for a settlement, a unit that is left out stays as it was. A hold always costs one slot. */
export function readCosts(given: Given, { tiers }: Policy, charged?: PerTier): PerTier {
  const byUnit = isRecord(given.value) ? given.value : undefined;
  const units = [...new Set([REQUESTS, ...tiers.flatMap((tier) => tier.unit ?? [])])];
  const stranger = Object.keys(byUnit ?? {}).find((unit) => !units.includes(unit));
  if (stranger !== undefined)
    given.refuse(`no tier has the unit ${shown(stranger)}`, `The units are ${units.join(", ")}`);
  // A settlement that could change nothing has left out its unit by mistake.
  if (charged !== undefined && !byUnit && !tiers.some(countsRequests) && units.length > 1)
    given.refuse("it names no unit", `Write { ${units[1]}: 100 }`);
  const requests = byUnit ? given.part(`.${REQUESTS}`, ownField(byUnit, REQUESTS)) : given;
  const ofRequests = byUnit && requests.absent ? undefined : whole(requests, 1);
  return tiers.map(({ unit, algorithm }, place) => {
    if (algorithm === "concurrent") return 1;
    if (!unit) return ofRequests ?? ofTier(charged ?? 1, place);
    const own = given.part(`.${unit}`, byUnit && ownField(byUnit, unit));
    if (!own.absent) return whole(own, 1);
    if (charged !== undefined) return ofTier(charged, place);
    return given.refuse(`it leaves out the unit ${shown(unit)}`, `Write cost: { ${unit}: 100 }`);
  });
}

/**
 * For `charge`, where a unit may be left out. A cost that turns out to be missing must not be billed as 1, or as 0.
 * A job's charge is final and touches only periods, so it must give the cost of one.
 */
export function readCharge(given: Given, policy: Policy, isJob: boolean): PerTier {
  const isCharged = ({ algorithm }: TierPolicy): boolean =>
    isJob ? algorithm === "period" : algorithm !== "concurrent";
  const charged = policy.tiers.filter(isCharged);
  const example = `Write cost: { ${charged.find((tier) => tier.unit)?.unit ?? REQUESTS}: 100 }`;
  if (given.absent) given.refuse("it is not a cost", example);
  const costs = readCosts(given, policy, NO_COST);
  const isNamed = (tier: TierPolicy, place: number): boolean =>
    isCharged(tier) && ofTier(costs, place) !== NO_COST;
  if (charged.length === 0 || policy.tiers.some(isNamed)) return costs;
  return given.refuse(isJob ? "it names no unit of a period" : "it names no unit", example);
}

/** The fields of `by`, after refusing any that no tier has. With `every`, each tier's must be there. */
export function partsGiven(given: Given, { tiers }: Policy, every: boolean): (Given | undefined)[] {
  const names = [...new Set(tiers.flatMap((tier) => tier.per ?? []))];
  const example = names.length > 0 ? `Write by: { ${names.join(", ")} }` : 'Give a tier per: "user" first';
  const by = given.absent
    ? {}
    : isRecord(given.value)
      ? given.value
      : given.refuse("it is not an object", example);
  const stranger = Object.keys(by).find((name) => !names.includes(name));
  if (stranger !== undefined) given.refuse(`no tier has per: ${shown(stranger)}`, example);
  return tiers.map(({ per }) => {
    const own = per ? given.part(`.${per}`, ownField(by, per) ?? undefined) : undefined;
    if (own?.absent && every) own.refuse("it names no part", example);
    return own?.absent ? undefined : own;
  });
}

export function readPart(given: Given): string {
  return (
    keyText(given.value) ||
    given.refuse("it names no part of the key", "Give a string that is not empty, or a number")
  );
}

export function readParts(given: Given, policy: Policy, every: boolean): Parts {
  const parts = partsGiven(given, policy, every).map((part) => part && readPart(part));
  return parts.some(Boolean) ? parts : undefined;
}

/** The place of the one tier that has this name. */
export function tierNamed(given: Given, { tiers }: Policy): number {
  const name = typeof given.value === "string" ? given.value.trim() : undefined;
  const places = tiers.flatMap((tier, place) => (name && tier.name === name ? [place] : []));
  if (places.length > 1) given.refuse("several tiers have that name", "Give each a name of its own");
  const names = tiers.flatMap((tier) => tier.name ?? []).join(", ");
  return (
    places[0] ??
    given.refuse("no tier has that name", names ? `The names are ${names}` : "Give a tier a name")
  );
}

/** For a command that touches the chosen tiers alone, and so needs only their parts. */
export function readPartsOf(given: Given, policy: Policy, isChosen: (place: number) => boolean): Parts {
  const tiers = policy.tiers.map((tier, place) => (isChosen(place) ? tier : { ...tier, per: undefined }));
  return readParts(given, { tiers }, true);
}
