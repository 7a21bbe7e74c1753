const STATUS = { RATE_LIMITED: 429, INVALID_ARGUMENT: 400, UNAUTHORIZED: 401, PERMISSION_DENIED: 403 };

export class CooperError extends Error {
  constructor(code, message) {
    super(message);
    Object.assign(this, { code, statusCode: STATUS[code] ?? 500 });
  }
}
