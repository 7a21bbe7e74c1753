//! Runs the engine and the dispatcher against modelled servers, on a virtual clock and from a seed.
//!
//! `world` is the clock and the network, `servers` the model of Redis, and `oracle` the invariants. `random`
//! draws traffic and faults from a seed, and `scenarios` and `leases` set up loads by hand.

mod callers;
mod leases;
mod oracle;
mod process;
mod random;
mod scenarios;
pub mod scripts;
mod servers;
mod turns;
mod waiting;
mod world;
