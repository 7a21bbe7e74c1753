//! The bodies that stream through the front. Their trailers are dropped.

use super::client::Busy;
use super::limits::Wait;
use super::upstream::Lent;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::task::spawn_local;

type Polled = Poll<Option<Result<Frame<Bytes>, hyper::Error>>>;

/// A body that knows when it has given its last piece, even if it is chunked.
struct Pieces(Option<Incoming>);

impl Pieces {
    fn is_over(&self) -> bool {
        self.0.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }

    fn poll_next(&mut self, cx: &mut Context) -> Poll<Option<hyper::Result<Bytes>>> {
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

/// A response's body, on its way to the client.
pub struct Download {
    /// Sent before the rest: an answer of the front's own, or what was read of a 429.
    pub first: Bytes,
    rest: Pieces,
    /// Held for one turn, so that what came before it reaches the client.
    error: Option<hyper::Error>,
    link: Option<Lent>,
    busy: Busy,
}

impl Download {
    pub fn own(first: Bytes, busy: Busy) -> Self {
        Self { first, rest: Pieces(None), error: None, link: None, busy }
    }

    pub fn from_cooper(body: Incoming, link: Lent, busy: Busy) -> Self {
        Self { first: Bytes::new(), rest: Pieces(Some(body)), error: None, link: Some(link), busy }
    }

    /// Reads into `first`, and says whether that is the whole body and at most `most` bytes.
    pub async fn read_ahead(&mut self, most: usize) -> hyper::Result<bool> {
        let mut read = Vec::new();
        while read.len() <= most
            && let Some(piece) = poll_fn(|cx| self.rest.poll_next(cx)).await
        {
            read.extend(piece?);
        }
        self.first = read.into();
        Ok(self.first.len() <= most)
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        if !self.first.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.first)))));
        }
        if let Some(error) = self.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        match ready!(self.rest.poll_next(cx)) {
            Some(Err(error)) => {
                (self.error, self.link) = (Some(error), None);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            piece => Poll::Ready(piece.map(|piece| piece.map(Frame::data))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_empty() && self.rest.is_over()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.size_hint().exact();
        rest.map(|rest| SizeHint::with_exact(rest + self.first.len() as u64)).unwrap_or_default()
    }
}

/// A connection whose response was not read to its end is closed.
impl Drop for Download {
    fn drop(&mut self) {
        if let Some(link) = self.link.take().filter(|_| self.rest.is_over()) {
            link.give_back(&self.busy.0);
        }
    }
}
