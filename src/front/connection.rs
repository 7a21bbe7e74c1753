//! The life of one client's connection: requests, perhaps a WebSocket, and its end.

use super::answers::{self, OwnAnswer};
use super::client::{Busy, ClientSocket, Io, Order, Stage};
use super::exchange;
use super::limits::{LARGEST_HEAD, Wait};
use super::upstream::Upstream;
use futures_util::FutureExt;
use futures_util::future::select;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use std::future::{pending, poll_fn};
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, copy, sink, split};

/// Closing a socket that has unread data resets it, and the client may lose its answer. So the front reads on for this long.
const LINGER: Duration = Duration::from_secs(2);

enum End {
    /// The client may send another request.
    Parked,
    Closed,
    /// The client may still be sending.
    Lingering(Option<OwnAnswer>),
}

/// An upload holds its client, and the client its upload. This parts them however the connection ends.
struct Open(Rc<ClientSocket>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.upload.take();
    }
}

pub async fn serve(client: Rc<ClientSocket>, upstream: Rc<Upstream>) {
    let _open = Open(client.clone());
    let mut end = if client.seat.is_refused { End::Lingering(Some(answers::FULL)) } else { End::Parked };
    // Each future is boxed, so that a parked connection does not have room for it.
    while matches!(end, End::Parked) && is_woken_by_request(&client).await {
        end = Box::pin(serve_requests(&client, &upstream)).await;
    }
    if let Some(cooper) = client.upgraded.take() {
        Box::pin(tunnel(&client, cooper)).await;
    } else if let End::Lingering(answer) = end {
        let _ = Box::pin(tokio::time::timeout(LINGER, linger(Io(client), answer))).await;
    }
}

async fn is_woken_by_request(client: &ClientSocket) -> bool {
    client.stage.set(Stage::Parked);
    poll_fn(|cx| match client.take_order(cx) {
        Some(_) => Poll::Ready(false),
        None if client.has_begun_head() => Poll::Ready(true),
        None => client.poll_readable(cx).map(|readable| readable.is_ok()),
    })
    .await
}

async fn serve_requests(client: &Rc<ClientSocket>, upstream: &Rc<Upstream>) -> End {
    client.stage.set(Stage::Unanswered);
    let service =
        service_fn(|request| Box::pin(exchange::respond(request, Busy::new(client), upstream).never_error()));
    let mut http = http1::Builder::new()
        .max_buf_size(LARGEST_HEAD)
        .max_header_size(LARGEST_HEAD)
        .serve_connection(TokioIo::new(Io(client.clone())), service);
    let end = poll_fn(|cx| {
        match client.take_order(cx) {
            Some(Order::Park) => return Poll::Ready(End::Parked),
            Some(Order::TimeOut) => {
                let can_answer = client.waiting_since(Wait::Head).is_some()
                    || client.stage.get() == Stage::Unanswered && !client.is_behind();
                return Poll::Ready(End::Lingering(can_answer.then_some(answers::TOO_SLOW)));
            }
            Some(Order::Finish) => Pin::new(&mut http).graceful_shutdown(),
            None => {}
        }
        http.poll_without_shutdown(cx)
            .map(|ended| if ended.is_ok() { End::Closed } else { End::Lingering(None) })
    })
    .await;
    let unread = http.into_parts().read_buf;
    match end {
        End::Closed if client.stage.get() != Stage::Tunnel && !unread.is_empty() => End::Lingering(None),
        End::Lingering(_) => end,
        End::Closed | End::Parked => {
            client.put_back(&unread);
            end
        }
    }
}

/// It ends when Cooper does, or when either side fails. If the client ends first, Cooper is notified.
async fn tunnel(client: &Rc<ClientSocket>, cooper: Upgraded) {
    let _busy = Busy::new(client);
    let (mut from_client, mut to_client) = (Io(client.clone()), Io(client.clone()));
    let (mut from_cooper, mut to_cooper) = split(TokioIo::new(cooper));
    let up = async {
        copy(&mut from_client, &mut to_cooper).await?;
        to_cooper.shutdown().await?;
        pending::<io::Result<()>>().await
    };
    select(pin!(up), pin!(copy(&mut from_cooper, &mut to_client))).await;
}

async fn linger(mut io: Io, answer: Option<OwnAnswer>) -> io::Result<u64> {
    io.0.upload.take();
    if let Some(answer) = answer {
        io.write_all(answer.unasked().as_bytes()).await?;
    }
    io.shutdown().await?;
    copy(&mut io, &mut sink()).await
}
