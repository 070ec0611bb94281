/** Users' maps are stored as pairs, so that no key of theirs is ever an attribute name. */
export type Pairs = [key: string, value: string][];
