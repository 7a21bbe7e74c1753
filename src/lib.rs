//! The counting core of cooper-rate-limit.
//!
//! Imports point one way: `binding`, `engine`, `store`, `algorithm`.

// Unit tests build without the binding, so that they need no Node.
#![cfg_attr(test, allow(dead_code))]

mod address;
mod algorithm;
#[cfg(not(test))]
mod binding;
mod clock;
mod decision;
mod duration;
mod engine;
mod error;
mod key;
mod policy;
mod refusals;
mod stats;
mod store;
mod table;
#[cfg(test)]
mod testing;
