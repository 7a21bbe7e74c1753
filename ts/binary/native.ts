import type * as Binding from "../../native/binding.js";
import { RateLimitError, toStderr } from "../common/errors.js";
import { explainLoadFailure } from "./explain.js";

function load(): typeof Binding {
  try {
    return require("../../native/binding.js");
  } catch (cause) {
    const message = `${explainLoadFailure(cause)} See docs/guides/install.md.`;
    const error = new RateLimitError("ERR_RATE_LIMIT_NO_BINARY", message, { cause });
    toStderr(error.code, error.message);
    throw error;
  }
}

export const native: typeof Binding = load();
export type Channel = Binding.Channel;
export type Ranges = Binding.Ranges;
export type Scanner = Binding.Scanner;
