//! Gives the dispatcher its sockets and its timer. It decides nothing.

use super::codec::{Decoder, Encoder};
use super::connection::Connection;
use super::discovery::{self, Survey};
use super::dispatcher::{Dispatcher, Input, LinkId, Transmit};
use super::fault::Fault;
use super::settings::{Endpoint, Settings};
use super::shard_probe;
use crate::clock::{self, Micros};
use futures_util::FutureExt;
use futures_util::task::AtomicWaker;
use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use tokio::runtime::Handle;
use tokio::time::{Instant, Sleep};
use tokio_util::task::AbortOnDropHandle;

/// Says that one socket, task or timer has to be polled, and wakes the I/O thread unless that was already known.
struct Readiness {
    due: AtomicBool,
    task: Arc<AtomicWaker>,
}

impl Wake for Readiness {
    fn wake(self: Arc<Self>) {
        if !self.due.swap(true, SeqCst) {
            self.task.wake();
        }
    }
}

impl Readiness {
    fn new(task: &Arc<AtomicWaker>) -> Arc<Self> {
        Arc::new(Self { due: AtomicBool::new(true), task: task.clone() })
    }

    /// The waker to poll with, if there is cause to poll.
    fn take(self: &Arc<Self>) -> Option<Waker> {
        self.due.swap(false, SeqCst).then(|| self.clone().into())
    }
}

enum SocketState {
    Opening(AbortOnDropHandle<Result<Connection, Fault>>),
    Open(Box<Connection>),
}

struct LinkIo {
    id: LinkId,
    socket: SocketState,
    readiness: Arc<Readiness>,
    encoder: Encoder,
    decoders: VecDeque<Decoder>,
}

pub struct Driver {
    pub dispatcher: Dispatcher,
    /// The store's task on the I/O thread.
    pub task: Arc<AtomicWaker>,
    settings: Arc<Settings>,
    runtime: Handle,
    links: Vec<LinkIo>,
    lookup: Option<AbortOnDropHandle<(Survey, Vec<Connection>)>>,
    /// Kept from one lookup for the next.
    sources: Vec<Connection>,
    shard_probe: Option<AbortOnDropHandle<Input>>,
    timer: Pin<Box<Sleep>>,
    timer_at: Micros,
    /// Of the lookup, the probe and the timer.
    readiness: Arc<Readiness>,
}

impl Driver {
    pub fn new(settings: Arc<Settings>, runtime: Handle) -> Self {
        let task =
            settings.login.passwords.as_ref().map(|passwords| passwords.task.clone()).unwrap_or_default();
        let timer = {
            let _context = runtime.enter();
            Box::pin(tokio::time::sleep_until(Instant::now()))
        };
        Self {
            dispatcher: Dispatcher::new(settings.clone(), clock::now()),
            readiness: Readiness::new(&task),
            task,
            settings,
            runtime,
            links: Vec::new(),
            lookup: None,
            sources: Vec::new(),
            shard_probe: None,
            timer,
            timer_at: Micros::ZERO,
        }
    }

    /// Moves bytes both ways until all would block. Any thread may call it, after `advance(now)`.
    pub fn run(&mut self, now: Micros) {
        let waker = Waker::from(self.readiness.clone());
        let cx = &mut Context::from_waker(&waker);
        if let Some(password) =
            self.settings.login.passwords.as_ref().and_then(|passwords| passwords.fresh.lock().take())
        {
            self.links.iter_mut().for_each(|link| link.renew_login(&password));
        }
        loop {
            self.readiness.due.store(false, SeqCst);
            if let Some(Poll::Ready(ended)) = self.lookup.as_mut().map(|lookup| lookup.poll_unpin(cx)) {
                self.lookup = None;
                let (survey, sources) = ended.expect("a lookup does not panic");
                self.sources = sources;
                self.dispatcher.handle(Input::LookedUp(survey));
            }
            if let Some(Poll::Ready(ended)) = self.shard_probe.as_mut().map(|probe| probe.poll_unpin(cx)) {
                self.shard_probe = None;
                self.dispatcher.handle(ended.expect("a probe does not panic"));
            }
            self.links.iter_mut().for_each(|link| link.poll(&mut self.dispatcher));
            if !self.transmit() {
                break;
            }
        }
        // A timer that is too early only costs a turn, so most checks leave it as it is.
        let has_fired = self.timer_at <= now || self.timer.is_elapsed();
        if let Some(due) = self.dispatcher.deadline().filter(|due| *due < self.timer_at || has_fired) {
            self.timer_at = due;
            self.timer.as_mut().reset(Instant::now() + due.saturating_sub(now).duration());
            if self.timer.poll_unpin(cx).is_ready() {
                self.task.wake();
            }
        }
    }

    /// True if there was anything to do.
    fn transmit(&mut self) -> bool {
        let mut any = false;
        self.dispatcher.poll(&mut |transmit| {
            any = true;
            match transmit {
                Transmit::Open(id, endpoint) => {
                    let (endpoint, settings) = (endpoint.clone(), self.settings.clone());
                    let opening =
                        self.runtime.spawn(async move { Connection::open(endpoint, &settings).await });
                    let (socket, readiness) =
                        (SocketState::Opening(AbortOnDropHandle::new(opening)), Readiness::new(&self.task));
                    self.links.push(LinkIo {
                        id,
                        socket,
                        readiness,
                        encoder: Encoder::default(),
                        decoders: VecDeque::new(),
                    });
                }
                Transmit::Send(id, batch, jobs) => {
                    let link = self.links.iter_mut().find(|link| link.id == id).expect("it was opened");
                    let SocketState::Open(connection) = &mut link.socket else {
                        unreachable!("it was opened")
                    };
                    let (commands, decoder) = link.encoder.encode(batch, jobs, &self.settings.prefix);
                    // Set first, so that sending wakes no other thread: `run` is about to poll it here.
                    link.readiness.due.store(true, SeqCst);
                    connection.send(commands);
                    link.decoders.push_back(decoder);
                }
                Transmit::LookUp(sources) => {
                    let (settings, kept) = (self.settings.clone(), std::mem::take(&mut self.sources));
                    let lookup =
                        self.runtime.spawn(async move { discovery::survey(&settings, sources, kept).await });
                    self.lookup = Some(AbortOnDropHandle::new(lookup));
                }
                Transmit::ProbeShards(id) => {
                    let link = self.links.iter().find(|link| link.id == id).expect("it was opened");
                    let SocketState::Open(connection) = &link.socket else { unreachable!("it was opened") };
                    // It logs in with that connection's password, so the app's password function is not called.
                    let endpoint = Endpoint { passwords: None, ..connection.endpoint.clone() };
                    let settings = self.settings.clone();
                    let probe = self.runtime.spawn(async move {
                        Input::ShardsProbed(id, shard_probe::is_single_server(endpoint, &settings).await)
                    });
                    self.shard_probe = Some(AbortOnDropHandle::new(probe));
                }
            }
        });
        self.links.retain(|link| self.dispatcher.uses(link.id));
        any
    }

    pub fn restart(&mut self) {
        self.links.clear();
        (self.lookup, self.shard_probe) = (None, None);
        self.dispatcher.restart();
        self.task.wake();
    }
}

impl LinkIo {
    fn renew_login(&mut self, password: &str) {
        if let SocketState::Open(connection) = &mut self.socket
            && connection.endpoint.password.as_deref() != Some(password)
        {
            self.readiness.due.store(true, SeqCst);
            connection.log_in(password.to_owned());
        }
    }

    fn poll(&mut self, dispatcher: &mut Dispatcher) {
        let Some(waker) = self.readiness.take() else { return };
        let cx = &mut Context::from_waker(&waker);
        while dispatcher.uses(self.id) {
            dispatcher.handle(match &mut self.socket {
                SocketState::Opening(opening) => {
                    match opening.poll_unpin(cx).map(|ended| ended.expect("opening does not panic")) {
                        Poll::Pending => return,
                        Poll::Ready(Err(fault)) => Input::Closed(self.id, fault),
                        Poll::Ready(Ok(connection)) => {
                            self.encoder.unconfirmed_database =
                                Some(connection.endpoint.database as u64).filter(|database| *database != 0);
                            self.socket = SocketState::Open(Box::new(connection));
                            Input::Opened(self.id)
                        }
                    }
                }
                SocketState::Open(connection) => match connection.poll_replies(cx) {
                    Poll::Pending => return,
                    Poll::Ready(Err(fault)) => Input::Closed(self.id, fault),
                    Poll::Ready(Ok(replies)) => {
                        self.encoder.unconfirmed_database = None;
                        let decoder = self.decoders.pop_front().unwrap_or_default();
                        Input::Replied(self.id, decoder.decode(replies, &connection.endpoint))
                    }
                },
            });
        }
    }
}
