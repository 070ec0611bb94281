/** Every error code that a client can see, with its HTTP status. Codes are part of the public contract. */
export const ERROR_STATUS = {
  invalid_request: 400,
  unauthorized: 401,
  out_of_credit: 402,
  forbidden: 403,
  not_found: 404,
  timeout: 408,
  conflict: 409,
  idempotency_mismatch: 409,
  wrong_state: 409,
  incompatible_snapshot: 409,
  output_evicted: 410,
  too_large: 413,
  unsupported_media_type: 415,
  edge_required: 422,
  too_many_requests: 429,
  internal: 500,
  snapshot_damaged: 500,
  not_implemented: 501,
  guest_unreachable: 502,
  host_unreachable: 502,
  outcome_unknown: 502,
  no_capacity: 503,
  unavailable: 503,
  disk_full: 507,
} as const;

export type ErrorCode = keyof typeof ERROR_STATUS;

/** A failure whose message is meant for the user. Any other error reaches a client as a bare 500. */
export class TorporError extends Error {
  readonly code: ErrorCode;
  /** Extra fields for the answer's `data`, such as the name of the bad field. */
  readonly details: Record<string, unknown>;

  constructor(code: ErrorCode, message: string, details: Record<string, unknown> = {}, options?: ErrorOptions) {
    super(message, options);
    this.name = 'TorporError';
    this.code = code;
    this.details = details;
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is TorporError {
  return error instanceof TorporError && codes.includes(error.code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Whether a system call failed with one of these `errno` names. */
export function isErrno(error: unknown, ...names: string[]): boolean {
  return names.includes((error as NodeJS.ErrnoException | undefined)?.code ?? '');
}

/** A handler for `catch` that turns these `errno` names into `undefined`, and throws any other error. */
export function ignoreErrno(...names: string[]): (error: unknown) => undefined {
  return (error) => {
    if (!isErrno(error, ...names)) throw error;
  };
}

/** A 400 that names the field, in its message and as a key of `data`. */
export function invalid(field: string, complaint: string, details: Record<string, unknown> = {}): TorporError {
  return new TorporError('invalid_request', `${field} ${complaint}.`, { [field]: complaint, ...details });
}

export function notImplemented(feature: string): TorporError {
  return new TorporError('not_implemented', `Torpor does not have ${feature}.`, { feature });
}
