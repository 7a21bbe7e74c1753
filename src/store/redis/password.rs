//! Passwords that a function of the user's gives. JS calls the function, and Rust only asks for a value.

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::oneshot;

/// A password, or why there is none.
pub type Given = Result<String, String>;

pub struct Passwords {
    ask: Box<dyn Fn() + Send + Sync>,
    waiting: Mutex<Vec<oneshot::Sender<Given>>>,
    /// The latest, until the driver has logged its open connections in with it.
    pub fresh: Mutex<Option<String>>,
    /// The driver's task.
    pub task: Arc<AtomicWaker>,
}

impl Passwords {
    /// Each call of `ask` should lead to a call of `give`.
    pub fn new(ask: impl Fn() + Send + Sync + 'static) -> Self {
        Self { ask: Box::new(ask), waiting: Mutex::default(), fresh: Mutex::default(), task: Arc::default() }
    }

    /// Connections that open at the same time share one call.
    pub async fn get(&self) -> Given {
        let (sender, receiver) = oneshot::channel();
        let is_asked = self.is_awaited();
        self.waiting.lock().push(sender);
        if !is_asked {
            (self.ask)();
        }
        receiver.await.unwrap_or_else(|_| Err("the store is closed".into()))
    }

    /// False if no connection was waiting for it.
    pub fn give(&self, given: Given) -> bool {
        let waiting = std::mem::take(&mut *self.waiting.lock());
        *self.fresh.lock() = given.clone().ok();
        self.task.wake();
        waiting.into_iter().filter_map(|sender| sender.send(given.clone()).ok()).count() > 0
    }

    pub fn is_awaited(&self) -> bool {
        let mut waiting = self.waiting.lock();
        waiting.retain(|sender| !sender.is_closed());
        !waiting.is_empty()
    }
}
