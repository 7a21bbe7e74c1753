//! Runs the backend and the dispatcher against modelled servers, on a virtual clock and from a seed.
//!
//! `world` is the clock and `network` the connections. `servers`, `data` and `scripts` are the model of Redis, `process` and
//! `callers` the product and its users, and `oracle` the invariants. `limiters`, `traffic` and `faults` draw a run from a seed.
//! `scenarios` has set-ups by hand, which the same oracle judges.

mod callers;
mod data;
mod faults;
mod limiters;
mod network;
mod oracle;
mod process;
mod scenarios;
pub mod scripts;
mod servers;
mod traffic;
mod world;
