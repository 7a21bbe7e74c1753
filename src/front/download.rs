//! A response's body, with the connection to Cooper that carries it.

use super::body::{Pieces, Polled};
use super::client::Busy;
use super::upstream::Lent;
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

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
