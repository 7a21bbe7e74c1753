#!/usr/bin/env node
import { parseArgs } from "node:util";
import { type CommandResult, Exit, UsageError } from "../common/command.js";
import { printable, RateLimitError, reasonOf } from "../common/errors.js";
import { argument, whole } from "../options/read.js";
import type { Backend } from "../store/backend.js";
import { activity } from "./activity.js";
import { reset, top } from "./commands.js";
import { Unreachable } from "./counters.js";
import { doctor } from "./doctor.js";
import { addRule, lift, listHistory, listRules } from "./rules.js";
import { show } from "./show.js";
import { backendAt, storeOptions } from "./target.js";
import { HELP, OPTIONS, readCommand } from "./usage.js";

async function run(args: string[]): Promise<CommandResult> {
  if (args[0] === "run") {
    const wantsHelp = parseArgs({ args, options: OPTIONS, strict: false }).values.help;
    return wantsHelp ? run(["help"]) : (await import("../run/command.js")).run(args.slice(1));
  }
  const { values, positionals } = parseArgs({ args, options: OPTIONS, allowPositionals: true });
  const [word, operand, ...extra] = positionals;
  if (values.version) {
    const { version } = require("../../package.json");
    return { exit: Exit.done, json: { version }, lines: [version] };
  }
  if (values.help || word === "help")
    return { exit: Exit.done, json: { help: HELP }, lines: HELP.split("\n") };
  const command = readCommand(word, values);
  if (extra.length > 0)
    throw new UsageError(
      "There are too many arguments. Name one client, and quote a key that has spaces. Other values need a flag, as in --for 1h.",
    );
  if (command === "doctor") return doctor(operand ?? ".", values);
  if (command === "front") {
    if (operand !== undefined) throw new UsageError("front takes no argument. Give Cooper's port as --to.");
    return (await import("../front/command.js")).front(values);
  }
  const backend = (): Backend => backendAt(storeOptions(values));
  if (command === "ban" || command === "override" || command === "exempt")
    return addRule(backend(), command, operand, values);
  if (command === "lift") return lift(backend(), operand, values);
  if (operand !== undefined && /^(rules|activity|dashboard)$/.test(command))
    throw new UsageError(`${command} takes no argument.`);
  if (command === "dashboard") return (await import("./dashboard.js")).dashboard(values);
  if (command === "rules") return (values.history ? listHistory : listRules)(backend(), values);
  if (command === "activity") return activity(backend(), values);
  const filter = { limiter: values.limiter?.trim(), tier: values.tier?.trim() };
  if (command === "top") {
    if (operand !== undefined)
      throw new UsageError("top takes no argument. Choose a limiter with --limiter.");
    const count = whole(argument("--count", values.count ?? 10), 10, 1, 10_000);
    return top(storeOptions(values), filter, count);
  }
  if (!operand) throw new UsageError(`${command} needs an address or a key.`);
  if (command === "reset") return reset(storeOptions(values), filter, operand);
  return show(storeOptions(values), { ...filter, ip: values.ip, by: values.by }, operand);
}

function failure(error: unknown): CommandResult {
  // The argument parser quotes what it refuses, which may be a flag and a URL in one argument.
  const message =
    error instanceof TypeError
      ? error.message
          .replace(/(\w+:\/\/|\S*:\S*@).*/s, "(a URL)")
          .replaceAll("\n", " ")
          .replace(/ To specify a positional.*/, "")
      : reasonOf(error).replace(/^(for|note|max|since|limiter|tier|ip)(?= is )/, "--$1");
  const isOfRedis = error instanceof Unreachable || Object(error).code === "ERR_RATE_LIMIT_UNAVAILABLE";
  const exit = isOfRedis ? Exit.redis : Exit.usage;
  // A bad option has been written to stderr already.
  if (!(error instanceof RateLimitError && error.code.endsWith("_OPTION"))) {
    console.error(
      "%s",
      `cooper-rate-limit: ${printable(message)}${exit === Exit.usage ? " See --help." : ""}`,
    );
  }
  return { exit, json: { error: message }, lines: [] };
}

/** JSON leaves some characters as they are that a terminal would act on. */
function toJson(value: unknown): string {
  const escaped = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(/[\u007f-\uffff]/g, escaped);
}

async function main(args: string[]): Promise<void> {
  const { exit, json, lines } = await run(args).catch(failure);
  const wantsJson = parseArgs({ args, options: OPTIONS, strict: false }).values.json;
  const output = wantsJson ? [toJson(json)] : lines.map(printable);
  // A reader such as `head` may close the pipe early.
  process.stdout.on("error", () => {});
  process.stdout.write(output.map((line) => `${line}\n`).join(""));
  process.exitCode = exit;
}

void main(process.argv.slice(2));
