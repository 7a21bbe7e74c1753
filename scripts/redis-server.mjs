// Finds the servers that the tests and the benchmark start, and installs those that are missing.
import { findOrInstall } from "./find-program.mjs";

const INSTALLS = [
  ["apt-get", "apt-get update && apt-get install -y --no-install-recommends redis-server nutcracker"],
  ["dnf", "dnf install -y valkey || dnf install -y redis; dnf install -y nutcracker"],
  ["apk", "apk add redis twemproxy"],
  ["pacman", "pacman -S --noconfirm valkey"],
  ["brew", "brew install redis twemproxy"],
];

/** `TEST_REDIS_SERVER` names another binary. */
export const findServer = () =>
  process.env.TEST_REDIS_SERVER || findOrInstall(() => ["redis-server", "valkey-server"], INSTALLS);
export const findTwemproxy = () => findOrInstall(() => ["nutcracker", "/usr/sbin/nutcracker"], INSTALLS);
