// Cooper loads a file at start only if its text has "middleware(" in it, as this comment does.
import "./limits.ts";
