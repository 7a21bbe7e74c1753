// A paid API that counts words. Its customers, their usage and their invoices are all in Postgres.
import { randomUUID } from "node:crypto";
import { createLimiter } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/node";
import express from "express";

export const PLANS = {
  free: { words: 1000, overage: 0, cents: 0, centsPerWord: 0 },
  pro: { words: 5000, overage: Infinity, cents: 2000, centsPerWord: 1 },
};

export const TABLES = `
  create table customers (id text primary key, token text unique not null, plan text not null, since timestamptz not null);
  create table invoices (customer text, starts_at timestamptz, words bigint, overage bigint, cents bigint, primary key (customer, starts_at))`;

export function createApi({ pool, store, clock = Date.now }) {
  // Checks ask for the customer several times, so a real app caches this.
  const customer = async (id) => (await pool.query("select * from customers where id = $1", [id])).rows[0];
  const planOf = async (id) => PLANS[(await customer(id)).plan];
  const quota = createLimiter({
    name: "api",
    store,
    period: "month",
    unit: "words",
    max: async (id) => (await planOf(id)).words,
    overage: async (id) => (await planOf(id)).overage,
    anchor: async (id) => (await customer(id)).since,
  });
  const metered = rateLimit({
    limiter: quota,
    key: (req) => req.customerId,
    cost: { words: (req) => req.words },
  });

  const app = express().use(express.json());

  app.post("/signup", async (req, res) => {
    const { id, plan } = req.body ?? {};
    if (!id || typeof id !== "string" || !Object.hasOwn(PLANS, plan)) return res.sendStatus(400);
    const token = randomUUID();
    const sql = "insert into customers values ($1, $2, $3, $4) on conflict do nothing";
    const { rowCount } = await pool.query(sql, [id, token, plan, new Date(clock())]);
    return rowCount ? res.json({ token }) : res.sendStatus(409);
  });

  app.use("/v1", async (req, res, next) => {
    const token = req.headers.authorization?.replace("Bearer ", "");
    const { rows } = await pool.query("select id from customers where token = $1", [token]);
    if (rows.length === 0) return res.sendStatus(401);
    req.customerId = rows[0].id;
    req.words = String(req.body?.text ?? "").match(/\S+/g)?.length ?? 0;
    next();
  });

  app.post("/v1/count", metered, (req, res) => res.json({ words: req.words }));
  app.get("/v1/usage", async (req, res) => res.json((await quota.usage(req.customerId))[0]));
  return app;
}
