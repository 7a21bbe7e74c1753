/** A request that the dashboard turns down. Its message is for the person at the page. */
export class Rejection extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}
