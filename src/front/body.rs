//! The bodies that stream through the front. Their trailers are dropped.

use super::client::Busy;
use super::limits::Wait;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::task::spawn_local;

pub type Polled = Poll<Option<Result<Frame<Bytes>, hyper::Error>>>;

/// A body that knows when it has given its last piece, even if it is chunked.
pub struct Pieces(pub Option<Incoming>);

impl Pieces {
    pub fn is_over(&self) -> bool {
        self.0.as_ref().is_none_or(Body::is_end_stream)
    }

    pub fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }

    pub fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<hyper::Result<Bytes>>> {
        let Some(body) = &mut self.0 else { return Poll::Ready(None) };
        let piece =
            ready!(Pin::new(body).poll_frame(cx)).transpose()?.and_then(|frame| frame.into_data().ok());
        if piece.is_none() {
            self.0 = None;
        }
        Poll::Ready(piece.map(Ok))
    }
}

/// A body that a client is still sending.
struct Arriving(Pieces, Busy);

impl Arriving {
    fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<hyper::Result<Bytes>>> {
        let Self(pieces, Busy(client)) = self;
        let piece = pieces.poll_next(cx);
        client.set_waiting(Wait::Body, piece.is_pending());
        piece
    }
}

/// A request's body, on its way to Cooper.
#[derive(Default)]
pub struct Upload(Option<Arriving>);

impl Upload {
    pub fn new(body: Incoming, busy: &Busy) -> Self {
        Self((!body.is_end_stream()).then(|| Arriving(Pieces(Some(body)), Busy::new(&busy.0))))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        self.0.as_mut().map_or(Poll::Ready(None), |body| body.poll_next(cx).map_ok(Frame::data))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|Arriving(pieces, _)| pieces.is_over())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |Arriving(pieces, _)| pieces.size_hint())
    }
}

/// What Cooper did not take is read and discarded, since many clients read no response until they have sent everything.
impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut body) = self.0.take().filter(|Arriving(pieces, _)| !pieces.is_over()) {
            spawn_local(async move { while let Some(Ok(_)) = poll_fn(|cx| body.poll_next(cx)).await {} });
        }
    }
}
