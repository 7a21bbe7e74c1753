// Builds a Nest app without the decorator syntax, which plain JS lacks.
import "reflect-metadata";
import { Controller, Module } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { ExpressAdapter } from "@nestjs/platform-express";
import { FastifyAdapter } from "@nestjs/platform-fastify";

/** Each route has its `handle`, the `decorators` of that method, and those of its `parameters`. */
export function nestApp(isFastify, routes, module = {}) {
  class Routes {}
  for (const [name, { handle, decorators, parameters = [] }] of Object.entries(routes)) {
    // The throttler's key holds the handler's name.
    Object.assign(Routes.prototype, { [name]: (...args) => handle(...args) });
    for (const [place, decorate] of parameters.entries()) decorate(Routes.prototype, name, place);
    Reflect.decorate(
      decorators,
      Routes.prototype,
      name,
      Object.getOwnPropertyDescriptor(Routes.prototype, name),
    );
  }
  Controller()(Routes);
  class App {}
  Module({ ...module, controllers: [Routes] })(App);
  const adapter = isFastify ? new FastifyAdapter() : new ExpressAdapter();
  return NestFactory.create(App, adapter, {
    logger: false,
    abortOnError: false,
    forceCloseConnections: true,
  });
}
