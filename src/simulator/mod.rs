//! Runs the backend and the dispatcher against modelled servers, on a virtual clock and from a seed.
//!
//! `world` is the clock and `network` the connections. `servers`, `data` and `scripts` are the model of Redis, `process` and
//! `callers` the product and its users, and `oracle` the invariants. `limiters`, `traffic` and `faults` draw a run from a seed.
//! `postgres` is the model of a ledger, and `ledger_link` the way to it.
//! `scenarios` has set-ups by hand, which the same oracle judges.

mod callers;
mod data;
mod faults;
mod ledger_link;
mod limiters;
mod network;
mod oracle;
mod postgres;
mod process;
mod scenarios;
pub mod scripts;
mod servers;
mod traffic;
mod world;
