/** A wrong set-up shows in the first calls, and in most later ones. So only some are looked at. */
const FIRST = 200;
const THEN_EVERY = 64;

export class Sampler {
  #calls = 0;

  isDue(): boolean {
    return this.#calls++ < FIRST || this.#calls % THEN_EVERY === 0;
  }
}
