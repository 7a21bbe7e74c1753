// The names that the docs' fragments use and do not declare. A block's own declaration hides the one here.
// Whatever comes from this package has its real type.
type Ours = typeof import("cooper-rate-limit");

declare const createLimiter: Ours["createLimiter"];
declare const redisStore: Ours["redisStore"];
declare const rateLimit: typeof import("cooper-rate-limit/node").rateLimit;
declare const store: import("cooper-rate-limit").Store;
declare const limiter: import("cooper-rate-limit").Limiter;
declare const limits: import("cooper-rate-limit").TierList["limits"];

// A block's `app` and `login` are those of the entry that it imports, and otherwise Express's.
declare namespace hosts {
  const node: { app: import("express").Express; login: import("express").RequestHandler };
  const fastify: { app: import("fastify").FastifyInstance; login: import("fastify").RouteHandlerMethod };
  const hono: { app: import("hono").Hono; login: import("hono").Handler };
  const koa: { app: import("koa"); login: import("koa").Middleware };
}
declare const express: typeof import("express");
declare const AuthGuard: new () => import("@nestjs/common").CanActivate;

interface Tenant {
  id: string;
  name: string;
  plan: "free" | "pro";
  period: import("cooper-rate-limit").PeriodBounds | null;
}

interface Job {
  id: string;
  tenantId: string;
  tokens: number;
}

/** Stripe's, as far as the docs use it. */
interface Subscription {
  items: { data: { current_period_start: number; current_period_end: number }[] };
}

/** What the reader's own middleware sets. */
declare namespace Express {
  interface Request {
    user: { id: string; org: string; plan: "free" | "pro" | "internal" };
    tenant: Tenant;
  }
}

// The reader's own values and functions.
declare const key: string;
declare const org: string;
declare const user: string;
declare const userId: string;
declare const signal: AbortSignal;
declare function authenticate(email: string, password: string): Promise<{ token: string }>;
declare function buildExport(): Promise<void>;
declare function doNextJob(): Promise<void>;
declare function estimate(body: unknown): number;
declare function fetchContacts(): Promise<string[]>;
declare function findTenant(id: unknown): Promise<Tenant>;
declare function planOf(id: string): Promise<Record<"max" | "burst" | "tokens", number>>;
declare function saveTenant(id: string, changes: Partial<Tenant>): Promise<void>;
declare function saveInvoice(invoice: object): Promise<void>;
declare function tenantIdOf(credential: string | undefined): Promise<string | undefined>;
declare function mail(tenantId: string, facts: object): Promise<void>;
declare function answer(input: unknown): Promise<{ tokens: number }>;
declare function work(): Promise<void>;

declare module "@/lib/session" {
  export function signIn(email: string, password: string): Promise<boolean>;
}

// Logging in to Redis.
declare const username: string;
declare const password: string;
declare const principalObjectId: string;
declare const cert: Buffer;
declare const readFileSync: typeof import("node:fs").readFileSync;

// Packages that are not installed, as far as the docs use them.
declare const signer: {
  presign(request: object, options: { expiresIn: number }): Promise<{ query?: Record<string, string> }>;
};
declare class DefaultAzureCredential {
  getToken(scope: string): Promise<{ token: string }>;
}

declare module "cooper-stack/db" {
  export function database(name: string): object;
}

declare module "cooper-stack/api" {
  // biome-ignore lint/suspicious/noExplicitAny: Cooper types a request and a result so.
  type Untyped = any;
  type Middleware = (req: Untyped, next: (req: Untyped) => Promise<Untyped>) => Promise<Untyped>;
  export function api(
    route: { method: string; path: string; auth?: boolean; middleware?: Middleware[] },
    handler: (input: Untyped, principal: Untyped) => Promise<unknown>,
  ): unknown;
}

// Jest's globals. Its own types export them only as a module.
declare const test: typeof import("@jest/globals").test;
declare const expect: typeof import("@jest/globals").expect;
declare const beforeEach: typeof import("@jest/globals").beforeEach;
declare const afterAll: typeof import("@jest/globals").afterAll;

declare module "cooper-stack/middleware" {
  export const cooper: { use(...middleware: unknown[]): void };
}

declare module "cooper-stack/rateLimit" {
  export { rateLimit } from "cooper-rate-limit";
}
