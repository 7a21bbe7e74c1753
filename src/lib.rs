//! The counting core of cooper-rate-limit.
//!
//! Imports point one way: `binding`, `engine`, `store`, `algorithm`. `front` stands apart from the last three.
//! docs/internals/architecture.md has the picture.

// Unit tests build without the binding, so that they need no Node.
#![cfg_attr(test, allow(dead_code))]

mod account;
mod activity;
mod address;
mod admin;
mod algorithm;
mod backend;
#[cfg(not(test))]
mod binding;
mod calendar;
mod clock;
mod command;
mod decision;
mod duration;
mod engine;
mod error;
mod event;
mod fair_queue;
mod front;
mod id;
mod key;
mod ledger;
mod net;
mod policy;
mod rules;
mod selector;
#[cfg(test)]
mod simulator;
mod stats;
mod store;
mod table;
#[cfg(test)]
mod testing;
