// Finds the browser that the dashboard's tests drive, and installs one if it is missing.
import { spawnSync } from "node:child_process";
import { delimiter, join } from "node:path";

/** Chrome comes first, since on Ubuntu `chromium` is a snap, or only a script that says to install one. */
const NAMES = ["google-chrome", "chromium", "chromium-browser"];
const MAC_APPS = ["Google Chrome", "Chromium"].map(
  (name) => `/Applications/${name}.app/Contents/MacOS/${name}`,
);

const INSTALLS = [
  ["apt-get", "apt-get update && apt-get install -y --no-install-recommends chromium fonts-liberation"],
  ["dnf", "dnf install -y chromium"],
  ["apk", "apk add chromium font-liberation"],
  ["pacman", "pacman -S --noconfirm chromium"],
  ["brew", "brew install --cask google-chrome"],
];

const works = (program) => spawnSync(program, ["--version"]).status === 0;

/** Playwright needs the whole path. */
function installed() {
  const folders = process.env.PATH.split(delimiter);
  const paths = NAMES.flatMap((name) => folders.map((folder) => join(folder, name)));
  return [...paths, ...MAC_APPS].find(works);
}

function install() {
  const [manager, command] = INSTALLS.find(([manager]) => works(manager)) ?? INSTALLS[0];
  const sudo = manager === "brew" || process.getuid?.() === 0 ? [] : ["sudo", "-n"];
  const [program, ...args] = [...sudo, "sh", "-c", command];
  spawnSync(program, args, { stdio: ["ignore", 2, 2] });
  const found = installed();
  if (found) return found;
  const advice = sudo.length > 0 ? `sudo sh -c '${command}'` : command;
  throw new Error(`Chromium cannot be run. Set TEST_CHROMIUM to its path, or install it with: ${advice}`);
}

/** `TEST_CHROMIUM` names another binary. */
export const findChromium = () => process.env.TEST_CHROMIUM || installed() || install();

/** A headless browser that calls no server of its maker. */
export async function launchChromium(args = []) {
  const { chromium } = await import("playwright-core");
  const quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"];
  return chromium.launch({ executablePath: findChromium(), args: [...quiet, ...args] });
}
