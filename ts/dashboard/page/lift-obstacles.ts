// Finishes a change that is meant to let a client in.
import { liftRule, type Outcome, resetClient, withVerdict } from "./changes.js";
import type { Obstacle } from "./foresight.js";
import type { Who } from "./words.js";

/** The change has been made, so a failure here is only a warning. An undo takes back the change and the lifts of bans. */
export async function liftObstacles(
  made: Outcome,
  obstacles: Obstacle[],
  who: Who,
  limiter: string | undefined,
): Promise<Outcome> {
  const steps = [made];
  for (const { ban, offer } of obstacles) {
    const failed = ({ message }: Error): Outcome => ({
      text: `${offer}: that did not succeed. ${message}`,
      needsAttention: true,
    });
    steps.push(await (ban ? liftRule(ban) : resetClient(who, { limiter })).catch(failed));
  }
  return withVerdict(joined(steps), who, limiter);
}

/** Several outcomes as one. If a step has a question, the notice asks that and offers no undo. */
function joined(steps: Outcome[]): Outcome {
  const stopped = steps.find((step) => step.needsAttention);
  const undos = steps.flatMap((step) => step.next ?? []);
  async function perform(): Promise<Outcome> {
    const undone = [];
    for (const undo of undos.toReversed()) undone.push(await undo.perform());
    return joined(undone);
  }
  const undo = undos.length > 0 && steps.every((step) => step.next) ? { verb: "Undo", perform } : undefined;
  return {
    text: steps.map((step) => step.text).join(" "),
    warnings: steps.flatMap((step) => step.warnings ?? []),
    next: stopped ? stopped.next : undo,
    needsAttention: stopped !== undefined,
    client: steps[0]?.client,
  };
}
