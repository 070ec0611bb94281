// Every guest sees the same link, so that a snapshot wakes in any namespace. Snapshots hold these values for ever.

export const GUEST_ADDRESS = '169.254.77.2';
export const GATEWAY_ADDRESS = '169.254.77.1';
export const PREFIX_LENGTH = 30;
/** At the gateway's address. */
export const BUCKET_PROXY_PORT = 1027;

export const GUEST_MAC = '06:00:a9:fe:4d:02';
export const GATEWAY_MAC = '06:00:a9:fe:4d:01';

/** The host's end of the link, inside the VM's namespace. */
export const TAP_NAME = 'tap0';
