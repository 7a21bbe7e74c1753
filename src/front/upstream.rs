//! One worker's connections to Cooper. Every request goes to the one target, whatever it says.

use super::body::Upload;
use super::client::ClientSocket;
use super::headers;
use super::shared::Shared;
use crate::net::{self, Socket};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::UPGRADE;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

/// The front closes an idle connection first, so as not to send into one that is closing. Few servers allow under 5 s.
const IDLE: Duration = Duration::from_secs(4);
/// A host that is gone sends no reset, and the system would try for two minutes.
const CONNECT_WITHIN: Duration = Duration::from_secs(5);
/// Between the attempts at a name's addresses, as RFC 8305 advises.
const STAGGER: Duration = Duration::from_millis(250);

pub enum SendError {
    /// The client's body broke off, or was malformed.
    Upload,
    Cooper(io::Error),
}

impl From<hyper::Error> for SendError {
    fn from(error: hyper::Error) -> Self {
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        match cause {
            _ if error.is_user() => Self::Upload,
            _ if error.is_parse() => Self::Cooper(io::Error::other(error)),
            cause => Self::Cooper(cause.map_or(ErrorKind::ConnectionReset, io::Error::kind).into()),
        }
    }
}

/// Dropping it closes the connection.
struct CooperConnection {
    sender: SendRequest<Upload>,
    _task: AbortOnDropHandle<()>,
}

/// A connection that is carrying a response.
pub struct Lent {
    link: CooperConnection,
    /// `None` if it must not be used again.
    owner: Option<Rc<Upstream>>,
}

impl Lent {
    /// For when Cooper may have left some of the request unread. It then closes the connection, under whoever uses it next.
    pub fn retire(&mut self) {
        self.owner = None;
    }

    /// After its response has ended. If its request has not, that goes on for as long as the client stays.
    pub fn give_back(self, client: &ClientSocket) {
        let Self { mut link, owner } = self;
        if link.sender.is_ready() {
            owner.inspect(|owner| owner.keep(link));
        } else {
            let task = spawn_local(async move {
                if link.sender.ready().await.is_ok() {
                    owner.inspect(|owner| owner.keep(link));
                }
            });
            client.upload.set(Some(AbortOnDropHandle::new(task)));
        }
    }
}

pub struct Upstream {
    pub shared: Arc<Shared>,
    /// The longest idle first.
    pool: RefCell<VecDeque<(CooperConnection, Instant)>>,
}

impl Upstream {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, pool: RefCell::default() }
    }

    fn keep(&self, link: CooperConnection) {
        self.pool.borrow_mut().push_back((link, Instant::now()));
    }

    fn reuse(&self) -> Option<CooperConnection> {
        let mut pool = self.pool.borrow_mut();
        std::iter::from_fn(|| pool.pop_back()).map(|(link, _)| link).find(|link| link.sender.is_ready())
    }

    pub fn close_idle(&self, now: Instant) {
        self.pool.borrow_mut().retain(|(_, since)| now.saturating_duration_since(*since) < IDLE);
    }

    async fn connect(&self) -> io::Result<CooperConnection> {
        let Shared { target, tls, .. } = &*self.shared;
        if self.shared.sockets_left() == 0 {
            return Err(io::Error::other("the front has no open file to spare"));
        }
        let counted = Counted::new(&self.shared);
        let connecting = net::connect(&target.hostname, target.port, tls.as_ref(), STAGGER);
        let socket = tokio::time::timeout(CONNECT_WITHIN, connecting).await??;
        let (sender, http) =
            handshake(TokioIo::new(ReadsOn(socket, counted))).await.map_err(io::Error::other)?;
        let task = spawn_local(async move { _ = http.with_upgrades().await });
        Ok(CooperConnection { sender, _task: AbortOnDropHandle::new(task) })
    }

    pub async fn send(
        self: &Rc<Self>,
        mut request: Request<Upload>,
    ) -> Result<(Response<Incoming>, Lent), SendError> {
        if let Some(mut link) = self.reuse() {
            // Cooper may close the connection just as it is reused, and may have run the request even so.
            let copy = copy_if_harmless(&request);
            let mut failed = match link.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, Lent { link, owner: Some(self.clone()) })),
                Err(failed) => failed,
            };
            let again = failed.take_message().or(copy.filter(|_| !failed.error().is_parse()));
            request = again.ok_or_else(|| failed.into_error())?;
        }
        let mut link = Box::pin(self.connect()).await.map_err(SendError::Cooper)?;
        Ok((link.sender.send_request(request).await?, Lent { link, owner: Some(self.clone()) }))
    }
}

/// The copy goes on a connection of its own, since Cooper may be closing every one that is reused.
fn copy_if_harmless(request: &Request<Upload>) -> Option<Request<Upload>> {
    let is_safe = matches!(*request.method(), Method::GET | Method::HEAD | Method::OPTIONS);
    (is_safe && request.body().is_end_stream()).then(|| {
        let mut copy = Request::<Upload>::default();
        (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
        *copy.headers_mut() = request.headers().clone();
        if !copy.headers().contains_key(UPGRADE) {
            headers::set_close(copy.headers_mut());
        }
        copy
    })
}

/// A socket that discards what it cannot write, so that it is read to its end. Cooper may answer an upload and close
/// without reading it, and hyper would give up that answer at the failed write.
struct ReadsOn(Box<dyn Socket>, #[expect(dead_code, reason = "it is held for its drop")] Counted);

/// One socket in the count of those to Cooper.
struct Counted(Arc<Shared>);

impl Counted {
    fn new(shared: &Arc<Shared>) -> Self {
        shared.links.fetch_add(1, Relaxed);
        Self(shared.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.links.fetch_sub(1, Relaxed);
    }
}

impl AsyncRead for ReadsOn {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for ReadsOn {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes).map(|written| written.or(Ok(bytes.len())))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx).map(|_| Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
