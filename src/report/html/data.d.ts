// What `subjects.rs` packs into the page. A "row" is an index into the columns of `stacks` and of each `Sums`.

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
  /** It is a phase of the training step that was traced. */
  isPhase: boolean;
}

/** The stacks of the host's memory, or of all GPUs. */
interface Source {
  isOfGpus: boolean;
  mergedStacks: number;
  paths: Paths;
  /** Labels. */
  processes: number[];
  files: SourceFile[];
  /** The label of what has no `layer`, or null if nothing has one. */
  noLayer: number | null;
  /** `folded`, `whole` and `layer` are nodes or -1, `thread` is a label, and `line` counts through the lines of all files. */
  stacks: { folded: number[]; whole: number[]; process: number[]; thread: number[]; layer: number[]; line: number[] };
  sums: Sums[];
  history: { widthMs: number; count: number; epochs: Epoch[] };
}

interface HolderRow {
  /** Parents come before their children. */
  parent: number | null;
  label: number;
  bytes: number;
  exclusive: number;
  change?: number | null;
  wasListed?: boolean;
  secondPath?: string | null;
  /** What it has outside the holders below it: a type's label, a count and bytes. */
  contents: number[][];
  /** The same by the line that allocated it: a line and bytes. */
  lines: number[][];
}

interface Markup {
  title: string;
  command: string;
  summary: string;
  account: string;
  steps: string;
  smallPrint: string;
}

/** The whole job, one process or one GPU. */
interface Subject {
  key: string;
  source: number;
  /** Among the processes of its source, or null for all of them. */
  process: number | null;
  /** Null for the subject that the page opens on. */
  markup: Markup | null;
  leadsWithAccount: boolean;
  whyEmpty: string;
  /** The nodes of a call that got no memory. */
  failed: { folded: number; whole: number; bytes: number } | null;
  holders: { title: string; remark: string; since?: string | null; areParts?: boolean; rows: HolderRow[] };
  timeline: {
    /** What `rss` is. */
    total: string;
    lengthMs: number;
    widthMs: number;
    rss: Band;
    held: Band;
    rate: number[];
    sections: Section[];
    /** Pairs of the milliseconds before the end, and RSS. */
    lastSeconds: number[][] | null;
  };
}

interface Page {
  first: { subject: string; view: string; measure: string };
  sources: Source[];
  subjects: Subject[];
}

/** A subject with its own part of its source. */
interface Data extends Source, Subject {
  hasStacks: boolean;
  /** By process of the source, the key of its subject if the page has that. */
  processKeys: (string | undefined)[];
}
