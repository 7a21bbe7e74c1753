/** Cooper's built-in limiter, which no test should reach. */
export const rateLimit = () => () => {
  throw new Error("The built-in limiter ran.");
};
