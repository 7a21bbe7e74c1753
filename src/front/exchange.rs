//! One request's way to Cooper, and its response's way back.

use super::answers::{self, OwnAnswer};
use super::body::Upload;
use super::client::{Busy, ClientSocket, Stage};
use super::download::Download;
use super::upstream::{Lent, SendError, Upstream};
use super::{FrontEvent, code_of, headers, refusal};
use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_LENGTH, EXPECT, RETRY_AFTER};
use hyper::{Request, Response, StatusCode, Version};
use std::io;
use std::rc::Rc;

/// A server takes in a body of up to this many bytes whether or not it wants it.
const READ_WITH_HEAD: u64 = 4096;

enum Exchanged {
    Relayed(Response<Download>),
    /// Cooper has agreed to a WebSocket.
    Switched(Response<Bytes>),
    Own(OwnAnswer),
}

pub async fn respond(request: Request<Incoming>, busy: Busy, upstream: &Rc<Upstream>) -> Response<Download> {
    let client = busy.0.clone();
    client.stage.set(Stage::Unanswered);
    let (mut head, body) = request.into_parts();
    let is_websocket = body.is_end_stream() && headers::asks_for_websocket(&head);
    // Such a client may or may not send its body after an answer of ours, so what follows cannot be trusted.
    let may_withhold_body = head.headers.contains_key(EXPECT);
    let outcome = match headers::prepare_request(&mut head, &client.address, &upstream.shared) {
        Err(answer) => Exchanged::Own(answer),
        Ok(()) => {
            let request = Request::from_parts(head, Upload::new(body, &busy));
            forward(request, is_websocket, &client, upstream)
                .await
                .unwrap_or_else(|failure| fail(failure, upstream))
        }
    };
    let (mut response, must_close) = match outcome {
        Exchanged::Switched(response) => {
            client.stage.set(Stage::Tunnel);
            return response.map(|empty| Download::own(empty, busy));
        }
        Exchanged::Relayed(response) => (response, false),
        Exchanged::Own(answer) => {
            let response = answer.response().map(|body| Download::own(body, busy));
            let is_clients_fault = response.status() != StatusCode::BAD_GATEWAY;
            (response, is_clients_fault || may_withhold_body)
        }
    };
    if must_close || is_websocket {
        headers::set_close(response.headers_mut());
    }
    client.stage.set(Stage::Answered);
    response
}

async fn forward(
    mut request: Request<Upload>,
    is_websocket: bool,
    client: &Rc<ClientSocket>,
    upstream: &Rc<Upstream>,
) -> Result<Exchanged, SendError> {
    if is_websocket {
        headers::set_websocket(request.headers_mut());
    }
    let is_small = request.body().size_hint().upper().is_some_and(|size| size <= READ_WITH_HEAD);
    let (mut response, mut link) = upstream.send(request).await?;
    // A server that has refused an upgrade may read no more requests from that connection.
    if is_websocket || client.is_uploading() || !is_small && response.status().as_u16() >= 400 {
        link.retire();
    }
    *response.version_mut() = Version::HTTP_11;
    headers::prepare_response(response.headers_mut());
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(Exchanged::Relayed(relay(response, link, Busy::new(client)).await?));
    }
    let upgraded = if is_websocket { hyper::upgrade::on(&mut response).await.ok() } else { None };
    let unasked = || SendError::Cooper(io::Error::other("it switched protocols unasked"));
    client.upgraded.set(Some(upgraded.ok_or_else(unasked)?));
    headers::set_websocket(response.headers_mut());
    Ok(Exchanged::Switched(response.map(|_| Bytes::new())))
}

fn fail(failure: SendError, upstream: &Upstream) -> Exchanged {
    let SendError::Cooper(error) = failure else { return Exchanged::Own(answers::BAD_BODY) };
    upstream.shared.reporter.report(FrontEvent::Unanswered { code: code_of(&error) });
    Exchanged::Own(answers::BAD_GATEWAY)
}

/// Only a refusal is read and changed. The answer to HEAD has no body to take the wait from.
/// It fails if a refusal breaks off, when the client has been sent none of it.
async fn relay(response: Response<Incoming>, link: Lent, busy: Busy) -> hyper::Result<Response<Download>> {
    let mut response = response.map(|body| Download::from_cooper(body, link, busy));
    if refusal::may_be_one(&response)
        && response.body_mut().read_ahead(refusal::LARGEST).await?
        && let Some((seconds, body)) = refusal::complete(&response.body().first)
    {
        response.headers_mut().insert(CONTENT_LENGTH, body.len().into());
        response.headers_mut().entry(RETRY_AFTER).or_insert(seconds.into());
        response.body_mut().first = body.into();
    }
    Ok(response)
}
