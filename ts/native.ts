import type * as Binding from "../native/binding.js";
import { RateLimitError, report } from "./errors.js";

function load(): typeof Binding {
  try {
    return require("../native/binding.js");
  } catch (cause) {
    const platform = `${process.platform}-${process.arch}`;
    const error = new RateLimitError(
      "ERR_RATE_LIMIT_NO_BINARY",
      `No native binary could be loaded for ${platform}. Install the package again on the machine or in the ` +
        "image that runs the app, with optional dependencies on: Alpine needs the musl build, other Linux " +
        "the gnu one. If the app is bundled, or this platform has no build, see docs/install.md.",
      { cause },
    );
    report(error.code, error.message);
    throw error;
  }
}

export const native: typeof Binding = load();
export type Channel = Binding.Channel;
export type Ranges = Binding.Ranges;
export type Scanner = Binding.Scanner;
