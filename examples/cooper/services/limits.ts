import { rateLimit } from "cooper-rate-limit";
import { cooper } from "cooper-stack/middleware";

cooper.use(rateLimit({ window: "1m", max: 100 }));
