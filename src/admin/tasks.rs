//! Runs admin actions on the engine's thread, and carries their messages.

use crate::clock::Micros;
use crate::command::Request;
use crate::event::Event;
use crate::rules::{Book, Version};
use crate::store::call::{Call, CallError, Operation, Output};
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use tokio::sync::oneshot;

/// What an action has for the store, for the engine, or for JS.
pub enum Message {
    Call(Call),
    /// The rules have changed. The function brings the engine's copy to this version.
    Rules(Version, Box<dyn FnOnce(&mut Book)>),
    /// The read that the engine asked for has ended. A failure may come with a warning.
    RulesRead(Result<(), Option<Event>>),
    /// The store has run this reset.
    Reset(Box<Request>),
    Event(Event),
}

/// An action's way to all that is outside it.
#[derive(Clone, Default)]
pub struct Link {
    /// False for a memory store.
    pub is_remote: bool,
    outbox: Rc<RefCell<Vec<Message>>>,
    time: Rc<Cell<(Micros, i64)>>,
}

impl Link {
    pub fn send(&self, message: Message) {
        self.outbox.borrow_mut().push(message);
    }

    /// `T` is what the operation's [`Output`] holds.
    pub async fn call<T: TryFrom<Output>>(&self, operation: Operation) -> Result<T, CallError> {
        let (reply, replied) = oneshot::channel();
        self.send(Message::Call(Call { operation: Arc::new(operation), reply }));
        let lost = || CallError { fault: None, may_have_run: true };
        replied.await.map_err(|_| lost())??.try_into().map_err(|_| lost())
    }

    /// On this process's clock.
    pub fn now(&self) -> Micros {
        self.time.get().0
    }

    /// On the store's clock.
    pub fn store_time(&self) -> crate::clock::Millis {
        let (now, offset) = self.time.get();
        now.shifted(offset).millis()
    }
}

/// Set, perhaps by the I/O thread, when an action can go on.
#[derive(Default)]
struct Ready(AtomicBool);

impl Wake for Ready {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

#[derive(Default)]
pub struct Tasks {
    pub link: Link,
    running: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    ready: Arc<Ready>,
}

impl Tasks {
    pub fn spawn(&mut self, task: impl Future<Output = ()> + 'static) {
        self.running.push(Box::pin(task));
        self.ready.0.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.ready.0.load(Ordering::Relaxed)
    }

    /// Takes every action as far as it can go. `clock_offset` is the store's.
    pub fn run(&mut self, now: Micros, clock_offset: i64) -> Vec<Message> {
        self.link.time.set((now, clock_offset));
        let waker = Waker::from(self.ready.clone());
        while self.ready.0.swap(false, Ordering::Acquire) {
            while self.running.poll_next_unpin(&mut Context::from_waker(&waker)) == Poll::Ready(Some(())) {}
        }
        self.link.outbox.take()
    }
}
