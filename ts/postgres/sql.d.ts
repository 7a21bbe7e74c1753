// The build writes this module, from ledger.sql.
export declare const LEDGER_SQL: string;
