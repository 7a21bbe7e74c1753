//! One client's socket, and what the front is waiting for that client to do.

use super::limits::Wait;
use super::shared::WorkerSeat;
use futures_util::FutureExt;
use hyper::upgrade::Upgraded;
use std::cell::{Cell, RefCell};
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

/// From the worker to a connection. A later one here outranks an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    /// Give up the buffers until the next request.
    Park,
    /// Close after the request in flight.
    Finish,
    /// Answer 408, and close.
    TimeOut,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It has no parser and no buffers.
    Parked,
    /// Its latest request, if it has made any, has no response yet.
    Unanswered,
    Answered,
    Tunnel,
}

pub struct ClientSocket {
    socket: RefCell<TcpStream>,
    /// Read from the socket by a parser that is gone. The next read gives these first.
    unread: RefCell<Vec<u8>>,
    pub address: Box<str>,
    pub seat: WorkerSeat,
    pub stage: Cell<Stage>,
    /// Cooper's end of a WebSocket, between its handshake and the start of the tunnel.
    pub upgraded: Cell<Option<Upgraded>>,
    /// Sends the rest of a body that Cooper has answered already. It ends with the client.
    pub upload: Cell<Option<AbortOnDropHandle<()>>>,
    /// How many of its request and response bodies are on their way.
    busy: Cell<usize>,
    /// By `Wait`.
    since: [Cell<Option<Instant>>; 4],
    order: Cell<Option<Order>>,
    waker: RefCell<Waker>,
}

impl ClientSocket {
    pub fn new(socket: TcpStream, address: IpAddr, seat: WorkerSeat) -> Self {
        let client = Self {
            socket: RefCell::new(socket),
            unread: RefCell::default(),
            address: address.to_string().into(),
            seat,
            stage: Cell::new(Stage::Parked),
            upgraded: Cell::default(),
            upload: Cell::default(),
            busy: Cell::default(),
            since: Default::default(),
            order: Cell::default(),
            waker: RefCell::new(Waker::noop().clone()),
        };
        client.set_waiting(Wait::Request, true);
        client
    }

    /// Whether the request that is being answered has a body that is not all passed on.
    pub fn is_uploading(&self) -> bool {
        self.busy.get() > 1
    }

    pub fn set_waiting(&self, wait: Wait, is_waiting: bool) {
        let since = &self.since[wait as usize];
        since.set(is_waiting.then(|| since.get().unwrap_or_else(Instant::now)));
    }

    /// A client that has yet to read its last response is not expected to send.
    pub fn waiting_since(&self, wait: Wait) -> Option<Instant> {
        let is_excused = matches!(wait, Wait::Request | Wait::Head) && self.is_behind();
        self.since[wait as usize].get().filter(|_| !is_excused)
    }

    /// The socket has not taken all that was written to it.
    pub fn is_behind(&self) -> bool {
        self.since[Wait::Read as usize].get().is_some()
    }

    pub fn is_in_use(&self) -> bool {
        self.busy.get() > 0 || self.is_behind()
    }

    /// hyper sees a hang-up only if it has no pipelined request in hand. A tunnel reads all that came before one.
    pub fn has_hung_up(&self) -> bool {
        self.busy.get() > 0 && self.stage.get() != Stage::Tunnel && {
            let socket = self.socket.borrow();
            let ready = tokio::task::unconstrained(socket.ready(Interest::READABLE)).now_or_never();
            ready.is_some_and(|ready| ready.is_ok_and(|ready| ready.is_read_closed()))
        }
    }

    pub fn order(&self, order: Order) {
        self.order.set(self.order.get().max(Some(order)));
        self.waker.borrow().wake_by_ref();
    }

    pub fn take_order(&self, cx: &Context) -> Option<Order> {
        self.waker.borrow_mut().clone_from(cx.waker());
        self.order.take()
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        self.socket.borrow().poll_read_ready(cx)
    }

    /// Whether a parser that is gone had read part of a pipelined head. Reading that again starts the head's time limit.
    /// Some clients send an empty line after a body, and that begins no head.
    pub fn has_begun_head(&self) -> bool {
        !self.unread.borrow().trim_ascii().is_empty()
    }

    pub fn put_back(&self, bytes: &[u8]) {
        self.unread.borrow_mut().splice(..0, bytes.iter().copied());
    }
}

/// While one of these lives, the front waits for no new request from its client.
pub struct Busy(pub Rc<ClientSocket>);

impl Busy {
    pub fn new(client: &Rc<ClientSocket>) -> Self {
        client.busy.set(client.busy.get() + 1);
        client.set_waiting(Wait::Request, false);
        client.set_waiting(Wait::Head, false);
        Self(client.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let client = &self.0;
        client.busy.set(client.busy.get() - 1);
        client.set_waiting(Wait::Request, client.busy.get() == 0);
    }
}

/// The socket. It notes when a head begins, and when the client stops reading.
pub struct Io(pub Rc<ClientSocket>);

impl AsyncRead for Io {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (client, before) = (&self.0, buffer.filled().len());
        let mut unread = client.unread.borrow_mut();
        if unread.is_empty() {
            ready!(Pin::new(&mut *client.socket.borrow_mut()).poll_read(cx, buffer))?;
        } else {
            let taken = unread.len().min(buffer.remaining());
            buffer.put_slice(unread.drain(..taken).as_slice());
        }
        if client.busy.get() == 0 && buffer.filled().len() > before {
            client.set_waiting(Wait::Request, false);
            client.set_waiting(Wait::Head, true);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Io {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.0.socket.borrow_mut()).poll_write(cx, bytes);
        self.0.set_waiting(Wait::Read, written.is_pending());
        written
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.socket.borrow_mut()).poll_shutdown(cx)
    }
}
