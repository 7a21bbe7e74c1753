// Made-up traffic for the dashboard: steady customers, one that outgrows its plan, a scraper, and password guesses.
// The requests are objects in this process, and use no network.
import { createLimiter } from "cooper-rate-limit";
import { rateLimit } from "cooper-rate-limit/fetch";

/** Requests a second: as a rule, and from the start of the incident. */
const CUSTOMERS = [
  { name: "Acme Corp", usual: 3, incident: 8 },
  { name: "Globex", usual: 3, incident: 3 },
  { name: "Initech", usual: 2, incident: 2 },
  { name: "Umbrella", usual: 1.5, incident: 1.5 },
  { name: "Hooli", usual: 1, incident: 1 },
  { name: "Free trial 8841", usual: 0.2, incident: 16 },
];

/** A whole number whose average is `rate`. */
const about = (rate) => Math.floor(rate * 2 * Math.random() + Math.random());

/** It gives a function that sends one second of traffic. Without `store`, it counts in the default store. */
export function createTraffic(store) {
  const byCustomer = (options) =>
    rateLimit({
      store,
      key: (request) => request.headers.get("x-customer"),
      label: (request) => request.headers.get("x-customer"),
      ...options,
    })(() => new Response());
  const api = byCustomer({
    name: "api",
    limits: [
      { name: "burst", window: "4s", max: 24, algorithm: "token-bucket" },
      { name: "hourly", window: "1h", max: 50_000 },
    ],
  });
  const search = byCustomer({ name: "search", window: "1m", max: 600 });
  const exports = byCustomer({ name: "exports", window: "1m", max: 20, shadow: true });
  const login = createLimiter({ store, name: "login", window: "1m", max: 5, lockout: "5m" });

  return async (isIncident) => {
    const checks = [];
    const send = (rate, check) => checks.push(...Array.from({ length: about(rate) }, check));
    for (const { name, usual, incident } of CUSTOMERS) {
      const request = () => new Request("http://app.example/", { headers: { "x-customer": name } });
      send(isIncident ? incident : usual, () => api(request()));
      send(usual / 2, () => search(request()));
      send(usual / 8, () => exports(request()));
    }
    send(1, () => login.consume({ ip: `198.51.100.${1 + Math.floor(Math.random() * 250)}` }));
    if (isIncident) send(2, () => login.consume({ ip: "203.0.113.7" }));
    await Promise.all(checks);
  };
}
