export const registry = { globalMiddleware: [], routes: new Map() };
