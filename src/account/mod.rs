//! An account is all that is stored of one client's quota: the present period, the one before, and each recent writer's totals.
//!
//! A writer is one process's dealings with one account. Every reply gives the writer its stored totals, so it can see what a
//! lost reply or a failover has done to them, and post the difference. It never sends a change again unseen.
//!
//! data.rs has the types. stored.rs changes it, as stored.lua does in Redis, and engine/accounts/ is the writer's side.
//! Times are epoch milliseconds on the store's clock. They are signed, since a period on a test's clock may start before 1970.

mod bytes;
mod data;
mod stored;

pub use bytes::layout_in_lua;
pub use data::*;
pub use stored::{Account, StoredJob};
