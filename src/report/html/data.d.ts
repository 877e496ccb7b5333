// What `data.rs` packs into the page. A "row" is an index into the columns of `stacks` and of each `Sums`.

interface Caption {
  name: string;
  place: string;
  role: number;
  /** With the whole signature and path. */
  full: string;
  source: string;
}

/** One tree for all paths. A node's parent is -1 at the top. */
interface Paths {
  labels: Caption[];
  parent: number[];
  label: number[];
}

interface Sums {
  view: string;
  measure: string;
  title: string;
  bytes: ArrayLike<number>;
  /** The standard error of the bytes. */
  deviation: ArrayLike<number>;
  blocks: ArrayLike<number>;
}

/** The rows of one process that changed in one stretch of time, and by how much since its start. */
interface Epoch {
  process: number;
  index: number;
  peak: number;
  stack: number[];
  gained: number[];
  toPeak: number[];
  allocated: number[];
}

interface Band {
  low: number[];
  high: number[];
}

interface SourceFile {
  title: string;
  isNewer: boolean;
  lines: { number: number | null; text: string }[];
}

interface Section {
  name: string;
  /** Sections on one row of the timeline do not overlap. */
  row: number;
  startMs: number;
  endMs: number;
  peak: number;
}

interface Data {
  first: { view: string; measure: string };
  whyEmpty: string;
  /** What the timeline's `rss` is. */
  total: string;
  mergedStacks: number;
  paths: Paths;
  /** Labels. */
  processes: number[];
  files: SourceFile[];
  /** The label of what has no `layer`, or null if nothing has one. */
  noLayer: number | null;
  /** `folded`, `whole` and `layer` are nodes or -1, `thread` is a label, and `line` counts through the lines of all files, or is -1. */
  stacks: { folded: number[]; whole: number[]; process: number[]; thread: number[]; layer: number[]; line: number[] };
  sums: Sums[];
  sections: Section[];
  history: { widthMs: number; count: number; epochs: Epoch[] };
  /** Pairs of the milliseconds before the end, and RSS. */
  lastSeconds: number[][] | null;
  timeline: { lengthMs: number; widthMs: number; rss: Band; held: Band; rate: number[] };
}
