// docs/reference/other-limiters.md has every option of the other limiters, and the examples of
// docs/guides/migrating.md run as printed.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { createLimiter, memoryStore } from "cooper-rate-limit";
import { admitted, together } from "../support/kit.mjs";
import { exec, project, root, script, tool } from "../support/programs.mjs";
import { startRedis } from "../support/servers.mjs";

const read = (name) => readFileSync(join(root, name), "utf8");
const section = (page, library) =>
  read(page)
    .split(/^## /m)
    .find((text) => text.startsWith(`From ${library}\n`));
const table = (library) => section("docs/reference/other-limiters.md", library);
const example = (library) => /```[jt]s\n(.*?)```/s.exec(section("docs/guides/migrating.md", library))[1];

/** Each library's type file, and the types in it that hold options. */
const TYPES = {
  "express-rate-limit": ["dist/index.d.ts", "Options"],
  "@fastify/rate-limit": [
    "types/index.d.ts",
    "CreateRateLimitOptions",
    "RateLimitOptions",
    "RateLimitPluginOptions",
  ],
  "@nestjs/throttler": [
    "dist/throttler-module-options.interface.d.ts",
    "ThrottlerOptions",
    "ThrottlerModuleOptions",
    "ThrottlerAsyncOptions",
  ],
};

/** The names at the first level of indentation in a type's braces. */
function fieldsOf(source, type) {
  const declaration = new RegExp(`^( *)export (?:type|interface) ${type}\\b[^\\n]*\\{\\n(.*?)^\\1\\}`, "ms");
  const body = declaration.exec(source)[2];
  const [indent] = /^\s*/.exec(body);
  return [...body.matchAll(new RegExp(`^${indent}(\\w+)\\??:`, "gm"))].map(([, name]) => name);
}

for (const [library, [file, ...types]] of Object.entries(TYPES)) {
  test(`every option of ${library} has a row`, () => {
    const source = read(`node_modules/${library}/${file}`);
    const options = types.flatMap((type) => fieldsOf(source, type));
    assert(options.length >= 20, `Only these were found: ${options}`);
    const hasRow = (option) => new RegExp(`^\\| [^|]*\`${option}[\`:]`, "m").test(table(library));
    assert.deepEqual(
      options.filter((option) => !hasRow(option)),
      [],
    );
  });
}

/** Prints what three requests to `server` get. A wait is given in minutes, and masked in a body. */
const ASK = `
  const answers = [];
  for (let n = 0; n < 3; n++) {
    const response = await fetch("http://127.0.0.1:" + server.address().port);
    const text = (await response.text()).replace(/retry in \\d+ \\w+/, "retry in a while");
    const { status, headers } = response;
    answers.push([status, headers.get("x-ratelimit-remaining"), Math.round(Number(headers.get("retry-after")) / 60), text]);
  }
  console.log(JSON.stringify(answers));`;

async function assertAlike(packages, app, ours, theirs) {
  const run = (limiter) => {
    const files = { "app.mjs": `${app(limiter)}\n${ASK}\nprocess.exit();` };
    return script('await import("./app.mjs");', { files, packages });
  };
  const [here, there] = await Promise.all([run(ours), run(theirs)]);
  assert.deepEqual(here.result, there.result);
  assert.deepEqual(
    here.result.map(([status]) => status),
    [200, 200, 429],
  );
}

test("the Express example answers as express-rate-limit does", () =>
  assertAlike(
    ["express", "express-rate-limit"],
    (limiter) => `import express from "express";
      const app = express();
      ${limiter}
      const server = app.get("/", (_, res) => res.send("ok")).listen(0, "127.0.0.1");
      await new Promise((resolve) => server.on("listening", resolve));`,
    example("express-rate-limit"),
    'import { rateLimit } from "express-rate-limit"; app.use(rateLimit({ windowMs: 900_000, limit: 2 }));',
  ));

test("the Fastify example answers as @fastify/rate-limit does", () =>
  assertAlike(
    ["fastify", "@fastify/rate-limit"],
    (limiter) => `import fastify from "fastify";
      const app = fastify(), { server } = app;
      ${limiter}
      await app.get("/", async () => "ok").listen({ port: 0, host: "127.0.0.1" });`,
    example("@fastify/rate-limit"),
    'await app.register(import("@fastify/rate-limit"), { timeWindow: 900_000, max: 2 });',
  ));

test("the example for rate-limiter-flexible starts and ends its windows as that does", async () => {
  const timeline = `
    const answers = [];
    for (const minutes of [7, 7, 7, 1, 20, 0, 0]) {
      mock.timers.tick(minutes * 60_000);
      answers.push(await ask());
    }
    console.log(JSON.stringify(answers));`;
  const ours = `${example("rate-limiter-flexible").replace("({ name:", "({ store: memoryStore({ clock: () => Date.now() }), name:")}
    import { memoryStore } from "cooper-rate-limit";
    const ask = () => limiter.consume("k").then(({ allowed, resetMs }) => [allowed, resetMs / 60_000]);`;
  const theirs = `import { RateLimiterMemory } from "rate-limiter-flexible";
    const limiter = ${/\/\/ (new .*)/.exec(ours)[1]}, as = (allowed) => ({ msBeforeNext }) => [allowed, msBeforeNext / 60_000];
    const ask = () => limiter.consume("k").then(as(true), as(false));`;
  for (const limiter of [ours, theirs]) {
    const files = {
      "app.mjs": `import { mock } from "node:test"; mock.timers.enable({ apis: ["Date"] }); ${limiter}${timeline}`,
    };
    const { result } = await script('await import("./app.mjs");', {
      files,
      packages: ["rate-limiter-flexible"],
    });
    assert.equal(result.join(" "), "true,15 true,8 false,1 true,15 true,15 true,15 false,15");
  }
});

test("the Bottleneck example runs jobs in order, two at once, as Bottleneck does", async () => {
  // The first two jobs end only after a third would have begun, were there no cap.
  const jobs = `
    const [order, { setTimeout: sleep }] = [[], await import("node:timers/promises")];
    let [running, most, paired] = [0, 0];
    const pair = new Promise((resolve) => (paired = resolve)).then(() => sleep(50));
    const results = await Promise.all([0, 1, 2, 3].map((n) => schedule(async () => {
      most = Math.max(most, ++running);
      if (order.push(n) === 2) paired();
      await pair;
      running--;
      return n * 2;
    })));
    console.log(JSON.stringify({ order, most, results }));`;
  const theirs = `import Bottleneck from "bottleneck";
    const limiter = new Bottleneck({ maxConcurrent: 2, minTime: 20 }), schedule = (work) => limiter.schedule(work);`;
  for (const limiter of [example("Bottleneck"), theirs]) {
    const files = { "app.mjs": limiter + jobs };
    const { result } = await script('await import("./app.mjs");', { files, packages: ["bottleneck"] });
    assert.deepEqual(result, { order: [0, 1, 2, 3], most: 2, results: [0, 2, 4, 6] });
  }
});

test("the algorithm that the table gives a reservoir admits no second batch at a window's edge", async () => {
  const [, named] = /^\| `reservoirRefreshAmount`.*`algorithm: "(.*?)"`/m.exec(table("Bottleneck"));
  async function batches(algorithm) {
    let now = Date.UTC(2030, 0, 1) - 1;
    const store = memoryStore({ clock: () => now });
    const limiter = createLimiter({ name: algorithm, window: "1m", max: 5, algorithm, store });
    const sizes = [];
    for (const step of [0, 2, 60_000]) {
      now += step;
      sizes.push(admitted(await together(10, () => limiter.consume("all"))));
    }
    return sizes;
  }
  assert.deepEqual(await batches(named), [5, 0, 5]);
  assert.deepEqual(await batches("fixed-window"), [5, 5, 5]);
});

test("the Nest example fits Nest's types, and counts in Redis", async (t) => {
  const redis = await startRedis();
  t.after(() => redis.stop());
  const compilerOptions = {
    strict: true,
    exactOptionalPropertyTypes: true,
    experimentalDecorators: true,
    skipLibCheck: true,
    module: "nodenext",
    target: "es2022",
    types: ["node"],
  };
  const main = `import { Controller, Get, Module } from "@nestjs/common";
    import { NestFactory } from "@nestjs/core";
    import { AppModule } from "./app.js";
    @Controller() class Home { @Get() home() { return "ok"; } }
    @Module({ imports: [AppModule], controllers: [Home] }) class Root {}
    const app = await NestFactory.create(Root, { logger: false });
    const server = await app.listen(0, "127.0.0.1");
    ${ASK}
    await app.close();`;
  const files = {
    "app.ts": example("@nestjs/throttler"),
    "main.ts": main,
    "tsconfig.json": JSON.stringify({ compilerOptions }),
  };
  const cwd = project(files, ["@nestjs/common", "@nestjs/core", "@nestjs/throttler", "@types/node"]);
  const compiled = await exec([tool("tsc")], { cwd });
  assert.equal(compiled.code, 0, compiled.stdout);
  const { code, stdout, stderr } = await exec([process.execPath, "main.js"], {
    cwd,
    env: { REDIS_URL: redis.url },
  });
  assert.equal(code, 0, stderr);
  assert.deepEqual(
    JSON.parse(stdout).map((answer) => answer.slice(0, 3)),
    [
      [200, "1", 0],
      [200, "0", 0],
      [429, null, 15],
    ],
  );
  assert.match((await redis.counters()).join(), /nest-default/);
});
