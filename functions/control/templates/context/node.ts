export interface Node {
  type: 'file' | 'directory' | 'symlink';
  mode: number;
  mtime: Date;
  /** A file's SHA-256, or a link's target. */
  content?: string;
  /** Of a file: the entry that has its bytes. Hard links share one. */
  ordinal?: number;
  children?: Map<string, Node>;
}
