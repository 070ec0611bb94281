import type { AddressInfo } from 'node:net';
import { PutBucketPolicyCommand, S3Client } from '@aws-sdk/client-s3';
import { run } from '../../host-agent/system/run.ts';
import { clientConfig, type ServiceAddress } from '../../shared/aws/clients.ts';
import type { Undo } from '../../shared/undo.ts';
import { startMinio, toolPath } from '../../test/support/tools.ts';
import { FIRST_BYTE_MS, type Traffic } from './shape.ts';
import { startShaper } from './shaper.ts';

/** MinIO on loopback, behind the proxy that slows it down. */
export interface FarBucket {
  version: string;
  far: ServiceAddress;
  /** Past the proxy, for setting up what is not measured. */
  near: ServiceAddress;
  traffic(): Promise<Traffic>;
  /** Lets `PackReader` read a bucket. It holds only the image and the benchmark's loads. */
  allowUnsignedReads(bucket: string): Promise<void>;
}

/** Also puts its keys in this process's environment, in place of any real ones. */
export async function startFarBucket(dir: string, undo: Undo): Promise<FarBucket> {
  const { port, region, credentials } = await startMinio(dir, undo);
  for (const name of Object.keys(process.env)) if (name.startsWith('AWS_')) delete process.env[name];
  Object.assign(process.env, {
    AWS_ACCESS_KEY_ID: credentials.accessKeyId,
    AWS_SECRET_ACCESS_KEY: credentials.secretAccessKey,
    AWS_EC2_METADATA_DISABLED: 'true',
  });
  const at = (listening: number): ServiceAddress => ({ region, endpoint: `http://127.0.0.1:${listening}` });

  const host = '127.0.0.1';
  const shaper = await startShaper(
    { listen: { host, port: 0 }, server: { host, port }, firstByteMs: FIRST_BYTE_MS.s3 },
    undo,
  );
  return {
    version: /version (\S+)/.exec(await run(await toolPath('minio'), ['--version']))?.[1] ?? 'unknown',
    far: at((shaper.address as AddressInfo).port),
    near: at(port),
    async allowUnsignedReads(bucket) {
      const Statement = [
        { Effect: 'Allow', Principal: '*', Action: 's3:GetObject', Resource: `arn:aws:s3:::${bucket}/*` },
      ];
      const Policy = JSON.stringify({ Version: '2012-10-17', Statement });
      const client = new S3Client({ ...clientConfig(at(port)), forcePathStyle: true });
      await client.send(new PutBucketPolicyCommand({ Bucket: bucket, Policy }));
      client.destroy();
    },
    traffic: shaper.traffic,
  };
}
