/** A list of runs or deliveries reads this many, newest first. Its `before` reaches the older ones. */
export const LISTED_MAX = 1000;
