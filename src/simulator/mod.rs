//! Runs the engine and the dispatcher against modelled servers, on a virtual clock and from a seed.
//!
//! `world` is the clock and the network, `servers` and `scripts` the model of Redis, `process` and `callers` the product
//! and its users, and `oracle` the invariants. `faults` and `random` draw faults and traffic from a seed. `rules`
//! and `overshoot` each have traffic and a judge of their own. The other files are set-ups by hand.

mod callers;
mod faults;
mod leases;
mod oracle;
mod outages;
mod overshoot;
mod process;
mod random;
mod scenarios;
pub mod scripts;
mod servers;
mod turns;
mod waiting;
mod world;
