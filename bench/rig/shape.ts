/** Added to the first byte of every answer from each service. */
export const FIRST_BYTE_MS = { s3: 50, dynamodb: 5, sqs: 20 };
export const CONNECTION_BYTES_PER_SECOND = 90e6;

/** A port on loopback, or a Unix socket. */
type Place = { host: '127.0.0.1'; port: number } | { path: string };

/** What one proxy does. */
export interface Route {
  listen: Place;
  server: Place;
  firstByteMs: number;
}

/** What has crossed a proxy. The bytes are those of the answers. */
export interface Traffic {
  requests: number;
  bytes: number;
}
