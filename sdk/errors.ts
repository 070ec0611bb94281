import type { TorporErrorCode } from '../shared/client-error.ts';
import { TorporError } from '../shared/client-error.ts';
import type { ExecResult, SandboxInfo, TemplateInfo } from './types.ts';

export { TorporError, type TorporErrorCode };

/** A refusal or failure that the server answered. */
export class ApiError extends TorporError {
  override name = 'ApiError';
  readonly status: number;
  /** The answer's `data`, which names a bad field, for instance. */
  readonly details: Record<string, unknown>;
  /** Finds the request in the server's log. */
  readonly requestId: string | undefined;
  readonly retryAfterSeconds: number | undefined;

  constructor(status: number, details: Record<string, unknown>, headers?: Headers) {
    super(String(details.code ?? 'unknown'), String(details.message ?? `The server answered ${status}.`));
    this.status = status;
    this.details = details;
    this.requestId = headers?.get('x-request-id') ?? undefined;
    const wait = headers?.get('retry-after') ?? '';
    this.retryAfterSeconds = /^\d+$/.test(wait) ? Number(wait) : undefined;
  }
}

export class InvalidRequestError extends ApiError {
  override name = 'InvalidRequestError';
}
export class AuthenticationError extends ApiError {
  override name = 'AuthenticationError';
}
export class OutOfCreditError extends ApiError {
  override name = 'OutOfCreditError';
}
export class PermissionError extends ApiError {
  override name = 'PermissionError';
}
export class NotFoundError extends ApiError {
  override name = 'NotFoundError';
}
export class ConflictError extends ApiError {
  override name = 'ConflictError';
}
export class RateLimitError extends ApiError {
  override name = 'RateLimitError';
}
export class UnavailableError extends ApiError {
  override name = 'UnavailableError';
}

const BY_STATUS: Record<number, typeof ApiError> = {
  400: InvalidRequestError,
  401: AuthenticationError,
  402: OutOfCreditError,
  403: PermissionError,
  404: NotFoundError,
  409: ConflictError,
  413: InvalidRequestError,
  415: InvalidRequestError,
  429: RateLimitError,
  503: UnavailableError,
};

export function apiError(status: number, details: Record<string, unknown>, headers?: Headers): ApiError {
  return new (BY_STATUS[status] ?? ApiError)(status, details, headers);
}

export function notFound(message: string): NotFoundError {
  return new NotFoundError(404, { code: 'not_found', message });
}

/** A handler for `catch` that turns a 404 into `undefined`. */
export function unlessMissing(error: unknown): undefined {
  if (!(error instanceof NotFoundError)) throw error;
}

/** No whole answer came. The call may or may not have happened. */
export class ConnectionError extends TorporError {
  override name = 'ConnectionError';

  constructor(message: string, options?: ErrorOptions) {
    super('connection', message, options);
  }
}

/** A sandbox ended up in another status than the one that was waited for. */
export class StateError extends TorporError {
  override name = 'StateError';
  readonly sandbox: SandboxInfo;

  constructor(sandbox: SandboxInfo) {
    const { name, status, reason } = sandbox;
    super('wrong_state', `The sandbox ${name} is ${status === 'error' ? 'in error' : status}. ${reason ?? ''}`.trim());
    this.sandbox = sandbox;
  }
}

const SHOWN_STDERR_CHARS = 1000;

/** A command that was run with `check` did not succeed. */
export class CommandError extends TorporError {
  override name = 'CommandError';
  readonly result: ExecResult;

  constructor(result: ExecResult) {
    const { error, signal, exit_code, stderr } = result;
    const ending = error ?? `The command ${signal ? `was killed by ${signal}` : `exited with ${exit_code}`}.`;
    super('command_failed', `${ending}\n${stderr.slice(-SHOWN_STDERR_CHARS)}`.trim());
    this.result = result;
  }
}

export class BuildError extends TorporError {
  override name = 'BuildError';
  readonly template: TemplateInfo;

  constructor(template: TemplateInfo) {
    super('build_failed', `The template ${template.name} did not build. ${template.reason ?? ''}`.trim());
    this.template = template;
  }
}
