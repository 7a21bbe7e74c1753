// Runs commands a few at a time, and prints each one's output in one piece.
import { spawn } from "node:child_process";
import { constants, setPriority } from "node:os";
import { root } from "./run.mjs";

const running = new Set();
process.on("exit", () => {
  for (const child of running) child.kill();
});
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(1));

/** With `yields`, it takes only the CPU time that other jobs leave. */
export async function runJob({ name, command: [program, ...args], env, yields = false }) {
  const began = performance.now();
  const child = spawn(program, args, {
    cwd: root,
    env: { ...process.env, ...env },
    stdio: ["ignore", "pipe", "pipe"],
  });
  running.add(child);
  if (yields && child.pid) setPriority(child.pid, constants.priority.PRIORITY_LOW);
  let output = "";
  for (const stream of [child.stdout, child.stderr])
    stream.setEncoding("utf8").on("data", (text) => (output += text));
  child.on("error", (error) => (output += `Could not run ${program}: ${error.message}\n`));
  const passed = (await new Promise((resolve) => child.on("close", resolve))) === 0;
  running.delete(child);
  const seconds = (performance.now() - began) / 1000;
  console.log(`── ${name} ${passed ? "passed" : "FAILED"} in ${seconds.toFixed(1)} s\n${output}`);
  return { name, passed, seconds };
}

/** Starts the jobs in their order, `atOnce` at a time. One that fails stops no other. */
export async function runJobs(jobs, atOnce) {
  const [waiting, results] = [[...jobs], []];
  async function lane() {
    while (waiting.length > 0) results.push(await runJob(waiting.shift()));
  }
  await Promise.all(Array.from({ length: atOnce }, lane));
  return results;
}
