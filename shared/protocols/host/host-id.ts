import { z } from 'zod';

export const HostId = z.string().regex(/^[A-Za-z0-9][A-Za-z0-9-]{0,47}$/, 'must be a host id');
