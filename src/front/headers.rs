//! What the front changes in the head of a request, and of a response.

use super::answers::{self, OwnAnswer};
use super::shared::Shared;
use bytes::Bytes;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, EXPECT, HOST, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::request::Parts;
use hyper::{Method, Uri, Version};
use smallvec::SmallVec;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// Shows Cooper's worker that a request came through the front. ts/run/guard.ts reads it.
const FRONT_SECRET: HeaderName = HeaderName::from_static("x-cooper-rate-limit-front");
const CHUNKED: HeaderValue = HeaderValue::from_static("chunked");

fn is(value: &[u8], word: &str) -> bool {
    value.trim_ascii().eq_ignore_ascii_case(word.as_bytes())
}

fn connection_options(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers.get_all(CONNECTION).into_iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
}

/// Removes the fields that concern one connection alone. A client may not have those of earlier proxies' addresses removed.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: SmallVec<[&[u8]; 4]> = connection_options(headers).collect();
    let is_hop_by_hop = |name: &&HeaderName| match name.as_str() {
        "connection" | "keep-alive" | "proxy-connection" | "te" | "trailer" | "upgrade" => true,
        "x-forwarded-for" | "content-length" | "transfer-encoding" => false,
        name => named.iter().any(|option| is(option, name)),
    };
    let found: SmallVec<[HeaderName; 4]> = headers.keys().filter(is_hop_by_hop).cloned().collect();
    drop(named);
    found.into_iter().for_each(|name| _ = headers.remove(name));
}

pub fn asks_for_websocket(head: &Parts) -> bool {
    head.headers.get(UPGRADE).is_some_and(|protocol| is(protocol.as_bytes(), "websocket"))
        && (&head.method, head.version) == (&Method::GET, Version::HTTP_11)
        && connection_options(&head.headers).any(|option| is(option, "upgrade"))
}

pub fn set_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

pub fn set_close(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
}

/// "http://any.host/a?b" gives "/a?b". A path stays as it is, even one that starts with "//".
fn path_of(target: Uri) -> Option<Uri> {
    match target.scheme_str() {
        None => target.path().starts_with('/').then_some(target),
        Some("http" | "https") => target.path_and_query()?.to_string().parse().ok(),
        Some(_) => None,
    }
}

fn append_address(headers: &mut HeaderMap, address: &str) -> Option<()> {
    let earlier = || headers.get_all(X_FORWARDED_FOR).into_iter().filter(|value| !value.is_empty());
    let mut chain = Vec::with_capacity(earlier().map(|value| value.len() + 2).sum::<usize>() + address.len());
    for value in earlier() {
        // Cooper drops a header with any other byte in it, and would drop the appended address with it.
        chain.extend(value.as_bytes().iter().map(|byte| if byte.is_ascii() { *byte } else { b'?' }));
        chain.extend(b", ");
    }
    chain.extend(address.as_bytes());
    headers.insert(X_FORWARDED_FOR, HeaderValue::from_maybe_shared(Bytes::from(chain)).ok()?);
    Some(())
}

/// Makes a client's request ready for Cooper.
pub(super) fn prepare_request(head: &mut Parts, address: &str, shared: &Shared) -> Result<(), OwnAnswer> {
    if head.method == Method::CONNECT {
        return Err(answers::NO_TUNNELS);
    }
    head.uri = path_of(std::mem::take(&mut head.uri)).ok_or(answers::BAD_TARGET)?;
    head.version = Version::HTTP_11;
    let headers = &mut head.headers;
    if headers.contains_key(TRANSFER_ENCODING) {
        // Servers differ on a list of codings, and Cooper reads none but this. hyper has removed any Content-Length.
        let is_chunked = |value: &HeaderValue| is(value.as_bytes(), "chunked");
        if !headers.get_all(TRANSFER_ENCODING).iter().map(is_chunked).eq([true]) {
            return Err(answers::BAD_BODY);
        }
        headers.insert(TRANSFER_ENCODING, CHUNKED);
    }
    remove_hop_by_hop(headers);
    // hyper answers it.
    headers.remove(EXPECT);
    headers.entry(HOST).or_insert_with(|| shared.default_host.clone());
    // Either way, a client's own copy is gone.
    match &shared.secret {
        Some(secret) => headers.insert(FRONT_SECRET, secret.clone()),
        None => headers.remove(FRONT_SECRET),
    };
    headers.insert(CONNECTION, HeaderValue::from_static("keep-alive"));
    append_address(headers, address).ok_or(answers::BAD_TARGET)
}

/// Makes Cooper's response ready for the client.
pub fn prepare_response(headers: &mut HeaderMap) {
    remove_hop_by_hop(headers);
    let Some(coding) = headers.get(TRANSFER_ENCODING) else { return };
    // hyper has taken the chunks apart, and makes its own for a client that can read them.
    if is(coding.as_bytes(), "chunked") {
        headers.remove(TRANSFER_ENCODING);
    }
    headers.remove(CONTENT_LENGTH);
}
