//! The few responses that are the front's own. They have the shape of Cooper's errors.

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};

#[derive(Clone, Copy)]
pub struct OwnAnswer(StatusCode, &'static str, &'static str);

pub const BAD_TARGET: OwnAnswer =
    OwnAnswer(StatusCode::BAD_REQUEST, "BAD_REQUEST", "The request names no path.");
pub const BAD_BODY: OwnAnswer =
    OwnAnswer(StatusCode::BAD_REQUEST, "BAD_REQUEST", "The request's body cannot be read.");
pub const TOO_SLOW: OwnAnswer =
    OwnAnswer(StatusCode::REQUEST_TIMEOUT, "REQUEST_TIMEOUT", "The request took too long to send.");
pub const NO_TUNNELS: OwnAnswer =
    OwnAnswer(StatusCode::NOT_IMPLEMENTED, "NOT_IMPLEMENTED", "CONNECT is not served.");
pub const BAD_GATEWAY: OwnAnswer =
    OwnAnswer(StatusCode::BAD_GATEWAY, "BAD_GATEWAY", "The server did not answer.");
pub const FULL: OwnAnswer =
    OwnAnswer(StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE", "The server has too many connections.");

impl OwnAnswer {
    fn body(self) -> String {
        serde_json::json!({ "error": { "code": self.1, "message": self.2 } }).to_string()
    }

    pub fn response(self) -> Response<Bytes> {
        let mut response = Response::new(self.body().into());
        *response.status_mut() = self.0;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }

    /// The last words on a connection, where hyper has no request to answer.
    pub fn unasked(self) -> String {
        let body = self.body();
        let fields =
            format!("connection: close\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        format!("HTTP/1.1 {}\r\n{fields}\r\n\r\n{body}", self.0)
    }
}
