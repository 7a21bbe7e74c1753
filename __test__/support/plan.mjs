// The plan and the size of the load that billing.mjs and billed-app.mjs share.
export const [PROCESSES, LANES, MOST_COST] = [3, 4, 40];

export const planOf = (anchor) => ({
  name: "api",
  limits: [
    { name: "burst", window: "1s", algorithm: "token-bucket", max: 1e6 },
    { name: "quota", period: "month", unit: "tokens", anchor, max: 1e9 },
  ],
});
