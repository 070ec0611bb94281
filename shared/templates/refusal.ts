const COMPLAINT_MAX_CHARS = 600;

/** A fault in a Dockerfile or a context, found by code that does not know where it is. The message is a clause. */
export class Refusal extends Error {
  constructor(complaint: string) {
    super(complaint.length > COMPLAINT_MAX_CHARS ? `${complaint.slice(0, COMPLAINT_MAX_CHARS)}…` : complaint);
  }
}
