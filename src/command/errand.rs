//! A call to Redis that is about no client: it reads or changes the rules, or the activity.

use super::{Command, Limiter, OnStoreError, Request, Sender};
use crate::key::{Name, Scope};
use crate::policy::Policy;
use crate::store::redis::fault::Fault;
use parking_lot::Mutex;
use std::sync::{Arc, LazyLock};

/// An error in reply to it is its own, and no outage. `stats()` does not count it.
#[derive(Debug)]
pub struct Errand {
    /// With none, it is a `GET` of its key.
    pub script: Option<&'static str>,
    /// They share a hash tag. The first routes the call.
    pub keys: Vec<String>,
    pub arguments: Vec<Vec<u8>>,
    /// The connection leaves it here. A missing value is empty.
    pub reply: Mutex<Option<Result<Vec<u8>, Fault>>>,
}

impl PartialEq for Errand {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Errand {}

/// Every request has a limiter.
static NO_LIMITER: LazyLock<Arc<Limiter>> = LazyLock::new(|| {
    let name = Name { text: String::new(), derived: true };
    let scope = Scope::new(&name, Policy::from_label("1s").expect("it is a policy"));
    Arc::new(Limiter::new(scope, OnStoreError::Deny))
});

impl Errand {
    pub fn new(script: Option<&'static str>, keys: Vec<String>, arguments: Vec<Vec<u8>>) -> Self {
        Self { script, keys, arguments, reply: Mutex::new(None) }
    }

    pub fn into_request(self, sender: Sender, ticket: u64) -> Request {
        Request { sender, ..Request::new(ticket, NO_LIMITER.clone(), 0, Command::Errand(Arc::new(self))) }
    }
}
