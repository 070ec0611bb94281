import { loadNode } from '../load-node.ts';
import type { Transfer, TransferOptions, UploadOptions } from '../types.ts';
import { FileCalls } from './file-calls.ts';

/** A sandbox's files, and copies between them and local ones. */
export class Files extends FileCalls {
  /** Copies a local file or folder to exactly `to`. A folder is merged into what is there. Needs Node. */
  async upload(from: string, to: string, options: UploadOptions = {}): Promise<Transfer> {
    return (await loadNode('Uploading from a path')).upload(this.api, from, await this.resolve(to, options), options);
  }

  /** The reverse of `upload`. Whatever the guest sends, nothing outside `to` is written. Needs Node. */
  async download(from: string, to: string, options: TransferOptions = {}): Promise<Transfer> {
    return (await loadNode('Downloading to a path')).download(this.api, await this.resolve(from, options), to, options);
  }
}
